"""What a trace tells about other sizes: where its conditions flip, and how large its tensors grow."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
from sympy.core.relational import Relational
from torch import fx
from torch._ops import OpOverload

from fx2onnx.capture.driver import Captured
from fx2onnx.capture.shapes.meta_registry import is_pointwise
from fx2onnx.core.fx_graph import with_inner_nodes
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.symbolic import Symbolic, expr_of, is_static
from fx2onnx.core.types import TensorType
from fx2onnx.verification.compare.symbol_values import SymbolValues

_NEARBY = 16


class Conditions:
    """The size conditions and the dynamic shapes of a trace, to be evaluated at other sizes."""

    def __init__(self, captured: Captured) -> None:
        self._symbol_values, with_user_names = SymbolValues(captured), captured.sizes.with_user_names
        nodes = list(with_inner_nodes(captured.graph.nodes))
        predicates: Any = [
            node.args[0] for node in nodes if node.target in (Primitive.BRANCH, Primitive.CHECK)
        ]
        tests = [with_user_names(test.expr) for test in predicates if isinstance(test, Symbolic)]
        tests += self._symbol_values.definitions.values()
        self._comparisons = sorted({part for test in tests for part in test.atoms(Relational)}, key=str)
        checks: Any = captured.graph.find_nodes(op="call_function", target=Primitive.CHECK)
        self._checked = [
            with_user_names(node.args[0].expr) for node in checks if isinstance(node.args[0], Symbolic)
        ]
        types = (node.meta.get("type") for node in nodes)
        shapes = {t.shape for t in types if isinstance(t, TensorType) and not is_static(*t.shape)}
        self._element_counts = {with_user_names(math.prod(map(expr_of, shape))) for shape in shapes}
        groups = {group for node in nodes for group in _sizes_broadcast_by(node)}
        self._broadcast_sizes = [[with_user_names(size) for size in group] for group in groups]

    def boundaries(self, example: Mapping[str, int], name: str, allowed: range) -> Iterator[int]:
        """Values of the size `name`, in pairs of neighbours between which a condition flips."""
        start, evaluate = example[name], self._symbol_values.value_of
        for comparison in self._comparisons:
            at_example = evaluate(comparison, example)
            if at_example is None or name not in self._symbol_values.names_in(comparison):
                continue
            landmarks = [*example.values(), *(abs(int(n)) for n in comparison.atoms(sympy.Integer))]
            candidates = {*range(start - _NEARBY, start + _NEARBY), *landmarks, allowed[0], allowed[-1]}
            for other in sorted(candidates, key=lambda size: (abs(size - start), size)):
                if other in allowed and evaluate(comparison, {**example, name: other}) != at_example:
                    same = start
                    while abs(other - same) > 1:
                        middle = (same + other) // 2
                        is_same = evaluate(comparison, {**example, name: middle}) == at_example
                        same, other = (middle, other) if is_same else (same, middle)
                    yield from (same, other)
                    break

    def fail_a_check(self, sizes: Mapping[str, int]) -> bool:
        """Whether these sizes fail one of the graph's run-time checks."""
        return any(self._symbol_values.value_of(condition, sizes) is False for condition in self._checked)

    def may_broadcast_to_the_data(self, sizes: Mapping[str, int]) -> bool:
        """Whether a size of 1 meets one that the data decides, and which the graph takes for equal to it."""
        evaluate = self._symbol_values.value_of
        return any({evaluate(size, sizes) for size in group} >= {1, None} for group in self._broadcast_sizes)

    def largest_tensor(self, sizes: Mapping[str, int]) -> int:
        """The most elements that a tensor of dynamic size has at these sizes."""
        return max(
            (self._symbol_values.value_of(count, sizes) or 0 for count in self._element_counts), default=0
        )


def _sizes_broadcast_by(node: fx.Node) -> Iterator[frozenset[sympy.Basic]]:
    """For each axis of a pointwise operator on which different symbolic sizes meet, those sizes."""
    if isinstance(node.target, OpOverload) and is_pointwise(node.target):
        types = (argument.meta.get("type") for argument in node.all_input_nodes)
        for axis in itertools.zip_longest(*(t.shape[::-1] for t in types if isinstance(t, TensorType))):
            if len(group := frozenset(size.expr for size in axis if isinstance(size, Symbolic))) > 1:
                yield group
