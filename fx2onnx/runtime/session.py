"""Runs a model in ONNX Runtime, or in ONNX's reference evaluator, on torch tensors."""

import io
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from fx2onnx.core.dtypes import onnx_dtype, to_torch_dtype
from fx2onnx.core.errors import ExportError, InputError, brief
from fx2onnx.core.tensors import as_real
from fx2onnx.runtime.stopwatch import Stopwatch
from fx2onnx.serialization import save_model

CPU_PROVIDER = "CPUExecutionProvider"
_ERRORS_ARE_RAISED_NOT_LOGGED = 4
_MOST_BYTES_PASSED_IN_MEMORY = 16 << 20
_SECONDS_BETWEEN_LOOKS = 0.05
_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.uint16}


def import_onnxruntime() -> Any:
    """The `onnxruntime` module. Raises ExportError if it is not installed."""
    try:
        import onnxruntime
    except ImportError:
        raise ExportError(
            "Running a graph needs ONNX Runtime. Install onnxruntime or onnxruntime-gpu."
        ) from None
    return onnxruntime


def session_settings() -> Any:
    """New session options under which errors are raised and not also logged."""
    settings = import_onnxruntime().SessionOptions()
    settings.log_severity_level = _ERRORS_ARE_RAISED_NOT_LOGGED
    return settings


def start_session(
    model: str | bytes,
    *,
    optimize: bool = True,
    spins: bool = True,
    providers: Sequence[Any] = (CPU_PROVIDER,),
) -> Any:
    """A new `InferenceSession` for a path or a serialized model.

    Without `spins`, idle threads sleep at once, and leave the cores to whatever runs between calls.
    """
    ort, settings = import_onnxruntime(), session_settings()
    if not spins:
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimize:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, settings, providers=list(providers))


class RuntimeRejection(InputError):
    """The runtime fails on a call. Its own error is the `__context__`."""


class Session:
    """An ONNX Runtime session that takes and returns torch tensors.

    A large model goes through a temporary file, so that its weights are not held in memory twice.
    """

    def __init__(self, model: ir.Model, start: Callable[[str | bytes], Any] = start_session) -> None:
        self._inputs = {value.name: value for value in model.graph.inputs}
        self._has_sequences = any(
            not isinstance(value.type, (ir.TensorType, ir.OptionalType, type(None)))
            for value in (*model.graph.inputs, *model.graph.outputs)
        )
        self._remove_folder: Callable[[], Any] = lambda: None
        tensors = (value.const_value for value in model.graph.initializers.values())
        if sum(tensor.nbytes for tensor in tensors if tensor is not None) <= _MOST_BYTES_PASSED_IN_MEMORY:
            save_model(model, stream := io.BytesIO())
            self.session = start(stream.getvalue())
            return
        folder = tempfile.mkdtemp(prefix="fx2onnx-")
        try:
            save_model(model, path := os.path.join(folder, "model.onnx"))
            self.session = start(path)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if os.path.exists(folder):  # Windows keeps a file for as long as it is mapped
            self._remove_folder = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

    def run(self, feeds: Mapping[str, Any], seconds: float | None = None) -> list[Any]:
        """The outputs for feeds by input name: tensors, numbers, lists of tensors or None.

        Complex tensors become pairs of reals. Raises TimeoutError if the run takes more than `seconds`, as
        a `Stopwatch` counts them.
        """
        ort = import_onnxruntime()
        values = _as_tensors(feeds, self._inputs)
        if self._has_sequences:
            given = {name: _to_numpy(value) for name, value in values.items()}
            run, convert = self.session.run, from_numpy
        else:
            given = {name: _to_ort(ort, tensor) for name, tensor in values.items()}
            run, convert = self.session.run_with_ort_values, from_ort
        try:
            if seconds is None:
                results = run(None, given)
            else:
                with _terminating(ort, seconds) as settings:
                    results = run(None, given, settings)
        except TimeoutError:
            raise
        except Exception as error:
            raise RuntimeRejection(f"ONNX Runtime rejects the call: {brief(error)}") from None
        return [convert(result) for result in results]

    def close(self) -> None:
        """Frees the session, and removes any temporary file that it still had mapped."""
        self.session = None
        self._remove_folder()


@contextmanager
def _terminating(ort: Any, seconds: float) -> Iterator[Any]:
    """Yields run options that end the run after `seconds`, and then raises TimeoutError."""
    settings, has_ended, stopwatch = ort.RunOptions(), threading.Event(), Stopwatch()
    settings.log_severity_level = _ERRORS_ARE_RAISED_NOT_LOGGED

    def watch() -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_LOOKS) and not settings.terminate:
            settings.terminate = stopwatch.seconds > seconds

    try:
        threading.Thread(target=watch, daemon=True).start()
        yield settings
    except Exception:
        if settings.terminate:
            raise TimeoutError from None
        raise
    finally:
        has_ended.set()


def run_reference(model: ir.Model, feeds: Mapping[str, Any]) -> list[Any]:
    """The outputs as `Session.run` gives them, from ONNX's reference evaluator."""
    from onnx.reference import ReferenceEvaluator

    arrays = dict.fromkeys(feeds) | as_arrays(feeds, {value.name: value for value in model.graph.inputs})
    with np.errstate(all="ignore"):
        return [from_numpy(result) for result in ReferenceEvaluator(ir.to_proto(model)).run(None, arrays)]


def from_ort(value: Any) -> torch.Tensor:
    """An `OrtValue` as a torch tensor in the same memory."""
    dtype = to_torch_dtype(ir.DataType(value.element_type()))
    if 0 in value.shape():
        return torch.empty(value.shape(), dtype=dtype)
    tensor = torch.from_dlpack(value._ortvalue.to_dlpack())
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def as_arrays(feeds: Mapping[str, Any], inputs: Mapping[Any, ir.Value]) -> dict[str, Any]:
    """The feeds that are not None, as NumPy arrays or lists of them."""
    return {name: _to_numpy(value) for name, value in _as_tensors(feeds, inputs).items()}


def _as_tensors(feeds: Mapping[str, Any], inputs: Mapping[Any, ir.Value]) -> dict[str, Any]:
    return {name: _feed(value, inputs[name]) for name, value in feeds.items() if value is not None}


def _feed(value: Any, declared: ir.Value) -> Any:
    assert declared.dtype is not None
    if isinstance(value, (list, tuple)):
        return [_feed(item, declared) for item in value]
    if isinstance(value, (int, float)):
        if isinstance(value, float) and not declared.dtype.is_floating_point():
            raise InputError(f"{declared.name} was an integer at export, but this call gives {value}.")
        return torch.tensor(value, dtype=to_torch_dtype(declared.dtype))
    return as_real(torch.as_tensor(value).detach().cpu().resolve_neg()).contiguous()


def _to_numpy(value: Any) -> Any:
    return [_to_numpy(item) for item in value] if isinstance(value, list) else TorchTensor(value).numpy()


def from_numpy(value: Any) -> Any:
    """An array as a torch tensor, or a list of arrays as a list of tensors."""
    if isinstance(value, list):
        return [from_numpy(item) for item in value]
    array = np.array(value, order="C")  # a copy, since it may be a weight's own memory
    dtype = to_torch_dtype(ir.DataType.from_numpy(array.dtype))
    return torch.from_numpy(array.view(f"u{array.itemsize}") if _numpy_lacks(dtype) else array).view(dtype)


def _to_ort(ort: Any, tensor: torch.Tensor) -> Any:
    """A tensor as an `OrtValue` in the same memory. Dtypes that NumPy lacks go as integers."""
    if not _numpy_lacks(tensor.dtype):
        return ort.OrtValue.ortvalue_from_numpy(tensor.numpy())
    integers = tensor.view(_INTEGER_OF_WIDTH[tensor.itemsize]).numpy()
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(integers, onnx_dtype(tensor.dtype))


def _numpy_lacks(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 or (dtype.is_floating_point and dtype.itemsize == 1)
