"""The exporters that are compared, and the files that they have written."""

import functools
from pathlib import Path
from typing import Any

import torch

import fx2onnx
from benchmarks.models import Workload


def with_fx2onnx(workload: Workload, path: Path, **options: Any) -> None:
    args = (*workload.example.values(),)
    fx2onnx.export(workload.model, args, path, dynamic_shapes=workload.dynamic_axes, **options)


def _with_torch(workload: Workload, path: Path, *, dynamo: bool) -> None:
    sizes = {"dynamic_shapes" if dynamo else "dynamic_axes": workload.dynamic_axes}
    args, names = (*workload.example.values(),), list(workload.example)
    torch.onnx.export(workload.model, args, path, input_names=names, dynamo=dynamo, verbose=False, **sizes)


EXPORTERS = {
    "fx2onnx": functools.partial(with_fx2onnx, target="portable"),
    "fx2onnx-onnxruntime": functools.partial(with_fx2onnx, target="onnxruntime"),
    "torch": functools.partial(_with_torch, dynamo=True),
    "torchscript": functools.partial(_with_torch, dynamo=False),
}


def file_of(folder: Path, model: str, exporter: str) -> Path:
    return folder / f"{model}.{exporter}.onnx"


def is_reusable(path: Path, exporter: str) -> bool:
    """Another exporter's file stays valid. Ours does until the source changes."""
    sources = Path(fx2onnx.__file__).parent.rglob("*.py") if exporter.startswith("fx2onnx") else ()
    return path.exists() and all(source.stat().st_mtime < path.stat().st_mtime for source in sources)
