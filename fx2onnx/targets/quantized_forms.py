"""The forms of a quantized layer that a runtime loads and has kernels for."""

from dataclasses import dataclass
from typing import Literal

BLOCK_SIZES = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class QuantizedForms:
    """What `quantize=` may write for a target. The defaults are ONNX Runtime's."""

    # Rounded activations are uint8, int8, or int8 around a zero point of 0. With the last, no weight has a
    # zero point either, biases stay floats, and only a layer's input is rounded.
    activations: Literal["unsigned", "signed", "symmetric"] = "unsigned"
    integer_kernels: frozenset[str] = frozenset(("static", "dynamic"))  # the schemes that beat floats there
    bits_in_blocks: frozenset[int] = frozenset((4, 8))  # 8 bits can do with a scale for each channel
    block_sizes: tuple[int, ...] = BLOCK_SIZES
    has_short_blocks: bool = True  # whether the last block of a row may be shorter than the others
    has_blocks_in_convolutions: bool = True  # and in recurrent layers, or else only in matrix products
    rearranges_codes: bool = True  # whether codes may be transposed before they are dequantized

    @property
    def is_symmetric(self) -> bool:
        """Whether every zero point must be 0."""
        return self.activations == "symmetric"
