"""What a model library says of a pretrained model, so that its folder can be written."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch

from fx2onnx.api.program import Program
from fx2onnx.core.errors import ExportError
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.serialization.checkpoint import ConvertedCheckpoint


class Example(NamedTuple):
    """The keyword arguments of an example call, and their dynamic sizes."""

    arguments: dict[str, Any]
    dynamic_shapes: dict[str, Any]


@dataclass(frozen=True)
class Component:
    """One graph of a folder.

    `function` is a partial over the model, so that weights keep the names of its state dict.
    """

    path: str  # within the folder
    function: Callable[..., Any]
    example: Example
    checkpoint: ConvertedCheckpoint | None = None  # to stream, if the model is on the meta device
    untrained: frozenset[str] = frozenset()  # the weights that the checkpoint lacks
    fallback: "Callable[[ExportError], Component] | None" = None  # a lesser graph, if this one is refused

    @property
    def name(self) -> str:
        """The short name: `unet` for unet/model.onnx, `decoder` for decoder_model_merged.onnx."""
        return PurePosixPath(self.path).parts[0].removesuffix(".onnx").partition("_model")[0]


@dataclass(frozen=True)
class TokenAgreement:
    """How many generated tokens were compared with PyTorch's, and how many of them were near ties."""

    tokens: int = 0
    ties: int = 0  # where PyTorch picks another token, whose logit is the same within rounding

    def __add__(self, other: "TokenAgreement") -> "TokenAgreement":
        return TokenAgreement(self.tokens + other.tokens, self.ties + other.ties)


Programs = Mapping[str, Program]  # by the path of their component


@dataclass(frozen=True)
class FolderPlan:
    """All that goes into a folder, before any of it is exported."""

    task: str
    dtype: torch.dtype
    components: list[Component]
    write_auxiliary_files: Callable[[Programs, Path], None]
    verify_generation: Callable[[Programs], TokenAgreement] | None = None
    is_for_javascript: bool = False  # whether transformers.js loads such models
    # A component's calls, from the user's samples. With none, it may bring some of its own.
    calibration_calls: (
        Callable[[Component, Quantization, Iterable[Any] | None], Iterable[Any] | None] | None
    ) = None
