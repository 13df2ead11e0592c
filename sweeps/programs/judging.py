"""Exports one program, runs the file in ONNX Runtime, and compares it with eager."""

import io
import linecache
import tempfile
import traceback
import warnings
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import onnxruntime
import torch

import fx2onnx
from fx2onnx.core.errors import brief
from sweeps.outcomes import Outcome, Verdict
from sweeps.programs.eager import Sample, loaded, samples_of
from sweeps.programs.state import first_change, state_of

FAULTS = (Verdict.WRONG, Verdict.FAILS, Verdict.BROKEN, Verdict.LEAKS)
SECONDS_ALLOWED = 60
PROGRAMS_PER_FORK = 500


def judge(case: Any, opset: int | None = None) -> Outcome:
    """What becomes of the program `case.source`, on the inputs that `case.seed` picks."""
    source = case.source
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, "program.py")
        path.write_text(source, "utf-8")
        try:
            return Outcome(case, *_verdict(compile(source, str(path), "exec"), case.seed, opset))
        finally:
            linecache.cache.pop(str(path), None)


def _verdict(code: CodeType, seed: int, opset: int | None) -> tuple[Verdict, str]:
    samples = samples_of(code, seed)
    if not samples:
        return Verdict.NO_SAMPLES, ""
    file, x = io.BytesIO(), torch.tensor(samples[0].x)
    with loaded(code) as module, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fx2onnx.ExportWarning)
        module.example = x  # so that a write to the argument counts as a change of state
        before = state_of(module)
        try:
            shapes = ({0: torch.export.Dim.DYNAMIC},)
            fx2onnx.export(module.model, (x,), file, dynamic_shapes=shapes, opset_version=opset, verify=False)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # the exporter's own signals need not be Exceptions
            verdict, detail = _of_error(error)
        else:
            verdict, detail = _compare(file.getvalue(), samples)
        changed = first_change(before, state_of(module))
    told = [str(each.message) for each in caught if issubclass(each.category, fx2onnx.ExportWarning)]
    if told and verdict in (Verdict.WRONG, Verdict.FAILS):
        verdict, detail = Verdict.WARNED, told[0].partition("\n")[0]
    if changed and verdict not in FAULTS:
        return Verdict.LEAKS, f"the export changed {changed}"
    return verdict, brief(detail)


def _of_error(error: BaseException) -> tuple[Verdict, str]:
    if isinstance(error, fx2onnx.ExportError):
        if not error.problems:
            return Verdict.REFUSED, str(error)
        return Outcome.of_error(None, error).verdict, error.problems[0].what
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Verdict.BROKEN, f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name}: {error}"


def _compare(file: bytes, samples: list[Sample]) -> tuple[Verdict, str]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # the runtime's errors share no narrower base
        return Verdict.BROKEN, f"the file does not load: {error}"
    names, failure = [each.name for each in session.get_inputs()], None
    for sample in samples:
        try:
            outputs = session.run(None, dict.fromkeys(names, sample.x))
        except Exception as error:
            failure = failure or f"{str(error)[-150:]}; x = {_shown(sample.x)}"
            continue
        if difference := _difference(outputs, sample.results):
            return Verdict.WRONG, f"{difference}; x = {_shown(sample.x)}"
    return (Verdict.FAILS, failure) if failure else (Verdict.PASS, "")


def _difference(outputs: list[Any], results: tuple[Any, ...]) -> str | None:
    """How the outputs differ from eager's results. Outputs for updated buffers may follow those."""
    if len(outputs) < len(results):
        return f"{len(outputs)} outputs for {len(results)} results"
    for position, (got, want) in enumerate(zip(map(np.asarray, outputs), results)):
        if isinstance(want, np.ndarray) and got.dtype != want.dtype:
            return f"result {position} is {got.dtype}, not {want.dtype}"
        if isinstance(want, float) and got.dtype.kind == "f":
            want = got.dtype.type(want)
        if not np.array_equal(got, want, equal_nan=True):
            return f"result {position} is {got.tolist()}, not {np.asarray(want).tolist()}"
    return None


def _shown(x: np.ndarray) -> str:
    return str(x.astype(int).tolist())
