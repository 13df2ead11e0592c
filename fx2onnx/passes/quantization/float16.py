"""float16 for the layers whose values fit it, with float32 inputs and outputs.

As under `torch.autocast`, layers compute in float16, and other operators do if all their inputs are float16
already. Sums over an axis, exponentials, positions and masks thus stay float32.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from torch import Tensor

from fx2onnx.builder import Builder, DType, Value, inputs_of, outputs_of
from fx2onnx.builder.metadata import WEIGHT_NAME, MetaKey
from fx2onnx.core.onnx_graph import attribute, nodes_of
from fx2onnx.passes.quantization.layers import KEY, Layer, find_layers
from fx2onnx.passes.quantization.scheme import Calibrator, Format, Scheme
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.passes.rewriter.driver import emit_like, emitting_before, replace_node
from fx2onnx.passes.rewriter.matching import first_input, is_rewritable, produced_by, result_of
from fx2onnx.passes.simplify.constant_folding import lazy_weight

_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_HEADROOM = 4  # for calls with larger values than calibration had
_ROUNDING_ERROR = 2.0**-11 / math.sqrt(3)
_MASK, _MASKED = 3, -_LARGEST / _HEADROOM  # Attention's operand, and the lowest finite number in it

# Operators that may follow their inputs into float16. The results of the first are no larger than those.
_BOUNDED = frozenset(
    (
        *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice"),
        *("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where", "AveragePool", "GlobalAveragePool"),
        *("GlobalMaxPool", "MaxPool", "Resize", "Abs", "Clip", "Erf", "Gelu", "HardSigmoid", "HardSwish"),
        *("Neg", "Relu", "Sigmoid", "Softmax", "Tanh"),
    )
)
_GROWING = frozenset(
    (
        *("Add", "Sub", "Mul", "Div", "LeakyRelu", "PRelu", "BatchNormalization", "GroupNormalization"),
        *("LayerNormalization", "RMSNormalization"),
    )
)
# On a float32 value: itself in float16, and the graph that this can be read in, or None for all.
_HALVES = MetaKey[dict[ir.Graph | None, Value]]("halves")


class Float16(Scheme):
    """Keeps in float32 each node that reads or gives a value too large or too small for float16."""

    fits_on_all_calls = True

    def __init__(self, settings: Quantization) -> None:
        super().__init__(settings)
        self._followers: set[int] = set()  # by the `KEY` of their first result

    @property
    def description(self) -> str:
        return "float16"

    def layers(self, g: Builder) -> list[Layer]:
        weighted = [layer for layer in find_layers(g) if layer.weight and layer.weight.dtype == DType.FLOAT]
        weighted = [layer for layer in weighted if not any(map(_is_outer_product, layer.nodes))]
        taken = {node for layer in weighted for node in layer.nodes}
        products = [node for node in nodes_of(g.model.graph) if node not in taken and _is_product(node)]
        return [*weighted, *(Layer(KEY.of(result_of(node)), (node,)) for node in products)]

    def fit(self, g: Builder, layers: Sequence[Layer], calibrator: Calibrator) -> dict[Layer, list[Format]]:
        followers = [node for node in nodes_of(g.model.graph) if _may_follow(node)]
        measured = [x for layer in layers for node in layer.nodes for x in _measured_values(node)]
        measured += [result_of(node) for node in followers if node.op_type in _GROWING]
        activations = calibrator.activations([x for x in measured if _constant_of(x) is None], "Calibrating")
        peaks = {value: _peak(tensors) for value, tensors in activations}

        def fits(node: ir.Node) -> bool:
            values = _measured_values(node)
            constants, sizes = (
                filter(None, map(_constant_of, values)),
                [peaks[x] for x in values if x in peaks],
            )
            if node.op_type == "Attention":  # whose scores are not seen
                sizes.append(math.prod(peaks.get(x, 1.0) for x in inputs_of(node)[:2]))
            return all(_is_in_range(size * _HEADROOM) for size in sizes) and all(
                map(_constant_fits, constants)
            )

        self._followers = {KEY.of(result_of(node)) for node in followers if fits(node)}
        return {
            layer: [Format("float16", layer.float_bytes // 2, _ROUNDING_ERROR)]
            for layer in calibrator.track(layers, "Checking weights")
            if all(map(fits, layer.nodes))
        }

    def emit(self, g: Builder, layer: Layer, node: ir.Node, name: str) -> list[Value]:
        return _in_float16(g, node)

    def apply(self, g: Builder, formats: Mapping[Layer, str]) -> None:
        chosen = {node for layer in formats for node in layer.nodes}
        for node in nodes_of(g.model.graph):
            if node.graph is not None and (node in chosen or self._follows(node)):
                with emitting_before(g, node):
                    replace_node(g, node, _in_float16(g, node), "quantize_float16")

    def _follows(self, node: ir.Node) -> bool:
        if not node.outputs or KEY.get(result_of(node)) not in self._followers:
            return False
        operands = _float_operands(node)
        # A matrix that others read too may have to stay float32, and would then be stored twice.
        if any(x.is_weight and x.rank > 1 and x.use_count > 1 for x in operands):
            return False
        computed = [x for x in operands if x.const_value is None]
        return bool(computed) and all(None in (_HALVES.get(x) or {}) for x in computed)


def _is_product(node: ir.Node) -> bool:
    """Whether the node multiplies activations, and no weight."""
    if node.op_type not in ("MatMul", "Attention") or not is_rewritable(node):
        return False
    has_weight = any(_constant_of(x) for x in inputs_of(node)[:_MASK])
    return first_input(node).dtype == DType.FLOAT and not has_weight and not _is_outer_product(node)


def _is_outer_product(node: ir.Node) -> bool:
    """Whether the node sums nothing. That is how positions become angles, for which float16 is too coarse."""
    x = first_input(node)
    return node.op_type in ("MatMul", "Gemm") and x.dims[0 if attribute(node, "transA") else -1] == 1


def _may_follow(node: ir.Node) -> bool:
    if (node.op_type not in _BOUNDED and node.op_type not in _GROWING) or not is_rewritable(node):
        return False
    if node.op_type == "Div" and inputs_of(node)[1].const_value is None:  # a small divisor could become 0
        return False
    has_statistics = node.op_type.endswith("Normalization") and len(node.outputs) > 1
    return result_of(node).dtype == DType.FLOAT and not result_of(node).typed.container and not has_statistics


def _float_operands(node: ir.Node) -> list[Value]:
    """The operands that change their dtype with the node. Resize's scales, for one, do not."""
    return [x for index, x in enumerate(inputs_of(node)) if _is_narrowed(node, index, x)]


def _is_narrowed(node: ir.Node, index: int, x: Value | None) -> bool:
    return x is not None and x.dtype == DType.FLOAT and not (node.op_type == "Resize" and index)


def _measured_values(node: ir.Node) -> list[Value]:
    mask = node.inputs[_MASK : _MASK + 1] if node.op_type == "Attention" else ()
    return [
        x for x in (*_float_operands(node), *outputs_of(node)) if x.dtype == DType.FLOAT and x not in mask
    ]


def _constant_of(x: Value) -> Value | None:
    """The constant that the value is, or is the transpose of."""
    source = first_input(transpose) if (transpose := produced_by(x, "Transpose")) else x
    return None if source.const_value is None else source


def _peak(tensors: Iterable[Tensor]) -> float:
    """The largest magnitude. Infinity counts, and NaN does not, since float16 has it too."""
    ends = (abs(float(end)) for x in tensors if x.numel() for end in x.nan_to_num(0.0).aminmax())
    return max(ends, default=0.0)


def _is_in_range(peak: float) -> bool:
    return peak == 0 or _SMALLEST * _HEADROOM <= peak <= _LARGEST


def _constant_fits(x: Value) -> bool:
    assert x.const_value is not None
    array = x.const_value.numpy()
    finite = array if np.isfinite(array).all() else array[np.isfinite(array)]
    peak = max(float(finite.max(initial=0)), -float(finite.min(initial=0)))
    # A tiny bias is lost beside what it is added to. A tiny literal may be there to keep a result from 0.
    return peak <= _LARGEST if x.is_weight and x.rank == 1 else _is_in_range(peak)


def _in_float16(g: Builder, node: ir.Node) -> list[Value]:
    """The node's results, computed in float16 between casts. Casts from one such node to the next cancel."""
    operands = list(inputs_of(node))
    for index, x in enumerate(operands):
        if _is_narrowed(node, index, x):
            operands[index] = _half(g, x, is_mask=node.op_type == "Attention" and index == _MASK)
    olds = outputs_of(node)
    types = [replace(y.typed, dtype=DType.FLOAT16) if y.dtype == DType.FLOAT else y.typed for y in olds]
    results = []
    for old, half in zip(olds, emit_like(g, node, *operands, outputs=types)):
        results.append(result := g.cast(half, old.dtype))
        _HALVES.set(result, {None: half})
    return results


def _half(g: Builder, x: Value, *, is_mask: bool = False) -> Value:
    known = _HALVES.setdefault(x, {})
    if half := known.get(None) or known.get(g.graph):
        return half
    transpose = produced_by(x, "Transpose")
    if is_mask:  # a row of float32's lowest number must not become one of infinities
        half = g.cast(g.Where(g.IsInf(x), x, g.Max(x, _MASKED)), DType.FLOAT16)
    elif transpose is not None and _constant_of(x):
        half = emit_like(
            g, transpose, _half(g, first_input(transpose)), outputs=replace(x.typed, dtype=DType.FLOAT16)
        )
    elif (tensor := x.const_value) is None:
        half = g.cast(x, DType.FLOAT16)
    elif x.is_weight:
        typed = replace(x.typed, dtype=DType.FLOAT16)
        half = lazy_weight(g, lambda: tensor.numpy().astype(np.float16), typed, WEIGHT_NAME.of(x))
    else:
        half = g.constant(tensor.numpy(), DType.FLOAT16)
    known[None if half.const_value is not None else g.graph] = half
    return half
