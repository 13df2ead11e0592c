"""What each output of a graph has been through, which decides how closely it can be expected to match."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

_RANDOM_OPERATORS = frozenset(
    ["Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"]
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
class Lineage:
    is_random: bool = False
    coarsest_tolerance: float = 0.0  # of the narrowest floating type on the way
    depth: int = 0

    @property
    def tolerance(self) -> float:
        """Rounding errors add up like a random walk."""
        return self.coarsest_tolerance * min(max(1, math.sqrt(self.depth) / 2), _MOST_ACCUMULATION)


def lineage_of_outputs(graph: ir.Graph) -> list[Lineage]:
    input_sizes = {size for value in graph.inputs for size in value.shape or ()}
    known: dict[ir.Value, Lineage] = {}

    def lineage(value: ir.Value) -> Lineage:
        own = Lineage(coarsest_tolerance=_TOLERANCES.get(value.dtype, 0.0) if value.dtype else 0.0)
        return _merged([own, known.get(value, own)])

    def has_fixed_shape(value: ir.Value | None) -> bool:
        if value is None or value.shape is None:
            return False
        return all(isinstance(size, int) or (size.value and size in input_sizes) for size in value.shape)

    def visit(body: ir.Graph) -> list[Lineage]:
        for node in body:
            if node.op_type in ("Shape", "Size") and has_fixed_shape(node.inputs[0]):
                continue
            sources = [lineage(value) for value in node.inputs if value is not None]
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.GRAPH:
                    sources += visit(attribute.as_graph())
            merged = _merged(sources)
            result = Lineage(merged.is_random or _draws(node), merged.coarsest_tolerance, merged.depth + 1)
            known.update(dict.fromkeys(node.outputs, result))
        return [lineage(value) for value in body.outputs]

    return visit(graph)


def _draws(node: ir.Node) -> bool:
    # Dropout's third input is its training mode.
    return node.op_type in _RANDOM_OPERATORS or (node.op_type == "Dropout" and len(node.inputs) > 2)


def _merged(lineages: Iterable[Lineage]) -> Lineage:
    is_random, tolerance, depth = False, 0.0, 0
    for lineage in lineages:
        is_random |= lineage.is_random
        tolerance, depth = max(tolerance, lineage.coarsest_tolerance), max(depth, lineage.depth)
    return Lineage(is_random, tolerance, depth)
