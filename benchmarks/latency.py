"""The nodes of each exporter's file, and its latency in ONNX Runtime at other sizes than the example's."""

from pathlib import Path

import torch

from benchmarks.exporters import EXPORTERS, file_of, is_reusable
from benchmarks.measuring import Call, Row, attempt, compare_files, in_new_process
from benchmarks.models import build


def measure(model: str, folder: Path, repeats: int) -> Row:
    paths = {exporter: file_of(folder, model, exporter) for exporter in EXPORTERS}
    for exporter, path in paths.items():
        if not is_reusable(path, exporter):
            path.unlink(missing_ok=True)
            attempt(_export, model, exporter, path)
    rows = in_new_process(compare_files, paths, [in_new_process(_reference, model)], repeats)
    return rows[0]


def _export(model: str, exporter: str, path: Path) -> None:
    EXPORTERS[exporter](build(model), path)


@torch.no_grad()
def _reference(model: str) -> Call:
    workload = build(model)
    return {name: x.numpy() for name, x in workload.timed.items()}, workload.model(**workload.timed).numpy()
