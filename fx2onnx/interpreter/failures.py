"""Operators that could not be lowered. Each leaves a placeholder, so that all are reported at once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
from torch import fx

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.builder.metadata import MetaKey
from fx2onnx.core.errors import Problem, Refusal, UnsupportedError, brief
from fx2onnx.core.pytree import flattened, map_nested
from fx2onnx.core.symbolic import Symbolic
from fx2onnx.core.types import TensorType
from fx2onnx.interpreter.results import TracedTypes

DOMAIN = "fx2onnx.unsupported"


@dataclass(frozen=True)
class Failure:
    """An operator that could not be lowered, and why."""

    target: Any
    problem: Problem
    cause: Exception


FAILURE = MetaKey[Failure]("failure")  # on a placeholder node


def emit_placeholder(g: Builder, types: TracedTypes, node: fx.Node, arguments: Any, error: Exception) -> Any:
    """Emits a node that stands for one that failed. Returns its results, arranged as the trace has them."""
    if (typed := node.meta["type"]) is None:
        raise error
    inputs = [value for value in flattened(arguments) if isinstance(value, Value)]
    outputs = [_any_type(types, leaf) for leaf in flattened(typed) if leaf is not None]
    values = iter(g.custom_op(DOMAIN, "Unsupported", *inputs, outputs=outputs))
    FAILURE.set(g.emitted[-1], _failure(types, node, error))
    result = map_nested(lambda leaf: None if leaf is None else next(values), typed)
    return types.check_result(result, typed) if isinstance(typed, Symbolic) else result


def reason_of(error: Exception) -> str:
    """What to tell the user of an exception in a lowering. Any but a refusal is our fault."""
    if isinstance(error, Refusal):
        return str(error)
    return f"Its lowering failed ({type(error).__name__}: {brief(error)[:150]}). Please report this."


def failures_in(model: ir.Model) -> list[Failure]:
    """The failures in a graph. Remove dead code first: an operator whose result is unused does not matter."""
    if model.opset_imports.pop(DOMAIN, None) is None:
        return []
    return [FAILURE.of(node) for node in model.graph.all_nodes() if node.domain == DOMAIN]


def report(failures: Sequence[Failure], model_name: str, opset: int) -> UnsupportedError:
    """One error for all failures, with those of one operator and one reason counted together."""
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


def _failure(types: TracedTypes, node: fx.Node, error: Exception) -> Failure:
    """Names the operator that the model called, which may have been decomposed into the node."""
    called = node.meta.get("within", node.target)
    operands = ", ".join(_shown(types, source.meta["type"]) for source in node.all_input_nodes)
    what = f"{str(called).removesuffix('.default')}({operands})"
    reason = (
        reason_of(error) if called is node.target else f"It expands into {node.target}. {reason_of(error)}"
    )
    return Failure(called, Problem(what, node.meta["location"], reason), error)


def _shown(types: TracedTypes, typed: Any) -> str:
    is_tensor = isinstance(typed, TensorType)
    return str(replace(typed, shape=tuple(map(types.resolved, typed.shape))) if is_tensor else typed)


def _any_type(types: TracedTypes, typed: Any) -> Type:
    """The ONNX type, also for a tensor whose dtype ONNX lacks."""
    try:
        return types.to_onnx(typed)
    except Refusal:
        if not isinstance(typed, TensorType):
            raise
        return Type(DType.UNDEFINED, tuple(map(types.resolved, typed.shape)))
