"""Einsum and its kin, as transposes and matrix products.

ONNX has Einsum, but runtimes disagree on its broadcasting, and ONNX Runtime's crashes on an empty tensor.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import torch

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.symbolic import Size, product
from fx2onnx.lowering.matmul import matmul
from fx2onnx.lowering.reductions import sum_
from fx2onnx.lowering.registry import Promote, lowers

aten = torch.ops.aten

# A name for each axis of a tensor. Axes with the same name are matched.
Labels = Sequence[Hashable]


class _Term(NamedTuple):
    value: Value
    labels: Labels

    def sizes(self, labels: Labels) -> list[Size]:
        """The sizes of the axes with these labels."""
        return [self.value.dims[self.labels.index(label)] for label in labels]

    def arranged(self, g: Builder, labels: Labels) -> Value:
        """The axes in this order, with one of size 1 for each label that the term lacks."""
        x = g.permute(self.value, [self.labels.index(label) for label in labels if label in self.labels])
        return g.unsqueeze(x, *(axis for axis, label in enumerate(labels) if label not in self.labels))

    def without(self, value: Value, axes: Collection[int]) -> "_Term":
        """A term for `value`, which has lost these axes."""
        return _Term(value, [label for axis, label in enumerate(self.labels) if axis not in axes])


def _diagonals(g: Builder, term: _Term) -> _Term:
    """A label that a term repeats takes its diagonal."""
    for label in dict.fromkeys(term.labels):
        axes = [axis for axis, own in enumerate(term.labels) if own == label]
        if len(axes) > 1:
            size, rest = term.value.dims[axes[0]], term.without(term.value, axes).labels
            x = g.permute(term.value, [*axes, *(a for a in range(term.value.rank) if a not in axes)])
            places = g.expand(g.unsqueeze(g.arange(0, size), 1), [size, len(axes)])
            term = _Term(g.GatherND(x, places), [label, *rest])
    return term


def _summed(g: Builder, term: _Term, kept: Collection[Hashable]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return term.without(sum_(g, term.value, axes), axes) if axes else term


def _multiplied(g: Builder, a: _Term, b: _Term, kept: Labels) -> _Term:
    """The product, summed over the labels that are not `kept`. The others follow that order if they can."""
    a, b = _summed(g, a, [*kept, *b.labels]), _summed(g, b, [*kept, *a.labels])
    inner = [label for label in a.labels if label not in kept]
    present = [label for label in kept if label in a.labels or label in b.labels]
    if not inner:
        return _Term(a.arranged(g, present) * b.arranged(g, present), present)
    batch = [label for label in present if label in a.labels and label in b.labels]
    rows, columns = ([label for label in present if label not in other.labels] for other in (b, a))

    def matrices(term: _Term, first: Labels, second: Labels) -> Value:
        dims = [*term.sizes(batch), product(term.sizes(first)), product(term.sizes(second))]
        return g.reshape(term.arranged(g, [*batch, *first, *second]), dims)

    y = matmul(g, matrices(a, rows, inner), matrices(b, inner, columns))
    return _Term(g.reshape(y, [*y.dims[:-2], *a.sizes(rows), *b.sizes(columns)]), [*batch, *rows, *columns])


def contract(
    g: Builder, operands: Sequence[tuple[Value, Labels]], output: Labels, path: Sequence[int] | None = None
) -> Value:
    """`path` names the pairs to multiply in turn, as opt_einsum does. By default, left to right."""
    wide = {label for x, labels in operands for label, size in zip(labels, x.dims) if size != 1}
    terms = []
    for x, labels in operands:
        x = g.cast(x, DType.INT64) if x.dtype == DType.BOOL else x
        broadcast = [axis for axis, label in enumerate(labels) if x.dims[axis] == 1 and label in wide]
        terms.append(_diagonals(g, _Term(x, labels).without(g.squeeze(x, *broadcast), broadcast)))
    for step in range(len(terms) - 1):
        first, second = sorted(path[2 * step : 2 * step + 2]) if path else (0, 1)
        b, a = terms.pop(second), terms.pop(first)
        kept = list(dict.fromkeys([*output, *(label for term in terms for label in term.labels)]))
        terms.insert(len(terms) if path else 0, _multiplied(g, a, b, kept))
    return _summed(g, terms[0], output).arranged(g, output)


def _labels(term: str, rank: int) -> list[Hashable]:
    """An ellipsis becomes numbers that count from its end, since that is how it broadcasts."""
    head, _, tail = term.partition("...")
    return [*head, *range(len(head) + len(tail) - rank, 0), *tail]


@lowers(aten.einsum, promote=Promote.RESULT)
def einsum(g: Builder, equation: str, tensors: Sequence[Value], *, path: Sequence[int] | None) -> Value:
    terms, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    operands = [(x, _labels(term, x.rank)) for x, term in zip(tensors, terms.split(","), strict=True)]
    return contract(g, operands, _labels(output, g.result.rank), path)


@lowers(aten.tensordot, promote=Promote.RESULT)
def tensordot(g: Builder, a: Value, b: Value, a_axes: Sequence[int], b_axes: Sequence[int]) -> Value:
    partners = {theirs % b.rank: ours % a.rank for ours, theirs in zip(a_axes, b_axes)}
    left, right = range(a.rank), [partners.get(axis, a.rank + axis) for axis in range(b.rank)]
    return contract(g, [(a, left), (b, right)], sorted(set(left) ^ set(right)))


@lowers(aten.bilinear, promote=Promote.RESULT)
def bilinear(g: Builder, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    batch = range(a.rank - 1)
    y = contract(g, [(a, [*batch, "i"]), (weight, "oij"), (b, [*batch, "j"])], [*batch, "o"])
    return y if bias is None else y + bias


@lowers(aten._trilinear)
def trilinear(
    g: Builder,
    a: Value,
    b: Value,
    c: Value,
    a_lacks: Sequence[int],
    b_lacks: Sequence[int],
    c_lacks: Sequence[int],
    summed: Sequence[int],
    unroll_dim: int,
) -> Value:
    rank = a.rank + len(a_lacks)

    def without(axes: Sequence[int]) -> list[int]:
        return sorted(set(range(rank)) - {axis % rank for axis in axes})

    return contract(g, [(a, without(a_lacks)), (b, without(b_lacks)), (c, without(c_lacks))], without(summed))
