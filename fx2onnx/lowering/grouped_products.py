"""The products of mixture-of-experts layers: each group of rows meets only its own expert's weight."""

import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.lowering.registry import Promote, lowers

aten = torch.ops.aten


@lowers(aten._grouped_mm.default, "transformers::grouped_mm_fallback", promote=Promote.RESULT, keep=("offs",))
def grouped_mm(g: Builder, a: Value, b: Value, offs: Value | None = None) -> Value:
    """`offs` says where each group ends, along the one axis that is not already split by a third."""
    if offs is None:
        return a @ b
    if a.rank == b.rank:
        pairs = zip(_groups(g, a, offs, axis=1)[:-1], _groups(g, b, offs, axis=0))
        return g.stack([left @ right for left, right in pairs], 0)
    axis = 0 if a.rank == 2 else 1
    *groups, rest = _groups(g, b if axis else a, offs, axis)
    pairs = zip(_matrices(g, a), groups) if axis else zip(groups, _matrices(g, b))
    products = g.concat([left @ right for left, right in pairs], axis)
    return g.Pad(products, [0, 0, 0, rest.dims[1]] if axis else [0, 0, rest.dims[0], 0], outputs=g.result)


def _groups(g: Builder, x: Value, ends: Value, axis: int) -> tuple[Value, ...]:
    """One part for each group, and a last one for what lies in none."""
    ends = g.cast(ends, DType.INT64)
    sizes = g.value([ends, x.dims[axis]]) - g.value([0, ends])
    shapes = ((*x.dims[:axis], g.new_size(), *x.dims[axis + 1 :]) for _ in range(int(ends.dims[0]) + 1))
    return g.Split(x, sizes, axis=axis, outputs=[Type(x.dtype, shape) for shape in shapes])


def _matrices(g: Builder, stack: Value) -> tuple[Value, ...]:
    """Split as plain matrices, which a runtime can pack once when it loads them."""
    count, rows, columns = stack.dims
    matrices = [Type(stack.dtype, (rows, columns))] * int(count)
    return g.Split(g.reshape(stack, [count * rows, columns]), [rows] * int(count), outputs=matrices)
