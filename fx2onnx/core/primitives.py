"""Targets of traced nodes that aten has no operator for. They are recorded and lowered."""

import enum
from typing import Any


class Primitive(enum.Enum):
    """Control flow, checks, sequences, optionals and fragments. Each comment gives the node's arguments."""

    # (condition, if_true, if_false): the branches are graphs without inputs, which read outer nodes directly.
    BRANCH = enum.auto()
    # (count, condition, carries, body): body(index, *carries) gives (condition, *carries, *scan outputs).
    LOOP = enum.auto()
    # (condition, message): the run fails unless the condition holds.
    CHECK = enum.auto()

    SEQUENCE = enum.auto()  # (tensors)
    SEQUENCE_APPEND = enum.auto()  # (sequence, tensor)
    SEQUENCE_INSERT = enum.auto()  # (sequence, index, tensor), with an index from 0 to the length
    SEQUENCE_ERASE = enum.auto()  # (sequence, index)
    SEQUENCE_AT = enum.auto()  # (sequence, index)
    SEQUENCE_LENGTH = enum.auto()  # (sequence)
    SEQUENCE_JOIN = enum.auto()  # (sequence, dim, stack)

    IS_PRESENT = enum.auto()  # (optional)
    CONTENT = enum.auto()  # (optional)

    # (fragment, tensors): the ONNX nodes that a symbolic function built. Calling it evaluates them.
    FRAGMENT = enum.auto()

    def __call__(self, *args: Any) -> Any:
        if self is Primitive.FRAGMENT:
            return args[0].evaluate(args[1])
        raise TypeError(f"{self} exists only in traced graphs")  # fx wants its targets callable

    @property
    def __name__(self) -> str:
        return str(self)  # fx prints a graph by its targets' names

    def __str__(self) -> str:
        return self.name.lower()
