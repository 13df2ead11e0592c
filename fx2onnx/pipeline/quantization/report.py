"""What quantization did to a model."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

UNCHANGED = "float"
_WORST_SHOWN = 5


@dataclass(frozen=True)
class LayerReport:
    """What became of one layer. Its fields are keys of `--json`."""

    module: str
    source: str  # the file and the line
    weight: str
    operator: str
    steps: tuple[str, ...]  # the traced steps that it computes
    format: str  # such as "int4", or "float" if it is as it was
    bytes: int
    error: float  # relative: of its own result on the calibration data, or else of its weight
    narrowest_format: str
    share: float | None  # of the outputs' error, were all layers in their narrowest format; if measured

    @property
    def outcome(self) -> str:
        """Its format and its error, in words."""
        if self.share is None:
            return f"{self.format}, own error {self.error:.2g}" if self.error else f"kept in {self.format}"
        kept = "" if self.format == self.narrowest_format else f", so kept in {self.format}"
        return f"{self.share:.1%} of the error in {self.narrowest_format}{kept}"

    def __str__(self) -> str:
        return f"{', '.join(filter(None, (self.module or self.weight, self.source)))}: {self.outcome}"


@dataclass(frozen=True)
class QuantizationReport:
    """Size, latency and error before and after quantization. Its fields are keys of `--json`."""

    precision: str
    scheme: str
    calibration_calls: int
    float_bytes: int
    bytes: int
    layers: tuple[LayerReport, ...]  # the worst first
    metric: str
    budget: float
    measured_on: str  # such as "6 held-out calls"
    error: float | None = None  # against the float graph; None until it is measured
    narrowest_error: float | None = None  # before any layer was widened
    float_milliseconds: float | None = None
    milliseconds: float | None = None
    timed: str = "call"  # or "token"
    target_runtime: str = ""  # the target's own, with its version, if the graph was run there too
    target_error: float | None = None  # the error there

    @property
    def is_within_budget(self) -> bool:
        """Whether the error is within the budget, as far as it has been measured."""
        return self.error is None or self.error <= self.budget

    def rows(self) -> list[tuple[str, str]]:
        """The labels and texts to print."""
        calls = (
            f"calibrated on {counted(self.calibration_calls, 'call')}"
            if self.calibration_calls
            else "uncalibrated"
        )
        formats = Counter(layer.format for layer in self.layers)
        rows = [
            ("Quantized", f"{self.scheme}, {calls}"),
            ("Layers", ", ".join(f"{count} in {name}" for name, count in formats.most_common()) or "none"),
            ("Size", f"{decimal(self.bytes)}, from {decimal(self.float_bytes)}"),
        ]
        if self.milliseconds is not None:
            rows.append(
                (
                    "Latency",
                    f"{self.milliseconds:.3g} ms a {self.timed}, from {self.float_milliseconds:.3g} ms",
                )
            )
        worst = [layer for layer in self.layers[:_WORST_SHOWN] if layer.share or layer.error]
        return [
            *rows,
            ("Error", self._verdict()),
            *([("", f"{self.target_error:.3g} in {self.target_runtime}")] if self.target_runtime else []),
            *(("" if n else "Worst", str(x)) for n, x in enumerate(worst)),
        ]

    def __str__(self) -> str:
        return "\n".join(f"{label:9} {text}" for label, text in self.rows())

    def _verdict(self) -> str:
        if self.error is None:
            return "not measured"
        verdict = f"{self.metric} {self.error:.3g} on {self.measured_on}"
        verdict += f", {'within' if self.is_within_budget else 'OVER'} the budget of {self.budget:g}"
        is_widened = self.narrowest_error not in (None, self.error)
        return verdict + (f"; {self.narrowest_error:.3g} before layers were widened" if is_widened else "")


def json_fields(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A `dict_factory` for `asdict`. JSON has no number for an infinite error, so that becomes "inf"."""
    return {name: "inf" if isinstance(x, float) and math.isinf(x) else x for name, x in fields}


def counted(count: int, noun: str) -> str:
    """The number with its noun, as in "2 calls"."""
    return f"{count} {noun}" + ("" if count == 1 else "s")
