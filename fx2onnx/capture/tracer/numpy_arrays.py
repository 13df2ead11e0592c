"""NumPy arrays that vary: `np.arange(x.shape[0])` on its way to torch, or counts that `.numpy()` reads."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import sympy
import torch
from torch import Tensor

from fx2onnx.capture.tracer.tracer import active_tracer

_INTS = (int, torch.SymInt)
_DTYPES = {
    np.dtype(name): getattr(torch, name) for name in ("bool", "uint8", "int32", "int64", "float32", "float64")
}


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    active_tracer().abort(
        "An array that varies with the inputs is handed to NumPy, whose work cannot be traced.",
        "Do that step with torch: keep it a tensor, or make it one with `torch.from_numpy`.",
    )


def _torch_dtype(dtype: Any) -> torch.dtype:
    return _DTYPES.get(np.dtype(dtype)) or _refuse()


def _with_number(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "TracedArray", number: Any) -> "TracedArray":
        kind = number.node.pytype if type(number) in (torch.SymInt, torch.SymFloat) else type(number)
        if kind not in (int, float):
            _refuse()
        dtype = _torch_dtype(operation(np.ones(1, self.dtype), kind(1)).dtype)
        operands = self.traced_tensor.to(dtype), torch.scalar_tensor(number, dtype=dtype)
        return TracedArray(operation(*operands[:: -1 if reflected else 1]))

    return method


def _of_counts(compute: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    def method(self: "TracedArray", *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or self.dtype != np.int64:
            _refuse()
        return _array_or_scalar(compute(self.traced_tensor))

    return method


def _array_or_scalar(x: Tensor) -> Any:
    """As NumPy returns it. Of its scalars, only an int64 computes what Python's number does."""
    if x.ndim:
        return TracedArray(x)
    if x.dtype != torch.int64:
        _refuse()
    number = x.item()
    if type(number) is not torch.SymInt:
        return np.int64(number)
    active_tracer().numpy.scalars |= number.node.expr.free_symbols
    return number


class TracedArray:
    """A proxy for an array. It can be read, cast, scaled, shifted and handed to torch, and no more."""

    def __init__(self, tensor: Tensor) -> None:
        if tensor.dtype not in _DTYPES.values():
            _refuse()
        self.traced_tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray  # for `isinstance`

    @property
    def dtype(self) -> np.dtype[Any]:
        """As `ndarray.dtype`."""
        return next(ours for ours, theirs in _DTYPES.items() if theirs == self.traced_tensor.dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        """As `ndarray.shape`, with symbolic sizes."""
        return tuple(self.traced_tensor.shape)

    @property
    def ndim(self) -> int:
        """As `ndarray.ndim`."""
        return self.traced_tensor.ndim

    def tolist(self) -> Any:
        """As `ndarray.tolist`."""
        return self.traced_tensor.tolist()

    def item(self) -> Any:
        """As `ndarray.item`, for an array of one element."""
        return self.traced_tensor.item()

    def __len__(self) -> int:
        return len(self.traced_tensor)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        for part in index if isinstance(index, tuple) else [index]:
            is_forward = isinstance(part, slice) and part.step is None
            if not is_forward and type(part) not in (*_INTS, np.int64):
                _refuse()
        return _array_or_scalar(self.traced_tensor[index])

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in (np.sum, np.max, np.min, np.cumsum) or not args or args[0] is not self:
            _refuse()
        return getattr(self, function.__name__)(*args[1:], **kwargs)

    def astype(self, dtype: Any) -> "TracedArray":
        """As `ndarray.astype`."""
        return TracedArray(self.traced_tensor.to(_torch_dtype(dtype), copy=True))

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(np.ndarray, name):
            _refuse()
        raise AttributeError(name)

    sum, max, min = _of_counts(torch.sum), _of_counts(torch.max), _of_counts(torch.min)
    cumsum = _of_counts(lambda x: x.flatten().cumsum(0))
    __add__ = __radd__ = _with_number(operator.add)
    __mul__ = __rmul__ = _with_number(operator.mul)
    __sub__, __rsub__ = _with_number(operator.sub), _with_number(operator.sub, reflected=True)
    __truediv__, __rtruediv__ = _with_number(operator.truediv), _with_number(operator.truediv, reflected=True)
    # Python's defaults for these would behave otherwise than an array does.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __eq__ = __ne__ = __bool__ = __repr__ = _refuse
    __setitem__ = __array_ufunc__ = __int__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def from_numpy(original: Callable[[Any], Tensor], array: Any, /) -> Tensor:
    """`torch.from_numpy`, which takes a `TracedArray` too."""
    return array.traced_tensor.detach() if type(array) is TracedArray else original(array)


def _must_vary(numbers: Any) -> bool:
    """Whether these are ints that cannot all be specialized. If they can, NumPy does the work."""
    if not all(isinstance(number, _INTS) for number in numbers):
        return False
    exprs = [number.node.expr for number in numbers if type(number) is torch.SymInt]
    handler: Any = active_tracer().shape_env.guard_handler
    return bool(exprs) and not handler.may_specialize(sympy.Tuple(*exprs))


def _arange(*bounds: Any, dtype: Any = None, **options: Any) -> Any:
    if options or not _must_vary(bounds):
        return NotImplemented
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    length = stop - start if type(step) is int and step == 1 else -((start - stop) // step)
    values = torch.arange(torch.sym_max(length, 0)) * step + start
    return TracedArray(values.to(_torch_dtype(int if dtype is None else dtype)))


def _filled(value: int, shape: Any, dtype: Any = None, *layout: Any, **options: Any) -> Any:
    shape = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if layout or options or not _must_vary(shape):
        return NotImplemented
    return TracedArray(torch.full(shape, value, dtype=_torch_dtype(dtype)))


# By the function that each stands for. NotImplemented calls the original.
ARRAY_FACTORIES: dict[Any, Callable[..., Any]] = {
    np.arange: _arange,
    np.zeros: functools.partial(_filled, 0),
    np.ones: functools.partial(_filled, 1),
}
