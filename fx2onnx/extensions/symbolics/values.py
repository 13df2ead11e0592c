"""The values, nodes and types that a symbolic function handles, in place of those of a TorchScript graph.

Each claims torch's class as its `__class__`, so that `parse_args` and torch's other helpers take it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import onnx
import torch

from fx2onnx.core.dtypes import DType, onnx_dtype, to_torch_dtype

CONSTANT, LIST, NONE = "onnx::Constant", "prim::ListConstruct", "prim::Constant"


@dataclass(frozen=True)
class JitTensorType:
    """What is known of a tensor. A size is a number, the name of a dynamic size, or None."""

    element: torch.dtype | None = None
    dims: tuple[int | str | None, ...] | None = None

    __class__ = property(lambda self: torch._C.TensorType)

    @classmethod
    def of(cls, given: Any) -> Self:
        """The type that an ONNX type, or one of torch's own, describes."""
        if type(given) is cls:
            return given
        if not isinstance(given, onnx.TypeProto):
            return cls(given.dtype(), None if given.dim() is None else tuple(given.varyingSizes()))
        tensor = given.tensor_type
        dims = (d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim)
        is_numeric = tensor.elem_type not in (DType.UNDEFINED, DType.STRING)
        element = to_torch_dtype(DType(tensor.elem_type)) if is_numeric else None
        return cls(element, tuple(dims) if tensor.HasField("shape") else None)

    def to_proto(self) -> onnx.TypeProto:
        """The type as ONNX states it."""
        element = DType.UNDEFINED if self.element is None else onnx_dtype(self.element)
        return onnx.helper.make_tensor_type_proto(element, self.dims)

    def completed_by(self, other: "JitTensorType") -> "JitTensorType":
        """This type, with what it leaves open taken from another."""
        dims = self.dims
        if dims is None:
            dims = other.dims
        elif other.dims is not None and len(other.dims) == len(dims):
            dims = tuple(theirs if ours is None else ours for ours, theirs in zip(dims, other.dims))
        return JitTensorType(self.element or other.element, dims)

    def with_dtype(self, dtype: torch.dtype) -> Self:
        return type(self)(dtype, self.dims)

    def with_sizes(self, sizes: Sequence[int | None] | None) -> Self:
        dims = None if sizes is None else tuple(None if n is None or n < 0 else int(n) for n in sizes)
        return type(self)(self.element, dims)

    def with_device(self, device: Any) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        """A query such as `scalarType` or `varyingSizes`, answered by torch's own type."""
        real: Any = torch._C.TensorType.get()
        if self.element is not None:
            real = real.with_dtype(self.element)
        if self.dims is not None:
            real = real.with_sizes([n if isinstance(n, int) else None for n in self.dims])
        return getattr(real, name)


@dataclass(eq=False)
class JitNode:
    """The node that made a value. An attribute is its kind, such as "i" or "fs", and what reads it."""

    qualified_name: str
    sources: Sequence["JitValue"] = ()
    attributes: Mapping[str, tuple[str, Callable[[], Any]]] = field(default_factory=dict)
    results: list["JitValue"] = field(default_factory=list)

    __class__ = property(lambda self: torch._C.Node)

    def kind(self) -> str:
        return self.qualified_name

    def mustBeNone(self) -> bool:
        return self.qualified_name == NONE

    def inputs(self) -> Any:
        return iter(self.sources)

    def outputs(self) -> Any:
        return iter(self.results)

    def inputsAt(self, index: int) -> "JitValue":
        return self.sources[index]

    def outputsAt(self, index: int) -> "JitValue":
        return self.results[index]

    def output(self) -> "JitValue":
        (result,) = self.results
        return result

    def attributeNames(self) -> list[str]:
        return list(self.attributes)

    def hasAttribute(self, name: str) -> bool:
        return name in self.attributes

    def kindOf(self, name: str) -> str:
        return self.attributes[name][0]

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name][1]()

    i = f = s = t = is_ = fs = ss = __getitem__

    def sourceRange(self) -> str:
        return ""

    def __repr__(self) -> str:
        return self.qualified_name


setattr(JitNode, "is", JitNode.__getitem__)


class JitValue:
    """A value of the fragment that a symbolic function builds."""

    __class__ = property(lambda self: torch._C.Value)

    def __init__(self, name: str, node: JitNode, proto: onnx.TypeProto, infer: Callable[[], None]) -> None:
        """`infer` updates the `proto` of every value from the whole fragment."""
        self.name, self.proto, self._node, self._infer = name, proto, node, infer
        node.results.append(self)

    @property
    def known(self) -> JitTensorType:
        """What is known so far of the value as a tensor."""
        return JitTensorType.of(self.proto)

    def node(self) -> JitNode:
        return self._node

    def type(self) -> Any:
        if self._node.mustBeNone():
            return torch._C.NoneType.get()
        if self._node.kind() == LIST:
            are_ints = all(v.known == JitTensorType(torch.int64, ()) for v in self._node.sources)
            return torch._C.ListType.ofInts() if are_ints else torch._C.ListType.ofTensors()
        if self.proto.HasField("sequence_type"):
            return torch._C.ListType.ofTensors()
        if self.known.dims is None or None in self.known.dims:
            self._infer()
        return self.known

    def setType(self, given: Any) -> Self:
        """Declares the type. For a standard operator, it only completes what ONNX infers."""
        if isinstance(given, torch._C.TensorType):
            declared, is_standard = (
                JitTensorType.of(given),
                self._node.kind().startswith(("onnx::", "prim::")),
            )
            self.proto = (self.known.completed_by(declared) if is_standard else declared).to_proto()
        return self

    def isCompleteTensor(self) -> bool:
        return self.known.element is not None and self.type().sizes() is not None

    def requiresGrad(self) -> bool:
        return False

    def debugName(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"a result of {self._node}" if self._node.sources else "an argument"
