"""What the parts share: fresh processes, one-thread sessions, and timing in turns after a check."""

import contextlib
import logging
import multiprocessing
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

Row = dict[str, Any]
Feeds = dict[str, np.ndarray]
Call = tuple[Feeds, np.ndarray]  # with the first output that eager PyTorch gives

RELATIVE_TOLERANCE = 1e-3  # of the largest output


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """Runs in a fork, so that no measurement finds the caches or the heap of another."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_quietly, function, *args).result()


def _quietly(function: Callable[..., Any], *args: Any) -> Any:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    with contextlib.redirect_stdout(sys.stderr):
        return function(*args)


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """In a new process. An exporter that fails is a result too."""
    try:
        return in_new_process(function, *args)
    except Exception as error:
        print(f"{args}: {str(error)[:500]}", file=sys.stderr)
        return {"fault": "fails"}


def compare_files(paths: Mapping[str, Path], calls: Sequence[Call], repeats: int) -> list[Row]:
    """For each call, each file's nodes and median CPU milliseconds, or what is wrong with it."""
    sessions = {name: open_session(path) for name, path in paths.items()}
    nodes = {name: _count_nodes(path) for name, path in paths.items() if path.exists()}
    rows = []
    for feeds, expected in calls:
        faults = {name: _fault(session, feeds, expected) for name, session in sessions.items()}
        runs = {n: partial(s.run, None, taken_by(s, feeds)) for n, s in sessions.items() if not faults[n]}
        times = time_in_turns(runs, repeats)
        row = {name: {"fault": fault} if fault else {"ms": times[name]} for name, fault in faults.items()}
        rows.append({name: cell | {"nodes": nodes.get(name)} for name, cell in row.items()})
    return rows


def _count_nodes(path: Path) -> int:
    return len(onnx.load(path, load_external_data=False).graph.node)


def open_session(path: Path) -> onnxruntime.InferenceSession | None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        print(error, file=sys.stderr)
        return None


def taken_by(session: onnxruntime.InferenceSession, feeds: Feeds) -> Feeds:
    return {entry.name: feeds[entry.name] for entry in session.get_inputs()}


def _fault(session: onnxruntime.InferenceSession | None, feeds: Feeds, expected: np.ndarray) -> str | None:
    if session is None:
        return "no file"
    try:
        actual = session.run(None, taken_by(session, feeds))[0]
    except Exception as error:
        print(error, file=sys.stderr)
        return "does not run"
    tolerance = RELATIVE_TOLERANCE * abs(expected).max()
    return None if actual.shape == expected.shape and abs(actual - expected).max() <= tolerance else "wrong"


def time_in_turns(calls: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Median CPU milliseconds. Taking turns spreads any drift of the machine over all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            start = time.process_time()
            call()
            times[name].append(time.process_time() - start)
    return {name: round(1e3 * statistics.median(taken), 2) for name, taken in times.items()}


def cost_of(call: Callable[[], Any]) -> Row:
    """CPU seconds, and how far the peak of resident memory rises."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    resident, start = megabytes("VmRSS"), time.process_time()
    call()
    return {"seconds": round(time.process_time() - start, 2), "megabytes": megabytes("VmHWM") - resident}


def megabytes(kind: str) -> int:
    return int(re.findall(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024
