"""Runs each call both ways, and reports every output that differs on the first call where any does."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fx2onnx.builder.sizes import CHECK
from fx2onnx.capture.source import Source
from fx2onnx.errors import ExportError, InputError, Problem, VerificationError, WarningKind, brief
from fx2onnx.runtime import Session, import_onnxruntime
from fx2onnx.signature import Call
from fx2onnx.verification.diagnosis import Mismatch
from fx2onnx.verification.investigation import investigate
from fx2onnx.verification.probe import Known, Probe, RunFailure
from fx2onnx.verification.reference import Original
from fx2onnx.verification.reproducer import check_script_path, save_reproducer
from fx2onnx.verification.sizes import OtherSizes, Sizes
from fx2onnx.verification.subject import Subject
from fx2onnx.verification.trial import LENIENT, Strictness, Trial, Verdict

if TYPE_CHECKING:
    from fx2onnx.program import Program

ScriptPath = str | os.PathLike[str] | None
_MOST_OUTPUTS_SHOWN = 5
_MOST_SIZES_SHOWN = 4  # of more, only those that differ from the example


@dataclass(frozen=True)
class CheckedCall:
    description: str  # such as "example 2" or "batch=1, length=8"
    largest_error: float


@dataclass(frozen=True)
class Report:
    """What a successful verification covered."""

    largest_error: float  # absolute, over all calls and outputs
    calls: tuple[CheckedCall, ...]
    # Sizes that the model rejects, that are too large to try, or where the export warned that it would fail.
    skipped: tuple[str, ...]
    random_outputs: tuple[str, ...]  # compared by dtype and shape only
    sensitive_outputs: tuple[str, ...]  # beyond the tolerance, by what rounding or a near-tie explains
    warnings: tuple[Problem, ...] = ()  # those of the export


def verify(
    program: "Program",
    *,
    examples: Sequence[Any] = (),
    rtol: float | None = None,
    atol: float | None = None,
    reproducer: ScriptPath = None,
) -> Report:
    """Raises VerificationError unless the graph computes what the model computes."""
    original = Original.of(program.conversion)
    verifier = Verifier(original, Subject.of(program.model), rtol, atol, reproducer)
    verifier.checks = checks_in(program)
    further = Source(original.source.model, *original.source.calls[0], examples).calls[1:]
    return verifier.run(lambda: Session(program.model), further)


def checks_in(program: "Program") -> list[str]:
    """The names of the nodes that may refuse a call, as the export warned that they would."""
    nodes = program.model.graph.all_nodes() if program.conversion.has_warning(WarningKind.RESTRICTED) else ()
    return [node.name or "" for node in nodes if node.meta.get(CHECK)]


class Verifier:
    def __init__(
        self, original: Original, subject: Subject, rtol: float | None, atol: float | None, script: ScriptPath
    ) -> None:
        for name, bound in (("rtol", rtol), ("atol", atol)):
            if bound is not None and not (isinstance(bound, int | float) and 0 <= bound < math.inf):
                raise InputError(f"{name} cannot be {bound!r}. Give a number that is not negative.")
        if script is not None:
            check_script_path(script)
        self.checks: Sequence[str] = ()
        self.is_file = False  # one that this process did not export
        self._original, self._subject, self._script = original, subject, script
        self._strictness = Strictness(rtol, atol)
        self._verdicts: dict[str, Verdict] = {}
        self._skipped: list[str] = []
        self._sessions = ExitStack()
        self._decisions: Probe | None = None

    def run(self, open_session: Callable[[], Session], further_calls: Sequence[Call] = ()) -> Report:
        calls = [*self._original.source.calls, *further_calls]
        names = [f"example {n}" for n in range(1, len(calls) + 1)] if len(calls) > 1 else ["the example"]
        import_onnxruntime()
        with self._sessions:
            first = self._trial_of_example(names[0], calls[0])
            self._session = self._sessions.enter_context(closing(self._open(open_session, first)))
            self._check(names[0], first)
            for name, call in zip(names[1:], calls[1:]):
                self._check(name, self._trial_of_example(name, call))
            self._check_other_sizes()
        return self._report()

    def _open(self, open_session: Callable[[], Session], trial: Trial) -> Session:
        try:
            return open_session()
        except ExportError:
            raise
        except Exception as error:
            what = f"ONNX Runtime cannot load the graph: {error}"
        try:
            given = self._subject.given(trial.feeds)
            Probe(self._subject.model, given, list(self._subject.outputs.values())).close()
        except RunFailure:
            remedy = "If the graph is meant for another runtime, do without verifying."
            raise VerificationError.of(Problem(what, None, remedy)) from None
        raise self._mismatch("any input", trial, [what], {})

    def _trial_of_example(self, description: str, call: Call) -> Trial:
        try:
            return Trial(self._original, call)
        except Exception as error:
            what = f"The model itself fails on {description}: {type(error).__name__}: {error}"
            remedy = "Verification needs real weights, and arguments that the model runs on."
            raise VerificationError.of(Problem(what, None, remedy)) from error

    def _check_other_sizes(self) -> None:
        others = OtherSizes(self._original)

        @functools.cache
        def is_checked(*values: int) -> bool:
            sizes = dict(zip(others.example, values))
            return sizes == others.example or self._try(others, sizes)

        for alternatives in others.trials():
            for sizes in alternatives:
                if is_checked(*sizes.values()):
                    break

    def _try(self, others: OtherSizes, sizes: Sizes) -> bool:
        shown = [n for n in sizes if len(sizes) <= _MOST_SIZES_SHOWN or sizes[n] != others.example[n]]
        description = ", ".join(f"{name}={sizes[name]}" for name in shown)
        try:
            trial = Trial(self._original, others.call_with(sizes)) if others.is_affordable(sizes) else None
        except Exception:  # the graph owes nothing where the model has no answer
            trial = None
        fits = trial and not (self.is_file and self._subject.fixed_otherwise(trial.feeds))
        excuses = [""] if others.may_be_refused(sizes) else self.checks
        if trial and fits and self._check(description, trial, excuses):
            return True
        self._skipped.append(description)
        return False

    def _check(self, description: str, trial: Trial, excuses: Sequence[str] = ()) -> bool:
        """False if the graph refuses the call with a message that holds one of the `excuses`."""
        subject = self._subject
        given = subject.given(trial.feeds)
        try:
            outputs = self._session.run({value.name or "": feed for value, feed in given.items()})
        except InputError as error:
            message = " ".join(str(error.__context__).split())
            if any(" ".join(excuse.split()) in message for excuse in excuses):
                return False
            rejection = str(error)
        else:
            results = dict(zip(subject.model.graph.outputs, outputs))
            verdict = trial.judge(subject, results, self._strictness, lambda: self._around_decisions(given))
            faults = [f"{subject.outputs[index].name} {fault}" for index, fault in verdict.faults.items()]
            lacking = trial.reference.further_outputs
            faults += (f"PyTorch also returns {name}, which the graph lacks" for name in lacking)
            if faults:
                raise self._mismatch(description, trial, faults, results, list(verdict.faults))
            self._verdicts[description] = verdict
            return True
        raise self._mismatch(description, trial, [rejection], {})

    def _around_decisions(self, given: Known) -> Known:
        """From a session like the first, so that it rounds alike."""
        if self._decisions is None:
            wanted = [*self._subject.outputs.values(), *self._subject.around_decisions]
            probe = Probe(self._subject.model, given, wanted, optimize=True)
            self._decisions = self._sessions.enter_context(closing(probe))
        return self._decisions.run(given)

    def _mismatch(
        self, description: str, trial: Trial, faults: list[str], results: Known, wrong: Sequence[int] = ()
    ) -> VerificationError:
        subject = self._subject
        decisions = functools.partial(self._around_decisions, subject.given(trial.feeds))
        is_rounding = bool(wrong) and not trial.judge(subject, results, LENIENT, decisions).faults
        self._sessions.close()  # their memory is needed now
        mismatch = Mismatch(
            trial, subject, list(wrong or subject.outputs), self._strictness, is_rounding, self.is_file
        )
        finding = investigate(mismatch)
        if len(faults) > _MOST_OUTPUTS_SHOWN:
            faults[_MOST_OUTPUTS_SHOWN - 1 :] = [f"and {len(faults) - _MOST_OUTPUTS_SHOWN + 1} more outputs"]
        problems = [*(Problem(fault, None, "") for fault in faults), *finding.problems()]
        if self._script is not None:
            problems.append(save_reproducer(self._script, finding, mismatch))
        error = VerificationError.of(
            *problems, headline=brief(f"The graph differs from PyTorch for {description}")
        )
        error.diagnosis = finding.diagnosis
        return error

    def _report(self) -> Report:
        def names(indices: list[int]) -> tuple[str, ...]:
            return tuple(self._subject.outputs[index].name or "" for index in sorted(set(indices)))

        verdicts = self._verdicts.values()
        return Report(
            max(verdict.largest_error for verdict in verdicts),
            tuple(CheckedCall(name, verdict.largest_error) for name, verdict in self._verdicts.items()),
            tuple(self._skipped),
            names([index for verdict in verdicts for index in verdict.random]),
            names([index for verdict in verdicts for index in verdict.sensitive]),
            tuple(self._original.conversion.warnings if self._original.conversion else ()),
        )
