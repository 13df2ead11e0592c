"""The options of one export, checked once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fx2onnx.core.errors import InputError, WarningKind, brief
from fx2onnx.core.warning import expected_kinds
from fx2onnx.extensions import Extensions, registered
from fx2onnx.passes.quantization import check_settings
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.passes.simplify.quantized_weights import BLOCKS_SINCE
from fx2onnx.targets import PORTABLE, Target


@dataclass(frozen=True)
class Options:
    """The arguments of `export` that shape the graph. Constructing them checks them."""

    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    dynamic_shapes: Any = None
    dynamic_axes: Mapping[str, Any] = field(default_factory=dict)
    opset_version: int | None = None
    target: Target = PORTABLE
    optimize: bool = True
    extensions: Extensions = field(default_factory=registered)
    state_as_inputs: bool = False
    intermediates: Sequence[str] | Mapping[str, str] = ()
    quantize: Quantization | None = None
    expected_warnings: frozenset[WarningKind] = field(default_factory=expected_kinds)

    def __post_init__(self) -> None:
        opsets = self.target.opsets
        if type(self.opset) is not int or self.opset not in opsets:
            raise InputError(f"Opset {self.opset!r} is not supported. Use {opsets[0]} to {opsets[-1]}.")
        if self.quantize and not self.optimize:
            raise InputError("Quantization needs the weights folded. Leave `optimize` on.")
        if self.quantize:
            check_settings(self.quantize, self.target)
        for option, names in (("input_names", self.input_names), ("output_names", self.output_names)):
            if not _are_names(names):
                raise InputError(f"{option} must be a list of names, not {names!r}.")
        named = self.intermediates if isinstance(self.intermediates, Mapping) else {}
        if not _are_names(self.intermediates) or not _are_names(named.values()):
            raise InputError(
                'intermediates must be a list such as ["layer1", "bn1:rsqrt"], or a dict from output names '
                f"to such values, not {brief(repr(self.intermediates))}."
            )
        given = [*self.input_names, *self.output_names, *named]
        if repeated := next((name for name in given if given.count(name) > 1), None):
            raise InputError(f"The name {repeated!r} is given twice. Each input and output needs its own.")

    @property
    def opset(self) -> int:
        """The opset to emit."""
        if self.opset_version is not None:
            return self.opset_version
        wants_blocks = self.quantize is not None and self.quantize.precision != "float16"
        default = self.target.default_opset
        return max(default, BLOCKS_SINCE) if wants_blocks and BLOCKS_SINCE in self.target.opsets else default


def _are_names(names: object) -> bool:
    is_list = isinstance(names, Collection) and not isinstance(names, str)
    return is_list and all(isinstance(name, str) and name for name in names)  # type: ignore[attr-defined]
