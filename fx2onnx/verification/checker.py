"""Runs one call in the graph, compares the results with eager's, and reports every output that differs."""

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
from fx2onnx.runtime.target_session import Runtime
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.compare.indeterminacy import is_undetermined
from fx2onnx.verification.compare.trial import LENIENT, Strictness, TestCall, Verdict
from fx2onnx.verification.diagnosis.localize import investigate
from fx2onnx.verification.diagnosis.records import Finding, Mismatch
from fx2onnx.verification.diagnosis.reproducer import check_script_path, save_reproducer

ScriptPath = str | os.PathLike[str] | None

_MOST_OUTPUTS_SHOWN = 5
_LEAST_SECONDS, _MOST_SLOWDOWN = 20, 200  # past these, a run is taken not to end


class Refused(Exception):
    """The graph fails on the call with an expected failure: one that the export warned of.

    The message is the runtime's, and the name of the node that failed if that is known.
    """


class Inconclusive(Exception):
    """The graph differs on a call for which eager has no one right result."""


class CannotLoad(VerificationError):
    """ONNX Runtime cannot load the graph, with or without its optimiser."""


class Checker:
    """Checks test calls against one graph. `close` frees its sessions."""

    def __init__(
        self,
        tested: GraphUnderTest,
        strictness: Strictness,
        script: ScriptPath = None,
        *,
        is_file: bool = False,
        feeds_weights: bool = False,
        runtime: Runtime | None = None,
    ) -> None:
        """Raises InputError for a bad tolerance or script path.

        Args:
            script: Where to write a reproducer of a mismatch.
            is_file: Whether the graph comes from a file, and not from an export in this process.
            feeds_weights: Whether weights go in as inputs, so that the session starts at once, unoptimised.
            runtime: For a subclass whose sessions are not ONNX Runtime's.
        """
        for name, bound in (("rtol", strictness.rtol), ("atol", strictness.atol)):
            if bound is not None and not (isinstance(bound, int | float) and 0 <= bound < math.inf):
                raise InputError(f"{name} cannot be {bound!r}. Give a number that is not negative.")
        if script is not None:
            check_script_path(script)
        self.tested, self.is_file, self._feeds_weights = tested, is_file, feeds_weights
        self._strictness, self._script, self._runtime = strictness, script, runtime
        self._may_hang = bool(runtime) or any(n.op_type == "Loop" for n in tested.model.graph.all_nodes())
        self._sessions = ExitStack()
        self._run: Callable[[Known, float | None], Known] | None = None
        self._discontinuity_probe: Probe | None = None

    def close(self) -> None:
        """Frees the sessions. A later check starts new ones."""
        self._sessions.close()
        self._run = self._discontinuity_probe = None

    def runs(self, feeds: Mapping[str, Any]) -> bool:
        """Whether the graph gives a result for the feeds. False before the first check."""
        try:
            return self._run is not None and bool(self._run(self.tested.given(feeds), _LEAST_SECONDS))
        except (RunFailure, TimeoutError):
            return False

    def check(
        self,
        description: str,
        test_call: TestCall,
        expected_failures: Sequence[str] = (),
        *,
        is_forgiving: bool = False,
    ) -> Verdict:
        """Compares the graph with eager on one call. Raises VerificationError on a mismatch.

        Args:
            expected_failures: If the runtime's error holds one of these texts, `Refused` is raised.
            is_forgiving: Whether any rounding noise passes, and `Inconclusive` may be raised.
        """
        tested, given = self.tested, self.tested.given(test_call.feeds)
        self._run = self._run or self._start(test_call)
        seconds = _LEAST_SECONDS + _MOST_SLOWDOWN * test_call.seconds if self._may_hang else None
        try:
            results = self._run(given, seconds)
        except TimeoutError:
            problem = Problem("A loop of the graph does not end, though the model's does", None, "")
            raise VerificationError.of(problem, headline=self._headline(description)) from None
        except RunFailure as failure:
            message = " ".join(str(failure).split())
            if any(" ".join(text.split()) in message for text in expected_failures):
                raise Refused(f"{message} {failure.node.name if failure.node else ''}") from None
            name = self._runtime.name if self._runtime else "ONNX Runtime"
            results, verdict, faults = {}, Verdict(), [f"{name} rejects the call: {brief(failure)}"]
        else:
            read_discontinuities = functools.cache(lambda: self._around_discontinuities(given))
            verdict = test_call.judge(tested, results, self._strictness, read_discontinuities)
            if verdict.faults and is_forgiving:
                lenient = replace(LENIENT, least_rtol=self._strictness.least_rtol)
                if not (second := test_call.judge(tested, results, lenient, read_discontinuities)).faults:
                    verdict = second
            faults = [f"{tested.outputs[index].name} {fault}" for index, fault in verdict.faults.items()]
            lacking = test_call.reference.further_outputs
            faults += (f"PyTorch also returns {name}, which the graph lacks" for name in lacking)
        if not faults:
            return verdict
        if is_forgiving and self._is_undetermined(test_call, list(verdict.faults)):
            raise Inconclusive
        raise self._mismatch(description, test_call, faults, results, list(verdict.faults))

    def _is_undetermined(self, test_call: TestCall, wrong: Sequence[int]) -> bool:
        return is_undetermined(test_call, self.tested, wrong)

    def _investigate(self, mismatch: Mismatch) -> Finding:
        return investigate(mismatch)

    def _start(self, test_call: TestCall) -> Callable[[Known, float | None], Known]:
        """Starts a session, and returns the function that runs it."""
        model, what = self.tested.model, ""
        if not self._feeds_weights:
            try:
                return functools.partial(
                    self._in_session, self._sessions.enter_context(closing(Session(model)))
                )
            except ExportError:
                raise
            except Exception as error:
                what = f"ONNX Runtime cannot load the graph: {error}"
        try:
            probe = Probe(model, self.tested.given(test_call.feeds), list(self.tested.outputs.values()))
        except RunFailure as failure:
            remedy = "If the graph is meant for another runtime, do without verifying."
            what = what or f"ONNX Runtime cannot load the graph: {failure}"
            raise CannotLoad.of(Problem(what, None, remedy)) from None
        self._sessions.enter_context(closing(probe))
        if what:
            raise self._mismatch("any input", test_call, [what], {})
        return probe.run

    def _in_session(self, session: Session, given: Known, seconds: float | None) -> Known:
        try:
            outputs = session.run({value.name or "": feed for value, feed in given.items()}, seconds)
        except RuntimeRejection as error:
            raise RunFailure(str(error.__context__), None) from None
        return dict(zip(self.tested.model.graph.outputs, outputs))

    def _around_discontinuities(self, given: Known) -> Known:
        """The values around discontinuities, from a session that rounds like the main one."""
        if self._discontinuity_probe is None:
            wanted = [*self.tested.outputs.values(), *self.tested.around_discontinuities]
            probe = Probe(
                self.tested.model, given, wanted, optimize=not self._feeds_weights, runtime=self._runtime
            )
            self._discontinuity_probe = self._sessions.enter_context(closing(probe))
        return self._discontinuity_probe.run(given)

    def _mismatch(
        self,
        description: str,
        test_call: TestCall,
        faults: list[str],
        results: Known,
        wrong: Sequence[int] = (),
    ) -> VerificationError:
        """The error to raise, with the diagnosis and, if one was asked for, the reproducer."""
        tested = self.tested
        read_discontinuities = functools.partial(self._around_discontinuities, tested.given(test_call.feeds))
        is_rounding = (
            bool(wrong) and not test_call.judge(tested, results, LENIENT, read_discontinuities).faults
        )
        self.close()  # the sessions' memory is needed now
        mismatch = Mismatch(
            test_call, tested, list(wrong or tested.outputs), self._strictness, is_rounding, self.is_file
        )
        finding = self._investigate(mismatch)
        if len(faults) > _MOST_OUTPUTS_SHOWN:
            faults[_MOST_OUTPUTS_SHOWN - 1 :] = [f"and {len(faults) - _MOST_OUTPUTS_SHOWN + 1} more outputs"]
        problems = [*(Problem(fault, None, "") for fault in faults), *finding.problems()]
        if self._script is not None:
            problems.append(save_reproducer(self._script, finding, mismatch, self._runtime))
        error = VerificationError.of(*problems, headline=self._headline(description))
        error.diagnosis = finding.diagnosis
        return error

    def _headline(self, description: str) -> str:
        where = f" in {self._runtime.name}" if self._runtime else ""
        return brief(f"The graph{where} differs from PyTorch for {description}")
