"""What every export knows of transformers: its caches, its computed buffers, and its generation."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any

import onnx_ir as ir
import torch

from fx2onnx.capture.inputs.source import Source
from fx2onnx.core.signature import Signature
from fx2onnx.integrations.transformers import caches  # noqa: F401 - registers the containers


def computed_buffers(modules: Mapping[torch.nn.Module, str]) -> dict[str, torch.Tensor]:
    """By name, the buffers of models on the meta device that transformers computes instead of saving."""
    if not any(map(_is_pretrained, modules)):
        return {}
    from fx2onnx.integrations.transformers.loading import buffers

    return buffers.computed_buffers(modules)


def trace_patches() -> AbstractContextManager[None]:
    """None, since transformers is traced as it is."""
    return nullcontext()


def is_lazy_setup(key: Any, value: Any) -> bool:
    """Whether this is a hook that collects hidden states, or the flag that says they are installed."""
    is_hook = isinstance(value, FunctionType) and value.__module__ == "transformers.utils.output_capturing"
    return is_hook or (isinstance(key, str) and key == "_output_capturing_hooks_installed")


def verify_generation(graph: ir.Model, source: Source, signature: Signature) -> int:
    """Compares the tokens that a model with a cache and its graph generate. Returns how many.

    The source is the model itself, or a partial over it.
    """
    model: Any = (
        source.model.args[0] if isinstance(source.model, partial) and source.model.args else source.model
    )
    if not _is_pretrained(model):
        return 0
    from fx2onnx.integrations.transformers.generation import verify_continuation

    return verify_continuation(graph, model, source, signature).tokens


def _is_pretrained(model: Any) -> bool:
    """Whether the model is a `PreTrainedModel`. Does not import that class, which takes seconds."""
    models = sys.modules.get("transformers.modeling_utils")
    return models is not None and isinstance(model, models.PreTrainedModel)
