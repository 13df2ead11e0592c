"""What tract knows of the sizes in one graph, and the nodes that tell it more."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir
import sympy

from fx2onnx.builder import Builder, DType, Type, Value, origin_of
from fx2onnx.core.errors import Problem, UnsupportedError
from fx2onnx.core.symbolic import Size, is_static
from fx2onnx.passes.tract.forms import Form, Forms, Term

_SIZE = Type(DType.INT64, (1,))


class Scope:
    """The sizes of the main graph or of a subgraph.

    A size of a value is exact if tract has it in its form, and loose if tract may have spelt it otherwise.
    """

    def __init__(self, g: Builder, forms: Forms, axes: dict[sympy.Basic, tuple[Value, int]]) -> None:
        """`axes` tells where this graph reads each of the inputs' symbols."""
        self.g, self.forms, self.axes = g, forms, axes
        self.loose: dict[Value, set[Size]] = {}
        self.from_data: set[Term] = set()  # the factors that tract learns only as it runs
        self.condition: Value | None = None  # of the nearest If around this graph
        # Values that must be computed, even if no output needs their elements.
        self.anchors: list[Value] = []
        self._terms: dict[Term, Value] = {}
        # By term, since tract may run a second Range over a size from data before it has learnt that size.
        self._ranges: dict[Term, Value] = {}
        self._tightened: dict[Value, Value] = {}

    def child(self, axes: dict[sympy.Basic, tuple[Value, int]]) -> "Scope":
        """The scope of a subgraph."""
        inner = Scope(self.g, self.forms.child(), axes)
        inner.loose, inner.from_data, inner.condition = self.loose, self.from_data, self.condition
        return inner

    def form(self, size: Size) -> Form:
        """The form of a size that some value in scope has."""
        form = self.forms.of(size)
        assert form is not None, size
        return form

    def knows(self, *sizes: Size) -> bool:
        """Whether each size has a form."""
        return all(self.forms.of(size) is not None for size in sizes)

    def is_from_data(self, size: Size) -> bool:
        """Whether the size depends on one that tract learns only as it runs."""
        form = self.forms.of(size) if self.from_data else None
        return form is not None and self._needs_data(form.term)

    def _needs_data(self, term: Term) -> bool:
        return isinstance(term, tuple) and (term in self.from_data or any(map(self._needs_data, term[1:])))

    def learn(self, size: Size, measure: Callable[[], Value]) -> None:
        """If the size has no form, has tract make a symbol for it. `measure` emits it as an int64 scalar."""
        if not self.knows(size):
            positions = self._range(measure(), size)
            self.forms.define(size, form := self.adopt(positions, 0))
            self._ranges[form.term] = positions

    def adopt(self, x: Value, axis: int) -> Form:
        """The form of a size for which tract makes a symbol, and learns its value by computing `x`."""
        self.from_data.add(symbol := ("Shape", x, axis))
        self.anchors.append(x)
        return Form(1, (symbol,))

    def arange(self, size: Size) -> Value:
        """The positions along an axis of this size."""
        g = self.g
        if is_static(size):
            return g.arange(0, size)
        term = self.form(size).term
        if term not in self._ranges:
            self._ranges[term] = self._range(g.squeeze(self.emit(term), 0), size)
        positions = self._ranges[term]
        return (
            positions
            if positions.dims == (size,)
            else g.Identity(positions, outputs=Type(DType.INT64, (size,)))
        )

    def measure(self, size: Size) -> Value:
        """A size that has a form, as a scalar of plain data."""
        g = self.g
        return g.value(size) if is_static(size) else g.squeeze(as_data(g, self.emit(self.form(size).term)), 0)

    def vector(self, terms: Sequence[Term]) -> Value:
        """The terms as an operand that tract evaluates as it loads."""
        return self.g.value(
            [term if isinstance(term, int) else self.emit(term) for term in terms], DType.INT64
        )

    def shape(self, dims: Sequence[Size]) -> Value:
        """The sizes, in their forms, as an operand."""
        return self.vector([self.form(size).term for size in dims])

    def emit(self, term: Term) -> Value:
        """The term as a vector of one element."""
        g = self.g
        if isinstance(term, int):
            return g.constant([term], DType.INT64)
        if term not in self._terms:
            op_type, a, b = term if isinstance(term, tuple) else ("Shape", *self.axes[term])
            if op_type == "Shape":
                self._terms[term] = g.Shape(a, start=b, end=b + 1, outputs=_SIZE)
            else:
                # A square would get the workaround for data, which tract cannot simplify.
                second = g.Identity(self.emit(b)) if a == b else self.emit(b)
                self._terms[term] = g.op(op_type, self.emit(a), second, outputs=_SIZE)
        return self._terms[term]

    def exact(self, x: Value) -> Value:
        """`x` with no loose size."""
        if not self.loose.get(x):
            return x
        if x not in self._tightened:
            self._tightened[x] = self.conform(x, x.dims)
        return self._tightened[x]

    def conform(self, x: Value, dims: Sequence[Size]) -> Value:
        """`x` with exactly these sizes, which equal its own at run time.

        tract believes the bounds of a Slice, and drops the Slice if it can prove that nothing is cut.
        """
        for axis, (own, size) in enumerate(zip(x.dims, dims)):
            if own in self.loose.get(x, ()) or self.forms.of(own) != self.form(size):
                loose = self.loose.get(x, set())
                x = self.cut(x, axis, 0, self.form(size).term, size)
                self.loose[x] = loose & set(x.dims[axis + 1 :])
        return x

    def broadcast(self, x: Value, dims: Sequence[Size]) -> Value:
        """`x` with these last sizes wherever its own are not plainly 1. Its own may be 1 at run time."""
        g = self.g
        for axis in range(-min(x.rank, len(dims)), 0):
            own, size = x.dims[axis], dims[axis]
            if own != 1 and self.form(own) != self.form(size):
                x = g.Gather(
                    self.exact(x), g.Min(self.arange(size), self.measure(own) - 1), axis=x.rank + axis
                )
        return x

    def cut(self, x: Value, axis: int, start: Term, length: Term, size: Size) -> Value:
        """A slice of `size` elements. It must be in range, since tract does not clamp the bounds."""
        g, typed = self.g, replace(x.typed, dims=(*x.dims[:axis], size, *x.dims[axis + 1 :]))
        is_constant = isinstance(start, int) and isinstance(length, int)
        if self.condition is not None and not is_constant:  # in a branch, Slice cannot look up a symbol
            positions = self._range(g.squeeze(self.emit(length), 0), size)
            positions = positions if start == 0 else positions + as_data(g, self.emit(start))
            return g.Gather(x, positions, axis=axis, outputs=typed)
        end = start + length if is_constant else length if start == 0 else ("Add", start, length)
        return g.Slice(x, self.vector([start]), self.vector([end]), [axis], outputs=typed)

    def forget_loose_sizes(self) -> None:
        """Renames each loose size, so that the file does not declare it. The walk must be over."""
        for x, loose in self.loose.items():
            if loose and not x.is_graph_output():
                x.retype(
                    replace(x.typed, dims=self.g.known_dims([None if n in loose else n for n in x.dims]))
                )

    def filled(self, fill: Value, dims: Sequence[Size]) -> Value:
        """A tensor of these sizes, filled with a scalar."""
        return self.g.Expand(fill, self.shape(dims), outputs=Type(fill.dtype, tuple(dims)))

    def _range(self, length: Value, size: Size) -> Value:
        return as_data(self.g, self.g.Range(0, length, 1, outputs=Type(DType.INT64, (size,))))


def as_data(g: Builder, sizes: Value) -> Value:
    """Sizes or positions as ordinary integers.

    tract would go on computing with them symbolically: there, `n == 1` is false for every n, and `5 - n`
    may turn into `n - 5`. It has no symbolic Abs.
    """
    return g.Abs(sizes, outputs=sizes.typed)


def refusal(node: ir.Node, what: str, remedy: str) -> UnsupportedError:
    """The error for a node that tract cannot run."""
    problem = Problem(
        f"tract cannot run {what}", origin_of(node).location, f"{remedy}, or use another target."
    )
    return UnsupportedError.of(problem)
