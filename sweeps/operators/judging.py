"""Gives one case its verdict."""

import functools
from typing import Any

import torch

import fx2onnx
from sweeps.operators.cases import Case, Trial, copies
from sweeps.outcomes import Outcome, Verdict
from sweeps.running import Answers, outcome_of

_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 5e-2, torch.complex32: 2e-2}
_TOLERANCE = 1e-3


def judge(case: Case, samples: int = 6, seed: int = 0, opset: int | None = None, **where: str) -> Outcome:
    """`where` may name a `target` and a `runtime`."""
    trial = Trial(case, samples, seed).eval()
    if not trial.samples:
        return Outcome(case, Verdict.NO_SAMPLES)
    example = trial.inputs[0]
    axes = [
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(case.varying_sizes(x)) if size > 1}
        for x in example
    ]
    shapes = (axes,) if case.sizes == "dynamic" and example else None
    return outcome_of(
        case,
        trial,
        lambda: [(copies(inputs),) for inputs in trial.inputs],
        functools.partial(_first_difference, case, trial),
        dynamic_shapes=shapes,
        opset_version=opset,
        **where,
    )


def _first_difference(case: Case, trial: Trial, program: fx2onnx.Program, answers: Answers) -> str:
    least = _TOLERANCES.get(getattr(torch, case.dtype), _TOLERANCE)
    for which, (inputs, results) in enumerate(zip(trial.inputs, answers)):
        with torch.no_grad():
            expected = trial(copies(inputs))
        if len(results) < len(expected):
            return f"{len(results)} outputs, not {len(expected)}"
        for index, (actual, declared) in enumerate(
            zip(results[: len(expected)], program.model.graph.outputs)
        ):
            difference = _difference(actual, expected[index], least)
            if difference and case.dtype == "float16" and _is_more_precise(trial, inputs, index, actual):
                difference = ""
            sizes = zip(declared.shape or (), actual.shape)
            if any(isinstance(dim, int) and dim != size for dim, size in sizes):
                difference = f"declared as {declared.shape}, but is {list(actual.shape)}"
            if difference:
                return f"input {which}, output {index}: {difference}"
    return ""


def _is_more_precise(trial: Trial, inputs: list[torch.Tensor], index: int, actual: torch.Tensor) -> bool:
    """Some of eager's float16 kernels round at every step. Matching its float32 kernel is right too."""
    if actual.dtype != torch.float16:
        return False
    try:
        precise = trial(copies([x.float() if x.dtype == torch.float16 else x for x in inputs]))[index]
    except RuntimeError:  # the sample names a dtype of its own
        return False
    return precise.is_floating_point() and not _difference(actual, precise.half(), _TOLERANCE)


def _difference(actual: torch.Tensor, expected: Any, least_tolerance: float) -> str:
    if not isinstance(expected, torch.Tensor):
        expected = torch.tensor(expected, dtype=actual.dtype)
    is_exact = not (expected.is_floating_point() or expected.is_complex())
    tolerance = 0 if is_exact else max(least_tolerance, _TOLERANCES.get(expected.dtype, 0))
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
    except AssertionError as error:
        return str(error)
    return ""
