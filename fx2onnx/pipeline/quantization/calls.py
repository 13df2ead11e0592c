"""Calibration calls: checked, kept on disk, and split into those to fit on and those to measure on."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from fx2onnx.capture.inputs.source import Source
from fx2onnx.core.dtypes import to_torch_dtype
from fx2onnx.core.errors import InputError, Problem, brief
from fx2onnx.core.signature import Signature
from fx2onnx.core.tensors import as_real
from fx2onnx.pipeline.quantization.report import counted
from fx2onnx.pipeline.quantization.spool import Spool, Stored

_CALLS_PER_HELD_OUT, _MOST_HELD_OUT = 8, 8
_FORM = "Give a list of calls, each a tuple like `args`."


class StoredCall(NamedTuple):
    """The inputs of a graph for one call, in order."""

    description: str  # such as "calibration call 3"
    inputs: Sequence[Stored]


@dataclass(frozen=True)
class Calls:
    """The calls that a quantization is fitted on, and those that it is measured on."""

    calibration: Sequence[StoredCall]
    measured: Sequence[StoredCall]
    are_held_out: bool  # if not, the measured calls are the export's examples

    @property
    def description(self) -> str:
        """The measured calls in words, as in "6 held-out calls"."""
        return counted(len(self.measured), "held-out call" if self.are_held_out else "example")


def check_calibration(calibration: object, is_quantized: bool) -> None:
    """Raises at once for `calibration` that is of no use, is empty, or cannot be a collection of calls."""
    if calibration is None:
        return
    if not is_quantized:
        raise InputError('`calibration` is for quantization. Pass quantize="int8" or "int4" as well.')
    if isinstance(calibration, (torch.Tensor, np.ndarray, Mapping, str, bytes)) or not (
        isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    ):
        raise InputError.of(Problem(f"`calibration` is a {type(calibration).__name__}", None, _FORM))
    if isinstance(calibration, Collection) and not len(calibration):
        raise _empty()


def read_calls(graph: ir.Graph, source: Source, signature: Signature, calibration: Any) -> Calls:
    """The calibration calls, which are iterated over once. One in eight is held out."""
    calls = (
        [] if calibration is None else stored_calls(graph, source, signature, calibration, "calibration call")
    )
    if calibration is not None and not calls:
        raise _empty()
    if len(calls) < 2:
        return Calls(calls, stored_calls(graph, source, signature, source.calls, "example"), False)
    count = min(_MOST_HELD_OUT, -(-len(calls) // _CALLS_PER_HELD_OUT))
    held = {(2 * n + 1) * len(calls) // (2 * count) for n in range(count)}
    fitted = [call for index, call in enumerate(calls) if index not in held]
    return Calls(fitted, [calls[index] for index in sorted(held)], True)


def stored_calls(
    graph: ir.Graph, source: Source, signature: Signature, calls: Iterable[Any], noun: str
) -> list[StoredCall]:
    """The calls, given like `examples`, as inputs of the graph. Raises InputError for one that is unfit."""
    spool, stored, example = Spool(), [], signature.feeds(source.calls[0])
    names = [entry.name for entry in signature.inputs] + [s.name for s in signature.state if s.is_input]
    for number, call in enumerate(calls, 1):
        try:
            feeds = signature.feeds(source.call_of(call))
            inputs = [_checked(name, feeds[name], example[name], x) for name, x in zip(names, graph.inputs)]
        except InputError as error:
            raise InputError(f"{noun.capitalize()} {number} cannot be used. {error}") from None
        stored.append(StoredCall(f"{noun} {number}", [spool.put(value) for value in inputs]))
    return stored


def _empty() -> InputError:
    return InputError.of(Problem("`calibration` is empty", None, f"{_FORM} Or leave it out."))


def _checked(name: str, given: Any, example: Any, declared: ir.Value) -> Any:
    if given is None and isinstance(declared.type, ir.OptionalType):
        return None
    if isinstance(declared.type, ir.SequenceType) and isinstance(given, (list, tuple)):
        return [_tensor(name, item, None, declared) for item in given]
    return _tensor(name, given, example, declared)


def _tensor(name: str, given: Any, example: Any, declared: ir.Value) -> torch.Tensor:
    assert declared.dtype is not None
    dtype = to_torch_dtype(declared.dtype)
    if not isinstance(given, (torch.Tensor, np.ndarray, np.generic, int, float)):
        raise InputError(f"{name} is a {type(given).__name__}, where the example has a tensor.")
    try:
        tensor = given if isinstance(given, torch.Tensor) else torch.from_numpy(np.array(given))
        tensor = as_real(tensor.detach().cpu().resolve_neg())
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read: {brief(error)}") from None
    # Bytes for floats are usually pixels that were not scaled.
    if tensor.is_floating_point() != dtype.is_floating_point and type(given) is not int:
        raise InputError(
            f"{name} is {tensor.dtype}, where the graph takes {dtype}. Prepare it as the example."
        )
    _check_shape(name, tensor, declared.shape)
    tensor = tensor.to(dtype)
    if tensor.is_floating_point():
        # An additive mask holds infinities, and then so does the example's.
        has_infinity = isinstance(example, torch.Tensor) and not example.is_meta and example.isinf().any()
        if tensor.isnan().any() or (not has_infinity and tensor.isinf().any()):
            raise InputError(f"{name} holds NaN or infinity. Leave that call out.")
    return tensor


def _check_shape(name: str, tensor: torch.Tensor, shape: ir.Shape | None) -> None:
    if shape is None:
        return
    is_alike = len(shape) == tensor.ndim
    if not is_alike or any(isinstance(size, int) and size != own for size, own in zip(shape, tensor.shape)):
        remedy = "Give it that shape, or make the size dynamic." if is_alike else "Give it as many axes."
        sizes = ", ".join(map(str, shape))
        raise InputError(
            f"{name} has the shape {list(tensor.shape)}, where the graph takes [{sizes}]. {remedy}"
        )
