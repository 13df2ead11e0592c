"""The builder that lowerings and rewrite rules call `g`: ONNX operators, plus shapes and subgraphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import onnx
import onnx_ir as ir

from fx2onnx.builder.checks import after_checks, cost_of_checking, zero_or_failure
from fx2onnx.builder.emitter import Emitter, Origin
from fx2onnx.builder.values import Operand, Type, Value, outputs_of
from fx2onnx.core.dtypes import DType
from fx2onnx.core.errors import Problem
from fx2onnx.core.onnx_schemas import schema_of
from fx2onnx.core.symbolic import Number, Size, Symbolic, is_static, product
from fx2onnx.targets import PORTABLE, Target, target_named

END = 2**63 - 1  # a slice bound past the end of any axis
_MOST_ELEMENTS_SPELT_OUT = 64


class Builder(Emitter):
    """Emits ONNX nodes into a model.

    Capitalised methods are ONNX operators. The others emit as few nodes as they can, or none.
    """

    def __init__(self, model: ir.Model, target: Target | str = PORTABLE) -> None:
        super().__init__(model)
        self.target = target_named(target) if isinstance(target, str) else target
        self.warnings: list[Problem] = []
        # Called with a rule's name after each rewrite, when the graph is whole and can be tested.
        self.on_rewrite: Callable[[str, Origin], None] = lambda rule, origin: None
        self.results: Sequence[Type] = ()  # what the trace says that the operator being lowered returns
        self.better_opset = 0  # set by a pass that would make a far smaller file at this newer opset
        self._checks: list[Value] = []

    @property
    def result(self) -> Type:
        """The traced type of the first result of the operator being lowered."""
        return self.results[0]

    def supports(self, op_type: str, dtype: DType | None = None, *, version: int = 1) -> bool:
        """Whether the opset has the standard operator and the target runs it, on `dtype` if that is given.

        `version` is the opset that gave the operator a feature which the caller needs.
        """
        if self.opset < version or not onnx.defs.has(op_type, self.opset):
            return False
        return self.target.supports(schema_of(op_type, self.opset), dtype)

    # Shapes

    def reshape(self, x: Value, dims: Sequence[Size]) -> Value:
        """`x` with these sizes. As in PyTorch, one size may be -1, and 0 means empty."""
        dims = list(dims)
        if -1 in dims:
            others = product(size for size in dims if size != -1)
            dims[dims.index(-1)] = product(x.dims) // others
        if tuple(dims) == x.dims:
            return x
        typed = Type(x.dtype, tuple(dims))
        if (shape := constant_shape(x.dims, dims)) is not None:
            return self.Reshape(x, shape, outputs=typed)
        return self.Reshape(x, dims, allowzero=1, outputs=typed)

    def flatten(self, x: Value) -> Value:
        """`x` as a vector."""
        return self.reshape(x, [-1])

    def expand(self, x: Value, dims: Sequence[Size]) -> Value:
        """Broadcasts to exactly these sizes."""
        if tuple(dims) == x.dims:
            return x
        own = (1,) * (len(dims) - x.rank) + x.dims
        shape = [1 if wanted == has else wanted for wanted, has in zip(dims, own)]
        return self.Expand(x, shape, outputs=Type(x.dtype, tuple(dims)))

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        """`x` with its axes in this order."""
        order = [axis % x.rank for axis in order]
        return x if order == sorted(order) else self.Transpose(x, perm=order)

    def transpose(self, x: Value, first: int = -2, second: int = -1) -> Value:
        """`x` with two axes swapped."""
        order = list(range(x.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(x, order)

    def movedim(self, x: Value, source: int, destination: int) -> Value:
        """`x` with one axis moved, and the others in their order."""
        order = list(range(x.rank))
        order.insert(destination % x.rank, order.pop(source))
        return self.permute(x, order)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        """`x` with new axes of size 1, at these positions of the result."""
        return self.Unsqueeze(x, sorted(axis % (x.rank + len(axes)) for axis in axes)) if axes else x

    def squeeze(self, x: Value, *axes: int) -> Value:
        """`x` without these axes of size 1."""
        return self.Squeeze(x, sorted(axis % x.rank for axis in axes)) if axes else x

    def slice(
        self, x: Value, axis: int, start: Size | Value = 0, end: Size | Value = END, step: Size = 1
    ) -> Value:
        """`x[start:end:step]` along one axis, with Python's rules for negative and out-of-range bounds."""
        if start == 0 and step == 1 and end in (END, x.dims[axis]):
            return x
        return self.Slice(x, [start], [end], [axis % x.rank], None if step == 1 else [step])

    def narrow(self, x: Value, axis: int, start: Size, length: Size) -> Value:
        """A slice that is known to be in range, so that its size stays symbolic."""
        result = self.slice(x, axis, start, start + length)
        if result is not x:
            axis %= x.rank
            result.retype(replace(x.typed, dims=(*x.dims[:axis], length, *x.dims[axis + 1 :])))
        return result

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        """The parts joined along an existing axis."""
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=axis % parts[0].rank)

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        """The parts joined along a new axis."""
        return self.concat([self.unsqueeze(part, axis) for part in parts], axis)

    # New tensors

    def full(self, dims: Sequence[Size], fill: Number | Value, dtype: DType) -> Value:
        """A tensor filled with one number. A small static one is a literal."""
        scalar = self.value(fill, dtype)
        if scalar.literal is not None and is_static(*dims) and product(dims) <= _MOST_ELEMENTS_SPELT_OUT:
            return self.constant(np.full(dims, scalar.literal))
        return self.expand(scalar, dims)

    def arange(self, start: Size, end: Size, step: Size = 1) -> Value:
        """Python's `range` as an int64 vector."""
        if is_static(start, end, step) and len(range(start, end, step)) <= _MOST_ELEMENTS_SPELT_OUT:
            return self.constant(range(start, end, step), DType.INT64)
        return self.Range(start, end, step)

    # Subgraphs

    def subgraph(self, inputs: Sequence[Type], body: Callable[..., Sequence[Operand]]) -> ir.Graph:
        """A graph of what `body` emits when given its inputs. It may read any value outside."""
        outer = self.graph, self.insert_before, self._checks
        try:
            with self.sizes.scope():
                values = [self.new_value(typed) for typed in inputs]
                self.graph = ir.Graph(values, [], nodes=[], name="body")
                self.insert_before, self._checks = None, []
                self.set_outputs([self.value(result) for result in body(*values)])
                return self.graph
        finally:
            self.graph, self.insert_before, self._checks = outer

    def cond(
        self,
        condition: Operand,
        if_true: Callable[[], Sequence[Operand]],
        if_false: Callable[[], Sequence[Operand]],
    ) -> tuple[Value, ...]:
        """The results of an If, whose branches are what the two functions emit and return."""
        test = self.value(condition, DType.BOOL)
        has_checks = []

        def with_checks(body: Callable[[], Sequence[Operand]]) -> Sequence[Operand]:
            results = body()
            has_checks.append(bool(self._checks))
            # Checks get an output of their own, so that they hold whichever of the others are used.
            return [*results, self._sum_of_checks()]

        branches = [self.subgraph([], partial(with_checks, body)) for body in (if_true, if_false)]
        if not any(has_checks):
            for branch in branches:
                branch.outputs.pop()
        pairs = zip(*map(outputs_of, branches), strict=True)
        if not (types := [self._join_types(a.typed, b.typed) for a, b in pairs]):
            return ()
        results = self.If(test, then_branch=branches[0], else_branch=branches[1], outputs=types)
        if not any(has_checks):
            return results
        self._checks.append(results[-1])
        return results[:-1]

    def loop(
        self,
        count: Size | Value | None,
        carries: Sequence[Value],
        body: Callable[..., Sequence[Operand]],
        condition: Operand | None = None,
        carry_types: Sequence[Type] | None = None,
    ) -> tuple[Value, ...]:
        """Runs `body(index, *carries)` at most `count` times. Returns final carries, then scan outputs.

        The body returns the next carries, then one slice of each scan output. If the loop has an initial
        `condition`, the body returns the next one first. Carries that change size need `carry_types`.
        """
        types = list(carry_types or (carry.typed for carry in carries))

        def step(index: Value, running: Value, *carried: Value) -> Sequence[Operand]:
            results = body(index, *carried)
            return [running, *results] if condition is None else results

        trips = None if count is None else self.value(count)
        start = self.value(True if condition is None else condition, DType.BOOL)
        graph = self.subgraph([Type(DType.INT64, ()), Type(DType.BOOL, ()), *types], step)
        length = count if condition is None and isinstance(count, (int, Symbolic)) else self.new_size()
        scanned = outputs_of(graph)[1 + len(types) :]
        finals = [self._join_types(carry.typed, typed) for carry, typed in zip(carries, types)]
        scan_outputs = [Type(item.dtype, (length, *item.dims)) for item in scanned]
        return self.Loop(trips, start, *carries, body=graph, outputs=finals + scan_outputs)

    def check(self, condition: bool | Symbolic | Value, message: str) -> None:
        """Makes the run fail with this message unless the one-element condition holds."""
        if condition is not True:
            self._checks.append(zero_or_failure(self, self.value(condition, DType.BOOL), message))

    def set_outputs(self, values: Sequence[Value]) -> None:
        """Ends the open graph. Each output becomes a value of its own, made in this graph."""
        tensors = [value for value in values if value.typed.container is None]
        carrier = min(tensors, key=cost_of_checking, default=None) if self._checks else None
        for value in values:
            if self._checks and value is carrier:
                value = after_checks(self, value, self._sum_of_checks())
            producer = value.producer()
            if producer is None or producer.graph is not self.graph or value.is_graph_output():
                value = self.Identity(value, outputs=value.typed)
            self.graph.outputs.append(value)

    def _sum_of_checks(self) -> Value:
        checks, self._checks = self._checks, []
        return reduce(self.Add, checks) if checks else self.constant(0)

    def _join_types(self, a: Type, b: Type) -> Type:
        """The type that covers both: a size on which they differ becomes unknown."""
        if (a.dtype, a.rank, a.container) != (b.dtype, b.rank, b.container):
            raise TypeError(f"one value cannot be both {a} and {b}")
        return replace(a, dims=self.known_dims([m if m == n else None for m, n in zip(a.dims, b.dims)]))


def constant_shape(old: Sequence[Size], new: Sequence[Size]) -> list[Size] | None:
    """A shape for Reshape that needs no arithmetic: 0 copies a size, and -1 is whatever is left."""
    if 0 in new:
        return None
    dynamic = [axis for axis, size in enumerate(new) if not is_static(size)]
    if all(axis < len(old) and old[axis] == new[axis] for axis in dynamic):
        return [0 if axis in dynamic else size for axis, size in enumerate(new)]
    # Beside another dynamic size, which may be 0, a -1 could not be worked out.
    return [-1 if axis in dynamic else size for axis, size in enumerate(new)] if len(dynamic) == 1 else None
