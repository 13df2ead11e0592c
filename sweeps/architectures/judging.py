"""Gives one architecture its verdict."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from fx2onnx.core.errors import brief
from fx2onnx.core.pytree import leaves
from sweeps.architectures.subject import Subject
from sweeps.outcomes import Outcome, Verdict
from sweeps.running import Answers, outcome_of

LIBRARIES = ("torchvision", "timm", "transformers", "diffusers")
_TOLERANCE = 2e-3  # of each value, plus as much of the output's mean size


def subjects_of(library: str) -> dict[str, Callable[[], Subject]]:
    table = importlib.import_module(f"sweeps.architectures.of_{library}").SUBJECTS
    return {f"{library}.{name}": make for name, make in table.items()}


def subject_named(name: str) -> Subject:
    torch.manual_seed(0)
    return subjects_of(name.partition(".")[0])[name]()


def judge(name: str, **options: Any) -> Outcome:
    try:
        subject = subject_named(name)
        with torch.no_grad():
            expected = [
                [x for _, x in leaves(subject.model(*c)) if torch.is_tensor(x)] for c in subject.calls
            ]
    except Exception as error:
        return Outcome(name, Verdict.NO_SAMPLES, brief(f"it fails in eager: {error!r}"))
    return outcome_of(
        name,
        subject.model,
        lambda: subject.calls,
        lambda _, answers: _first_difference(answers, expected),
        dynamic_shapes=subject.dynamic_shapes,
        **options,
    )


def _first_difference(answers: Answers, expected: Answers) -> str:
    for which, (results, wanted) in enumerate(zip(answers, expected)):
        try:
            for actual, want in zip(results[: len(wanted)], wanted, strict=True):
                scale = want[want.isfinite()].abs().mean().nan_to_num() if want.is_floating_point() else 0
                torch.testing.assert_close(actual, want, rtol=_TOLERANCE, atol=_TOLERANCE * float(scale))
        except (AssertionError, ValueError) as error:
            return f"call {which}: {error}"
    return ""
