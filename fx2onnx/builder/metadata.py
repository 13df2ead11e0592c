"""Typed keys for the `meta` of ONNX nodes, values and models. Nothing in `meta` is saved to the file.

A key that one module alone uses, or whose type belongs to a later layer, is defined in that module.
"""

from typing import Generic, TypeAlias, TypeVar

import onnx_ir as ir

T = TypeVar("T")
_Owner: TypeAlias = ir.Node | ir.Value | ir.Model


class MetaKey(str, Generic[T]):
    """A key of `meta` that knows the type of its entry. `key in owner.meta` tests for the entry."""

    __slots__ = ()

    def get(self, owner: _Owner) -> T | None:
        """The owner's entry, or None."""
        return owner.meta.get(self)

    def of(self, owner: _Owner) -> T:
        """The owner's entry, which must exist."""
        return owner.meta[self]

    def set(self, owner: _Owner, entry: T) -> None:
        """Stores the owner's entry."""
        owner.meta[self] = entry

    def setdefault(self, owner: _Owner, default: T) -> T:
        """The owner's entry, which is first set to `default` if there is none."""
        return owner.meta.setdefault(self, default)


# On a node that carries a run-time check: its message, or "" if it only makes an output wait for checks.
# No optimization may rewrite or look through the node.
CHECK = MetaKey[str]("check")
# On a weight, or on an input that replaces one: the name that it is to be stored under.
WEIGHT_NAME = MetaKey[str]("name")
# On a weight that is computed from others when it is read: the number of operators that this takes.
LAZY_STEPS = MetaKey[int]("lazy_steps")
