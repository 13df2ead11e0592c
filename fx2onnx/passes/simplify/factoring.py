"""Branch factoring: leaves in an If only what differs between its branches.

Paths that capture cannot join each hold a copy of the code around their difference. Quantizers and most
other tools do not look inside an If.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from fx2onnx.builder import Builder, Type, Value, inputs_of, origin_of, outputs_of
from fx2onnx.core.onnx_graph import attribute, nodes_inside, nodes_of, subgraphs_of
from fx2onnx.core.symbolic import Size, certainly, is_static, product
from fx2onnx.passes.rewriter.driver import emitting_before, replace_node, tag_with_rule
from fx2onnx.passes.rewriter.matching import first_input, is_pure, is_rewritable, result_of
from fx2onnx.passes.simplify.cse import expression_key
from fx2onnx.passes.simplify.licm import cannot_fail

_RULE = "factor_branches"
_MOST_FAILED_SPLITS = 32  # of one If. Each may have walked all of it.
_MOST_ELEMENTS_SPECULATED = 16


def factor_branches(g: Builder) -> bool:
    """Computes outside each If what both its branches compute. Returns whether anything moved."""
    nodes = nodes_of(g.model.graph)
    # Inner ones come first, so that their work can leave the outer ones too.
    choices = [node for node in reversed(nodes) if node.op_type == "If" and is_rewritable(node)]
    constants = _constants(g.model.graph, nodes) if choices else {}
    return sum(_Factoring(g, choice, constants).run() for choice in choices if choice.graph is not None) > 0


def _constants(graph: ir.Graph, nodes: Iterable[ir.Node]) -> dict[ir.Value, bool]:
    """The values that depend on no input, and whether each comes from a weight."""
    found: dict[ir.Value, bool] = {
        x: isinstance(x, Value) and x.is_weight for x in graph.initializers.values()
    }
    for node in nodes:
        inputs = [value for value in node.inputs if value is not None]
        if all(value in found for value in inputs) and not subgraphs_of(node):
            found.update(dict.fromkeys(node.outputs, any(found[value] for value in inputs)))
    return found


class _Factoring:
    """Walks the true branch of one If, and lifts out each node that has a twin in the false branch.

    Where two nodes are the same step on different operands, a new If is split off to choose the operands.
    That makes twins of them, and usually of what follows.
    """

    def __init__(self, g: Builder, choice: ir.Node, constants: dict[ir.Value, bool]) -> None:
        self._g, self._choice, self._constants = g, choice, constants
        self._branches = attribute(choice, "then_branch"), attribute(choice, "else_branch")
        self._position = {node: index for branch in self._branches for index, node in enumerate(branch)}
        self._holders = {inner: node for node in self._position for inner in nodes_inside(node)}
        # The nodes of the false branch, by what they compute and by which step they are.
        self._by_expression: dict[Hashable, ir.Node] = {}
        self._by_step: defaultdict[Hashable, list[ir.Node]] = defaultdict(list)
        self._joined_sizes: dict[tuple[Size, Size], Size] = {}
        self._chosen: dict[tuple[Value, Value], Value] = {}  # for two operands, the result that is either
        self._failed_splits = 0

    def run(self) -> bool:
        """Factors the If. Returns whether anything moved."""
        true, false = self._branches
        self._index(false)
        has_moved = False
        for node in list(true):
            if node.graph is true and _is_movable(node):
                twin = self._by_expression.get(expression_key(node, {}))
                if twin is None or twin.graph is not false:
                    twin = self._twin_by_splitting(node)
                if twin is not None:
                    self._hoist(node, twin)
                    has_moved = True
        return has_moved

    def _index(self, nodes: Iterable[ir.Node]) -> None:
        """Files the nodes of the false branch that are, or hold, these."""
        for node in dict.fromkeys(map(self._holder, nodes)):
            if node.graph is self._branches[1] and _is_movable(node):
                self._by_expression[expression_key(node, {})] = node
                if (key := self._step_key(node)) is not None:
                    self._by_step[key].append(node)

    def _step_key(self, node: ir.Node) -> Hashable:
        """A key that is equal for the same layer, or the same line of source, on any operands."""
        if subgraphs_of(node):
            return None
        operands = [value for value in node.inputs if value is not None]
        has_weights = any(self._constants.get(value) for value in operands)
        blanks: dict[ir.Value | None, int] = {value: 0 for value in operands if value not in self._constants}
        return expression_key(node, blanks), None if has_weights else origin_of(node).location

    def _hoist(self, node: ir.Node, twin: ir.Node) -> None:
        g = self._g
        self._release(self._branches[0], outputs_of(node))
        for ours, theirs in zip(outputs_of(node), outputs_of(twin)):
            ours.retype(self._joined(ours.typed, theirs.typed))
            ours.content = ours.content if ours.content == theirs.content else None
        self._lift(node)
        consumers = [user for value in twin.outputs for user in value.consumers()]
        with emitting_before(g, twin):
            replace_node(g, twin, outputs_of(node), _RULE)
        self._index(consumers)

    def _lift(self, node: ir.Node) -> None:
        assert isinstance(node.graph, ir.Graph) and isinstance(self._choice.graph, ir.Graph)
        node.graph.remove(node)
        self._choice.graph.insert_before(self._choice, node)
        tag_with_rule(node, _RULE)

    def _joined(self, a: Type, b: Type) -> Type:
        """The type that holds in both branches. The same two sizes always get the same new one."""
        for pair in zip(a.dims, b.dims):
            if pair not in self._joined_sizes:
                self._joined_sizes[pair] = pair[0] if pair[0] == pair[1] else self._g.new_size()
        return replace(a, dims=tuple(self._joined_sizes[pair] for pair in zip(a.dims, b.dims)))

    def _twin_by_splitting(self, node: ir.Node) -> ir.Node | None:
        """The same step in the false branch, once an If gives both their operands. None if none can."""
        waiting = self._by_step.get(self._step_key(node), [])
        waiting[:] = (other for other in waiting if other.graph is self._branches[1])
        if not waiting or self._failed_splits >= _MOST_FAILED_SPLITS:
            return None
        twin = min(waiting, key=self._position.__getitem__)
        operands = list(zip(inputs_of(node), inputs_of(twin)))
        pairs = [
            pair for pair in dict.fromkeys(operands) if pair[0] is not pair[1] and pair not in self._chosen
        ]
        if not all(self._may_be_chosen(node, a, b) for a, b in pairs):
            return None
        if pairs and not self._split(list(zip(*pairs))):
            self._failed_splits += 1
            return None
        for index, pair in enumerate(zip(inputs_of(node), inputs_of(twin))):
            for user in (node, twin) if pair in self._chosen else ():
                user.replace_input_with(index, self._chosen[pair])
        return twin

    def _may_be_chosen(self, node: ir.Node, a: Value, b: Value) -> bool:
        """Whether an If may choose between two operands without hiding a weight or a size from runtimes."""
        if any(x is None or x in self._constants or x.typed.container for x in (a, b)):
            return False
        if a.dtype != b.dtype or a.rank != b.rank or not a.dtype.is_floating_point():
            return False
        # The nodes of one traced step stay together, for runtimes to fuse.
        producer = a.producer()
        if producer is not None and origin_of(producer).step == origin_of(node).step != "":
            return False
        return not any(is_static(m, n) and m != n for m, n in zip(a.dims, b.dims))

    def _split(self, sides: Sequence[Sequence[Value]]) -> bool:
        """Moves what computes each side's values into an If of its own. Returns whether it could."""
        g = self._g
        needed = [_ancestors(branch, side) for branch, side in zip(self._branches, sides)]
        shared = set().union(*map(self._shared, self._branches, sides, needed))
        if not all(map(_is_free, shared)) or any(len(set(side)) < len(side) for side in sides):
            return False
        for node in sorted(shared, key=self._position.__getitem__):
            self._lift(node)
        true, false = (
            self._body(branch, side, nodes - shared)
            for branch, side, nodes in zip(self._branches, sides, needed)
        )
        types = [self._joined(a.typed, b.typed) for a, b in zip(*sides)]
        with emitting_before(g, self._choice):
            results = g.If(first_input(self._choice), then_branch=true, else_branch=false, outputs=types)
        for result, a, b in zip(results, *sides):
            # A value from before the If is still there, and may be what both branches read elsewhere.
            self._chosen[result if a.graph is true else a, result if b.graph is false else b] = result
            for value, body, branch in zip((a, b), (true, false), self._branches):
                for user, index in value.uses() if value.graph is body else ():
                    if self._holder(user).graph is branch:
                        user.replace_input_with(index, result)
            self._index(result.consumers())
        g.on_rewrite(_RULE, origin_of(self._choice))
        return True

    def _shared(self, branch: ir.Graph, values: Sequence[Value], needed: set[ir.Node]) -> set[ir.Node]:
        """Those of the nodes that the values need which the rest of the branch needs too."""
        others = (x for node in needed for x in outputs_of(node) if x not in values)
        return _ancestors(
            branch,
            [
                x
                for x in others
                if x.is_graph_output() or not needed.issuperset(map(self._holder, x.consumers()))
            ],
        )

    def _body(self, branch: ir.Graph, results: Sequence[Value], nodes: set[ir.Node]) -> ir.Graph:
        """A graph of these nodes, which are taken from the branch."""
        g = self._g
        self._release(branch, results)
        branch.remove(nodes)
        body = ir.Graph([], [], nodes=sorted(nodes, key=self._position.__getitem__), name="body")
        with emitting_before(g, self._choice):
            g.graph, g.insert_before = body, None
            g.set_outputs(results)
        return body

    def _release(self, branch: ir.Graph, values: Iterable[Value]) -> None:
        """Gives the branch outputs of its own in place of any of these values, which are about to leave."""
        g = self._g
        for value in values:
            if value.graph is branch and value.is_graph_output():
                with emitting_before(g, self._choice):
                    g.graph, g.insert_before = branch, None
                    branch.outputs[branch.outputs.index(value)] = g.Identity(value, outputs=value.typed)

    def _holder(self, node: ir.Node) -> ir.Node:
        """The node of a branch that holds this one in a subgraph, or else the node itself."""
        return self._holders.get(node, node)


def _is_movable(node: ir.Node) -> bool:
    """An Identity is there to give a branch an output of its own."""
    return node.op_type != "Identity" and bool(node.outputs) and is_pure(node)


def _is_free(node: ir.Node) -> bool:
    """Whether the node is arithmetic on sizes, which may as well run on both paths."""
    result = result_of(node)
    is_tiny = result.rank < 2 and certainly(product(result.dims) <= _MOST_ELEMENTS_SPECULATED)
    return is_tiny and is_rewritable(node) and cannot_fail(node) and not result.is_graph_output()


def _ancestors(branch: ir.Graph, values: Iterable[Value]) -> set[ir.Node]:
    """The branch's nodes that the values are computed by."""
    found: set[ir.Node] = set()
    waiting: list[ir.Value | None] = list(values)
    while waiting:
        value = waiting.pop()
        node = None if value is None else value.producer()
        if node is not None and node.graph is branch and node not in found:
            found.add(node)
            waiting += (read for inner in (node, *nodes_inside(node)) for read in inner.inputs)
    return found
