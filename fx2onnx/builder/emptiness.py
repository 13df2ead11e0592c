"""Whether a dynamic size can be 0, for the operators that runtimes cannot run on empty tensors."""

import sympy
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from fx2onnx.builder.builder import Builder
from fx2onnx.builder.metadata import MetaKey
from fx2onnx.builder.values import outputs_of
from fx2onnx.core.symbolic import Size, Symbolic

# Eager raises where one of these would have no window.
_WINDOWED = frozenset(("Conv", "ConvTranspose", "MaxPool", "AveragePool"))
_MAY_BE_ZERO = MetaKey[dict[Symbolic, bool]]("may_be_zero")


def may_be_zero(g: Builder, size: Size) -> bool:
    """Whether the size can be 0 although no input of the graph is empty."""
    if not isinstance(size, Symbolic):
        return size == 0
    known = _MAY_BE_ZERO.setdefault(g.model, {})
    if size not in known:
        inputs = set(g.sizes.input_axes)
        known[size] = not _is_positive(size.expr, inputs)
        if known[size]:
            counts = {n.expr: sympy.Dummy(integer=True) for n in _window_counts(g)}
            known[size] = not _is_positive(size.expr.xreplace(counts), {*inputs, *counts.values()})
    return bool(known[size])


def _window_counts(g: Builder) -> list[Symbolic]:
    results = (outputs_of(node)[0] for node in g.model.graph if node.op_type in _WINDOWED)
    return [size for result in results for size in result.dims[2:] if isinstance(size, Symbolic)]


def _is_positive(expr: sympy.Basic, positive: set[sympy.Basic]) -> bool:
    ranges = {
        symbol: ValueRanges(int(symbol in positive), int_oo)
        for symbol in expr.free_symbols
        if symbol.is_nonnegative or isinstance(symbol, sympy.Dummy)
    }
    try:
        return bool(bound_sympy(expr, ranges).lower >= 1)
    except (KeyError, AssertionError, TypeError, NotImplementedError):  # an operation that has no rule
        return False
