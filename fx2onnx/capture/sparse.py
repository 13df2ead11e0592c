"""Sparse tensors, traced as the dense tensors of their indices and values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fx2onnx.capture.tracer.python_data import tensor_of
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.pytree import flattened

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
_REDUCTIONS = {"max": "amax", "min": "amin"}


def _refuse(use: object) -> NoReturn:
    active_tracer().abort(
        f"ONNX has no sparse tensors, and {use} has no form on their indices and values.",
        "Call `.to_dense()` first, or work on `.indices()` and `.values()`.",
    )


class Sparse(Tensor):
    """A proxy for a sparse tensor. Only the functions that `sparse_call` knows take it."""

    places: Tensor  # a row for each axis, and a column for each entry, in the order in which eager has them
    entries: Tensor
    format: torch.layout
    is_sorted: bool  # and free of duplicates

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type["Sparse"],
        places: Tensor,
        entries: Tensor,
        shape: Sequence[Any],
        layout: torch.layout = COO,
        is_sorted: bool = False,
    ) -> "Sparse":
        if entries.ndim != 1 or len(shape) != (2 if layout != COO else places.shape[0]):
            _refuse("one with dense or batch dimensions")
        self = Tensor._make_wrapper_subclass(
            cls, list(shape), [0] * len(shape), 0, dtype=entries.dtype, storage_size=0
        )
        self.places, self.entries, self.format, self.is_sorted = places, entries, layout, is_sorted
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, *args: Any, **kwargs: Any) -> NoReturn:  # type: ignore[override]
        _refuse(op)

    layout = property(lambda self: self.format)
    is_sparse = property(lambda self: self.format == COO)
    is_sparse_csr = property(lambda self: self.format == CSR)

    def with_entries(self, entries: Tensor) -> "Sparse":
        """A tensor with other values in the same places."""
        return Sparse(self.places, entries, self.shape, self.format, self.is_sorted)


def sparse_call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of one of `SPARSE_FUNCTIONS`, or NotImplemented if no sparse tensor takes part."""
    if function in _MAKERS:
        return _MAKERS[function](*args, **kwargs)
    if not any(isinstance(arg, Tensor) and arg.layout != torch.strided for arg in args):
        return NotImplemented
    if "out" in kwargs:
        _refuse("`out=`")
    return _OPERATIONS[function](*map(_as_proxy, args), **kwargs)


def _as_proxy(x: Any) -> Any:
    """A sparse tensor of the model's as a proxy on its parts. Any other value is returned as it is."""
    if not isinstance(x, Tensor) or type(x) is Sparse or x.layout not in (COO, CSR, CSC):
        return x
    with _disable_current_modes():
        x = x.detach()
        if x.layout == COO:
            parts = x._indices(), x._values(), x.shape, COO, x.is_coalesced()
        else:
            rows = (x if x.layout == CSR else x.mT).to_sparse_coo()._indices()
            parts = rows if x.layout == CSR else rows.flip(0), x.values(), x.shape, x.layout, True
    return Sparse(*parts)


# Making and converting


def _given(data: Any, dtype: torch.dtype | None) -> Tensor:
    return data.to(dtype or data.dtype) if isinstance(data, Tensor) else tensor_of(data, dtype)


def _from_coordinates(
    indices: Any,
    values: Any,
    size: Any = None,
    *,
    dtype: Any = None,
    is_coalesced: Any = None,
    **options: Any,
) -> Sparse:
    places = _given(indices, torch.int64)
    shape = [(row.max() + 1).item() for row in places] if size is None else size
    return Sparse(places, _given(values, dtype), shape, COO, bool(is_coalesced))


def _from_rows(
    crow_indices: Any, col_indices: Any, values: Any, size: Any = None, *, dtype: Any = None, **options: Any
) -> Sparse:
    starts, columns = _given(crow_indices, None), _given(col_indices, None)
    if starts.ndim != 1 or starts.dtype != torch.int64:
        _refuse("one with batch dimensions or 32-bit indices")
    rows = torch.repeat_interleave(starts[1:] - starts[:-1], output_size=columns.shape[0])
    shape = (starts.shape[0] - 1, (columns.max() + 1).item()) if size is None else size
    return Sparse(torch.stack([rows, columns]), _given(values, dtype), shape, CSR, True)


def _converted(default: torch.layout, x: Tensor, *args: Any, layout: Any = None, **options: Any) -> Sparse:
    layout, x = layout or default, _as_proxy(x)
    if layout not in (COO, CSR, CSC) or any(option is not None for option in (*args, *options.values())):
        _refuse("this conversion")
    if not isinstance(x, Sparse):
        places = x.nonzero().t()
        x = Sparse(places, x[tuple(places)], x.shape, COO, True)
    if x.format == layout:
        return x
    if layout == CSC:
        return _transposed(_converted(CSR, _transposed(x)))
    x = Sparse(x.places, x.entries, x.shape, COO, x.is_sorted and x.format != CSC)
    x = _coalesced(x) if layout == CSR else x
    return Sparse(x.places, x.entries, x.shape, layout, x.is_sorted)


def _positions(x: Sparse) -> Tensor:
    """Where each entry lies in the flattened tensor."""
    return functools.reduce(
        lambda at, axis: at * x.shape[axis] + x.places[axis], range(1, x.ndim), x.places[0]
    )


def _coalesced(x: Sparse) -> Sparse:
    if x.is_sorted:
        return x
    positions, slots = torch.unique(_positions(x), return_inverse=True)
    count = positions.shape[0]
    places = x.places.new_zeros(x.ndim, count).index_copy(1, slots, x.places)
    return Sparse(places, x.entries.new_zeros(count).index_add(0, slots, x.entries), x.shape, COO, True)


def _dense(x: Sparse) -> Tensor:
    return x.entries.new_zeros(x.numel()).index_add(0, _positions(x), x.entries).view(x.shape)


def _transposed(x: Sparse, dim0: int = 0, dim1: int = 1) -> Sparse:
    if x.ndim != 2 or dim0 % 2 == dim1 % 2:
        _refuse("this transposition")
    layout = {COO: COO, CSR: CSC, CSC: CSR}[x.format]
    return Sparse(x.places.flip(0), x.entries, x.shape[::-1], layout, layout != COO)


def _starts(axis: int, x: Sparse) -> Tensor:
    """Where the entries of each row or column start, and the last end."""
    ends = x.places[axis] + 1
    return ends.new_zeros(x.shape[axis] + 1).index_add(0, ends, torch.ones_like(ends)).cumsum(0)


def _on_entries(function: Callable[..., Tensor], x: Any, *args: Any, **kwargs: Any) -> Any:
    """Applies a cast, or a product with a number. Both leave a zero as it is."""
    if not isinstance(x, Sparse):
        _refuse(function.__name__)
    entries = function(x.entries, *args, **kwargs)
    return x if entries is x.entries else x.with_entries(entries)


def _scaled(function: Callable[..., Tensor], x: Any, factor: Any) -> Any:
    if isinstance(factor, Tensor) and factor.ndim:
        _refuse(function.__name__)
    return _on_entries(function, x, factor)


# Products and sums


def _product(a: Tensor, b: Tensor, reduce: str = "sum") -> Tensor:
    """Each entry scales the row of `b` that its column names, and is added to the row of the result."""
    if isinstance(a, Sparse) == isinstance(b, Sparse) or max(a.ndim, b.ndim) > 2:
        _refuse("a product of two of them, or of batches,")
    if not isinstance(a, Sparse):
        return _product(_transposed(b), a.t()).t()  # type: ignore[arg-type]
    rows, columns = a.places
    terms = b.index_select(0, columns) * (a.entries if b.ndim == 1 else a.entries[:, None])
    total = terms.new_zeros(a.shape[0], *b.shape[1:])
    if reduce == "sum":
        total = total.index_add(0, rows, terms)
    else:
        targets = rows[:, None].expand_as(terms)
        total = total.scatter_reduce(0, targets, terms, _REDUCTIONS.get(reduce, reduce), include_self=False)
    active_tracer().traced(total).storage_view.storage.is_layout_known = False
    return total


def _added_product(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if isinstance(x, Sparse):
        _refuse("addmm")
    product = _product(a, b) * alpha
    return product if isinstance(beta, (int, float)) and beta == 0 else product + x * beta


def _sum(x: Sparse, dim: Any = None) -> Tensor:
    if x.format != COO:
        _refuse("the sum of a compressed one")
    summed = range(x.ndim) if dim is None else {axis % x.ndim for axis in flattened(dim)}
    if not (kept := [axis for axis in range(x.ndim) if axis not in summed]):
        return x.entries.sum()
    return _coalesced(Sparse(x.places[kept], x.entries, [x.shape[axis] for axis in kept]))


def _whole_sum(x: Sparse, *args: Any, **kwargs: Any) -> Tensor:
    return _refuse("`sum` over some dimensions, unlike `torch.sparse.sum`,") if args or kwargs else _sum(x)


_MAKERS: dict[Any, Callable[..., Any]] = {
    torch.sparse_coo_tensor: _from_coordinates,
    torch.sparse_csr_tensor: _from_rows,
    **dict.fromkeys((Tensor.to_sparse, Tensor.to_sparse_coo), functools.partial(_converted, COO)),
    Tensor.to_sparse_csr: functools.partial(_converted, CSR),
    Tensor.to_sparse_csc: functools.partial(_converted, CSC),
}
_PRODUCTS = (
    *(torch.mm, Tensor.mm, torch.mv, Tensor.mv, torch.spmm, torch.sparse.mm),
    *(torch.matmul, Tensor.matmul, Tensor.__matmul__),
)
_CASTS = (Tensor.to, Tensor.type_as, Tensor.float, Tensor.double, Tensor.cpu, Tensor.detach, Tensor.clone)
_SCALINGS = (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__, Tensor.div, Tensor.__truediv__)
_OPERATIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys((torch.addmm, torch.sparse.addmm), _added_product),
    **dict.fromkeys((torch.t, Tensor.t, Tensor.T.__get__, torch.transpose, Tensor.transpose), _transposed),  # type: ignore[attr-defined]
    **dict.fromkeys((torch.sum, Tensor.sum), _whole_sum),
    **dict.fromkeys((Tensor.indices, Tensor._indices), lambda x: x.places),
    **dict.fromkeys((Tensor.values, Tensor._values), lambda x: x.entries),
    **{function: functools.partial(_on_entries, function) for function in _CASTS},
    **{function: functools.partial(_scaled, function) for function in _SCALINGS},
    torch._sparse_sum: _sum,
    Tensor.coalesce: _coalesced,
    Tensor.is_coalesced: lambda x: x.is_sorted,
    Tensor.to_dense: _dense,
    Tensor._nnz: lambda x: x.entries.shape[0],
    Tensor.sparse_dim: lambda x: x.ndim,
    Tensor.dense_dim: lambda x: 0,
    Tensor.row_indices: lambda x: x.places[0],
    Tensor.col_indices: lambda x: x.places[1],
    Tensor.crow_indices: functools.partial(_starts, 0),
    Tensor.ccol_indices: functools.partial(_starts, 1),
}
SPARSE_FUNCTIONS = frozenset((*_MAKERS, *_OPERATIONS))
