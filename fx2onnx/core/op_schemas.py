"""What the schemas of torch's operators say: their overloads, their arguments, and what they write to."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch._ops import OpOverload, OpOverloadPacket

# One overload, or a packet, which stands for all its overloads that write to nothing.
Operators: TypeAlias = OpOverload | OpOverloadPacket
# Where a tensor lives, and how it is laid out, mean nothing in ONNX.
PLACEMENT = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking"})


@dataclass(frozen=True)
class Argument:
    """One argument in an operator's schema."""

    name: str
    type: str  # as the schema prints it, such as "Optional[Tensor]"
    default: Any
    is_keyword: bool
    is_written: bool
    is_out: bool
    length: int | None  # of a list whose length is fixed, and which may be given as one item


@functools.cache
def arguments_of(op: OpOverload) -> tuple[Argument, ...]:
    """The operator's arguments, in the schema's order."""
    return tuple(
        Argument(a.name, str(a.type), a.default_value, a.kwarg_only, a.is_write, a.is_out, a.N)  # type: ignore[attr-defined]
        for a in op._schema.arguments
    )


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name, in the schema's order, with defaults filled in."""
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default)
        for index, argument in enumerate(arguments_of(op))
    }


@functools.cache
def writes(op: OpOverload) -> bool:
    """Whether the schema says that the operator mutates an argument."""
    return any(argument.is_written for argument in arguments_of(op))


def name_of(target: Any) -> str | None:
    """The name that an operator's overloads share, such as "aten::add"."""
    return target._schema.name if isinstance(target, OpOverload) else None


def registered_overloads(namespace: str) -> Iterator[OpOverload]:
    """Every overload that the dispatcher knows in a namespace, such as "aten"."""
    for qualified in torch._C._dispatch_get_all_op_names():
        owner, _, rest = qualified.partition("::")
        if owner == namespace:
            name, _, overload = rest.partition(".")
            yield getattr(getattr(getattr(torch.ops, owner), name), overload or "default")


def overloads_of(*operators: Operators) -> Iterator[OpOverload]:
    """The overloads that these operators stand for. Of a packet, those that do not mutate."""
    for operator in operators:
        if not isinstance(operator, OpOverloadPacket):
            yield operator
            continue
        for op in operator.op_overloads():
            # The rest are TorchScript's built-ins and the variants for named tensors.
            is_dispatched = (
                torch._C._dispatch_has_kernel(op.name()) and "name" not in op._overloadname.lower()
            )
            if is_dispatched and not writes(op):
                yield op
