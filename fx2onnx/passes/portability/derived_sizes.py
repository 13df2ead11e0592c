"""Reads the size that a convolution or its like produced from a tensor, rather than computing it again.

The inference has its own formula for such a size, and does not find it equal to ours. A read takes fewer
nodes too. Lowerings do not read sizes so, because a Shape on a value would stand in the way of its fusions.
"""

from collections import ChainMap

import onnx_ir as ir
import sympy

from fx2onnx.builder import Builder, Value, inputs_of, outputs_of
from fx2onnx.builder.sizes import UnknownSize
from fx2onnx.core.onnx_graph import subgraphs_of
from fx2onnx.core.symbolic import Size, Symbolic, from_expr
from fx2onnx.passes.rewriter.driver import emitting_before, remove_if_unused, tag_with_rule
from fx2onnx.passes.rewriter.matching import first_input, is_rewritable

_DERIVING = ("AveragePool", "Conv", "MaxPool", "Resize")
_TAKING_SIZES = ("ConstantOfShape", "Expand", "Range", "Reshape", "Resize", "Slice", "Tile")


def read_derived_sizes(g: Builder) -> bool:
    """Has each operand that holds derived sizes read them from tensors. Returns whether there was any."""
    reader = _Reader(g)
    reader.visit(g.model.graph)
    remove_if_unused(filter(None, (value.producer() for value in reader.replaced)))
    return bool(reader.replaced)


class _Reader:
    def __init__(self, g: Builder) -> None:
        self._g = g
        # Each derived size, with and without its constant term, in terms of the symbol for a read of it.
        self._formulas: dict[sympy.Basic, sympy.Basic] = {}
        self._symbols: dict[Size, Symbolic] = {}
        # Where each symbol can be read: in the last tensor that has it, and once read, there again.
        self._latest: ChainMap[sympy.Basic, tuple[Value, int]] = ChainMap()
        self._read: ChainMap[sympy.Basic, tuple[Value, int]] = ChainMap()
        self.replaced: list[Value] = []

    def visit(self, graph: ir.Graph) -> None:
        """Walks a graph in order. What a subgraph holds is out of scope after it."""
        for node in list(graph):
            if self._formulas and node.op_type in _TAKING_SIZES and is_rewritable(node):
                for index, value in enumerate(inputs_of(node)):
                    if value is not None and value.content is not None and value.const_value is None:
                        self._replace(node, index, value)
            for subgraph in subgraphs_of(node):
                self._latest, self._read = self._latest.new_child(), self._read.new_child()
                self.visit(subgraph)
                self._latest, self._read = self._latest.parents, self._read.parents
            if node.op_type in _DERIVING and is_rewritable(node):
                self._note_derived(node)
            for value in outputs_of(node) if self._symbols else ():
                for axis, size in enumerate(() if value.typed.container else value.dims):
                    if size in self._symbols:
                        self._latest[self._symbols[size].expr] = value, axis

    def _note_derived(self, node: ir.Node) -> None:
        for size in outputs_of(node)[0].dims[2:]:
            if not isinstance(size, Symbolic) or size in self._symbols or size in first_input(node).dims:
                continue
            offset, rest = size.expr.as_coeff_Add()
            # Given its sizes, Resize derives none. Without a stride, the two formulas are the same.
            if len(node.inputs) < 4 and rest not in self._g.sizes.input_axes:
                symbol = self._symbols[size] = self._g.new_size()
                self._formulas[size.expr] = symbol.expr
                self._formulas.setdefault(rest, symbol.expr - offset)

    def _replace(self, node: ir.Node, index: int, old: Value) -> None:
        g = self._g
        assert old.content is not None
        sizes = [
            from_expr(n.expr.xreplace(self._formulas)) if isinstance(n, Symbolic) else n for n in old.content
        ]
        if sizes == list(old.content):
            return
        with emitting_before(g, node):
            for symbol in {s for n in sizes if isinstance(n, Symbolic) for s in n.expr.free_symbols}:
                if symbol in self._latest:
                    value, axis = self._read.setdefault(symbol, self._latest[symbol])
                    g.sizes.observe(value, [*[1] * axis, Symbolic(symbol)])
            try:
                new = g.value(sizes if old.rank else sizes[0])
            except UnknownSize:
                remove_if_unused(g.emitted)
                return
        new.content = old.content
        node.replace_input_with(index, new)
        self.replaced.append(old)
        for emitted in g.emitted:
            tag_with_rule(emitted, "read_derived_sizes")
