"""Operators that could not be lowered. Each leaves a stand-in, so that all are reported at once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from fx2onnx.builder import Builder, Type, Value
from fx2onnx.core.errors import Problem, UnsupportedError

DOMAIN = "fx2onnx.unsupported"


@dataclass(frozen=True)
class Failure:
    target: Any
    problem: Problem
    cause: Exception


def stand_in(g: Builder, failure: Failure, inputs: Sequence[Value], types: Sequence[Type]) -> Sequence[Value]:
    values = g.custom_op(DOMAIN, "Unsupported", *inputs, outputs=types)
    g.emitted[-1].meta["failure"] = failure
    return values


def failures_in(model: ir.Model) -> list[Failure]:
    """Call this once dead code is gone: an operator whose result is unused does not matter."""
    if model.opset_imports.pop(DOMAIN, None) is None:
        return []
    return [node.meta["failure"] for node in model.graph.all_nodes() if node.domain == DOMAIN]


def report(failures: Sequence[Failure], model_name: str, opset: int) -> UnsupportedError:
    alike = defaultdict(list)
    for failure in failures:
        alike[failure.target, failure.problem.remedy].append(failure.problem)
    problems = [
        replace(first, what=f"{first.what}, used {len(rest) + 1} times") if rest else first
        for first, *rest in alike.values()
    ]
    count = "1 operator" if len(problems) == 1 else f"{len(problems)} operators"
    error = UnsupportedError.of(
        *problems, headline=f"{count} in {model_name} cannot be exported at opset {opset}"
    )
    error.__context__, error.__suppress_context__ = failures[0].cause, True
    return error
