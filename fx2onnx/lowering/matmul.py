"""Matrix products and tensor contractions."""

import string
from collections.abc import Hashable, Sequence

import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.errors import Refusal
from fx2onnx.lowering.reductions import sum_
from fx2onnx.lowering.registry import Promote, lowers
from fx2onnx.symbolic import Number, Size, is_static

aten = torch.ops.aten

# A name for each axis of a tensor. Axes with the same name are matched, as in einsum.
Labels = Sequence[Hashable]


@lowers(
    *(aten.matmul, aten.linalg_matmul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot, aten._int_mm),
    promote=Promote.RESULT,
)
def matmul(g: Builder, a: Value, b: Value, out_dtype: DType | None = None) -> Value:
    # ONNX Runtime mistreats vectors, both when they are empty and when it fuses a Transpose beside them.
    if b.rank == 1:
        return g.squeeze(matmul(g, a, g.unsqueeze(b, 1)), -1)
    if a.rank == 1:
        return g.squeeze(matmul(g, g.unsqueeze(a, 0), b), -2)
    if a.dims[-1] == 0:
        return g.full(_product_dims(a, b), 0, a.dtype)
    return a @ b


def _product_dims(a: Value, b: Value) -> list[Size]:
    rank = max(a.rank, b.rank)
    left, right = ((1,) * (rank - x.rank) + x.dims for x in (a, b))
    return [*(n if m == 1 else m for m, n in zip(left[:-2], right[:-2])), left[-2], right[-1]]


@lowers(aten.linear, promote=Promote.RESULT)
def linear(g: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    if x.rank == weight.rank == 2 and x.dtype.is_floating_point():
        return g.Gemm(x, weight, bias, transB=1)
    y = matmul(g, x, g.transpose(weight) if weight.rank == 2 else weight)
    return y if bias is None else y + bias


def _added(g: Builder, start: Value, product: Value, beta: Number, alpha: Number) -> Value:
    """`beta * start + alpha * product`. As in BLAS, a `beta` of zero drops `start`, NaN and all."""
    if product.dtype == DType.BOOL:
        return (start & g.value(beta, DType.BOOL)) | (product & g.value(alpha, DType.BOOL))
    product = product if alpha == 1 else product * g.value(alpha, product.dtype)
    if beta == 0:
        return product
    return product + (start if beta == 1 else start * g.value(beta, start.dtype))


@lowers(aten.addmm.default, aten.addmv, aten.baddbmm.default, promote=Promote.RESULT)
def addmm(g: Builder, start: Value, a: Value, b: Value, *, beta: Number, alpha: Number) -> Value:
    # Gemm's factors are float32 attributes, which would round those of a float64 product.
    fits = (alpha, beta) == (1, 1) or (a.dtype != DType.DOUBLE and is_static(alpha, beta) and beta != 0)
    if b.rank == 2 and a.dtype.is_floating_point() and fits:
        factors = {name: float(n) for name, n in (("alpha", alpha), ("beta", beta)) if n != 1}
        return g.Gemm(a, b, start, **factors)
    return _added(g, start, matmul(g, a, b), beta, alpha)


@lowers(aten.addbmm, promote=Promote.RESULT)
def addbmm(g: Builder, start: Value, a: Value, b: Value, *, beta: Number, alpha: Number) -> Value:
    return _added(g, start, sum_(g, matmul(g, a, b), 0), beta, alpha)


@lowers(aten.outer, aten.ger, promote=Promote.RESULT)
def outer(g: Builder, a: Value, b: Value) -> Value:
    column = g.unsqueeze(a, 1)
    return column & b if a.dtype == DType.BOOL else column * b


@lowers(aten.addr, promote=Promote.PRECISE)
def addr(g: Builder, start: Value, a: Value, b: Value, *, beta: Number, alpha: Number) -> Value:
    return _added(g, start, outer(g, a, b), beta, alpha)


def contract(g: Builder, operands: Sequence[tuple[Value, Labels]], output: Labels) -> Value:
    """An Einsum in its plainest form, on which runtimes agree: lower case, no ellipsis, no broadcasting."""
    sizes: dict[Hashable, Size] = {}
    for x, labels in operands:
        sizes |= {label: size for label, size in zip(labels, x.dims) if sizes.get(label, 1) == 1}
    if len(sizes) > len(string.ascii_lowercase):
        raise Refusal("Einsum has 26 letters for its axes. Split the contraction in two.")
    letters = dict(zip(sizes, string.ascii_lowercase))
    dtype = DType.INT64 if operands[0][0].dtype == DType.BOOL else operands[0][0].dtype
    inputs, terms = [], []
    for x, labels in operands:
        broadcast = [axis for axis, label in enumerate(labels) if x.dims[axis] == 1 and sizes[label] != 1]
        inputs.append(g.cast(g.squeeze(x, *broadcast), dtype))
        terms.append("".join(letters[label] for axis, label in enumerate(labels) if axis not in broadcast))
    equation = f"{','.join(terms)}->{''.join(letters[label] for label in output)}"
    return g.Einsum(*inputs, equation=equation, outputs=Type(dtype, tuple(sizes[label] for label in output)))


def _labels(term: str, rank: int) -> list[Hashable]:
    """An ellipsis becomes numbers that count from its end, since that is how it broadcasts."""
    head, _, tail = term.partition("...")
    return [*head, *range(len(head) + len(tail) - rank, 0), *tail]


@lowers(aten.einsum, promote=Promote.RESULT)
def einsum(g: Builder, equation: str, tensors: Sequence[Value], *, path: Sequence[int] | None) -> Value:
    """`path` only suggests an order for the products."""
    terms, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    operands = [(x, _labels(term, x.rank)) for x, term in zip(tensors, terms.split(","), strict=True)]
    return contract(g, operands, _labels(output, g.result.rank))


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
