"""A captured model with its options: all that it takes to build the ONNX model."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from fx2onnx.capture.driver import Captured
from fx2onnx.capture.inputs.source import Source
from fx2onnx.core.signature import Signature
from fx2onnx.core.warning import WarningList
from fx2onnx.interpreter.weights import Replacements
from fx2onnx.passes import Pass
from fx2onnx.pipeline.options import Options
from fx2onnx.pipeline.quantization.quantizer import Quantized


@dataclass(frozen=True, eq=False)
class Conversion:
    """What `build` starts from. A program keeps it, to build again with other weights or options."""

    source: Source
    signature: Signature
    captured: Captured
    options: Options
    weights: Replacements  # in place of the model's own
    initial_state: dict[str, torch.Tensor]  # copies of the tensors that `forward` updates
    warnings: WarningList
    quantization_pass: Pass | None = None  # fitted on the float model, so the first build has none
    quantized: Quantized | None = None

    @property
    def replacements(self) -> Replacements:
        """By name, every tensor that the graph has in place of the model's own."""
        return {**self.initial_state, **self.weights}

    def with_weights(self, weights: Replacements) -> Self:
        """A copy that builds with these weights. State that is among them starts from them."""
        signature = replace(self.signature)
        signature.state = [
            replace(state, initial=given)
            if isinstance(given := weights.get(state.name), torch.Tensor)
            else state
            for state in signature.state
        ]
        return replace(self, signature=signature, weights=weights)
