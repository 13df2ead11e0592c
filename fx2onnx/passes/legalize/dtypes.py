"""Dtype legalization: computes each operator in a dtype that ONNX and the target accept for it."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of, origin_of, outputs_of
from fx2onnx.core.dtypes import name_of_dtype
from fx2onnx.core.errors import Location, Problem, UnsupportedError, WarningKind
from fx2onnx.core.onnx_graph import attributes_of, nodes_of
from fx2onnx.core.onnx_schemas import Schema, schema_of
from fx2onnx.passes.rewriter.driver import Rules, emitting_before, replace_node
from fx2onnx.passes.rewriter.matching import first_input, holds_exactly, result_of
from fx2onnx.passes.simplify.elementwise import merge_casts
from fx2onnx.targets import Target

_INTEGERS = (DType.UINT8, DType.INT16, DType.INT32, DType.UINT32, DType.INT64, DType.UINT64)
_FLOATS = (DType.FLOAT, DType.DOUBLE)
_HALVES = (DType.FLOAT16, DType.BFLOAT16)
_MOST_ELEMENTS_STORED_WIDE = 64
_TOP_BIT = -(2**63)  # adding it flips it

# These operators take any dtype, or their type variables do not stand for one dtype each.
LEFT_ALONE = frozenset(("BitCast", "Cast", "CastLike", "Identity", "If", "Loop", "Scan"))
# Operators whose results are elements of their inputs, so they never overflow or round.
_MOVING = frozenset(("Expand", "GatherElements", "OneHot", "Pad", "Tile", "Trilu", "Where"))
# Operators for which only the order of the inputs matters.
_ORDERING = frozenset(
    (
        *("ArgMax", "ArgMin", "Clip", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "TopK", "Unique"),
        *("Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    )
)
# Operators that give the same bits for signed and unsigned integers.
_SIGN_BLIND = _MOVING | {"Add", "CumSum", "Einsum", "Equal", "MatMul", "Mul", "Neg", "NonZero", "Sub"}
# Sums of products of even small integers outgrow float32.
_ACCUMULATING = frozenset(("Conv", "ConvTranspose", "Gemm"))
# Discontinuous operators, which would turn a skipped rounding into a jump.
_STEPPED = frozenset(("Ceil", "Floor", "Mod", "Round", "Sign"))
# Operators that do not magnify a relative error, unless in a sum whose terms cancel.
_SMOOTH = frozenset(("Add", "Div", "Log", "Mul", "Neg", "Pow", "Reciprocal", "Sqrt", "Squeeze", "Unsqueeze"))
_MOST_STEPS_OF_A_FACTOR = 8

_exact_spellings = Rules()
# ONNX Runtime removes a needless pair of casts itself, and then fails if a subgraph reads the second.
_cleanup = Rules()
_cleanup.rewrites("Cast")(merge_casts)


@dataclass(frozen=True)
class _Plan:
    dtypes: Mapping[str, DType]  # for each type variable
    loss: str  # what is computed less exactly, if anything


def legalize_dtypes(g: Builder) -> None:
    """Casts around each operator whose dtypes the standard or the target lacks. Warns of lost precision."""
    target, model = g.target, g.model
    _exact_spellings(g)
    legalizer = _Legalizer(g)
    losses: dict[str, Location] = {}
    problems: dict[str, Problem] = {}
    unrunnable: dict[str, Problem] = {}
    for node in nodes_of(model.graph):
        if node.op_type in LEFT_ALONE or node.domain:
            continue
        schema = schema_of(node.op_type, g.opset)
        if not target.native_dtypes and (opset := target.kernels.last_runnable_opset(schema)):
            what = f"{target.kernels.runtime} cannot run {node.op_type} at opset {g.opset}"
            remedy = f"Pass opset_version={opset}."
            unrunnable.setdefault(what, Problem(what, origin_of(node).location, remedy, WarningKind.RUNTIME))
        given = _dtypes_of(schema, node)
        if target.integer_bits < 64 and _reads_wide_constant(node, target.integer_bits):
            loss = f"int64 {node.op_type} runs in int{target.integer_bits}, which cannot hold its constant"
            losses.setdefault(loss, origin_of(node).location)
        plan = _plan(schema, tuple(given.items()), target, target.kernels.failing_dtypes(node))
        if plan is None:
            what = f"{node.op_type} cannot be computed in {_names(*given.values())}"
            problems.setdefault(what, Problem(what, origin_of(node).location, "Cast to another dtype first."))
        elif plan.dtypes != given:
            if plan.loss and not _ends_as_narrower_float(node):
                losses.setdefault(plan.loss, origin_of(node).location)
            legalizer.legalize(node, schema, plan)
    if problems:
        raise UnsupportedError.of(*problems.values())
    _cleanup(g)
    g.warnings += unrunnable.values()
    if losses:
        lacking = "ONNX" if target.native_dtypes else target.runtime
        what = f"Precision is lost where {lacking} lacks a dtype: {', '.join(losses)}"
        remedy = "Check that the result is close enough, or compute that part in a narrower dtype yourself."
        g.warnings.append(Problem(what, next(iter(losses.values())), remedy, WarningKind.PRECISION))


@_exact_spellings.rewrites("Relu")
def integer_relu_as_max(g: Builder, node: ir.Node) -> Value | None:
    """Spells a 64-bit integer Relu as Max: Relu has no kernel for it, and no float holds it."""
    x = first_input(node)
    return g.Max(x, 0) if x.dtype in (DType.INT64, DType.UINT64) else None


def _reads_wide_constant(node: ir.Node, bits: int) -> bool:
    """Whether the node has an integer constant of more bits, other than as a bound, which may saturate."""
    if node.op_type in _ORDERING or node.op_type in ("NonMaxSuppression", "Slice"):
        return False
    constants = (
        x.const_value for x in inputs_of(node) if x and x.dtype.is_integer() and x.dtype.bitwidth > bits
    )
    arrays = (tensor.numpy() for tensor in constants if tensor is not None)
    half, saturated = 2 ** (bits - 1), (-(2**63), 2**63 - 1)
    return any((((array < -half) | (array >= half)) & ~np.isin(array, saturated)).any() for array in arrays)


def _ends_as_narrower_float(node: ir.Node, steps: int = _MOST_STEPS_OF_A_FACTOR) -> bool:
    """Whether the node computes one of Python's floats that only scales a narrower tensor, as `n ** -0.5`."""
    result = result_of(node)
    if node.op_type == "Cast" and result.dtype in (DType.FLOAT, *_HALVES):
        return True
    is_smooth = node.op_type in _SMOOTH and result.dtype == DType.DOUBLE and result.dims in ((), (1,))
    if not is_smooth or result.is_graph_output() or not steps:
        return False
    return all(_ends_as_narrower_float(reader, steps - 1) for reader in result.consumers())


@_exact_spellings.rewrites("Cos")
def cosine_from_half_angle(g: Builder, node: ir.Node) -> Value | None:
    """Spells a float64 Cos with Sin, which has a kernel for it. Shifting by pi / 2 would round the angle."""
    x = first_input(node)
    if x.dtype != DType.DOUBLE or g.target.native_dtypes or not g.supports("Sin", x.dtype):
        return None
    half = g.Sin(g.Mul(x, 0.5))
    return g.Sub(1.0, g.Mul(half, g.Add(half, half)))


def _dtypes_of(schema: Schema, node: ir.Node) -> dict[str, DType]:
    """The dtype that each type variable has. Those of sequences and optionals have no say."""
    dtypes = {}
    for values, variable in (
        (inputs_of(node), schema.input_variable),
        (outputs_of(node), schema.output_variable),
    ):
        for index, value in enumerate(values):
            if value is not None:
                if value.typed.container:
                    return {}
                dtypes[variable(index)] = value.typed.dtype
    return dtypes


@functools.cache
def _plan(
    schema: Schema, given: tuple[tuple[str, DType], ...], target: Target, failing: frozenset[DType]
) -> _Plan | None:
    """The nearest dtypes that the operator accepts: exact ones if there are any."""
    op_type = schema.definition.name
    choices = [
        [c for c in _compute_dtypes(op_type, dtype) if c[0] in schema.allowed[name]] for name, dtype in given
    ]
    for choice in sorted(
        itertools.product(*choices), key=lambda choice: sum(not exact for _, exact in choice)
    ):
        dtypes = {name: dtype for (name, _), (dtype, _) in zip(given, choice)}
        if target.native_dtypes or (failing.isdisjoint(dtypes.values()) and target.runs(schema, dtypes)):
            lost = [(old, new) for (_, old), (new, exact) in zip(given, choice) if not exact]
            return _Plan(
                dtypes, f"{_names(lost[0][0])} {op_type} runs in {_names(lost[0][1])}" if lost else ""
            )
    return None


def _compute_dtypes(op_type: str, dtype: DType) -> list[tuple[DType, bool]]:
    """The dtypes that could be computed in, best first, and whether each is exact."""
    if dtype.is_floating_point() and dtype.bitwidth >= 16:
        return [(other, holds_exactly(other, dtype)) for other in dict.fromkeys((dtype, *_FLOATS))]
    if "Quantize" in op_type or op_type.startswith(("Dequantize", "QLinear")):
        return [(dtype, True)]  # the dtype sets the range
    exact = [other for other in (dtype, *_INTEGERS) if holds_exactly(other, dtype)]
    if dtype == DType.UINT64 and (op_type in _SIGN_BLIND or op_type in _ORDERING):
        exact.append(DType.INT64)
    floats = [DType.DOUBLE] if op_type in _ACCUMULATING else _FLOATS
    exact += [other for other in floats if holds_exactly(other, dtype)]
    return [(other, other in exact) for other in dict.fromkeys((*exact, *reversed(_FLOATS)))]


def _names(*dtypes: DType) -> str:
    return " and ".join(map(name_of_dtype, dict.fromkeys(dtypes)))


class _Legalizer:
    """Replaces nodes, in graph order, with as few casts as it can."""

    def __init__(self, g: Builder) -> None:
        self._g = g
        self._casts: dict[tuple[Value, DType, ir.Graph], Value] = {}
        # For a result that was cast back: what it was before, and whether the cast changed nothing.
        self._before_cast: dict[Value, tuple[Value, bool]] = {}

    def legalize(self, node: ir.Node, schema: Schema, plan: _Plan) -> None:
        """Replaces the node by one that computes in the plan's dtypes, between casts."""
        g = self._g
        with emitting_before(g, node):
            inputs = [
                value and self._operand(node, value, plan.dtypes[schema.input_variable(index)])
                for index, value in enumerate(inputs_of(node))
            ]
            olds = outputs_of(node)
            types = [
                replace(v.typed, dtype=plan.dtypes[schema.output_variable(i)]) for i, v in enumerate(olds)
            ]
            results = g.op(node.op_type, *inputs, outputs=types, **_attributes(schema, node, types[0].dtype))
            replace_node(
                g, node, [self._cast_back(node, *pair) for pair in zip(results, olds)], "widen_dtypes"
            )

    def _operand(self, node: ir.Node, value: Value, dtype: DType) -> Value:
        g = self._g
        if value.dtype == dtype:
            return value
        if _is_shifted(node, value.dtype, dtype):
            return g.Add(g.cast(value, dtype), _TOP_BIT)
        if value.literal is not None and value.literal.size <= _MOST_ELEMENTS_STORED_WIDE:
            return g.constant(value.literal, dtype)
        wide, unchanged = self._before_cast.get(value, (value, False))
        if wide.dtype == dtype and (unchanged or _tolerates_precision(node, value)):
            return wide
        key = value, dtype, g.graph
        if key not in self._casts:
            self._casts[key] = g.cast(value, dtype)
        return self._casts[key]

    def _cast_back(self, node: ir.Node, wide: Value, old: Value) -> Value:
        g = self._g
        if _is_shifted(node, old.dtype, wide.dtype):
            return g.cast(g.Add(wide, _TOP_BIT), old.dtype)
        selects = node.op_type in _MOVING or node.op_type in _ORDERING
        # Only a cast between integers wraps around.
        wraps = wide.dtype in _FLOATS and old.dtype.is_integer() and old.dtype.bitwidth < 64 and not selects
        result = g.cast(g.cast(wide, DType.INT64) if wraps else wide, old.dtype)
        unchanged = holds_exactly(old.dtype, wide.dtype) or (selects and not old.dtype.is_floating_point())
        self._before_cast[result] = wide, unchanged
        return result


def _is_shifted(node: ir.Node, dtype: DType, compute_dtype: DType) -> bool:
    """Whether uint64 is ordered as int64 here, which is exact once its top bit is flipped."""
    return (dtype, compute_dtype) == (DType.UINT64, DType.INT64) and node.op_type in _ORDERING


def _tolerates_precision(node: ir.Node, value: Value) -> bool:
    """Whether the node may read a float as it was before rounding. Comparisons and ranks may not."""
    smooth = node.op_type not in _STEPPED and all(result.dtype == value.dtype for result in outputs_of(node))
    return smooth and value.dtype.is_floating_point()


def _attributes(schema: Schema, node: ir.Node, dtype: DType) -> dict[str, object]:
    """The node's attributes, with those that set the result's dtype changed."""
    attributes = attributes_of(node)
    if "dtype" in schema.attribute_types:
        attributes["dtype"] = dtype
    if attributes.get("output_dtype"):
        attributes["output_dtype"] = dtype
    if node.op_type == "ConstantOfShape" and "value" in attributes:
        attributes["value"] = attributes["value"].numpy().astype(dtype.numpy())
    return attributes
