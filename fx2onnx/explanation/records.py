"""The facts of an explanation, as plain data. Their fields are the keys of its JSON."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self, TypeVar

K = TypeVar("K", bound=Hashable)
_OUR_SYMBOL = re.compile(r"\b(size_[a-z_]+|unk)\d")
_LONGEST_FORMULA = 24


@dataclass(frozen=True)
class Place:
    """A line of source code."""

    file: str = ""  # from its top package down
    line: int = 0
    code: str = ""  # the line's text, or the name of the function that starts there
    path: str = ""  # on this machine

    def __str__(self) -> str:
        return f"{self.file}:{self.line}  {self.code}".strip() if self.file else self.code


@dataclass(frozen=True)
class Step:
    """One elementary operator within an operation."""

    name: str  # after "MODULE:", it names an intermediate
    call: str  # such as "rsqrt(add)"
    result: str
    source: Place | None  # the line of the definition that asks for it
    updates: str  # the buffer that it becomes, if any


@dataclass(frozen=True)
class NativeKernel:
    """A native kernel of PyTorch that eager runs for an operation."""

    operator: str
    dispatch_key: str
    backend: str  # for a convolution, the implementation chosen for these inputs
    source: Place

    def __str__(self) -> str:
        backend = f", backend {self.backend}" if self.backend else ""
        return f"{self.source}  ({self.operator}, {self.dispatch_key}{backend})".strip()


@dataclass(frozen=True)
class OnnxNode:
    """One node of the exported graph."""

    position: int  # in the graph, counting the nodes of branches and loops where they stand
    op_type: str
    inputs: tuple[str, ...]
    outputs: Mapping[str, str]  # each with its type
    attributes: Mapping[str, str]

    def __str__(self) -> str:
        arguments = [*self.inputs, *(f"{name}={value}" for name, value in self.attributes.items())]
        return f"{', '.join(self.outputs)} = {self.op_type}({', '.join(arguments)})"


@dataclass(frozen=True)
class Outcome:
    """What an operation is in ONNX."""

    lowered_to: tuple[str, ...] = ()  # the types of its nodes before the passes
    nodes: tuple[OnnxNode, ...] = ()
    passes: tuple[str, ...] = ()  # such as "folded into conv1 (fuse_batch_norm)"
    blocker: str = ""  # why it cannot be exported


@dataclass(frozen=True)
class Operation:
    """One call of an operator by the model."""

    name: str  # such as "layer1.0.conv1:conv2d"
    operator: str
    module: str
    source: Place
    source_module: str  # whose code the line is: a layer of torch's is called from its parent's line
    arguments: Mapping[str, str] = field(default_factory=dict)  # less those left at their default
    results: tuple[str, ...] = ()
    inside: tuple[str, ...] = ()  # the branches and loops around it
    steps: tuple[Step, ...] = ()
    equivalent: str = ""  # for a convolution, runnable code
    decomposition: Place | None = None  # PyTorch's
    lowerings: tuple[Place, ...] = ()
    kernels: tuple[NativeKernel, ...] = ()
    onnx: Outcome = Outcome()
    multiply_adds: int = 0
    caveat: str = ""  # why that number is not exact
    parameters: Mapping[str, int] = field(default_factory=dict)  # the bytes of each that it reads
    buffers: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Cost:
    """The arithmetic and the memory of some operations."""

    multiply_adds: int
    parameter_bytes: int
    buffer_bytes: int

    @classmethod
    def of(cls, operations: Iterable[Operation]) -> Self:
        """The total cost of the operations. A tensor that several of them read is counted once."""
        multiply_adds, parameters, buffers = 0, dict[str, int](), dict[str, int]()
        for operation in operations:
            multiply_adds += operation.multiply_adds
            parameters.update(operation.parameters)
            buffers.update(operation.buffers)
        return cls(multiply_adds, sum(parameters.values()), sum(buffers.values()))


def costs_by(keys_of: Callable[[Operation], Iterable[K]], operations: Iterable[Operation]) -> dict[K, Cost]:
    """The cost of each group of operations. `keys_of` gives the groups that an operation belongs to."""
    groups = defaultdict(list)
    for operation in operations:
        for key in keys_of(operation):
            groups[key].append(operation)
    return {key: Cost.of(members) for key, members in groups.items()}


def enclosing_modules(module: str) -> list[str]:
    """The names of the root, which is "", and of each module down to this one."""
    parts = module.split(".") if module else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def is_readable(size: str) -> bool:
    """Whether a dynamic size is a name of the user's or a short formula of them."""
    return not _OUR_SYMBOL.search(size) and (size.isidentifier() or len(size) <= _LONGEST_FORMULA)
