"""Matrix products."""

import torch

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.symbolic import Number, Size, is_static
from fx2onnx.lowering.reductions import sum_
from fx2onnx.lowering.registry import Promote, lowers

aten = torch.ops.aten


@lowers(
    *(aten.matmul, aten.linalg_matmul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot),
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
