"""Shims for the functions that cut a tensor into pieces, for when the number of pieces varies."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.autograph.paths.fallbacks import Site
from fx2onnx.capture.autograph.paths.paths import active_paths
from fx2onnx.capture.autograph.shims.arithmetic import is_symbolic
from fx2onnx.capture.autograph.shims.iteration import SymbolicIterable, as_symbolic_iterable, row_of
from fx2onnx.capture.control_flow.lists import TracedList
from fx2onnx.capture.tracer.tracer import active_tracer

IMPLEMENTS_PYTHON = True  # see `exceptions.implements_python`

_PARAMETERS = {"input": "x", "tensor": "x", "split_size_or_sections": "split_size"}


def pieces(site: Site, name: str, use: str, /, *args: Any, **kwargs: Any) -> Any:
    """The pieces that torch's function of this name gives. NotImplemented has torch make a tuple of them.

    A result that is unpacked or indexed has as many pieces as in the example, unless an argument counts them.
    """
    shim, kwargs = SPLITTING[name], {_PARAMETERS.get(key, key): arg for key, arg in kwargs.items()}
    try:
        given = inspect.signature(shim).bind(*args, **kwargs).arguments
    except TypeError:
        return NotImplemented
    is_counted = isinstance(given.get("split_size"), TracedList) or any(
        is_symbolic(given.get(count)) for count in ("chunks", "sections")
    )
    is_counted |= name == "tolist" and _has_no_usual_length(given["x"])
    if not (use or is_counted) or (result := shim(*args, **kwargs)) is NotImplemented:
        return NotImplemented
    # Chunks are few and their number rarely varies, so a tuple is the fallback.
    is_optional = name == "chunk" and use != "iterated" and not is_counted
    return result if not is_optional or active_paths.get().may_try(site) else NotImplemented


def _has_no_usual_length(x: Any) -> bool:
    """Whether the length depends on data, so that the example does not give one to fall back on."""
    return (
        x.ndim > 0
        and is_symbolic(x.shape[0])
        and active_tracer().shape_env.hint(x.shape[0].node.expr) is None
    )


def _unbind(x: Tensor, dim: int = 0) -> Any:
    return (
        SymbolicIterable(x.shape[dim], functools.partial(row_of, x, dim))
        if is_symbolic(x.shape[dim])
        else NotImplemented
    )


def _split(x: Tensor, split_size: Any, dim: int = 0) -> Any:
    if isinstance(split_size, TracedList):
        sizes: Any = split_size.as_tensor()
        starts = sizes.cumsum(0) - sizes
        return SymbolicIterable(
            sizes.shape[0], lambda i: x.narrow(dim, starts[i].item(), abs(sizes[i].item()))
        )
    size, step = x.shape[dim], split_size
    if not isinstance(step, (int, torch.SymInt)) or not is_symbolic(count := (size + step - 1) // step):
        return NotImplemented
    return SymbolicIterable(
        torch.sym_max(count, 1), lambda i: x.narrow(dim, i * step, torch.sym_min(step, size - i * step))
    )


def _chunk(x: Tensor, chunks: Any, dim: int = 0) -> Any:
    """As `x.chunk`, which leaves out empty chunks unless `x` itself is empty."""
    size = x.shape[dim]
    if not is_symbolic(size % chunks) and not is_symbolic(chunks):
        return NotImplemented
    if not is_symbolic(size % chunks):
        return SymbolicIterable(chunks, lambda i: x.narrow(dim, i * (size // chunks), size // chunks))
    step = (size + chunks - 1) // chunks
    count = (size + step - 1) // torch.sym_max(step, 1) + (chunks + 1) * (1 - torch.sym_min(size, 1))
    return SymbolicIterable(count, lambda i: x.narrow(dim, i * step, torch.sym_min(step, size - i * step)))


def _tensor_split(x: Tensor, sections: Any, dim: int = 0) -> Any:
    """As `x.tensor_split`, whose first pieces are longer by one."""
    if not is_symbolic(sections):
        return NotImplemented
    step, longer = divmod(x.shape[dim], sections)
    return SymbolicIterable(
        sections, lambda i: x.narrow(dim, i * step + torch.sym_min(i, longer), step + (i < longer))
    )


def _tolist(x: Tensor) -> Any:
    elements = as_symbolic_iterable(x)
    return (
        NotImplemented
        if elements is None
        else SymbolicIterable(elements.length, lambda index: elements.at(index).tolist())
    )


SPLITTING: dict[str, Callable[..., Any]] = {
    "unbind": _unbind,
    "split": _split,
    "chunk": _chunk,
    "tensor_split": _tensor_split,
    "tolist": _tolist,
}
