"""Finds the layers that can be quantized, in branches and loops too."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of, origin_of
from fx2onnx.builder.metadata import WEIGHT_NAME, MetaKey
from fx2onnx.core.errors import Location
from fx2onnx.core.onnx_graph import attribute, nodes_of, subgraphs_of
from fx2onnx.passes.rewriter.matching import first_input, is_rewritable, produced_by, result_of

# On each value: a number that it has in every build of one export, up to the quantization pass.
KEY = MetaKey[int]("key")

# The operands that are a layer's weights.
_WEIGHT_OPERANDS = {
    **dict.fromkeys(("MatMul", "Gemm", "Einsum"), (0, 1)),
    **dict.fromkeys(("Conv", "ConvTranspose"), (1,)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2)),
    "Gather": (0,),
}


@dataclass(frozen=True)
class Layer:
    """Nodes that are quantized as one, usually all that read one weight.

    A layer equals itself in another build of the same export, so it serves as a key across builds.
    """

    key: int  # the `KEY` of its weight, or else of its first result
    nodes: tuple[ir.Node, ...] = field(compare=False)
    weight: Value | None = field(default=None, compare=False)

    @property
    def location(self) -> Location:
        """The module and the line of its first node."""
        return origin_of(self.nodes[0]).location

    @property
    def weight_name(self) -> str:
        """The name of its weight in the state dict, or "" if it has none."""
        return "" if self.weight is None else WEIGHT_NAME.of(self.weight)

    @property
    def float_bytes(self) -> int:
        """The bytes of its weight as it is."""
        return 0 if self.weight is None else math.prod(self.weight.dims) * self.weight.dtype.bitwidth // 8

    def refreshed(self) -> "Layer":
        """The layer with the nodes that read its weight now. A node with two weights is replaced for each."""
        if self.weight is None or all(node.graph is not None for node in self.nodes):
            return self
        return replace(self, nodes=tuple(_readers_of(self.weight)))

    def read_weight(self) -> np.ndarray:
        """The weight, which may be computed or read from a checkpoint each time. Do not write to it."""
        assert self.weight is not None and self.weight.const_value is not None
        return self.weight.const_value.numpy()

    def operand_in(self, node: ir.Node) -> tuple[int, bool]:
        """Which operand of one of its nodes is the weight, and whether a Transpose comes between."""
        return next(
            (index, value is not self.weight)
            for index, value in enumerate(inputs_of(node))
            if value is not None and _behind_transpose(value) is self.weight
        )

    def output_axis_in(self, node: ir.Node) -> int | None:
        """The weight's axis of output features, if the node multiplies its first operand by that matrix."""
        index, is_transposed = self.operand_in(node)
        if node.op_type not in ("MatMul", "Gemm") or index != 1 or inputs_of(node)[1].rank != 2:
            return None
        return 0 if is_transposed != bool(attribute(node, "transB")) else 1


def number_values(graph: ir.Graph) -> dict[int, Value]:
    """Gives every value its `KEY`. Returns the values by their keys."""
    values = list(graph.inputs)
    for node in nodes_of(graph):
        values += [*node.inputs, *node.outputs, *(x for body in subgraphs_of(node) for x in body.inputs)]  # type: ignore[list-item]
    numbered = dict(enumerate(value for value in dict.fromkeys(values) if isinstance(value, Value)))
    for key, value in numbered.items():
        KEY.set(value, key)
    return numbered


def find_layers(g: Builder) -> list[Layer]:
    """A layer for each float weight of two or more axes that only layers read, in order of first use.

    A weight that anything else reads is left out, since the file would hold it twice.
    """
    readers: dict[Value, list[ir.Node]] = {}
    for node in nodes_of(g.model.graph):
        for index, value in enumerate(inputs_of(node)):
            if value is not None and _is_weight_operand(node, index):
                readers.setdefault(_behind_transpose(value), []).append(node)
    return [
        Layer(KEY.of(weight), tuple(nodes), weight)
        for weight, nodes in readers.items()
        if _is_float_weight(weight)
        and len(nodes) == len(set(nodes))
        and Counter(nodes) == Counter(_readers_of(weight))
    ]


def _is_weight_operand(node: ir.Node, index: int) -> bool:
    return is_rewritable(node) and index in _WEIGHT_OPERANDS.get(node.op_type, ())


def _is_float_weight(value: Value) -> bool:
    is_stored = value.is_weight and value.const_value is not None
    return is_stored and value.dtype in (DType.FLOAT, DType.FLOAT16) and value.rank > 1 and all(value.dims)


def _behind_transpose(value: Value) -> Value:
    """The matrix that `value` is the transpose of, or else `value`. A shared weight's is not folded."""
    transpose = produced_by(value, "Transpose")
    is_swap = (
        transpose is not None and value.rank == 2 and list(attribute(transpose, "perm", [1, 0])) == [1, 0]
    )
    return first_input(transpose) if transpose is not None and is_swap else value


def _readers_of(weight: Value) -> list[ir.Node]:
    """The node of each read of the weight, direct or through a Transpose that is no output."""
    readers = []
    for node, _ in weight.uses():
        is_passed_on = _behind_transpose(result := result_of(node)) is weight and not result.is_graph_output()
        readers += [use.node for use in result.uses()] if is_passed_on else [node]
    return readers
