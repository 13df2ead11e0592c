"""Runs one call both ways, and reports every output that differs."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from fx2onnx.core.errors import ExportError, InputError, Problem, VerificationError, brief
from fx2onnx.runtime.probe import Known, Probe, RunFailure
from fx2onnx.runtime.session import RuntimeRejection, Session
from fx2onnx.verification.compare.doubts import is_undetermined
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.compare.trial import LENIENT, Strictness, TestCall, Verdict
from fx2onnx.verification.diagnosis.localize import investigate
from fx2onnx.verification.diagnosis.records import Mismatch
from fx2onnx.verification.diagnosis.reproducer import check_script_path, save_reproducer

ScriptPath = str | os.PathLike[str] | None

_MOST_OUTPUTS_SHOWN = 5
_LEAST_SECONDS, _MOST_SLOWDOWN = 20, 200  # past these, a graph with a loop is taken not to end


class Refused(Exception):
    """The graph fails on the call, in a way that the user has been told of."""


class Inconclusive(Exception):
    """The graph differs on a call for which eager has no one right answer."""


class CannotLoad(VerificationError):
    """ONNX Runtime cannot load the graph, with or without its optimiser."""


class Checker:
    """Close it to free its sessions."""

    def __init__(self, subject: GraphUnderTest, strictness: Strictness, script: ScriptPath = None) -> None:
        for name, bound in (("rtol", strictness.rtol), ("atol", strictness.atol)):
            if bound is not None and not (isinstance(bound, int | float) and 0 <= bound < math.inf):
                raise InputError(f"{name} cannot be {bound!r}. Give a number that is not negative.")
        if script is not None:
            check_script_path(script)
        self.subject = subject
        self.is_file = False  # one that this process did not export
        self.feeds_weights = False  # as inputs, so that the session starts at once, without its optimiser
        self._strictness, self._script = strictness, script
        self._has_loops = any(node.op_type == "Loop" for node in subject.model.graph.all_nodes())
        self._sessions = ExitStack()
        self._run: Callable[[Known, float | None], Known] | None = None
        self._decisions: Probe | None = None

    def close(self) -> None:
        self._sessions.close()
        self._run = self._decisions = None

    def runs(self, feeds: Mapping[str, Any]) -> bool:
        """Whether the graph gives a result for the feeds. False before the first check."""
        try:
            return self._run is not None and bool(self._run(self.subject.given(feeds), _LEAST_SECONDS))
        except (RunFailure, TimeoutError):
            return False

    def check(
        self, description: str, trial: TestCall, excuses: Sequence[str] = (), *, is_forgiving: bool = False
    ) -> Verdict:
        """Raises VerificationError on a mismatch.

        Args:
            excuses: If the runtime fails with a message that holds one of these, `Refused` is raised.
            is_forgiving: Whether any rounding is excused, and `Inconclusive` may be raised.
        """
        subject, given = self.subject, self.subject.given(trial.feeds)
        self._run = self._run or self._start(trial)
        seconds = _LEAST_SECONDS + _MOST_SLOWDOWN * trial.seconds if self._has_loops else None
        try:
            results = self._run(given, seconds)
        except TimeoutError:
            problem = Problem("A loop of the graph does not end, though the model's does", None, "")
            raise VerificationError.of(problem, headline=_headline(description)) from None
        except RunFailure as failure:
            message = " ".join(str(failure).split())
            if any(" ".join(excuse.split()) in message for excuse in excuses):
                raise Refused from None
            results, verdict, faults = {}, Verdict(), [f"ONNX Runtime rejects the call: {brief(failure)}"]
        else:
            decisions = functools.cache(lambda: self._around_decisions(given))
            verdict = trial.judge(subject, results, self._strictness, decisions)
            if verdict.faults and is_forgiving:
                lenient = replace(LENIENT, least_rtol=self._strictness.least_rtol)
                if not (second := trial.judge(subject, results, lenient, decisions)).faults:
                    verdict = second
            faults = [f"{subject.outputs[index].name} {fault}" for index, fault in verdict.faults.items()]
            lacking = trial.reference.further_outputs
            faults += (f"PyTorch also returns {name}, which the graph lacks" for name in lacking)
        if not faults:
            return verdict
        if is_forgiving and is_undetermined(trial, subject, list(verdict.faults)):
            raise Inconclusive
        raise self._mismatch(description, trial, faults, results, list(verdict.faults))

    def _start(self, trial: TestCall) -> Callable[[Known, float | None], Known]:
        model, what = self.subject.model, ""
        if not self.feeds_weights:
            try:
                return functools.partial(
                    self._in_session, self._sessions.enter_context(closing(Session(model)))
                )
            except ExportError:
                raise
            except Exception as error:
                what = f"ONNX Runtime cannot load the graph: {error}"
        try:
            probe = Probe(model, self.subject.given(trial.feeds), list(self.subject.outputs.values()))
        except RunFailure as failure:
            remedy = "If the graph is meant for another runtime, do without verifying."
            what = what or f"ONNX Runtime cannot load the graph: {failure}"
            raise CannotLoad.of(Problem(what, None, remedy)) from None
        self._sessions.enter_context(closing(probe))
        if what:
            raise self._mismatch("any input", trial, [what], {})
        return probe.run

    def _in_session(self, session: Session, given: Known, seconds: float | None) -> Known:
        try:
            outputs = session.run({value.name or "": feed for value, feed in given.items()}, seconds)
        except RuntimeRejection as error:
            raise RunFailure(str(error.__context__), None) from None
        return dict(zip(self.subject.model.graph.outputs, outputs))

    def _around_decisions(self, given: Known) -> Known:
        """From a session like the first, so that it rounds alike."""
        if self._decisions is None:
            wanted = [*self.subject.outputs.values(), *self.subject.around_decisions]
            probe = Probe(self.subject.model, given, wanted, optimize=not self.feeds_weights)
            self._decisions = self._sessions.enter_context(closing(probe))
        return self._decisions.run(given)

    def _mismatch(
        self, description: str, trial: TestCall, faults: list[str], results: Known, wrong: Sequence[int] = ()
    ) -> VerificationError:
        subject = self.subject
        decisions = functools.partial(self._around_decisions, subject.given(trial.feeds))
        is_rounding = bool(wrong) and not trial.judge(subject, results, LENIENT, decisions).faults
        self.close()  # the sessions' memory is needed now
        mismatch = Mismatch(
            trial, subject, list(wrong or subject.outputs), self._strictness, is_rounding, self.is_file
        )
        finding = investigate(mismatch)
        if len(faults) > _MOST_OUTPUTS_SHOWN:
            faults[_MOST_OUTPUTS_SHOWN - 1 :] = [f"and {len(faults) - _MOST_OUTPUTS_SHOWN + 1} more outputs"]
        problems = [*(Problem(fault, None, "") for fault in faults), *finding.problems()]
        if self._script is not None:
            problems.append(save_reproducer(self._script, finding, mismatch))
        error = VerificationError.of(*problems, headline=_headline(description))
        error.diagnosis = finding.diagnosis
        return error


def _headline(description: str) -> str:
    return brief(f"The graph differs from PyTorch for {description}")
