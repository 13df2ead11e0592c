"""Runs each call both ways, and reports every output that differs on the first call where any does."""

import functools
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch

from fx2onnx.builder.sizes import CHECK
from fx2onnx.errors import ExportError, InputError, Problem, VerificationError, brief
from fx2onnx.runtime import Session
from fx2onnx.signature import Call
from fx2onnx.structure import map_leaves
from fx2onnx.verification.outputs import outputs_of
from fx2onnx.verification.reference import Reference, run_eagerly
from fx2onnx.verification.sizes import OtherSizes, Sizes
from fx2onnx.verification.variation import nudged

if TYPE_CHECKING:
    from fx2onnx.program import Program

_NUDGES = 4
_REMEDY = "Do not use this graph. Exporting with optimize=False shows whether a pass is at fault."


@dataclass(frozen=True)
class CheckedCall:
    description: str  # such as "example 2" or "batch=1, length=8"
    largest_error: float


@dataclass(frozen=True)
class Report:
    """What a successful verification covered."""

    largest_error: float  # absolute, over all calls and outputs
    calls: tuple[CheckedCall, ...]
    skipped: tuple[
        str, ...
    ]  # sizes that the model rejects, or at which the export warned the graph would fail
    random_outputs: tuple[str, ...]  # compared by dtype and shape only


def verify(program: "Program") -> Report:
    """Raises VerificationError unless the graph computes what the model computes."""
    with closing(_open_session(program.model)) as session:
        verifier = _Verifier(program, session)
        verifier.check_examples()
        verifier.check_other_sizes()
    return verifier.report()


def _open_session(model: ir.Model) -> Session:
    try:
        return Session(model)
    except ExportError:
        raise
    except Exception as error:
        remedy = "If the graph is meant for another runtime, export without verifying."
        raise VerificationError.of(
            Problem(f"ONNX Runtime cannot load the graph: {error}", None, remedy)
        ) from None


class _Verifier:
    def __init__(self, program: "Program", session: Session) -> None:
        self._conversion, self._graph, self._session = program.conversion, program.model.graph, session
        self._outputs = outputs_of(self._graph)
        self._checked: list[CheckedCall] = []
        self._skipped: list[str] = []
        self._random: dict[str, None] = {}

    def report(self) -> Report:
        largest = max(call.largest_error for call in self._checked)
        return Report(largest, tuple(self._checked), tuple(self._skipped), tuple(self._random))

    def check_examples(self) -> None:
        calls = self._conversion.source.calls
        for number, call in enumerate(calls, start=1):
            description = f"example {number}" if len(calls) > 1 else "the example"
            try:
                reference = run_eagerly(self._conversion, call)
            except Exception as error:
                what = f"The model itself fails on {description}: {type(error).__name__}: {error}"
                remedy = "Verification needs real weights, and arguments that the model runs on."
                raise VerificationError.of(Problem(what, None, remedy)) from error
            self._check(description, call, reference, may_refuse=False)

    def check_other_sizes(self) -> None:
        others = OtherSizes(self._conversion)

        @functools.cache
        def is_checked(*values: int) -> bool:
            sizes = dict(zip(others.example, values))
            return sizes == others.example or self._try(sizes, others.call_with(sizes))

        for alternatives in others.trials():
            for sizes in alternatives:
                if is_checked(*sizes.values()):
                    break

    def _try(self, sizes: Sizes, call: Call) -> bool:
        description = ", ".join(f"{name}={size}" for name, size in sizes.items())
        try:
            reference = run_eagerly(self._conversion, call)
        except Exception:  # the graph owes nothing where the model has no answer
            reference = None
        if reference and self._check(
            description, call, reference, may_refuse=bool(self._conversion.warnings)
        ):
            return True
        self._skipped.append(description)
        return False

    def _check(self, description: str, call: Call, reference: Reference, *, may_refuse: bool) -> bool:
        """False if the graph refuses the call on purpose, as the export warned that it would."""
        feeds = self._conversion.signature.feeds(call)
        try:
            results = self._session.run(feeds)
        except InputError as error:
            if may_refuse and self._is_from_a_check(error):
                return False
            raise _mismatch(description, [str(error)]) from None

        neighbours = functools.cache(lambda: self._nudged_references(call))
        sizes = _input_sizes(self._graph, feeds)
        faults = [f"PyTorch also returns {name}, which the graph lacks" for name in reference.further_outputs]
        errors = []
        for output, result in zip(self._outputs, results):
            if fault := output.difference(result, reference, sizes, neighbours):
                faults.append(f"{output.name} {fault}")
            elif output.is_random(reference):
                self._random[output.name] = None
            else:
                errors.append(output.largest_error(result, reference))
        if faults:
            raise _mismatch(description, faults)
        self._checked.append(CheckedCall(description, max(errors, default=0.0)))
        return True

    def _is_from_a_check(self, error: InputError) -> bool:
        message = " ".join(str(error.__context__).split())
        checks = (node for node in self._graph.all_nodes() if node.meta.get(CHECK))
        return any(" ".join(str(node.name).split()) in message for node in checks)

    def _nudged_references(self, call: Call) -> list[Reference]:
        generator = torch.Generator().manual_seed(0)
        references = []
        for _ in range(_NUDGES):
            near = map_leaves(lambda _, v: nudged(v, generator) if isinstance(v, torch.Tensor) else v, call)
            try:
                references.append(run_eagerly(self._conversion, near))
            except Exception:  # the model checks its inputs exactly, so it gives no second opinion
                break
        return [reference for reference in references if not reference.drew_random_numbers]


def _mismatch(description: str, faults: list[str]) -> VerificationError:
    *others, last = faults
    problems = [*(Problem(fault, None, "") for fault in others), Problem(last, None, _REMEDY)]
    return VerificationError.of(
        *problems, headline=brief(f"The graph differs from PyTorch for {description}")
    )


def _input_sizes(graph: ir.Graph, feeds: Mapping[str, Any]) -> dict[str, int]:
    return {
        declared.value: size
        for value in graph.inputs
        if isinstance(feed := feeds.get(value.name or ""), torch.Tensor)
        for declared, size in zip(value.shape or (), feed.shape)
        if not isinstance(declared, int) and declared.value
    }
