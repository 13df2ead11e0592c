"""A list of tensors whose length is known only at run time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from fx2onnx.capture.tensors import Memory
from fx2onnx.capture.tracer import Tracer
from fx2onnx.capture.types import SequenceType, TensorType
from fx2onnx.primitives import Primitive

EMPTY = SequenceType(torch.float32, (), is_empty=True)


class Mismatch(Exception):
    """Two values cannot be one value of the graph. The message says how they differ."""


def join_sequences(a: SequenceType, b: SequenceType) -> SequenceType:
    if a.is_empty or b.is_empty:
        return b if a.is_empty else a
    if (a.dtype, len(a.shape)) != (b.dtype, len(b.shape)):
        raise Mismatch("a list of tensors that differ in dtype or rank")
    return SequenceType(a.dtype, tuple(m if m == n else None for m, n in zip(a.shape, b.shape)))


class Elsewhere:
    """Stands in a list for elements that exist only in the graph. Torch hands calls with it to the tracer."""

    @classmethod
    def __torch_function__(cls, func: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{func.__name__} cannot take a list of varying length; use torch.cat or torch.stack")


class TracedList(list[Any]):
    """Appending is a write to its memory, so branches and loops carry it as they carry a tensor's."""

    is_traced = True

    def __init__(self, tracer: Tracer, node: fx.Node) -> None:
        super().__init__([Elsewhere()])
        self.tracer, self.memory = tracer, Memory(node, len(tracer.scopes))

    @classmethod
    def of(cls, tracer: Tracer, tensors: Sequence[Any]) -> "TracedList":
        traced = cls(tracer, tracer.primitive(Primitive.SEQUENCE, (), EMPTY))
        for tensor in tensors:
            traced.append(tensor)
        return traced

    @property
    def node(self) -> fx.Node:
        return self.tracer.present(self.memory)

    def append(self, tensor: Any) -> None:
        if not isinstance(tensor, Tensor):
            raise Mismatch(f"a list of varying length that holds a {type(tensor).__name__}")
        window = self.tracer.traced(tensor).window
        typed = join_sequences(self.node.meta["type"], SequenceType(window.type.dtype, window.type.shape))
        self.tracer.overwrite(
            self.memory, self.tracer.primitive(Primitive.SEQUENCE_APPEND, (self.node, tensor), typed)
        )
        window.memory.maybe_shared[self.memory] = None

    def extend(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            self.append(tensor)

    def copy(self) -> "TracedList":
        return TracedList(self.tracer, self.node)

    def length(self) -> Any:
        if self.node.meta["type"].is_empty:
            return 0
        tracer, key = self.tracer, (Primitive.SEQUENCE_LENGTH, self.node)
        return tracer.results(
            tracer.once(key, lambda: tracer.primitive(key[0], key[1:], tracer.symbols.new_size(None)))
        )

    def joined(self, dim: int, stack: bool) -> Tensor:
        """As `torch.stack` or `torch.cat`."""
        typed = self._element_type()
        shape = list(typed.shape)
        if stack:
            shape.insert(dim := dim % (len(shape) + 1), self.tracer.symbols.unwrap(self.length()))
        else:
            shape[dim := dim % len(shape)] = self.tracer.symbols.new_size(None)
        typed = TensorType.contiguous(typed.dtype, shape)
        return self.tracer.results(
            self.tracer.primitive(Primitive.SEQUENCE_JOIN, (self.node, dim, stack), typed)
        )

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            self._refuse("slicing")
        index = index.item() if isinstance(index, Tensor) else index
        element = self.tracer.results(
            self.tracer.primitive(Primitive.SEQUENCE_AT, (self.node, index), self._element_type())
        )
        element.window.memory.maybe_shared[self.memory] = None
        return element

    def __len__(self) -> int:
        return int(self.length())

    def __bool__(self) -> bool:
        return bool(self.length() > 0)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return (self[index] for index in reversed(range(len(self))))

    def __iadd__(self, tensors: Iterable[Any]) -> "TracedList":  # type: ignore[misc]
        self.extend(tensors)
        return self

    def __add__(self, tensors: Any) -> "TracedList":
        return self.copy().__iadd__(tensors)

    def __repr__(self) -> str:
        return "a list of varying length"

    def _element_type(self) -> TensorType:
        typed = self.node.meta["type"]
        if typed.is_empty:
            raise IndexError("the list is empty")
        return TensorType.contiguous(
            typed.dtype, [self.tracer.symbols.new_size(None) if n is None else n for n in typed.shape]
        )

    def _refuse(self, what: str = "this operation", *_: Any, **__: Any) -> NoReturn:
        what = what if isinstance(what, str) else "this operation"
        self.tracer.abort(
            f"A list whose length varies does not support {what}.",
            "It can be appended to, indexed, iterated, stacked and concatenated. Otherwise, stack it first.",
        )

    __setitem__ = __delitem__ = __radd__ = __mul__ = __rmul__ = __imul__ = __contains__ = __eq__ = _refuse  # type: ignore[assignment]
    clear = count = index = insert = pop = remove = reverse = sort = _refuse  # type: ignore[assignment]
