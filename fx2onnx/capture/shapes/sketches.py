"""Tensors that are nothing but a type, on which our own meta functions run.

Making a fake tensor of symbolic size has torch compute its storage's size and test its strides, which costs
more than most meta functions do. A sketch becomes a fake tensor only for an operator that needs one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fx2onnx.capture.shapes.shape_env import TracingShapeEnv
from fx2onnx.core.symbolic import expr_of
from fx2onnx.core.types import TensorType

aten = torch.ops.aten


class Sketch(torch.Tensor):
    """A tensor with a type and no storage. It may be the operator's first argument, or a view of that."""

    typed: TensorType
    is_of_first: bool
    fake_mode: FakeTensorMode

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} is given a sketch outside a meta function")


class Sketching(TorchDispatchMode):
    """Makes sketches for the operators that only allocate or restride, and runs the rest on fake tensors."""

    def __init__(
        self,
        shape_env: TracingShapeEnv,
        fake_mode: FakeTensorMode,
        fake_of: Callable[[TensorType, bool], torch.Tensor],
    ) -> None:
        super().__init__()
        self._shape_env, self._fake_mode, self._fake_of = shape_env, fake_mode, fake_of

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def sketch(self, typed: TensorType, is_of_first: bool = False) -> Sketch:
        """A sketch of this type."""
        shape, strides = (list(map(self._shape_env.wrap, part)) for part in (typed.shape, typed.strides))
        sketch = torch.Tensor._make_wrapper_subclass(
            Sketch, shape, strides, 0, dtype=typed.dtype, storage_size=0
        )
        sketch.typed, sketch.is_of_first, sketch.fake_mode = typed, is_of_first, self._fake_mode
        return sketch

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.as_strided.default and type(args[0]) is Sketch:
            return self.sketch(self._type(args[0].dtype, *args[1:3]), args[0].is_of_first)
        if op is aten.new_empty.default:
            return self.sketch(self._type(kwargs.get("dtype") or args[0].dtype, args[1]))
        if op is aten.empty_strided.default:
            return self.sketch(self._type(kwargs.get("dtype") or torch.get_default_dtype(), *args))
        args, kwargs = pytree.tree_map_only(
            Sketch, lambda x: self._fake_of(x.typed, x.is_of_first), (args, kwargs)
        )
        with self._fake_mode:
            return op(*args, **kwargs)

    def _type(
        self, dtype: torch.dtype, sizes: Sequence[Any], strides: Sequence[Any] | None = None
    ) -> TensorType:
        shape_env = self._shape_env
        shape = tuple(map(shape_env.unwrap, sizes))
        for size in shape:
            if (isinstance(size, int) or shape_env.is_sure_of(size.expr)) and shape_env.guess(
                expr_of(size)
            ) < 0:
                raise RuntimeError(f"a tensor cannot have the negative size {size}")
        if strides is None:
            return TensorType.contiguous(dtype, shape)
        return TensorType(dtype, shape, tuple(map(shape_env.unwrap, strides)))
