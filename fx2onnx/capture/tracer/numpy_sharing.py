"""Memory that a traced tensor shares with a NumPy array, whose own reads and writes the trace cannot see."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import sympy
import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from fx2onnx.capture.environment.patches import patched
from fx2onnx.capture.environment.signals import Abort
from fx2onnx.capture.tracer.constants import is_constant, value_of
from fx2onnx.capture.tracer.tensors import MaybeClobbered, Storage, Traced
from fx2onnx.core.errors import Location, Problem

if TYPE_CHECKING:
    from fx2onnx.capture.tracer.tracer import Tracer

_REMEDY = "Make the tensor with `torch.tensor(array)`, which copies, or `.clone()` it."


@dataclass
class _Borrowed:
    """An array's memory, under a tensor."""

    tensor: Tensor
    array: np.ndarray | None  # a view that only this holds, if the array is known
    seen: Tensor  # the content that the graph last took from it, or gave to it
    original: Tensor | None = None  # the content before the tensor's first write
    written_at: Location | None = None


class NumpySharing:
    """Keeps tensors and arrays in step, and refuses a write that cannot reach the other side."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer = tracer
        self.borrowed: dict[Storage, _Borrowed] = {}
        self.scalars: set[sympy.Basic] = set()  # the symbols that are NumPy's scalars in eager
        self._lent: dict[Storage, list[weakref.ref[np.ndarray]]] = {}

    def from_numpy(self, array: np.ndarray, convert: Callable[[np.ndarray], Tensor]) -> Traced:
        """A traced tensor on the array's memory. `convert` is torch's own `from_numpy`."""
        view = array.view()
        with _untraced():
            tensor = convert(view)
        return self.borrow(tensor, view)

    def borrow(self, tensor: Tensor, array: np.ndarray | None = None) -> Traced:
        """A traced tensor for a real one whose memory belongs to an array."""
        with _untraced():
            seen = tensor.clone()
            traced = self._tracer.literal(seen)
        traced.storage_view.storage.is_layout_known = tensor.is_contiguous()
        self.borrowed[traced.storage_view.storage] = _Borrowed(tensor, array, seen)
        return traced

    def lend(self, storage: Storage, array: np.ndarray) -> None:
        """Notes that `Tensor.numpy` gave out this array. Its views keep it alive."""
        self._lent.setdefault(storage, []).append(weakref.ref(array))

    def before_read(self, storage: Storage) -> None:
        """Takes over what NumPy has written to borrowed memory since it was last read."""
        borrowed, tracer = self.borrowed[storage], self._tracer
        with _untraced():
            if _same_bits(borrowed.tensor, borrowed.seen):
                return
            if storage.depth < len(tracer.scopes):
                tracer.abort("An array under a tensor is changed in a branch or a loop.", _REMEDY)
            borrowed.seen = borrowed.tensor.clone()
            storage.node = tracer.literal(borrowed.seen).storage_view.node

    def before_write(self, storage: Storage, node: fx.Node | MaybeClobbered) -> None:
        """Passes a write on to the array that shares the memory."""
        tracer = self._tracer
        if any(array() is not None for array in self._lent.get(storage, ())):
            tracer.abort(
                "A tensor is written in place while a NumPy array shares its memory.",
                "Take the array with `.numpy().copy()`.",
            )
        if (borrowed := self.borrowed.get(storage)) is None:
            return
        is_foldable = isinstance(node, fx.Node) and is_constant(node) and storage.depth == len(tracer.scopes)
        if is_foldable and borrowed.array is not None and borrowed.array.flags.writeable:
            with _untraced():
                borrowed.original = borrowed.seen if borrowed.original is None else borrowed.original
                borrowed.tensor.copy_(value_of(node))  # type: ignore[arg-type]
                borrowed.seen, borrowed.written_at = borrowed.tensor.clone(), tracer.locator.here()
        elif _is_held_elsewhere(borrowed.array, [borrowed.array]):
            tracer.abort("A tensor is written in place, and so is the NumPy array under it.", _REMEDY)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Intercepts `torch.from_numpy`, which no mode sees, and afterwards undoes the writes to arrays."""
        convert = torch.from_numpy

        def from_numpy(array: np.ndarray) -> Tensor:
            is_traced = _get_current_dispatch_mode() is self._tracer and isinstance(array, np.ndarray)
            return self.from_numpy(array, convert) if is_traced else convert(array)

        try:
            with patched(torch, "from_numpy", from_numpy):
                yield
        finally:
            written = [b for b in self.borrowed.values() if b.original is not None]
            with _untraced():
                changed = [b for b in written if not _same_bits(b.tensor, b.original)]  # type: ignore[arg-type]
                for borrowed in reversed(changed):
                    borrowed.tensor.copy_(borrowed.original)  # type: ignore[arg-type]
        for borrowed in changed:
            if _is_held_elsewhere(borrowed.array, [b.array for b in self.borrowed.values()]):
                what = "A write to a tensor changes a NumPy array that outlives the call."
                raise Abort(Problem(what, borrowed.written_at, f"Keep state in a buffer. {_REMEDY}"))


@contextmanager
def _untraced() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return a.numpy().tobytes() == b.numpy().tobytes()


def _is_held_elsewhere(view: np.ndarray | None, ours: list[np.ndarray | None]) -> bool:
    """Whether anything but our views can reach its memory. NumPy bases every view on the memory's owner."""
    if view is None or not isinstance(view.base, np.ndarray) or not view.base.flags.owndata:
        return True
    alone = np.empty(0).view()
    count = sum(other is not None and other.base is view.base for other in ours)
    return sys.getrefcount(view.base) - count >= sys.getrefcount(alone.base)
