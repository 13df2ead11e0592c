"""Weight-only quantization: int4 or int8 in blocks, with float activations."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from fx2onnx.builder import Builder, Value, inputs_of, outputs_of
from fx2onnx.builder.metadata import MetaKey
from fx2onnx.core.arrays import contiguous
from fx2onnx.core.dtypes import onnx_dtype
from fx2onnx.core.errors import InputError
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.passes.quantization.block_operators import (
    CONTRIB,
    BlockMatrix,
    ContribMatrix,
    StandardMatrix,
    StoredMatrix,
    TransposedMatrix,
)
from fx2onnx.passes.quantization.layers import Layer
from fx2onnx.passes.quantization.rounding import Inputs, Moments, round_matrix
from fx2onnx.passes.quantization.scheme import Calibrator, Format, Scheme
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.passes.rewriter.driver import Replacement, emit_like
from fx2onnx.passes.rewriter.matching import first_input, operand, result_of
from fx2onnx.passes.simplify.quantized_weights import BLOCKS_SINCE

# On a weight. Both are made while all the nodes that read it are still in the graph.
_MATRICES = MetaKey[dict[str, BlockMatrix]]("block_matrices")  # by format
_OUTPUT_AXIS = MetaKey[int | None]("output_axis")
_MOST_CALLS_AT_8_BITS = 12  # there is little error to make up for, and calls take most of the time


class WeightOnly(Scheme):
    """Rounds each weight as a matrix [outputs, inputs], in blocks along its inputs."""

    def __init__(self, settings: Quantization) -> None:
        super().__init__(settings)
        self.spare = 0.2 if settings.precision == "int4" else 0.0
        self._block = 0
        self._stored: dict[tuple[Layer, str], StoredMatrix] = {}

    @property
    def description(self) -> str:
        blocks = f"in blocks of {self._block}" if self._block else "by channel"
        return f"{self.settings.precision} weights {blocks}"

    def fit(self, g: Builder, layers: Sequence[Layer], calibrator: Calibrator) -> dict[Layer, list[Format]]:
        settings, forms = self.settings, g.target.quantized
        if g.opset >= BLOCKS_SINCE or CONTRIB in g.target.domains:
            if (4 if settings.precision == "int4" else 8) in forms.bits_in_blocks:
                usual = 64 if calibrator.has_data or settings.precision == "int8" else 32
                self._block = settings.block_size or max(usual, min(forms.block_sizes))
        elif settings.precision == "int4" or settings.block_size:
            raise InputError(
                f"Weights in blocks need opset {BLOCKS_SINCE}, not {g.opset}. Use that, or int8."
            )
        most_calls = _MOST_CALLS_AT_8_BITS if settings.precision == "int8" else None
        observed = [layer for layer in layers if calibrator.has_data and _compensated_nodes(layer)]
        formats = {
            layer: self._round(g, layer, inputs, calibrator)
            for layer, inputs in _with_inputs(observed, calibrator, most_calls)
        }
        for layer in calibrator.track(
            [layer for layer in layers if layer not in formats], "Rounding weights"
        ):
            formats[layer] = self._round(g, layer, None, calibrator)
        return formats

    def emit(self, g: Builder, layer: Layer, node: ir.Node, name: str) -> Replacement:
        weight = layer.weight
        assert weight is not None
        matrices = _MATRICES.setdefault(weight, {})
        if name not in matrices:
            matrices[name] = _form_of(g, layer)(g, self._stored[layer, name], layer.weight_name, weight.dtype)
        matrix, axis = matrices[name], _output_axis(layer)
        if _is_lookup(layer, node):
            return g.reshape(matrix.rows_at(inputs_of(node)[1]), result_of(node).dims)
        if _is_product(layer, node):
            return _product(g, node, matrix)
        assert isinstance(matrix, StandardMatrix)
        floats = g.transpose(matrix.whole()) if axis == 1 else matrix.shaped(weight.dims)
        operands, (index, is_transposed) = list(inputs_of(node)), layer.operand_in(node)
        operands[index] = g.transpose(floats) if is_transposed else floats
        return emit_like(g, node, *operands, outputs=[value.typed for value in outputs_of(node)])

    def _round(self, g: Builder, layer: Layer, inputs: Inputs | None, calibrator: Calibrator) -> list[Format]:
        assert layer.weight is not None
        matrix, form = _matrix_of(layer), _form_of(g, layer)
        if not all(map(math.isfinite, matrix.aminmax())):
            return []
        rows, columns = matrix.shape
        block, forms = self._block_for(g, layer, form, columns), g.target.quantized
        formats: list[Format] = []
        for bits in (4, 8) if block and self._may_have_four_bits(layer, form) else (8,):
            is_by_channel = not block or bits not in forms.bits_in_blocks
            length = columns if is_by_channel else block
            rounded = round_matrix(
                matrix, bits, length, inputs, compensates=not formats, is_symmetric=forms.is_symmetric
            )
            codes, scales, zeros = map(calibrator.store, (rounded.codes, rounded.scales, rounded.zeros))
            stored = StoredMatrix(
                *(rows, columns, bits, length, onnx_dtype(rounded.scales.dtype)),
                *(codes, scales, zeros, is_by_channel, forms.is_symmetric),
            )
            self._stored[layer, f"int{bits}"] = stored
            formats.append(Format(f"int{bits}", form.bytes_of(stored, layer.weight.dtype), rounded.error))
        return [option for option in formats if option.bytes < layer.float_bytes]

    def _block_for(self, g: Builder, layer: Layer, form: type[BlockMatrix], columns: int) -> int:
        """The length of the layer's blocks, or 0 if it can have none."""
        forms = g.target.quantized
        if form is not ContribMatrix and g.opset < BLOCKS_SINCE:
            return 0
        if not forms.has_blocks_in_convolutions and _output_axis(layer) is None:
            return 0
        if forms.has_short_blocks:  # a narrow matrix would be mostly padding
            return min(self._block, max(16, 1 << (columns - 1).bit_length()))
        return max((n for n in forms.block_sizes if n <= self._block and not columns % n), default=0)

    def _may_have_four_bits(self, layer: Layer, form: type[BlockMatrix]) -> bool:
        if self.settings.precision != "int4":
            return False
        lookups = sum(_is_lookup(layer, node) for node in layer.nodes)
        # A tied table makes errors at both ends of the model, so only a budget of size gets it so narrow.
        is_tied = 0 < lookups < len(layer.nodes)
        return not lookups or (form is ContribMatrix and (not is_tied or self.settings.max_size is not None))


# A weight as a matrix


def _output_axis(layer: Layer) -> int | None:
    """The weight's axis that becomes the matrix's rows, if it has two axes and is looked up or multiplied."""
    assert layer.weight is not None
    if _OUTPUT_AXIS not in layer.weight.meta:
        axes = [0 if _is_lookup(layer, node) else layer.output_axis_in(node) for node in layer.nodes]
        _OUTPUT_AXIS.set(layer.weight, min((axis for axis in axes if axis is not None), default=None))
    return _OUTPUT_AXIS.of(layer.weight)


def _is_lookup(layer: Layer, node: ir.Node) -> bool:
    return node.op_type == "Gather" and attribute(node, "axis", 0) == 0 and not layer.operand_in(node)[1]


def _is_product(layer: Layer, node: ir.Node) -> bool:
    axis = layer.output_axis_in(node)
    return axis is not None and axis == _output_axis(layer)


def _form_of(g: Builder, layer: Layer) -> type[BlockMatrix]:
    has_kernels = all(_is_lookup(layer, node) or _is_product(layer, node) for node in layer.nodes)
    if has_kernels and CONTRIB in g.target.domains:
        return ContribMatrix
    is_one_product = len(layer.nodes) == 1 and _is_product(layer, layer.nodes[0])
    is_plain = is_one_product and g.graph is g.model.graph and g.opset >= BLOCKS_SINCE
    return TransposedMatrix if is_plain else StandardMatrix


def _matrix_of(layer: Layer) -> Tensor:
    weight, axis = layer.read_weight(), _output_axis(layer)
    if axis == 1:
        matrix = weight.T
    elif axis == 0 or layer.nodes[0].op_type.startswith("Conv"):
        matrix = weight.reshape(len(weight), -1)
    else:
        matrix = weight.reshape(-1, weight.shape[-1])
    return torch.from_numpy(np.require(contiguous(matrix), requirements="W"))


def _product(g: Builder, node: ir.Node, matrix: BlockMatrix) -> Value:
    """A MatMul or Gemm, with the matrix for its weight."""
    x, bias = first_input(node), operand(node, 2)
    alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    y = matrix.product(g.transpose(x) if attribute(node, "transA") else x)
    y = y if alpha == 1 else y * alpha
    return y if bias is None else matrix.biased(y, bias if beta == 1 else bias * beta)


# The second moments of a layer's inputs


def _compensated_nodes(layer: Layer) -> list[ir.Node]:
    """The nodes that multiply vectors from their first operand by the whole matrix."""
    if all(node.op_type == "Conv" for node in layer.nodes):
        return [
            node
            for node in layer.nodes
            if attribute(node, "group", 1) == 1 and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
        ]
    return [node for node in layer.nodes if _is_product(layer, node)]


def _with_inputs(
    layers: Sequence[Layer], calibrator: Calibrator, most_calls: int | None
) -> Iterator[tuple[Layer, Inputs | None]]:
    """Each layer as soon as all its inputs have been seen, so that few moments are held at once."""
    readers: defaultdict[Value, list[tuple[Layer, ir.Node]]] = defaultdict(list)
    unseen = {layer: set(_compensated_nodes(layer)) for layer in layers}
    for layer in layers:
        for node in _compensated_nodes(layer):
            readers[first_input(node)].append((layer, node))
    sums: dict[Layer, Moments] = {}
    for value, tensors in calibrator.activations(
        list(readers), "Calibrating and rounding weights", most_calls
    ):
        # Layers that read one value alike, as queries, keys and values do, share the work.
        moments: dict[object, Moments] = {}
        prepared: dict[object, Inputs | None] = {}
        for layer, node in readers[value]:
            view = node if node.op_type == "Conv" else bool(attribute(node, "transA"))
            if view not in moments:
                moments[view] = Moments.of(_vectors(node, x) for x in tensors if x.numel())
            is_alone = layer not in sums
            sums[layer] = moments[view] if is_alone else sums[layer].joined(moments[view])
            unseen[layer].remove(node)
            if not unseen[layer]:
                key, summed = view if is_alone else layer, sums.pop(layer)
                if key not in prepared:
                    prepared[key] = Inputs(summed) if 0 < summed.total.abs().sum() < math.inf else None
                yield layer, prepared[key]


def _vectors(node: ir.Node, x: Tensor) -> Tensor:
    """The vectors that the node multiplies by its matrix, as rows."""
    x = x.float()
    if node.op_type != "Conv":
        return x.T if attribute(node, "transA") else x.reshape(-1, x.shape[-1])
    kernel = inputs_of(node)[1].dims[2:]
    rank = len(kernel)
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * rank)
    x = nn.functional.pad(x, [pads[axis + end] for axis in reversed(range(rank)) for end in (0, rank)])
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations), 2):
        x = x.unfold(axis, (int(size) - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(1, 1 + rank).flatten(1 + rank).flatten(0, rank)
