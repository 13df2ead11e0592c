"""Chooses the calls to check: the examples, other sizes, other values, and one for each branch."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from fx2onnx.builder.metadata import CHECK
from fx2onnx.capture.environment import interrupts
from fx2onnx.capture.inputs.source import Source
from fx2onnx.core.errors import Problem, VerificationError, WarningKind
from fx2onnx.core.plugins import load_plugins
from fx2onnx.core.pytree import leaves
from fx2onnx.core.signature import Call
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.runtime.probe import RunFailure
from fx2onnx.runtime.session import import_onnxruntime
from fx2onnx.runtime.target_session import why_not_in_target
from fx2onnx.verification.calls.branches import Branch, BranchProbe, Runaway, has_branches
from fx2onnx.verification.calls.effort import THOROUGH, Effort, Quota
from fx2onnx.verification.calls.roles import roles_in
from fx2onnx.verification.calls.search import BranchSearch
from fx2onnx.verification.calls.sizes import OtherSizes, Sizes
from fx2onnx.verification.calls.values import OtherValues, Variant
from fx2onnx.verification.checker import Checker, Inconclusive, Refused, ScriptPath
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.compare.reference import ReferenceModel, Rejection
from fx2onnx.verification.compare.trial import Strictness, TestCall, Verdict
from fx2onnx.verification.report import CheckedCall, Report
from fx2onnx.verification.target_checker import TargetChecker

ANY_FAILURE = ("",)  # as expected failures: every message holds the empty text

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
    reference_model = ReferenceModel.of(conversion)
    tested = reference_model.symbolics.runnable_part(GraphUnderTest.of(model))
    checker = Checker(tested, Strictness(rtol, atol), reproducer)
    verifier = Verifier(reference_model, checker, expected_failures=checks_in(model, conversion))
    report = verifier.run(
        Source(reference_model.source.model, *reference_model.source.calls[0], examples).calls[1:]
    )
    return replace(report, tokens_checked=verify_generation(model, reference_model)) if generates else report


def verify_generation(graph: ir.Model, reference_model: ReferenceModel) -> int:
    """Has each model library compare the tokens that model and graph generate. Returns their number."""
    return sum(
        plugin.verify_generation(graph, reference_model.source, reference_model.signature)
        for plugin in load_plugins()
    )


def checks_in(model: ir.Model, conversion: Conversion) -> list[str]:
    """The names of the nodes that may refuse a call, as the export warned that they would."""
    nodes = model.graph.all_nodes() if conversion.warnings.has(WarningKind.RESTRICTED) else ()
    return [node.name or "" for node in nodes if node.meta.get(CHECK)]


def run_example(reference_model: ReferenceModel, example: Variant) -> TestCall:
    """Runs an example in eager. Raises VerificationError if the model rejects it."""
    try:
        return TestCall(reference_model, example.call)
    except Rejection as rejection:
        error = rejection.__cause__
        what = f"The model itself fails on {example.description}: {type(error).__name__}: {error}"
        remedy = "Verification needs real weights, and arguments that the model runs on."
        raise VerificationError.of(Problem(what, None, remedy)) from error


class Verifier:
    """Generates calls for a model, hands each to a `Checker`, and reports what was covered.

    A call that passes in ONNX Runtime then goes to the runtime of the graph's target, if that is installed.
    """

    def __init__(
        self,
        reference_model: ReferenceModel,
        checker: Checker,
        effort: Effort = THOROUGH,
        *,
        expected_failures: Sequence[str] = (),
        own_export: GraphUnderTest | None = None,
        is_default_check: bool = False,
    ) -> None:
        """Prepares a verification, which `run` carries out.

        Args:
            expected_failures: Texts that mark a failure of the runtime as one that the export warned of.
            own_export: Our export of the model, if the checker has another graph. Its branches are
                sought too, and it decides the roles of the inputs.
            is_default_check: Whether the examples may be skipped or inconclusive, like generated calls.
        """
        self._expected_failures, self._is_default_check = expected_failures, is_default_check
        self._searched_graphs = [checker.tested, own_export] if own_export else [checker.tested]
        self._reference_model, self._checker, self._effort = reference_model, checker, effort
        self._in_target = TargetChecker.beside(checker)
        self._searches: list[BranchSearch] = []
        self._verdicts: dict[str, Verdict] = {}
        self._skipped: list[str] = []
        self._inconclusive: list[str] = []
        self._torch_calls, self._seconds = 0, 0.0  # the most that an example took in eager

    def run(self, further_calls: Sequence[Call] = ()) -> Report:
        """Checks the examples, `further_calls` and the generated calls, then closes the checker."""
        calls = [*self._reference_model.source.calls, *further_calls]
        names = [f"example {n}" for n in range(1, len(calls) + 1)] if len(calls) > 1 else ["the example"]
        import_onnxruntime()
        # Ctrl-C may strike while an inner block is putting the gradient mode back.
        keeping_grad_mode = torch.set_grad_enabled(torch.is_grad_enabled())
        with interrupts.guarded(), keeping_grad_mode, closing(self._checker), ExitStack() as probes:
            if self._in_target:
                probes.enter_context(closing(self._in_target)).load()
            self._searches = list(self._open_searches(probes))
            for name, call in zip(names, calls):
                self._check_example(Variant(name, call))
            self._check_other_sizes()
            self._check_other_values()
            for search in self._searches:
                for variant in search.candidates(Quota(self._effort.search)):
                    self._try_values(variant)
        return self._report()

    @functools.cached_property
    def _values(self) -> OtherValues:
        return OtherValues(self._reference_model, roles_in(self._searched_graphs[-1]))

    def _open_searches(self, probes: ExitStack) -> Iterator[BranchSearch]:
        signature = self._reference_model.signature
        for searched in filter(has_branches, self._searched_graphs):
            with suppress(RunFailure):  # the checker says why the runtime cannot load the graph
                probe = BranchProbe(searched, signature.feeds(self._reference_model.source.calls[0]))
                yield BranchSearch(probes.enter_context(closing(probe)), signature, self._values)

    def _check_example(self, example: Variant) -> None:
        if self._is_default_check:
            self._try(example, self._expected_failures, is_forgiving=True, is_example=True)
            return
        test_call = run_example(self._reference_model, example)
        self._note_cost(test_call)
        self._verdicts[example.description] = self._check(example.description, test_call)
        with suppress(Runaway):  # the search does without a start that takes so long
            self._note_coverages(example, self._coverages_of(example.call))

    def _check_other_sizes(self) -> None:
        others = OtherSizes(self._reference_model, trusts_names=not self._is_default_check)
        quota = Quota(self._effort.sizes, self._seconds)

        @functools.cache
        def is_checked(*values: int) -> bool:
            sizes = dict(zip(others.example, values))
            return sizes == others.example or (quota.allows_another() and self._try_sizes(others, sizes))

        for alternatives in others.variations():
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
        expected_failures = ANY_FAILURE if others.may_be_refused(sizes) else self._expected_failures
        return self._try(Variant(description, call), expected_failures, is_forgiving=self._is_default_check)

    def _fits_the_file(self, call: Call) -> bool:
        checker = self._checker
        return not (
            checker.is_file and checker.tested.fixed_otherwise(self._reference_model.signature.feeds(call))
        )

    def _check_other_values(self) -> None:
        conversion, quota = self._reference_model.conversion, Quota(self._effort.values, self._seconds)
        may_have_lost_branches = conversion is None or conversion.captured.has_converted_python
        # Beyond the calibrated range, torch's integer kernels overflow on some processors.
        is_calibrated = conversion is not None and conversion.captured.has_quantized_layers
        spread = self._values.spread() if may_have_lost_branches and not is_calibrated else ()
        for alternatives in itertools.chain(
            spread, () if self._is_default_check else self._values.variations()
        ):
            if not quota.allows_another():
                break
            any(map(self._try_values, alternatives))

    def _try_values(self, variant: Variant) -> bool:
        """Checks a call with generated values. False if it was not compared.

        If the graph has run-time checks, any failure is expected: another node may fail before the check.
        """
        if _is_on_accelerator(variant.call) and not self._checker.runs(
            self._reference_model.signature.feeds(variant.call)
        ):
            self._skipped.append(variant.description)  # a bad index would end the device's context
            return False
        return self._try(variant, ANY_FAILURE if self._expected_failures else (), is_forgiving=True)

    def _try(
        self,
        variant: Variant,
        expected_failures: Sequence[str],
        *,
        is_forgiving: bool,
        is_example: bool = False,
    ) -> bool:
        """Checks a call that the model may reject. False if it was not compared."""
        description = variant.description
        most_calls = _SPARE_TORCH_CALLS + _MOST_SLOWDOWN * self._torch_calls
        try:
            # The graph runs first: it stops a runaway loop, on which eager might never end.
            coverages = self._coverages_of(variant.call)
            test_call = TestCall(replace(self._reference_model, most_calls=most_calls), variant.call)
            if is_example:
                self._note_cost(test_call)
            verdict = self._check(description, test_call, expected_failures, is_forgiving=is_forgiving)
        except (Rejection, Refused, Runaway):
            self._skipped.append(description)
            return False
        except Inconclusive:
            self._inconclusive.append(description)
            return False
        self._verdicts[description] = verdict
        self._note_coverages(variant, coverages)
        return True

    def _check(
        self,
        description: str,
        test_call: TestCall,
        expected_failures: Sequence[str] = (),
        *,
        is_forgiving: bool = False,
    ) -> Verdict:
        """`Checker.check` in each runtime. The verdict is that of the target's."""
        try:
            verdict = self._checker.check(
                description, test_call, expected_failures, is_forgiving=is_forgiving
            )
        except Refused as refusal:
            if self._in_target:
                self._in_target.check_refusal(description, test_call, refusal)
            raise
        if self._in_target:
            return self._in_target.check(description, test_call, is_forgiving=is_forgiving)
        return verdict

    def _coverages_of(self, call: Call) -> list[tuple[frozenset[Branch], Hashable]]:
        return [search.branches_of(call, self._effort.most_iterations) for search in self._searches]

    def _note_coverages(self, variant: Variant, coverages: list[tuple[frozenset[Branch], Hashable]]) -> None:
        for search, coverage in zip(self._searches, coverages):
            search.note_checked(variant, *coverage)

    def _note_cost(self, test_call: TestCall) -> None:
        self._torch_calls = max(self._torch_calls, test_call.reference.torch_calls)
        self._seconds = max(self._seconds, test_call.seconds)

    def _report(self) -> Report:
        def names(indices: Callable[[Verdict], list[int]]) -> tuple[str, ...]:
            found = {index for verdict in self._verdicts.values() for index in indices(verdict)}
            return tuple(self._checker.tested.outputs[index].name or "" for index in sorted(found))

        calls = tuple(CheckedCall(name, verdict.largest_error) for name, verdict in self._verdicts.items())
        conversion = self._reference_model.conversion
        runtime = f"ONNX Runtime {import_onnxruntime().__version__}"
        return Report(
            largest_error=max((call.largest_error for call in calls), default=0.0),
            calls=calls,
            skipped=tuple(self._skipped),
            random_outputs=names(lambda verdict: verdict.random),
            sensitive_outputs=names(lambda verdict: verdict.sensitive),
            warnings=tuple(conversion.warnings if conversion else ()),
            unreached=tuple({str(branch): None for search in self._searches for branch in search.unreached}),
            inconclusive=tuple(self._inconclusive),
            uncompared=tuple(self._reference_model.symbolics.uncompared),
            runtime=self._in_target.description if self._in_target else runtime,
            runtime_note=why_not_in_target(self._checker.tested.model),
        )


def _is_on_accelerator(call: Call) -> bool:
    return any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for _, leaf in leaves(call))
