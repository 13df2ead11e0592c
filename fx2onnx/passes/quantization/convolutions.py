"""Static int8 for convolutions, and for the sums, pools and concatenations between them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from fx2onnx.builder import Builder, DType, Value, inputs_of
from fx2onnx.core.onnx_graph import attribute, nodes_of
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.quantization import qdq
from fx2onnx.passes.quantization.grids import Grid, choose_grids, symmetric_grids
from fx2onnx.passes.quantization.integer_weights import (
    INTEGERS,
    LARGEST_BIAS,
    MOST_TERMS,
    IntegerWeight,
    finest_steps,
    neighbouring_taps,
    relative_errors,
    round_levels,
    work_of,
)
from fx2onnx.passes.quantization.layers import KEY, Layer
from fx2onnx.passes.quantization.regions import activated, activation_after, linked_inputs, linking_nodes
from fx2onnx.passes.quantization.scheme import Calibrator
from fx2onnx.passes.quantization.statistics import Channels, Statistics, merged
from fx2onnx.passes.rewriter.driver import emit_like, emitting_before, replace_node
from fx2onnx.passes.rewriter.matching import first_input, operand, result_of

# With fewer, as in an image, integer kernels are no faster, and rounding the input costs much.
_FEWEST_CHANNELS = 4


@dataclass(frozen=True)
class _Call:
    """What one node of a layer has of its own."""

    source: Grid | None  # None if the layer has no integer kernel
    result: Grid | None  # None too if the runtime chooses where results are rounded
    bias: Tensor  # corrected for the mean error of the weights


class Convolutions:
    """Fits and emits the convolutions of one export."""

    def __init__(self) -> None:
        self.weights: dict[Layer, IntegerWeight] = {}
        self._calls: dict[Layer, list[_Call]] = {}
        self._links: dict[
            int, list[Grid]
        ] = {}  # by the `KEY` of a link's result: its inputs' grids, and its own

    @staticmethod
    def takes(layer: Layer) -> bool:
        """Whether the layer is a float32 convolution whose parameters are all constants."""
        return len({attribute(node, "group", 1) for node in layer.nodes}) == 1 and all(
            node.op_type == "Conv"
            and first_input(node).dtype == DType.FLOAT
            and is_static(first_input(node).dims[1], result_of(node).dims[1])
            and all(x.const_value is not None for x in inputs_of(node)[1:])
            and math.prod(inputs_of(node)[1].dims[1:]) <= MOST_TERMS
            for node in layer.nodes
        )

    @staticmethod
    def wanted(g: Builder, layers: Sequence[Layer]) -> dict[Channels, bool]:
        """The values whose statistics `fit` needs, and whether with their products."""
        convolutions = _nodes_of([layer for layer in layers if _may_have_kernel(layer)])
        wanted = dict.fromkeys(_values_of(convolutions, linking_nodes(g.model.graph, convolutions)), False)
        for node in _nodes_of(layers):
            wanted[first_input(node)] = wanted.get(first_input(node)) or attribute(node, "group", 1) == 1
        return {Channels(value, 1): has_products for value, has_products in wanted.items()}

    def fit(
        self,
        g: Builder,
        layers: Sequence[Layer],
        statistics: Mapping[Channels, Statistics],
        calibrator: Calibrator,
    ) -> None:
        """Chooses grids and rounds weights. A layer that the calls say nothing of gets no integer kernel."""
        seen = {channels.value: found for channels, found in statistics.items() if channels.axis == 1}
        integers = [x for x in layers if _may_have_kernel(x) and seen.keys() >= {*_values_of(x.nodes, [])}]
        convolutions = _nodes_of(integers)
        if is_symmetric := g.target.quantized.is_symmetric:
            grids = symmetric_grids(map(first_input, convolutions), seen)
        else:
            links = linking_nodes(g.model.graph, convolutions)
            links = [node for node in links if seen.keys() >= {*_values_of([], [node])}]
            used = {value: seen[value] for value in _values_of(convolutions, links)}
            grids = choose_grids([layer.nodes for layer in integers], links, used)
            self._links = {
                KEY.of(result_of(node)): [grids[x] for x in _values_of([], [node])] for node in links
            }
        for layer in calibrator.track(layers, "Rounding convolutions"):
            own = grids if layer.nodes[0] in convolutions else {}
            self._round(layer, own, {} if is_symmetric else own, seen, calibrator)

    def has_kernel(self, layer: Layer) -> bool:
        """Whether the layer can be computed in integers."""
        return self._calls[layer][0].source is not None

    def emit(self, g: Builder, layer: Layer, node: ir.Node, name: str) -> Value:
        """The node in the format of this name, from floats to floats."""
        x, weight = inputs_of(node)[:2]
        rounded, call = self.weights[layer], self._calls[layer][layer.nodes.index(node)]
        codes = qdq.stored_codes(g, weight, f"{layer.weight_name}.codes", rounded.codes, weight.dims)
        if name != INTEGERS:
            floats = qdq.as_floats(g, codes, rounded.steps, 0)
            if call.source is not None and (call.source.factors != 1).any():
                groups = attribute(node, "group", 1)
                inverse = (1 / _by_weight(call.source.factors, groups, len(rounded.steps))).T
                floats = floats * g.constant(
                    inverse.reshape(*inverse.shape, *[1] * (weight.rank - 2)).numpy()
                )
            return emit_like(g, node, x, floats, g.constant(call.bias.numpy()))
        assert call.source is not None
        if call.result is None:
            floats = qdq.by_channel(g, codes, rounded.steps, 0)
            return emit_like(g, node, qdq.enter(g, x, call.source), floats, g.constant(call.bias.numpy()))
        steps = rounded.steps / call.result.factors
        bias = (call.bias.double() / (rounded.steps.double() * call.source.step)).round().int()
        parameters = (
            qdq.by_channel(g, codes, steps, 0),
            qdq.by_channel(g, g.constant(bias.numpy()), steps * call.source.step, 0),
        )
        return qdq.leave(g, emit_like(g, node, qdq.enter(g, x, call.source), *parameters), call.result)

    def apply(self, g: Builder, formats: Mapping[Layer, str]) -> None:
        """Rewrites these layers, and what links those with integer kernels."""
        layers = {node: layer for layer in formats for node in layer.nodes}
        integers = _nodes_of([layer for layer, name in formats.items() if name == INTEGERS])
        linking = linking_nodes(g.model.graph, integers)
        links = {
            node: self._links[key] for node in linking if (key := KEY.of(result_of(node))) in self._links
        }
        is_symmetric = g.target.quantized.is_symmetric
        for node in [node for node in nodes_of(g.model.graph) if node in layers or node in links]:
            name = formats[layers[node]] if node in layers else INTEGERS
            activation = activation_after(node) if name == INTEGERS and not is_symmetric else None
            with emitting_before(g, node):
                result = (
                    self.emit(g, layers[node], node, name) if node in layers else _link(g, node, links[node])
                )
                replace_node(g, node, result, "quantize_int8")
            if activation is not None:
                with emitting_before(g, activation):
                    replace_node(g, activation, result, "quantize_int8")
        for node in (node for node in linking if is_symmetric and node.op_type == "Add"):
            # A residual sum joins the integer kernel before it only if its other operand is rounded.
            with emitting_before(g, node):
                operands = [qdq.rounded_already(g, x) for x in inputs_of(node)]
                replace_node(g, node, emit_like(g, node, *operands), "quantize_int8")

    def _round(
        self,
        layer: Layer,
        grids: Mapping[Value, Grid],
        results: Mapping[Value, Grid],
        seen: Mapping[Value, Statistics],
        calibrator: Calibrator,
    ) -> None:
        first, original = layer.nodes[0], torch.tensor(layer.read_weight())
        outputs, _, *kernel = original.shape
        groups, biases = attribute(first, "group", 1), [_bias_of(node, outputs) for node in layer.nodes]
        if not all(x.isfinite().all() for x in (original, *biases)):
            return
        sources = [grids.get(first_input(node)) for node in layer.nodes]
        factors = sources[0].factors if sources[0] else torch.ones(original.shape[1] * groups)
        weight = original.flatten(2).permute(2, 1, 0).contiguous() * _by_weight(factors, groups, outputs)
        # A depthwise kernel widens its operands, and so cannot saturate.
        is_paired = sources[0] is not None and not (groups == outputs and original.shape[1] == 1)
        steps = finest_steps(weight, is_paired=is_paired)
        for source, bias in zip(sources, biases):
            steps = steps.maximum(2 * bias.abs() / (source.step * LARGEST_BIAS)) if source else steps

        inputs, taps, energy, noise = None, None, torch.ones_like(factors), torch.zeros_like(factors)
        found = [seen.get(first_input(node)) for node in layer.nodes]
        if any(found):
            source_seen = merged([part for part in found if part])
            energy = source_seen.energy / factors.square()
            noise = source_seen.activity * (sources[0].step ** 2 / 12 if sources[0] else 0)
            inputs = source_seen.inputs(factors) if groups == 1 else None
            # Neighbours are alike in all but noise, so a grouped convolution's are taken to be.
            correlation = source_seen.correlation if groups == 1 else 0.5
            taps = neighbouring_taps(kernel, attribute(first, "dilations", [1] * len(kernel)), correlation)
        codes = round_levels(weight / steps, inputs, taps, is_paired=is_paired)

        lost, calls, work = (weight - codes * steps).sum(0), [], 0.0
        for node, source, bias, own in zip(layer.nodes, sources, biases, found):
            shift = 0 if own is None else (lost * _by_weight(own.mean / factors, groups, outputs)).sum(0)
            calls.append(_Call(source, results.get(activated(node)), bias + shift))
            if source and own:
                positions = seen[activated(node)].elements
                work += work_of(
                    positions * original.numel(), positions * outputs + own.elements * len(factors)
                )
        noise, energy = (_by_weight(x, groups, outputs) for x in (noise, energy))
        of_weight, of_source = relative_errors(weight, steps, noise, energy, inputs, taps)
        of_result = _noise_share(results[activated(first)], seen[activated(first)]) if results else 0.0
        stored = calibrator.store(codes.permute(2, 1, 0).reshape(original.shape))
        self.weights[layer] = IntegerWeight(stored, steps, of_weight, of_source + of_result, work)
        self._calls[layer] = calls


def _link(g: Builder, node: ir.Node, grids: Sequence[Grid]) -> Value:
    *sources, result = grids
    entered = [qdq.enter(g, x, grid) for x, grid in zip(inputs_of(node), sources)]
    return qdq.leave(g, emit_like(g, node, *entered, *inputs_of(node)[len(entered) :]), result)


def _may_have_kernel(layer: Layer) -> bool:
    return int(first_input(layer.nodes[0]).dims[1]) >= _FEWEST_CHANNELS


def _nodes_of(layers: Sequence[Layer]) -> dict[ir.Node, None]:
    return {node: None for layer in layers for node in layer.nodes}


def _values_of(convolutions: Collection[ir.Node], links: Collection[ir.Node]) -> list[Value]:
    """What the nodes read and give in integers."""
    values = [x for node in convolutions for x in (first_input(node), activated(node))]
    return values + [x for node in links for x in (*linked_inputs(node), activated(node))]


def _by_weight(vector: Tensor, groups: int, outputs: int) -> Tensor:
    """A number for each input channel, laid out to broadcast against [inputs of a group, outputs]."""
    return (
        vector[:, None] if groups == 1 else vector.view(groups, -1).T.repeat_interleave(outputs // groups, 1)
    )


def _bias_of(node: ir.Node, outputs: int) -> Tensor:
    bias = operand(node, 2)
    return (
        torch.zeros(outputs)
        if bias is None or bias.const_value is None
        else torch.tensor(bias.const_value.numpy())
    )


def _noise_share(grid: Grid, seen: Statistics) -> float:
    return float((seen.activity * (grid.step * grid.factors).square()).sum() / 12 / seen.energy.sum())
