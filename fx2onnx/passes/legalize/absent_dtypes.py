"""Holds in another dtype each value whose own the target's runtime does not have at all.

Dtype legalization has put casts around the operators that compute. What is left are those casts, constants,
and the values that branches, loops and lists pass on.
"""

from dataclasses import replace

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, origin_of, outputs_of
from fx2onnx.core.dtypes import name_of_dtype
from fx2onnx.core.errors import Problem, UnsupportedError, WarningKind
from fx2onnx.core.onnx_graph import nodes_of, subgraphs_of
from fx2onnx.passes.rewriter.driver import emitting_before, replace_node
from fx2onnx.passes.rewriter.matching import first_input, holds_exactly, result_of
from fx2onnx.passes.simplify.dead_code import remove_dead_code
from fx2onnx.passes.simplify.quantized_weights import converted

_HOLDERS = {
    **dict.fromkeys((DType.BFLOAT16, DType.DOUBLE), DType.FLOAT),
    **dict.fromkeys((DType.INT8, DType.UINT8, DType.INT16, DType.UINT16), DType.INT32),
    DType.UINT32: DType.INT64,
}
_BYTES = (DType.INT8, DType.UINT8)
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")  # which have int8 wherever they exist


def replace_absent_dtypes(g: Builder) -> None:
    """Leaves the target's absent dtypes only on inputs, outputs, and the operands of quantization."""
    if g.target.absent_dtypes and not g.target.native_dtypes and (replacer := _Replacer(g)).is_needed:
        replacer.run()
        remove_dead_code(g.model)


class _Replacer:
    def __init__(self, g: Builder) -> None:
        self._g, self._absent = g, g.target.absent_dtypes
        self._nodes = [node for node in nodes_of(g.model.graph) if not node.domain and self._meets_one(node)]
        self._declared: dict[Value, DType] = {}  # the dtype that each retyped value had
        self._widened: dict[tuple[Value, DType, ir.Graph | None], Value] = {}

    @property
    def is_needed(self) -> bool:
        return bool(self._nodes)

    def run(self) -> None:
        g = self._g
        self._require_holders()
        self._warn_of_rounding()
        for node in self._nodes:
            carried = [value for body in subgraphs_of(node) for value in inputs_of(body)]
            for value in () if node.op_type in _QUANTIZING else (*outputs_of(node), *carried):
                if value.dtype in self._absent:
                    self._declared[value] = value.dtype
                    value.retype(replace(value.typed, dtype=_HOLDERS[value.dtype]))
        outputs = [self._declared.get(value) for value in outputs_of(g.model.graph)]
        for node in self._nodes:
            if node.graph is not None and node.op_type not in _QUANTIZING:
                with emitting_before(g, node):
                    self._mend(node)
        g.graph, g.insert_before = g.model.graph, None
        for index, (value, dtype) in enumerate(zip(outputs_of(g.graph), outputs)):
            if dtype is not None:
                g.origin = origin_of(value.producer())  # type: ignore[arg-type]
                g.graph.outputs[index] = self._narrowed(value, dtype)

    def _meets_one(self, node: ir.Node) -> bool:
        return any(x is not None and x.dtype in self._absent for x in (*inputs_of(node), *outputs_of(node)))

    def _require_holders(self) -> None:
        problems: dict[DType, Problem] = {}
        for node in self._nodes:
            for dtype in {x.dtype for x in (*inputs_of(node), *outputs_of(node)) if x is not None}:
                if dtype in self._absent and dtype not in _HOLDERS:
                    what = (
                        f"{self._g.target.runtime} has no {name_of_dtype(dtype)}, and nothing to hold it in"
                    )
                    problems.setdefault(dtype, Problem(what, origin_of(node).location, "Use another dtype."))
        if problems:
            raise UnsupportedError.of(*problems.values())

    def _warn_of_rounding(self) -> None:
        """Warns if a float will be rounded otherwise than in eager, unless legalization has done so."""
        g = self._g
        if any(warning.kind == WarningKind.PRECISION for warning in g.warnings):
            return
        for node in (node for node in self._nodes if node.op_type == "Cast"):
            source, result = first_input(node).dtype, result_of(node).dtype
            is_skipped = result == DType.BFLOAT16 and not holds_exactly(result, source)
            is_added = (source == DType.DOUBLE and result != DType.FLOAT) or (
                result_of(node).is_graph_output() and result == DType.DOUBLE and source != DType.FLOAT
            )
            dtype = DType.BFLOAT16 if is_skipped else DType.DOUBLE
            if (is_skipped or is_added) and dtype in self._absent:
                what = f"{g.target.runtime} has no {name_of_dtype(dtype)}, so float32 is used in its place"
                remedy = "Check that the result is close enough, or use float32 yourself."
                g.warnings.append(Problem(what, origin_of(node).location, remedy, WarningKind.PRECISION))
                return

    def _mend(self, node: ir.Node) -> None:
        """Gives a node whose results are retyped the operands and attributes to match."""
        g, result = self._g, result_of(node)
        is_to_float = node.op_type == "Cast" and result.dtype.is_floating_point()
        for index, x in enumerate(inputs_of(node)):
            if x is not None and x.dtype in self._absent:
                dtype = DType.FLOAT if is_to_float and x.dtype in _BYTES else _HOLDERS[x.dtype]
                node.replace_input_with(index, self._widen(x, dtype))
        if node.op_type == "Cast":
            x, wanted = first_input(node), self._declared.get(result, result.dtype)
            if wanted != result.dtype and wanted.is_integer() and not self._fits(x, wanted):
                x = x if x.dtype == result.dtype else g.cast(x, DType.INT64)
                x = _wrapped(g, x, wanted)
            if (cast := g.cast(x, result.dtype)) is not first_input(node):
                self._declared[cast] = wanted
            replace_node(g, node, cast, replace_absent_dtypes.__name__)
        elif "dtype" in node.attributes:
            node.attributes["dtype"] = ir.AttrInt64("dtype", int(result.dtype))

    def _fits(self, x: Value, dtype: DType) -> bool:
        return not x.dtype.is_floating_point() and holds_exactly(dtype, self._declared.get(x, x.dtype))

    def _widen(self, x: Value, dtype: DType) -> Value:
        """A constant, an input or the result of QuantizeLinear, in a dtype that the runtime has."""
        g = self._g
        stays_stored = x.const_value is None or (x.is_weight and x.dtype in _BYTES)
        key = x, dtype, g.graph if stays_stored else None
        if key not in self._widened:
            if stays_stored:
                self._widened[key] = g.cast(self._as_floats(x) if x.dtype in _BYTES else x, dtype)
            else:
                self._widened[key] = converted(g, x, dtype)
        return self._widened[key]

    def _as_floats(self, x: Value) -> Value:
        """Bytes as float32. A runtime that lacks int8 still dequantizes it, so a weight need not grow."""
        g = self._g
        if x.dtype == DType.INT8:
            return g.DequantizeLinear(x, g.constant(1, DType.FLOAT), outputs=Type(DType.FLOAT, x.dims))
        if not x.is_weight:
            return g.cast(x, DType.FLOAT)
        key = x, DType.INT8, None
        if key not in self._widened:
            self._widened[key] = converted(g, x, DType.INT8, shift=128)
        return self._as_floats(self._widened[key]) + 128

    def _narrowed(self, x: Value, dtype: DType) -> Value:
        """An output in the dtype that the model gives it."""
        g = self._g
        x = g.cast(x, DType.FLOAT) if dtype in _BYTES else x
        if dtype != DType.INT8:
            return g.cast(x, dtype)
        one, zero = g.constant(1, DType.FLOAT), g.constant(0, dtype)
        return g.QuantizeLinear(x, one, zero, outputs=Type(dtype, x.dims))


def _wrapped(g: Builder, x: Value, dtype: DType) -> Value:
    """Wide integers, wrapped around into the range of a narrower dtype."""
    count = 2**dtype.bitwidth
    return g.Mod(x - dtype.min, count) + dtype.min if dtype.min else g.Mod(x, count)
