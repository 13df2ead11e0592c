"""Quantizes one export: fits a scheme, chooses each layer's format, and reports."""

import fnmatch
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir
from rich.filesize import decimal

from fx2onnx.builder import Builder, origin_of
from fx2onnx.core.errors import InputError, Problem
from fx2onnx.passes import Pass
from fx2onnx.passes.quantization import choose_scheme
from fx2onnx.passes.quantization.layers import Layer, number_values
from fx2onnx.passes.quantization.scheme import Format, Scheme
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.pipeline.quantization import search
from fx2onnx.pipeline.quantization.activations import Draft, GraphCalibrator
from fx2onnx.pipeline.quantization.calls import Calls
from fx2onnx.pipeline.quantization.measurement import Judge, Measured
from fx2onnx.pipeline.quantization.report import UNCHANGED, LayerReport, QuantizationReport
from fx2onnx.serialization.layout import Layout, size_of

PRECISION_KEY, BUDGET_KEY = "fx2onnx.quantization", "fx2onnx.max_error"


@dataclass(frozen=True)
class Quantized:
    """The outcome of quantizing an export: its report, and the calls to check it on."""

    report: QuantizationReport
    calls: Calls


@dataclass
class _Candidate:
    formats: dict[Layer, Format]
    onnx_pass: Pass
    model: ir.Model
    size: int
    measured: Measured | None = None


class Quantizer:
    """Quantizes one export. `draft` builds it up to the quantization pass, and `finish` with such a pass."""

    def __init__(
        self,
        settings: Quantization,
        calls: Calls,
        judge: Judge,
        draft: Draft,
        finish: Callable[[Pass], ir.Model],
    ) -> None:
        self._settings, self._calls, self._judge, self._draft, self._finish = (
            settings,
            calls,
            judge,
            draft,
            finish,
        )
        self._budget = settings.max_error or judge.metric.default_budget(settings.precision)
        self._losses: dict[Layer, float] = {}
        self._candidates: dict[tuple[search.Step, ...], _Candidate] = {}

        g = draft()
        number_values(g.model.graph)
        self._scheme = choose_scheme(g, settings, bool(calls.calibration))
        self._layers = self._scheme.layers(g)
        free = _without_kept(self._layers, settings.keep)
        fitted = [*calls.calibration, *(calls.measured if self._scheme.fits_on_all_calls else ())]
        formats = self._scheme.fit(g, free, GraphCalibrator(draft, fitted))
        self._ladders = {layer: formats[layer] for layer in free if formats.get(layer)}

    def run(self, float_model: ir.Model, *, measures: bool) -> tuple[ir.Model, Pass, Quantized]:
        """The quantized model and its pass. Without `measures` or calibration, it is run only if need be."""
        chosen = self._choose()
        report = QuantizationReport(
            self._settings.precision,
            self._scheme.description,
            len(self._calls.calibration),
            _size_of(float_model),
            chosen.size,
            self._layer_reports(chosen),
            self._judge.metric.name,
            self._budget,
            self._calls.description,
        )
        narrowest = self._candidate([]).measured
        if measures or self._calls.calibration or narrowest:
            self._error_of(chosen)
            assert chosen.measured is not None
            report = with_measurement(report, self._judge, chosen.measured)
            report = replace(report, narrowest_error=narrowest and narrowest.error)
        return chosen.model, chosen.onnx_pass, Quantized(report, replace(self._calls, calibration=()))

    def _choose(self) -> _Candidate:
        settings, narrowest = self._settings, self._candidate([])
        room = (settings.max_size or math.inf) - narrowest.size
        if room < 0:
            what = f"The smallest file in {settings.precision} takes {decimal(narrowest.size)}"
            raise InputError.of(
                Problem(f"{what}, more than max_size", None, "Allow more, or use fewer bits.")
            )
        is_asked = settings.max_error is not None or settings.max_size is not None
        if not self._ladders or not (is_asked or self._calls.calibration or self._scheme.fits_on_all_calls):
            return narrowest
        spends = settings.max_error is None and (settings.max_size is not None or self._scheme.spare > 0)
        enough = self._budget * (1 if not spends else 0 if is_asked else self._scheme.negligible)
        if self._error_of(narrowest) <= enough:
            return narrowest

        steps = self._affordable(self._ranked_steps(), room)
        taken = []
        if spends and is_asked:
            taken = self._affordable(search.steps_within(steps, room, counts_time=True), room)
        elif spends:
            taken = self._unasked(steps, narrowest.size)
        if self._error_of(self._candidate(taken)) > self._budget:
            rest = [step for step in steps if step not in taken]
            taken += search.fewest_steps(
                rest, lambda more: self._error_of(self._candidate([*taken, *more])) <= self._budget
            )
        chosen = self._candidate(taken)
        if settings.max_error is not None and (error := self._error_of(chosen)) > settings.max_error:
            what = f"In {decimal(chosen.size)}, the {self._judge.metric.name} is still {error:.3g}"
            raise InputError.of(Problem(what, None, "Raise max_error or max_size."))
        return chosen

    def _ranked_steps(self) -> list[search.Step]:
        g = self._draft()
        narrowest = _in_graph(
            g, self._scheme, {layer: ladder[0].name for layer, ladder in self._ladders.items()}
        )
        errors = self._judge.layer_errors(
            g, self._scheme, narrowest, self._calls.calibration or self._calls.measured
        )
        self._losses = {layer: self._judge.metric.loss(errors[layer]) for layer in self._ladders}
        return search.ranked_steps(self._ladders, self._losses, self._candidate([]).size)

    def _affordable(self, steps: list[search.Step], room: float) -> list[search.Step]:
        """The best steps that fit. A step counts its weights only, so the file is sized to be sure."""
        most = self._settings.max_size or math.inf
        while (fitting := search.steps_within(steps, room)) and math.isfinite(most):
            if (excess := self._candidate(fitting).size - most) <= 0:
                break
            room = sum(step.bytes for step in fitting) - excess
        return fitting

    def _unasked(self, steps: list[search.Step], size: int) -> list[search.Step]:
        spare = search.steps_within(steps, self._scheme.spare * size, counts_time=True)
        steps = search.steps_that_pay(spare, size, sum(self._losses.values()))
        if not (slowdown := sum(step.cost - step.bytes for step in steps) / size):
            return steps
        # A layer's neighbours still round the values that it shares, so the gain may be less than it seemed.
        before, after = (self._judge.metric.loss(self._error_of(self._candidate(x))) for x in ([], steps))
        return steps if after <= before * (1 - search.LEAST_RETURN * slowdown) else []

    def _candidate(self, steps: Sequence[search.Step]) -> _Candidate:
        if (key := tuple(steps)) not in self._candidates:
            chosen = {layer: ladder[0] for layer, ladder in self._ladders.items()} | {
                s.layer: s.to for s in steps
            }
            formats = {layer: option for layer, option in chosen.items() if option is not None}
            names = {layer: option.name for layer, option in formats.items()}
            onnx_pass = partial(_quantize, self._scheme, names, self._budget)
            model = self._finish(onnx_pass)
            self._candidates[key] = _Candidate(formats, onnx_pass, model, _size_of(model))
        return self._candidates[key]

    def _error_of(self, candidate: _Candidate) -> float:
        candidate.measured = candidate.measured or self._judge.measure(candidate.model)
        return candidate.measured.error

    def _layer_reports(self, chosen: _Candidate) -> tuple[LayerReport, ...]:
        # If some layers lose a finite result, the others are of no account.
        is_ruined = any(map(math.isinf, self._losses.values()))
        losses = {layer: float(math.isinf(x)) if is_ruined else x for layer, x in self._losses.items()}
        total, reports = sum(losses.values()), []
        for layer in self._layers:
            unchanged = Format(UNCHANGED, layer.float_bytes, 0.0)
            name, size, error, _ = chosen.formats.get(layer, unchanged)
            reports.append(
                LayerReport(
                    layer.location.module,
                    layer.location.source,
                    layer.weight_name,
                    layer.nodes[0].op_type,
                    tuple(origin_of(node).step for node in layer.nodes),
                    name,
                    size,
                    error,
                    self._ladders.get(layer, [unchanged])[0].name,
                    losses[layer] / total if total and layer in losses else None,
                )
            )
        return tuple(sorted(reports, key=lambda layer: (-(layer.share or 0), -layer.error)))


def with_measurement(report: QuantizationReport, judge: Judge, measured: Measured) -> QuantizationReport:
    """The report with this error and latency."""
    return replace(
        report,
        error=measured.error,
        milliseconds=measured.milliseconds,
        float_milliseconds=judge.float_milliseconds,
        timed="token" if judge.times_one_token else "call",
    )


def _quantize(scheme: Scheme, formats: Mapping[Layer, str], budget: float, g: Builder) -> None:
    """The pass that gives layers their formats, and notes in the file what it is to be held to."""
    scheme.apply(g, _in_graph(g, scheme, formats))
    g.model.metadata_props.update({PRECISION_KEY: scheme.settings.precision, BUDGET_KEY: repr(budget)})


def _in_graph(g: Builder, scheme: Scheme, formats: Mapping[Layer, str]) -> dict[Layer, str]:
    """The formats, by the layers of this build."""
    number_values(g.model.graph)
    return {layer: formats[layer] for layer in scheme.layers(g) if layer in formats}


def _without_kept(layers: Sequence[Layer], patterns: Sequence[str]) -> list[Layer]:
    def matches(layer: Layer, pattern: str) -> bool:
        names = [layer.weight_name, *(origin_of(node).location.module for node in layer.nodes)]
        return any(fnmatch.fnmatchcase(name, form) for name in names for form in (pattern, f"{pattern}.*"))

    for pattern in patterns:
        if not any(matches(layer, pattern) for layer in layers):
            known = ", ".join(dict.fromkeys(layer.location.module or layer.weight_name for layer in layers))
            raise InputError.of(
                Problem(f"No layer to keep matches {pattern!r}", None, f"The layers are {known}.")
            )
    return [layer for layer in layers if not any(matches(layer, pattern) for pattern in patterns)]


def _size_of(model: ir.Model) -> int:
    return size_of(Layout(model).single_file())
