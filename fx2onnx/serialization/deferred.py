"""Tensors that pass for real ones, but hold only the way to read or compute their elements."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.core.pytree import flattened, map_nested
from fx2onnx.serialization.checkpoint import ComputedTensor, StoredTensor

aten = torch.ops.aten


class WeightIsWritten(RuntimeError):
    """Code writes to a deferred tensor, which has nowhere to keep the change."""

    def __init__(self) -> None:
        super().__init__("it writes to its own weights, so they cannot be streamed")


class ReadOnUse(Tensor):
    """A tensor that is read anew by each operator that needs its elements. So are its views."""

    read: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: Tensor, device: torch.device, read: Callable[[], Tensor]) -> Any:
        tensor = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        tensor.read = read
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # which no operator sees
            self._assign(value)
        else:
            super().__setattr__(name, value)

    def _assign(self, value: Tensor) -> None:
        raise WeightIsWritten

    @classmethod
    def _defers(cls, op: OpOverload) -> bool:
        return op.is_view  # so that a write through a view is seen

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(target, ReadOnUse) for target in _written_by(op, args, kwargs)):
            raise WeightIsWritten
        if not cls._defers(op):
            return _call(op, _elements_of, args, kwargs)
        device = next(x.device for x in flattened((args, [*kwargs.values()])) if isinstance(x, ReadOnUse))
        result = _call(op, _on_meta_device, args, kwargs)
        operands = _mapped(lambda x: _Operand(x) if isinstance(x, Tensor) else x, args, kwargs)

        def read(position: int) -> Tensor:
            return [*flattened(_call(op, _elements_of, *operands))][position]

        deferred = [cls(like, device, partial(read, n)) for n, like in enumerate(flattened(result))]
        return deferred[0] if isinstance(result, Tensor) else type(result)(deferred)


class Deferred(ReadOnUse):
    """A tensor whose operators give deferred tensors too, so that converting a checkpoint reads nothing."""

    stored: StoredTensor | None = None  # set while it is an entry of the file, in any dtype

    @staticmethod
    def of(stored: StoredTensor, dtype: torch.dtype) -> "Deferred":
        """An entry of a checkpoint, on the CPU."""
        like = torch.empty(stored.shape, dtype=dtype, device="meta")
        tensor = Deferred(like, torch.device("cpu"), partial(stored.read, dtype))
        tensor.stored = stored
        return tensor

    def computed(self) -> ComputedTensor:
        """The tensor as an entry of a checkpoint."""
        return ComputedTensor(self.dtype, tuple(self.shape), self.read)

    def _assign(self, value: Tensor) -> None:
        if (value.shape, value.stride(), value.dtype) != (self.shape, self.stride(), self.dtype):
            raise WeightIsWritten
        self.read, self.stored = _Operand(value).read, None

    @classmethod
    def _defers(cls, op: OpOverload) -> bool:
        gives_tensors = all("Tensor" in str(result.type) for result in op._schema.returns)
        return (
            gives_tensors and not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if stored := getattr(args[0], "stored", None):
            dtype = args[0].dtype
            if op in (aten.alias.default, aten.detach.default):
                return cls.of(stored, dtype)
            if op is aten._to_copy.default and dtype == stored.dtype:  # never held in both dtypes
                return cls.of(stored, (kwargs or {}).get("dtype") or dtype)
        return super().__torch_dispatch__(op, types, args, kwargs)


class _Operand:
    """A tensor as it is now, whatever is assigned or written to it before the operator runs."""

    def __init__(self, tensor: Tensor) -> None:
        self.read = tensor.read if isinstance(tensor, ReadOnUse) else tensor.detach().clone().detach


def _written_by(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    parameters = op._schema.arguments if op._schema.is_mutable else []
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [*flattened(written)]


def _mapped(function: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    return map_nested(function, args), {name: map_nested(function, x) for name, x in kwargs.items()}


def _call(op: OpOverload, convert: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = _mapped(convert, args, kwargs)
    return op(*args, **kwargs)


def _elements_of(value: Any) -> Any:
    return value.read() if isinstance(value, (ReadOnUse, _Operand)) else value


def _on_meta_device(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
