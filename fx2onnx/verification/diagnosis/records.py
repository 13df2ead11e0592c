"""What is known of a mismatch, before and after looking for its cause."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import onnx_ir as ir
from torch import fx

from fx2onnx.builder import origin_of
from fx2onnx.builder.emitter import MODULE_KEY, SOURCE_KEY
from fx2onnx.core.errors import Location, Problem
from fx2onnx.runtime.probe import Known
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.compare.trial import Strictness, TestCall

Cause: TypeAlias = Literal[
    "capture", "lowering", "pass", "runtime", "target", "rounding", "weights", "graph", "unknown"
]


@dataclass(frozen=True)
class Diagnosis:
    """Where a graph first diverges from PyTorch, and why."""

    cause: Cause
    culprit: str = ""  # the operator whose lowering, the pass, the runtime or its level, or the weight
    operator: str = ""  # the first that diverges
    location: Location | None = None


@dataclass(frozen=True)
class Mismatch:
    """A call on which a graph differs from eager."""

    test_call: TestCall
    tested: GraphUnderTest
    outputs: list[int]  # the positions of those that are wrong
    strictness: Strictness
    is_like_rounding: bool  # rounding errors move PyTorch's own result as far
    is_file: bool  # one that this process did not export


@dataclass(frozen=True)
class Evidence:
    """A part of a graph that gets good inputs, and gives a wrong result."""

    model: ir.Model
    known: Known
    value: ir.Value
    expected: Any
    rtol: float
    call: str = ""  # the PyTorch call that it stands for, if it is just one


@dataclass(frozen=True)
class Finding:
    """A diagnosis, with the words and the evidence that go to the user."""

    diagnosis: Diagnosis
    explanation: str
    remedy: str
    difference: str = ""  # what is wrong with the operator's result
    evidence: Callable[[], Evidence | None] = lambda: None  # gathered only if someone wants it
    verb: str = "diverge"  # what the operator is the first to do

    def problems(self) -> list[Problem]:
        """The finding as the entries of an error message."""
        operator, location = self.diagnosis.operator, self.diagnosis.location
        cause = Problem(self.explanation, None, self.remedy)
        if not operator:
            return [cause]
        difference = self.difference and f"Its result {self.difference}"
        return [Problem(f"The first operator to {self.verb} is {operator}", location, difference), cause]


def called_operator(step: fx.Node) -> str:
    """The operator of a traced node as the model called it, before any decomposition."""
    return str(step.meta.get("within", step.target)).removesuffix(".default")


def location_of(node: ir.Node) -> Location | None:
    """The module and line that an ONNX node came from. A node read from a file has them as metadata."""
    if (location := origin_of(node).location) != Location():
        return location
    file, _, line = node.metadata_props.get(SOURCE_KEY, "").rpartition(":")
    module = node.metadata_props.get(MODULE_KEY, "")
    return Location(module, file=file, line=int(line)) if line.isdecimal() else None
