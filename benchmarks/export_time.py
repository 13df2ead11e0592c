"""The time and the memory that an export takes, until its file is written."""

from pathlib import Path

import torch

from benchmarks.exporters import EXPORTERS, file_of
from benchmarks.measuring import Row, attempt, cost_of
from benchmarks.models import Workload, build


def measure(model: str, folder: Path) -> Row:
    exporters = "fx2onnx", "torch", "torchscript"
    return {exporter: attempt(_export, model, exporter, folder) for exporter in exporters}


def _export(model: str, exporter: str, folder: Path) -> Row:
    export, inputs = EXPORTERS[exporter], {"input": torch.ones(2, 4)}
    pays_for_imports = Workload(torch.nn.Linear(4, 4).eval(), inputs, inputs, {"input": {0: "batch"}})
    export(pays_for_imports, file_of(folder, "warm-up", exporter))
    workload = build(model)
    return cost_of(lambda: export(workload, file_of(folder, model, exporter)))
