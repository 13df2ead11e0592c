"""Checks calls in the runtime that the graph is for, once ONNX Runtime has got them right."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Self

import onnx_ir as ir

from fx2onnx.builder.metadata import CHECK
from fx2onnx.core.errors import Problem, VerificationError
from fx2onnx.runtime.probe import Known, RunFailure
from fx2onnx.runtime.target_session import Runtime, TargetRejection, TargetSession, runtime_for
from fx2onnx.verification.checker import Checker, Refused
from fx2onnx.verification.compare.trial import TestCall
from fx2onnx.verification.diagnosis.records import Diagnosis, Finding, Mismatch, location_of
from fx2onnx.verification.diagnosis.target_runtime import diagnose_target


def load_in_target(model: ir.Model, runtime: Runtime) -> TargetSession:
    """A session of the runtime. Raises VerificationError, with the node at fault, if it cannot load."""
    try:
        return TargetSession(model, runtime)
    except TargetRejection as rejection:
        raise failure_in_target(model, runtime, rejection, None) from None


def failure_in_target(
    model: ir.Model, runtime: Runtime, rejection: TargetRejection, given: Known | None
) -> VerificationError:
    """The error for a graph that the runtime rejects on the `given` inputs, or without any."""
    inputs = dict.fromkeys(model.graph.inputs) if given is None else given
    finding = diagnose_target(model, runtime, inputs, rejection.details, loads=given is not None)
    error = VerificationError.of(
        Problem(str(rejection), None, ""),
        *finding.problems(),
        headline=f"The graph does not run in {runtime.name}",
    )
    error.diagnosis = finding.diagnosis
    return error


class TargetChecker(Checker):
    """A checker whose sessions are those of OpenVINO or tract."""

    _runtime: Runtime
    description = ""  # the runtime's name and version, once the graph is loaded
    _error = ""  # all that the runtime said of the last call
    _failed_check: ir.Node | None = None  # the run-time check that should have refused the call

    @classmethod
    def beside(cls, checker: Checker) -> Self | None:
        """A checker like this one in the runtime of the graph's target, if that can be used here."""
        if (runtime := runtime_for(checker.tested.model)) is None:
            return None
        return cls(
            checker.tested, checker._strictness, checker._script, is_file=checker.is_file, runtime=runtime
        )

    def load(self) -> None:
        """Starts the session. Raises VerificationError if the runtime cannot load the graph."""
        self._run = self._run or self._start(None)

    def check_refusal(self, description: str, test_call: TestCall, refusal: Refused) -> None:
        """Raises VerificationError if the runtime passes over a failed run-time check, to a wrong result."""
        checks = (node for node in self.tested.model.graph.all_nodes() if CHECK.get(node))
        message = str(refusal).replace(" ", "")
        if failed := [node for node in checks if "".join(str(node.name).split()) in message]:
            self._failed_check = max(failed, key=lambda node: len(str(node.name)))
            try:
                self.check(description, test_call, ("",), is_forgiving=True)
            finally:
                self._failed_check = None

    def _start(self, test_call: TestCall | None) -> Callable[[Known, float | None], Known]:
        session = self._sessions.enter_context(closing(load_in_target(self.tested.model, self._runtime)))
        self.description = session.description

        def run(given: Known, seconds: float | None) -> Known:
            feeds, self._error = {value.name or "": feed for value, feed in given.items()}, ""
            try:
                outputs = session.run(feeds, seconds)
            except TargetRejection as rejection:
                self._error = rejection.details
                raise RunFailure(rejection.reason, None) from None
            except TimeoutError:
                self._error = "It does not end."
                raise RunFailure(self._error, None) from None
            return dict(zip(self.tested.model.graph.outputs, outputs))

        return run

    def _is_undetermined(self, test_call: TestCall, wrong: Sequence[int]) -> bool:
        # No tie or overflow excuses a failure on a call that ONNX Runtime got right.
        return bool(wrong) and super()._is_undetermined(test_call, wrong)

    def _investigate(self, mismatch: Mismatch) -> Finding:
        name = self._runtime.name
        if mismatch.is_like_rounding:
            explanation = f"The cause is rounding, which {name} does otherwise, and the model amplifies"
            return Finding(
                Diagnosis("rounding", name), explanation, "If that is harmless, give a larger rtol."
            )
        if check := self._failed_check:
            diagnosis = Diagnosis("target", name, check.op_type, location_of(check))
            explanation = f"The cause is {name}, which passes over the run-time check {check.name!r}"
            return Finding(diagnosis, explanation, "Export for sizes and values that need no such check.")
        given = self.tested.given(mismatch.test_call.feeds)
        return diagnose_target(self.tested.model, self._runtime, given, self._error)
