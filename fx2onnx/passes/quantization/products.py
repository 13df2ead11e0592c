"""int8 for matrix products, whose inputs are rounded by a range from each call or from calibration.

A few channels of a transformer's activations are far larger than the rest, and would take all the levels.
So each channel is divided by a factor that its weights take on (SmoothQuant, Xiao et al. 2022).
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.builder.metadata import MetaKey
from fx2onnx.core.onnx_graph import attribute, nodes_of
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.quantization import qdq
from fx2onnx.passes.quantization.grids import LEVELS, Grid, best_grid
from fx2onnx.passes.quantization.integer_weights import (
    INTEGERS,
    MOST_TERMS,
    IntegerWeight,
    finest_steps,
    relative_errors,
    round_levels,
    work_of,
)
from fx2onnx.passes.quantization.layers import Layer
from fx2onnx.passes.quantization.scheme import Calibrator
from fx2onnx.passes.quantization.statistics import Channels, Statistics, merged
from fx2onnx.passes.rewriter.driver import emitting_before, replace_node
from fx2onnx.passes.rewriter.matching import first_input, operand, result_of

_PLAIN_GEMM = {"transA": 0, "alpha": 1.0, "beta": 1.0}
_LEAST_PEAK = 2.0**-60
_STRENGTHS = (0.5, 0.65, 0.8, 1.0)
_LEAST_GAIN = 1.2  # of squared error, for which the factors are worth a Mul
_LEAST_GAIN_BY_ROW = 4  # likewise, for which a range for each row is worth four more operators
_LEFT_BY_FEEDBACK = 0.3  # about the share of the weights' squared error that compensation leaves
# On a float value: what `_rounded` made of it, for the layers of a grid in a graph.
_ROUNDED = MetaKey[dict[tuple[Grid, ir.Graph], tuple[Value, ...]]]("rounded")


class Products:
    """Fits and emits the matrix products of one export."""

    def __init__(self, *, is_static: bool) -> None:
        self.weights: dict[Layer, IntegerWeight] = {}
        self._is_static = is_static
        self._grids: dict[Layer, Grid] = {}  # of a dynamic layer's, only the factors count
        self._unobserved: set[Layer] = set()
        self._by_row: set[Grid] = set()

    @staticmethod
    def takes(layer: Layer) -> bool:
        """Whether the layer only multiplies float32 rows by its matrix, and always along the same axis."""
        return {layer.output_axis_in(node) for node in layer.nodes} in ({0}, {1}) and all(
            (x := first_input(node)).dtype == DType.FLOAT
            and [attribute(node, name, x) for name, x in _PLAIN_GEMM.items()] == [*_PLAIN_GEMM.values()]
            and is_static(x.dims[-1])
            and int(x.dims[-1]) <= MOST_TERMS
            for node in layer.nodes
        )

    @staticmethod
    def wanted(g: Builder, layers: Sequence[Layer]) -> dict[Channels, bool]:
        """The values whose statistics `fit` needs, and whether with their products."""
        return {channels: True for layer in layers for channels in _sources_of(layer)}

    def fit(
        self,
        g: Builder,
        layers: Sequence[Layer],
        statistics: Mapping[Channels, Statistics],
        calibrator: Calibrator,
    ) -> None:
        """Chooses factors and rounds weights. Layers that read the same values round them once."""
        readers = defaultdict(list)
        for layer in layers:
            readers[_sources_of(layer)].append(layer)
        for sources in calibrator.track(list(readers), "Rounding matrices"):
            matrices = {layer: _matrix_of(layer) for layer in readers[sources]}
            matrices = {layer: matrix for layer, matrix in matrices.items() if matrix.isfinite().all()}
            found = [statistics[source] for source in sources if source in statistics]
            if matrices:
                self._round(g, matrices, merged(found) if found else None, calibrator)
            if len(found) < len(sources):
                self._unobserved.update(matrices)

    def has_kernel(self, layer: Layer) -> bool:
        """Whether the layer can be computed in integers."""
        return not (self._is_static and layer in self._unobserved)

    def emit(self, g: Builder, layer: Layer, node: ir.Node, name: str) -> Value:
        """The node in the format of this name, from floats to floats."""
        assert layer.weight is not None
        rounded, grid, typed = self.weights[layer], self._grids[layer], result_of(node).typed
        dims = len(grid.factors), len(rounded.steps)
        codes = qdq.stored_codes(g, layer.weight, f"{layer.weight_name}.codes", rounded.codes, dims)

        def with_floats(x: Value) -> Value:
            floats = qdq.as_floats(g, codes, rounded.steps, 1)
            return g.MatMul(x, qdq.scaled(g, floats, 1 / grid.factors, 0), outputs=typed)

        def static(x: Value) -> Value:
            return g.MatMul(
                qdq.enter(g, x, grid, -1), qdq.by_channel(g, codes, rounded.steps, 1), outputs=typed
            )

        def dynamic(x: Value) -> Value:
            levels, step, zero, *peaks = _rounded(g, x, grid, by_row=grid in self._by_row)
            sums = g.MatMulInteger(levels, codes, zero, outputs=Type(DType.INT32, typed.dims))
            product = g.cast(sums, DType.FLOAT) * (step * g.constant(rounded.steps.numpy()))
            return g.Mul(product, *peaks, outputs=typed) if peaks else product

        form = with_floats if name != INTEGERS else static if self._is_static else dynamic
        product, bias = form(first_input(node)), operand(node, 2)
        if bias is None:
            return product
        # ONNX Runtime would join an Add into a Gemm, which it computes in floats.
        return g.Sum(product, bias) if form is static else product + bias

    def apply(self, g: Builder, formats: Mapping[Layer, str]) -> None:
        """Rewrites these layers in the graph's order, so that the first reader of a value rounds it."""
        layers = {node: layer for layer in formats for node in layer.nodes}
        for node in filter(layers.__contains__, nodes_of(g.model.graph)):
            with emitting_before(g, node):
                replace_node(
                    g, node, self.emit(g, layers[node], node, formats[layers[node]]), "quantize_int8"
                )

    def _round(
        self, g: Builder, matrices: Mapping[Layer, Tensor], seen: Statistics | None, calibrator: Calibrator
    ) -> None:
        factors = torch.ones(next(iter(matrices.values())).shape[1])
        grid, inputs, energy, noise = Grid(0.0, 0, factors), None, factors, 0 * factors
        if seen is not None:
            factors = _smoothing(torch.cat(list(matrices.values()), 2), seen)
            grid = best_grid(seen, factors, is_symmetric=g.target.quantized.is_symmetric)
            inputs = seen.inputs(factors)
            energy, noise = seen.energy / factors.square(), seen.activity * grid.step**2 / 12
            if not self._is_static and (gain := _gain_by_row(seen, factors)) > _LEAST_GAIN_BY_ROW:
                self._by_row.add(grid)
                noise /= gain
        for layer, matrix in matrices.items():
            weight = matrix * factors[:, None]
            steps = finest_steps(weight)
            codes = calibrator.store(round_levels(weight / steps, inputs)[0])
            errors = relative_errors(weight, steps, noise[:, None], energy[:, None], inputs, None)
            work = work_of(matrix.numel(), 0) * (1 if seen is None else seen.elements)
            self.weights[layer], self._grids[layer] = IntegerWeight(codes, steps, *errors, work), grid


def _sources_of(layer: Layer) -> tuple[Channels, ...]:
    return tuple(Channels(first_input(node), -1) for node in layer.nodes)


def _matrix_of(layer: Layer) -> Tensor:
    """The weight as [1, inputs, outputs]."""
    matrix = torch.tensor(layer.read_weight())
    return (matrix if layer.output_axis_in(layer.nodes[0]) else matrix.T).contiguous()[None]


def _smoothing(weight: Tensor, seen: Statistics) -> Tensor:
    """The factors, of those tried, under which rounding the inputs and the weights costs least together."""
    squares = weight[0].square().sum(1)
    lows, highs = (peaks[0] for peaks in seen.expected_peaks())

    def cost(factors: Tensor) -> float:
        step = ((lows / factors).max() + (highs / factors).max()) / LEVELS
        of_inputs = step.square() * (squares * factors.square() * seen.activity).sum()
        of_weight = (
            finest_steps(weight * factors[:, None]).square().sum() * (seen.energy / factors.square()).sum()
        )
        return float(of_inputs + _LEFT_BY_FEEDBACK * of_weight)

    reach, sizes = seen.reach(), squares.sqrt() + 0.1 * squares.mean().sqrt() + 2.0**-60
    tried = [reach**strength * (sizes / sizes.max()) ** (strength - 1) for strength in _STRENGTHS]
    best, plain = min(tried, key=cost), torch.ones_like(reach)
    return best if _LEAST_GAIN * cost(best) < cost(plain) else plain


def _gain_by_row(seen: Statistics, factors: Tensor) -> float:
    """By how much the squared error of rounding falls if each row is first divided by its peak.

    That is much where a few tokens, such as the first of each text, are far larger than the rest.
    """
    vectors = torch.cat([read() for read in seen.vectors], 1) / factors[:, None]
    peaks = vectors.abs().amax(0).clamp(min=_LEAST_PEAK)
    low, high = (vectors / peaks).aminmax()
    whole = (seen.lows[-1] / factors).max() + (seen.highs[-1] / factors).max()
    gain = whole.square() / (peaks * (high.clamp(min=0) - low.clamp(max=0))).square().mean()
    return float(gain.nan_to_num(0.0))


def _rounded(g: Builder, x: Value, grid: Grid, *, by_row: bool) -> tuple[Value, ...]:
    """The levels, step and zero point of `x / grid.factors`, and with `by_row` the peak of each row."""
    known = _ROUNDED.setdefault(x, {})
    if (grid, g.graph) not in known:
        types = [Type(DType.UINT8, x.dims), Type(DType.FLOAT, ()), Type(DType.UINT8, ())]
        smooth, peaks = qdq.scaled(g, x, 1 / grid.factors, -1), []
        if by_row:
            typed = Type(DType.FLOAT, (*x.dims[:-1], 1))
            peaks = [g.Max(g.ReduceMax(g.Abs(smooth), [x.rank - 1], keepdims=1, outputs=typed), _LEAST_PEAK)]
            smooth = g.Mul(smooth, g.Reciprocal(*peaks), outputs=x.typed)
        known[grid, g.graph] = (*g.DynamicQuantizeLinear(smooth, outputs=types), *peaks)
    return known[grid, g.graph]
