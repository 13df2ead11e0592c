"""What the user asks of quantization."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fx2onnx.core.errors import InputError, brief
from fx2onnx.targets.quantized_forms import BLOCK_SIZES

_SCHEMES = {
    "int8": ("auto", "weights", "static", "dynamic"),
    "int4": ("auto", "weights"),
    "float16": ("auto",),
}


@dataclass(frozen=True)
class Quantization:
    """Settings for `quantize=`, where a precision alone is not enough.

    Attributes:
        precision: "int8", "int4" or "float16". Layers that it hurts may be kept wider.
        scheme: "weights" leaves activations as floats. "static" and "dynamic" quantize them too, by ranges
            from calibration or from each call. "auto" chooses by the model and the target.
        block_size: How many weights share a scale, if only weights are quantized.
        max_error: The budget of error on held-out calls. Layers are widened until it is met.
        max_size: The budget of bytes. Without `max_error`, it is spent on the layers that hurt most.
        keep: Modules or weights to leave as they are, by name. A name may hold a *.
    """

    precision: str = "int8"
    scheme: str = "auto"
    block_size: int | None = None
    max_error: float | None = None
    max_size: float | None = None
    keep: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.precision, str) or self.precision not in _SCHEMES:
            raise InputError(f"Cannot quantize to {brief(repr(self.precision))}. Use {either(_SCHEMES)}.")
        if self.scheme not in (schemes := _SCHEMES[self.precision]):
            raise InputError(f"{self.precision} has no scheme {self.scheme!r}. Use {either(schemes)}.")
        if self.block_size is not None:
            if type(self.block_size) is not int or self.block_size not in BLOCK_SIZES:
                raise InputError(
                    f"Blocks cannot hold {self.block_size!r} weights. Use {either(BLOCK_SIZES)}."
                )
            if self.precision == "float16" or self.scheme not in ("auto", "weights"):
                raise InputError("block_size is for quantizing weights only. Leave it out.")
        for name, budget in (("max_error", self.max_error), ("max_size", self.max_size)):
            is_number = isinstance(budget, (int, float)) and not isinstance(budget, bool)
            if budget is not None and not (is_number and 0 < budget <= math.inf):
                raise InputError(f"{name} must be a positive number, not {brief(repr(budget))}.")
        is_list = isinstance(self.keep, Collection) and not isinstance(self.keep, str)
        if not is_list or not all(isinstance(name, str) for name in self.keep):
            raise InputError(f'keep must be a list of names such as ["head"], not {brief(repr(self.keep))}.')
        object.__setattr__(self, "keep", tuple(self.keep))


def quantization_of(quantize: "str | Quantization | None") -> Quantization | None:
    """The settings that the option `quantize` stands for."""
    return quantize if quantize is None or isinstance(quantize, Quantization) else Quantization(quantize)


def either(choices: Collection[object]) -> str:
    """The choices as a message lists them."""
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}" if others else last
