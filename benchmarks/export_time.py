"""Export time, extra memory, node count and latency, beside both modes of torch.onnx.export.

Each export runs on one thread in a new process, after a warm-up export that pays for imports, and is timed
until its file is written. Extra memory is the peak resident size above that with the model built (Linux).
Latency is the median of single-threaded ONNX Runtime calls, taken in turns, on sizes other than the
example's, and only for files that agree with eager PyTorch there.
"""

import argparse
import contextlib
import functools
import logging
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx
import onnxruntime
import torch
from models import MODELS, Workload, build

import fx2onnx

RELATIVE_TOLERANCE = 1e-3  # of the largest output


def export_with_fx2onnx(workload: Workload, path: Path) -> None:
    fx2onnx.export(workload.model, (*workload.example.values(),), path, dynamic_shapes=workload.dynamic_axes)


def export_with_torch(workload: Workload, path: Path, *, dynamo: bool) -> None:
    sizes = {"dynamic_shapes" if dynamo else "dynamic_axes": workload.dynamic_axes}
    args, names = (*workload.example.values(),), list(workload.example)
    torch.onnx.export(workload.model, args, path, input_names=names, dynamo=dynamo, verbose=False, **sizes)


EXPORTERS = {
    "fx2onnx": export_with_fx2onnx,
    "torch, dynamo=True": functools.partial(export_with_torch, dynamo=True),
    "torch, dynamo=False": functools.partial(export_with_torch, dynamo=False),
}


def memory_megabytes(kind: str) -> float:
    return int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_export(model: str, exporter: str, path: Path) -> list[str]:
    """Seconds, extra megabytes and nodes."""
    export = EXPORTERS[exporter]
    inputs = {"input": torch.ones(2, 4)}
    warm_up = Workload(torch.nn.Linear(4, 4).eval(), inputs, inputs, {"input": {0: "batch"}})
    export(warm_up, path.with_suffix(".warm-up.onnx"))
    workload = build(model)

    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    resident, start = memory_megabytes("VmRSS"), time.perf_counter()
    export(workload, path)
    seconds, extra = time.perf_counter() - start, memory_megabytes("VmHWM") - resident
    nodes = len(onnx.load(path, load_external_data=False).graph.node)
    return [f"{seconds:.1f}", f"{extra:.0f}", str(nodes)]


def measure_latencies(model: str, paths: dict[str, Path], repeats: int) -> dict[str, str]:
    """Milliseconds for each exporter's file, or what is wrong with it."""
    workload = build(model)
    with torch.no_grad():
        expected = workload.model(**workload.timed).numpy()
    feeds = {name: tensor.numpy() for name, tensor in workload.timed.items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1

    sessions, results = {}, {}
    for exporter, path in paths.items():
        try:
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            actual = session.run(None, feeds)[0]
        except Exception as error:
            print(f"{model}, {exporter}: {error}", file=sys.stderr)
            results[exporter] = "does not run"
            continue
        tolerance = RELATIVE_TOLERANCE * abs(expected).max()
        if actual.shape == expected.shape and abs(actual - expected).max() <= tolerance:
            sessions[exporter] = session
        else:
            results[exporter] = "wrong result"

    times = {exporter: [] for exporter in sessions}
    for _ in range(repeats):
        for exporter, session in sessions.items():
            start = time.perf_counter()
            session.run(None, feeds)
            times[exporter].append(time.perf_counter() - start)
    return results | {exporter: f"{1e3 * statistics.median(taken):.1f}" for exporter, taken in times.items()}


def quietly(function, *args):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    with contextlib.redirect_stdout(sys.stderr):
        return function(*args)


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(quietly, function, *args).result()


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def benchmark(model: str, folder: Path, repeats: int) -> None:
    costs, paths = {}, {}
    for index, exporter in enumerate(EXPORTERS):
        path = folder / f"{index}.onnx"
        try:
            costs[exporter] = in_new_process(measure_export, model, exporter, path)
            paths[exporter] = path
        except Exception as error:
            print(f"{model}, {exporter}: {str(error)[:500]}", file=sys.stderr)
            costs[exporter] = ["fails", "-", "-"]
    latencies = in_new_process(measure_latencies, model, paths, repeats)
    for exporter, cost in costs.items():
        print_row(model, exporter, *cost, latencies.get(exporter, "-"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    parser.add_argument("--repeats", type=int, default=20, help="timed calls of each file")
    options = parser.parse_args()
    if unknown := [model for model in options.models if model not in MODELS]:
        parser.error(f"no model named {', '.join(unknown)}; choose from {', '.join(MODELS)}")

    print(f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}, one thread\n")
    print_row("Model", "Exporter", "Export (s)", "Extra memory (MB)", "Nodes", "Latency (ms)")
    print_row("---", "---", "---:", "---:", "---:", "---:")
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            benchmark(model, Path(folder), options.repeats)


if __name__ == "__main__":
    main()
