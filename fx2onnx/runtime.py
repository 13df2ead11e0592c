"""Runs a model in ONNX Runtime, on torch tensors."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from fx2onnx.dtypes import onnx_dtype, to_torch_dtype
from fx2onnx.errors import ExportError, InputError, brief
from fx2onnx.saving import save_model

_ERRORS_ARE_RAISED_NOT_LOGGED = 4


def import_onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise ExportError(
            "Running a graph needs ONNX Runtime. Install onnxruntime or onnxruntime-gpu."
        ) from None
    return onnxruntime


def start_session(
    path: str, *, optimize: bool = True, providers: Sequence[Any] = ("CPUExecutionProvider",)
) -> Any:
    ort = import_onnxruntime()
    settings = ort.SessionOptions()
    settings.log_severity_level = _ERRORS_ARE_RAISED_NOT_LOGGED
    if not optimize:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(path, settings, providers=list(providers))


class Session:
    """The model goes through a temporary file, so that its weights are not held in memory twice."""

    def __init__(self, model: ir.Model, start: Callable[[str], Any] = start_session) -> None:
        self._inputs = {value.name: value for value in model.graph.inputs}
        self._folder = tempfile.TemporaryDirectory(prefix="fx2onnx-", ignore_cleanup_errors=True)
        path = os.path.join(self._folder.name, "model.onnx")
        save_model(model, path)
        self.session = start(path)

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        """Takes tensors, numbers, lists of tensors and None by input name. Complex tensors become real pairs."""
        ort = import_onnxruntime()
        values = {
            name: _feed(value, self._inputs[name]) for name, value in feeds.items() if value is not None
        }
        try:
            if any(isinstance(value, list) for value in values.values()) or self._returns_sequences():
                arrays = {name: _to_numpy(value) for name, value in values.items()}
                return [_from_numpy(result) for result in self.session.run(None, arrays)]
            given = {name: _to_ort(ort, tensor) for name, tensor in values.items()}
            return [_from_ort(result) for result in self.session.run_with_ort_values(None, given)]
        except Exception as error:
            raise InputError(f"ONNX Runtime rejects the call: {brief(error)}") from None

    def close(self) -> None:
        self.session = None
        self._folder.cleanup()

    def _returns_sequences(self) -> bool:
        return any(output.type.startswith("seq") for output in self.session.get_outputs())


def _feed(value: Any, declared: ir.Value) -> Any:
    assert declared.dtype is not None
    if isinstance(value, (list, tuple)):
        return [_feed(item, declared) for item in value]
    if isinstance(value, (int, float)):
        if isinstance(value, float) and not declared.dtype.is_floating_point():
            raise InputError(f"{declared.name} was an integer at export, but this call gives {value}.")
        return torch.tensor(value, dtype=to_torch_dtype(declared.dtype))
    tensor = torch.as_tensor(value).detach().cpu().resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).contiguous()


def _to_numpy(value: Any) -> Any:
    return [_to_numpy(item) for item in value] if isinstance(value, list) else TorchTensor(value).numpy()


def _from_numpy(value: Any) -> Any:
    return (
        [_from_numpy(item) for item in value]
        if isinstance(value, list)
        else torch.from_numpy(np.asarray(value))
    )


def _to_ort(ort: Any, tensor: torch.Tensor) -> Any:
    """Shares the tensor's memory. NumPy has no bfloat16, so those go as integers of the same width."""
    if tensor.dtype != torch.bfloat16:
        return ort.OrtValue.ortvalue_from_numpy(tensor.numpy())
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
        tensor.view(torch.uint16).numpy(), onnx_dtype(tensor.dtype)
    )


def _from_ort(value: Any) -> torch.Tensor:
    dtype = to_torch_dtype(ir.DataType(value.element_type()))
    if 0 in value.shape():
        return torch.empty(value.shape(), dtype=dtype)
    return torch.from_dlpack(value._ortvalue.to_dlpack()).view(dtype)
