"""The tensors that the model handles while it is traced."""

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from fx2onnx.capture.tracer import subscripts
from fx2onnx.capture.tracer.constants import is_constant, value_of
from fx2onnx.core.errors import CaptureError, Location
from fx2onnx.core.types import TensorType

if TYPE_CHECKING:
    from fx2onnx.capture.tracer.tracer import Tracer


@dataclass(frozen=True)
class MaybeClobbered:
    """A storage's content after a write at `location` that may or may not have reached it."""

    location: Location


class ViewOp(NamedTuple):
    """How a view is taken from its parent: `op(parent, *args, **kwargs)[piece]`."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    piece: int | None


class Storage:
    """What one tensor and all its views share. `node` is that tensor's current value."""

    __slots__ = ("__weakref__", "depth", "is_layout_known", "links", "may_alias", "node")

    def __init__(self, node: fx.Node, depth: int) -> None:
        self.node: fx.Node | MaybeClobbered = node
        self.depth = depth  # of the branches and loops that it was made in
        self.may_alias: dict[Storage, None] = {}  # the storages that are this one on some paths only
        self.links: list[AliasLink] = []
        self.is_layout_known = True  # whether its views' strides are eager's


class AliasLink:
    """Joins the result of `op` to its source, where eager gives a view in some runs and a copy in others."""

    __slots__ = ("copy", "graph", "op", "source", "type")

    def __init__(self, op: OpOverload, source: "View", copy: "View") -> None:
        self.op, self.source, self.type, self.graph = op, source, copy.type, copy.node.graph
        self.copy = weakref.ref(copy.storage)  # one that nothing holds any more need not follow the source
        source.storage.links.append(self)
        copy.storage.links.append(self)

    def other_end(self, storage: Storage) -> Storage | None:
        """The storage that the link joins this one to, or None if that has been freed."""
        return self.copy() if storage is self.source.storage else self.source.storage


def mark_may_alias(storage: Storage | None, *others: Storage | None) -> None:
    """Marks storages as may-alias. After a write to one, reading another is an error."""
    for other in {o: None for first in others if first for o in (first, *first.may_alias)}:
        if storage is not None and other is not storage:
            storage.may_alias[other] = other.may_alias[storage] = None


class View:
    """A view of a `Storage`.

    `node` is valid while the storage still holds `seen`. After a write, the next read replays the view ops.
    """

    __slots__ = ("node", "parent", "seen", "step", "storage", "type")

    def __init__(
        self, node: fx.Node, storage: Storage, parent: "View | None" = None, step: ViewOp | None = None
    ) -> None:
        self.type: TensorType = node.meta["type"]
        self.node, self.storage, self.seen = node, storage, storage.node
        self.parent, self.step = parent, step


class Traced(torch.Tensor):
    """A tensor with symbolic sizes and no data. It always claims to be on the CPU."""

    storage_view: View
    tracer: "Tracer"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    # Torch's own Python functions index with the function mode off.
    __getitem__, __setitem__ = subscripts.getitem, subscripts.setitem

    @staticmethod
    def __new__(cls: type["Traced"], tracer: "Tracer", view: View) -> "Traced":
        wrap, typed = tracer.shape_env.wrap, view.type
        shape, strides = [wrap(n) for n in typed.shape], [wrap(n) for n in typed.strides]
        self = torch.Tensor._make_wrapper_subclass(cls, shape, strides, 0, dtype=typed.dtype, storage_size=0)
        self.storage_view, self.tracer = view, tracer
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Also called with the arguments of `torch.Tensor(...)`, when that returns a traced tensor."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only by a tensor that outlived its trace, as in a cache of the model's."""
        args, kwargs = pytree.tree_map_only(Traced, Traced.outside_its_trace, (args, kwargs or {}))
        return op(*args, **kwargs)

    def outside_its_trace(self) -> torch.Tensor:
        """The real value of a tensor that outlived its trace. Raises unless it is constant."""
        view = self.storage_view
        if view.seen is not view.storage.node or not is_constant(view.node):
            raise CaptureError(
                "A tensor from an earlier trace was kept outside the model, or used from another thread. "
                "Clear the cache that holds it, and keep such state in the model's attributes."
            )
        return value_of(view.node)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Traced({self.storage_view.type})"
