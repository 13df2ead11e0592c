"""What eager PyTorch runs for a call, asked of the installed torch."""

import functools
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fx2onnx.capture.environment.patches import quiet_meta_functions
from fx2onnx.core.op_schemas import arguments_of
from fx2onnx.core.types import TensorType

aten = torch.ops.aten

_IMPLICIT = "CompositeImplicitAutograd"
_FALLBACKS = ("CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd", _IMPLICIT)
_BOOKKEEPING = re.compile(r"(new_)?empty|_unsafe_view|clone|lift_fresh")
_DECLARATION = re.compile(r"- func: ([\w.]+)\(")
_FIELD = re.compile(r"\s+(\w+(?:, \w+)*): (\w[\w.]*)")


@dataclass(frozen=True)
class Dispatch:
    """The kernel that eager runs for an operator, and where it is declared."""

    op: OpOverload
    key: str  # such as "CPU"
    function: str  # its name in PyTorch's C++, if that is declared
    file: str  # where it is declared, or else registered
    line: int
    backend: str = ""  # for a convolution, the implementation chosen for its arguments


@dataclass(frozen=True)
class _Declaration:
    line: int
    fields: dict[str, str]  # a function for each dispatch key, and settings such as "structured_delegate"


class _KernelRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.backends: dict[OpOverload, str] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "prim":  # a fake tensor is asked for its device that way
            self.backends.setdefault(op, "")
        if op is aten.convolution.default:
            self.backends[op] = torch._C._select_conv_backend(*args).name
        return op(*args, **kwargs or {})


def dispatches_of(
    op: OpOverload, arguments: Mapping[str, Any] | None, device: torch.device
) -> list[Dispatch]:
    """The kernels that a call ends in. Tensors are given by their static types, if those are known."""
    backends = {op: ""}
    if arguments and (op is aten.convolution.default or _registration(op, device)[0] == _IMPLICIT):
        # Without data, some calls cannot be followed. The operator's own entry is then all that is known.
        with suppress(Exception):
            backends = _followed(op, arguments, device) or backends
    return [_dispatch(leaf, device, backend) for leaf, backend in backends.items()]


def python_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """Torch's Python definition of the operator, or None."""
    return decomposition_table.get(op) or op.py_kernels.get(torch._C.DispatchKey.CompositeImplicitAutograd)


def _followed(op: OpOverload, arguments: Mapping[str, Any], device: torch.device) -> dict[OpOverload, str]:
    def fake(arg: Any) -> Any:
        if isinstance(arg, TensorType):
            return torch.empty_strided(arg.shape, arg.strides, dtype=arg.dtype, device=device)  # type: ignore[arg-type]
        return [fake(item) for item in arg] if isinstance(arg, (tuple, list)) else arg

    with quiet_meta_functions(), torch.no_grad(), FakeTensorMode(allow_fallback_kernels=False):
        args = [fake(arguments[a.name]) for a in arguments_of(op) if not a.is_keyword]
        kwargs = {a.name: fake(arguments[a.name]) for a in arguments_of(op) if a.is_keyword}
        with _KernelRecorder() as recorder:
            op(*args, **kwargs)
    recorded = recorder.backends
    return {
        o: b for o, b in recorded.items() if not o.is_view and not _BOOKKEEPING.match(o._opname)
    } or recorded


def _dispatch(op: OpOverload, device: torch.device, backend: str) -> Dispatch:
    key, file, line = _registration(op, device)
    declarations = _declarations()
    declared = declarations.get(op.name().removeprefix("aten::"))
    if declared is None:
        return Dispatch(op, key, "", file, line, backend)
    if key not in declared.fields:
        declared = declarations.get(declared.fields.get("structured_delegate", ""), declared)
    function = declared.fields.get(key) or declared.fields.get("Generic") or op._opname
    return Dispatch(op, key, function, _declarations_file(), declared.line, backend)


@functools.cache
def _registration(op: OpOverload, device: torch.device) -> tuple[str, str, int]:
    """The dispatch key that serves the device, and the file and line that registered its kernel."""
    dump = torch._C._dispatch_dump(op.name())
    for key in (torch._C._dispatch_key_for_device(device.type), *_FALLBACKS):
        if entry := re.search(rf"^{key}(?:\[alias\])?: (?:registered at (.+?):(\d+))?", dump, re.MULTILINE):
            return key, entry[1] or "", int(entry[2] or 0)
    return "", "", 0


@functools.cache
def _declarations_file() -> str:
    return str(resources.files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml"))


@functools.cache
def _declarations() -> dict[str, _Declaration]:
    """The entries of `native_functions.yaml`. A YAML parser would take seconds and lose line numbers."""
    found: dict[str, _Declaration] = {}
    fields: dict[str, str] = {}
    with suppress(ImportError, OSError), open(_declarations_file(), encoding="utf-8") as lines:
        for number, line in enumerate(lines, start=1):
            if declaration := _DECLARATION.match(line):
                fields = {}
                found[declaration[1]] = _Declaration(number, fields)
            elif entry := _FIELD.match(line):
                fields.update(dict.fromkeys(entry[1].split(", "), entry[2]))
    return found
