"""The time and the memory that an export takes, until its file is written."""

import re
import time
from pathlib import Path

import torch

from benchmarks.exporters import EXPORTERS, file_of
from benchmarks.measuring import Row, attempt
from benchmarks.models import Workload, build


def measure(model: str, folder: Path) -> Row:
    exporters = "fx2onnx", "torch", "torchscript"
    return {exporter: attempt(_export, model, exporter, folder) for exporter in exporters}


def _export(model: str, exporter: str, folder: Path) -> Row:
    export, inputs = EXPORTERS[exporter], {"input": torch.ones(2, 4)}
    pays_for_imports = Workload(torch.nn.Linear(4, 4).eval(), inputs, inputs, {"input": {0: "batch"}})
    export(pays_for_imports, file_of(folder, "warm-up", exporter))
    workload = build(model)

    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    resident, start = _megabytes("VmRSS"), time.process_time()
    export(workload, file_of(folder, model, exporter))
    return {"seconds": round(time.process_time() - start, 2), "megabytes": _megabytes("VmHWM") - resident}


def _megabytes(kind: str) -> int:
    return int(re.findall(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024
