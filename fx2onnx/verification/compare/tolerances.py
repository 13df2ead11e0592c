"""The error budget of each value of a graph: how closely the value can be expected to match eager."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import onnx_ir as ir

from fx2onnx.core.onnx_graph import attribute, subgraphs_of

_RANDOM_OPERATORS = frozenset(
    ["Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"]
)
_DISCONTINUOUS_OPERATORS = frozenset(
    (
        *("ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "Unique", "NonZero", "MaxRoiPool"),
        *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
        *("Ceil", "Floor", "Mod", "Round", "Sign"),
        *("QuantizeLinear", "DynamicQuantizeLinear"),
    )
)
# The relative error of a few operators. That of float64 is set by ONNX's attributes, which are float32.
_TOLERANCES = {
    ir.DataType.DOUBLE: 1e-6,
    ir.DataType.FLOAT: 1e-4,
    ir.DataType.FLOAT16: 4e-3,
    ir.DataType.BFLOAT16: 2e-2,
}
_MOST_ACCUMULATION = 8


@dataclass(frozen=True)
class ErrorBudget:
    """What the computation of a value involves, as far as that bears on its error."""

    is_random: bool = False
    coarsest_tolerance: float = 0.0  # of the narrowest floating type on the way
    depth: int = 0
    has_hidden_discontinuities: bool = False  # made in a body or a fused kernel, where they cannot be watched
    reads_data: bool = False  # the values of inputs, and not just their sizes

    @property
    def tolerance(self) -> float:
        """The relative tolerance. It grows with depth as rounding errors do, like a random walk."""
        return self.coarsest_tolerance * min(max(1, math.sqrt(self.depth) / 2), _MOST_ACCUMULATION)


class ErrorBudgets:
    """The `ErrorBudget` of each value of a graph, by value."""

    def __init__(self, graph: ir.Graph) -> None:
        self._main = graph
        self._input_sizes = {size for value in graph.inputs for size in value.shape or ()}
        self._known: dict[ir.Value, ErrorBudget] = {}
        self._visit(graph)

    def __getitem__(self, value: ir.Value) -> ErrorBudget:
        own = ErrorBudget(coarsest_tolerance=tolerance_of(value.dtype))
        return _merged([own, self._known.get(value, own)])

    def _visit(self, graph: ir.Graph) -> list[ErrorBudget]:
        fed = (value for value in graph.inputs if value.const_value is None)
        self._known.update(dict.fromkeys(fed, ErrorBudget(reads_data=True)))
        for node in graph:
            if node.op_type in ("Shape", "Size") and self._has_fixed_shape(node.inputs[0]):
                continue
            is_hidden = is_discontinuous(node) and (graph is not self._main or "Quantize" in node.op_type)
            sources = [ErrorBudget(_draws(node), tolerance_of(_cast_to(node)), 0, is_hidden)]
            sources += (self[value] for value in node.inputs if value is not None)
            sources += (budget for body in subgraphs_of(node) for budget in self._visit(body))
            merged = _merged(sources)
            self._known.update(dict.fromkeys(node.outputs, replace(merged, depth=merged.depth + 1)))
        return [self[value] for value in graph.outputs]

    def _has_fixed_shape(self, value: ir.Value | None) -> bool:
        if value is None or value.shape is None:
            return False
        return all(isinstance(n, int) or (n.value and n in self._input_sizes) for n in value.shape)


def tolerance_of(dtype: ir.DataType | None) -> float:
    """The relative error of a few operators in this dtype. 0 for an exact dtype."""
    return 0.0 if dtype is None else _TOLERANCES.get(dtype, 0.0)


def is_discontinuous(node: ir.Node) -> bool:
    """Whether a rounding error in what the node reads can make its result jump."""
    to = _cast_to(node)
    if node.op_type not in _DISCONTINUOUS_OPERATORS and (to is None or to.is_floating_point()):
        return False
    return any(value and (value.dtype is None or value.dtype.is_floating_point()) for value in node.inputs)


def _cast_to(node: ir.Node) -> ir.DataType | None:
    return ir.DataType(attribute(node, "to")) if node.op_type == "Cast" else None


def _draws(node: ir.Node) -> bool:
    # Dropout's third input is its training mode.
    return node.op_type in _RANDOM_OPERATORS or (node.op_type == "Dropout" and len(node.inputs) > 2)


def _merged(error_budgets: Iterable[ErrorBudget]) -> ErrorBudget:
    is_random, tolerance, depth, is_hidden, reads_data = False, 0.0, 0, False, False
    for budget in error_budgets:
        is_random, is_hidden = is_random or budget.is_random, is_hidden or budget.has_hidden_discontinuities
        tolerance, depth = max(tolerance, budget.coarsest_tolerance), max(depth, budget.depth)
        reads_data = reads_data or budget.reads_data
    return ErrorBudget(is_random, tolerance, depth, is_hidden, reads_data)
