"""Chooses the calls to check: the examples, other sizes, other values, and one for each arm."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from fx2onnx.builder.sizes import CHECK
from fx2onnx.capture.environment import interrupts
from fx2onnx.capture.inputs.source import Source
from fx2onnx.core.errors import Problem, VerificationError, WarningKind
from fx2onnx.core.plugins import load_plugins
from fx2onnx.core.pytree import leaves
from fx2onnx.core.signature import Call
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.runtime.probe import RunFailure
from fx2onnx.runtime.session import import_onnxruntime
from fx2onnx.verification.calls.branches import Arm, ArmProbe, Runaway, has_arms
from fx2onnx.verification.calls.effort import THOROUGH, Budget, Effort
from fx2onnx.verification.calls.roles import roles_in
from fx2onnx.verification.calls.search import ArmSearch
from fx2onnx.verification.calls.sizes import OtherSizes, Sizes
from fx2onnx.verification.calls.values import OtherValues, Variant
from fx2onnx.verification.checker import Checker, Inconclusive, Refused, ScriptPath
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.compare.reference import ReferenceModel, Rejection
from fx2onnx.verification.compare.trial import Strictness, TestCall, Verdict
from fx2onnx.verification.report import CheckedCall, Report

ANY_FAILURE = ("",)  # as an excuse, since every message holds it

_MOST_SIZES_SHOWN = 4  # of more, only those that differ from the example
# On a generated call, eager may make this many calls of torch, and this many times those of an example.
_SPARE_TORCH_CALLS, _MOST_SLOWDOWN = 100_000, 20


def verify(
    model: ir.Model,
    conversion: Conversion,
    *,
    examples: Sequence[Any] = (),
    rtol: float | None = None,
    atol: float | None = None,
    reproducer: ScriptPath = None,
    generates: bool = True,
) -> Report:
    """Raises VerificationError unless the graph computes what the model computes.

    With `generates`, a decoder is also run on its own cache, token by token.
    """
    original = ReferenceModel.of(conversion)
    verifier = Verifier(original, Checker(GraphUnderTest.of(model), Strictness(rtol, atol), reproducer))
    verifier.checks = checks_in(model, conversion)
    report = verifier.run(Source(original.source.model, *original.source.calls[0], examples).calls[1:])
    return replace(report, tokens_checked=verify_generation(model, original)) if generates else report


def verify_generation(graph: ir.Model, original: ReferenceModel) -> int:
    """Has each model library compare the tokens that model and graph generate. Returns their number."""
    return sum(
        plugin.verify_generation(graph, original.source, original.signature) for plugin in load_plugins()
    )


def checks_in(model: ir.Model, conversion: Conversion) -> list[str]:
    """The names of the nodes that may refuse a call, as the export warned that they would."""
    nodes = model.graph.all_nodes() if conversion.warnings.has(WarningKind.RESTRICTED) else ()
    return [node.name or "" for node in nodes if node.meta.get(CHECK)]


def trial_of_example(original: ReferenceModel, example: Variant) -> TestCall:
    try:
        return TestCall(original, example.call)
    except Rejection as rejection:
        error = rejection.__cause__
        what = f"The model itself fails on {example.description}: {type(error).__name__}: {error}"
        remedy = "Verification needs real weights, and arguments that the model runs on."
        raise VerificationError.of(Problem(what, None, remedy)) from error


class Verifier:
    def __init__(self, original: ReferenceModel, checker: Checker, effort: Effort = THOROUGH) -> None:
        self.checks: Sequence[str] = ()  # what the messages of the failures that were warned of hold
        self.guides = [checker.subject]  # the graphs whose arms are sought; the last is the most trusted
        self.is_unasked = False  # then the examples are trusted no more than generated calls
        self._original, self._checker, self._effort = original, checker, effort
        self._searches: list[ArmSearch] = []
        self._verdicts: dict[str, Verdict] = {}
        self._skipped: list[str] = []
        self._inconclusive: list[str] = []
        self._torch_calls, self._seconds = 0, 0.0  # the most that an example took in eager

    def run(self, further_calls: Sequence[Call] = ()) -> Report:
        calls = [*self._original.source.calls, *further_calls]
        names = [f"example {n}" for n in range(1, len(calls) + 1)] if len(calls) > 1 else ["the example"]
        import_onnxruntime()
        # Ctrl-C may strike while an inner block is putting the gradient mode back.
        keeping_grad_mode = torch.set_grad_enabled(torch.is_grad_enabled())
        with interrupts.guarded(), keeping_grad_mode, closing(self._checker), ExitStack() as probes:
            self._searches = list(self._open_searches(probes))
            for name, call in zip(names, calls):
                self._check_example(Variant(name, call))
            self._check_other_sizes()
            self._check_other_values()
            for search in self._searches:
                for variant in search.candidates(Budget(self._effort.search)):
                    self._try_values(variant)
        return self._report()

    @functools.cached_property
    def _values(self) -> OtherValues:
        return OtherValues(self._original, roles_in(self.guides[-1]))

    def _open_searches(self, probes: ExitStack) -> Iterator[ArmSearch]:
        signature = self._original.signature
        for guide in filter(has_arms, self.guides):
            with suppress(RunFailure):  # the checker says why the runtime cannot load the graph
                probe = ArmProbe(guide, signature.feeds(self._original.source.calls[0]))
                yield ArmSearch(probes.enter_context(closing(probe)), signature, self._values)

    def _check_example(self, example: Variant) -> None:
        if self.is_unasked:
            self._try(example, self.checks, is_forgiving=True, is_example=True)
            return
        trial = trial_of_example(self._original, example)
        self._note_cost(trial)
        self._verdicts[example.description] = self._checker.check(example.description, trial)
        with suppress(Runaway):  # the search does without a start that takes so long
            self._note_routes(example, self._routes_of(example.call))

    def _check_other_sizes(self) -> None:
        others = OtherSizes(self._original, trusts_names=not self.is_unasked)
        budget = Budget(self._effort.sizes, self._seconds)

        @functools.cache
        def is_checked(*values: int) -> bool:
            sizes = dict(zip(others.example, values))
            return sizes == others.example or (budget.allows_another() and self._try_sizes(others, sizes))

        for alternatives in others.trials():
            any(is_checked(*sizes.values()) for sizes in alternatives)

    def _try_sizes(self, others: OtherSizes, sizes: Sizes) -> bool:
        shown = [n for n in sizes if len(sizes) <= _MOST_SIZES_SHOWN or sizes[n] != others.example[n]]
        description = ", ".join(f"{name}={sizes[name]}" for name in shown)
        call = (
            others.call_with(sizes)
            if others.is_affordable(sizes) and not others.may_broadcast(sizes)
            else None
        )
        if call is None or not self._fits_the_file(call):
            self._skipped.append(description)
            return False
        excuses = ANY_FAILURE if others.may_be_refused(sizes) else self.checks
        return self._try(Variant(description, call), excuses, is_forgiving=self.is_unasked)

    def _fits_the_file(self, call: Call) -> bool:
        checker = self._checker
        return not (checker.is_file and checker.subject.fixed_otherwise(self._original.signature.feeds(call)))

    def _check_other_values(self) -> None:
        conversion, budget = self._original.conversion, Budget(self._effort.values, self._seconds)
        may_have_lost_arms = conversion is None or conversion.captured.has_converted_python
        spread = self._values.spread() if may_have_lost_arms else ()
        for alternatives in itertools.chain(spread, () if self.is_unasked else self._values.trials()):
            if not budget.allows_another():
                break
            any(map(self._try_values, alternatives))

    def _try_values(self, variant: Variant) -> bool:
        """Where one of the graph's own checks fails, another node may fail before it."""
        if _is_on_accelerator(variant.call) and not self._checker.runs(
            self._original.signature.feeds(variant.call)
        ):
            self._skipped.append(variant.description)  # a bad index would end the device's context
            return False
        return self._try(variant, ANY_FAILURE if self.checks else (), is_forgiving=True)

    def _try(
        self, variant: Variant, excuses: Sequence[str], *, is_forgiving: bool, is_example: bool = False
    ) -> bool:
        """Checks a call for which the model may have no answer. False if it was not compared."""
        description = variant.description
        most_calls = _SPARE_TORCH_CALLS + _MOST_SLOWDOWN * self._torch_calls
        try:
            routes = self._routes_of(
                variant.call
            )  # first, since eager may never end where the graph does not
            trial = TestCall(replace(self._original, most_calls=most_calls), variant.call)
            if is_example:
                self._note_cost(trial)
            verdict = self._checker.check(description, trial, excuses, is_forgiving=is_forgiving)
        except (Rejection, Refused, Runaway):
            self._skipped.append(description)
            return False
        except Inconclusive:
            self._inconclusive.append(description)
            return False
        self._verdicts[description] = verdict
        self._note_routes(variant, routes)
        return True

    def _routes_of(self, call: Call) -> list[tuple[frozenset[Arm], Hashable]]:
        return [search.arms_of(call, self._effort.most_turns) for search in self._searches]

    def _note_routes(self, variant: Variant, routes: list[tuple[frozenset[Arm], Hashable]]) -> None:
        for search, route in zip(self._searches, routes):
            search.note_checked(variant, *route)

    def _note_cost(self, trial: TestCall) -> None:
        self._torch_calls = max(self._torch_calls, trial.reference.torch_calls)
        self._seconds = max(self._seconds, trial.seconds)

    def _report(self) -> Report:
        def names(indices: Callable[[Verdict], list[int]]) -> tuple[str, ...]:
            found = {index for verdict in self._verdicts.values() for index in indices(verdict)}
            return tuple(self._checker.subject.outputs[index].name or "" for index in sorted(found))

        calls = tuple(CheckedCall(name, verdict.largest_error) for name, verdict in self._verdicts.items())
        conversion = self._original.conversion
        return Report(
            largest_error=max((call.largest_error for call in calls), default=0.0),
            calls=calls,
            skipped=tuple(self._skipped),
            random_outputs=names(lambda verdict: verdict.random),
            sensitive_outputs=names(lambda verdict: verdict.sensitive),
            warnings=tuple(conversion.warnings if conversion else ()),
            unreached=tuple({str(arm): None for search in self._searches for arm in search.unreached}),
            inconclusive=tuple(self._inconclusive),
        )


def _is_on_accelerator(call: Call) -> bool:
    return any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for _, leaf in leaves(call))
