"""transformers: its caches as arguments, and from a pretrained model to a folder that runtimes load.

Importing this package does not import transformers.
"""

import importlib
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fx2onnx.errors import ExportError, Problem

if TYPE_CHECKING:
    import torch

    from fx2onnx.program import Program


def export_pretrained(
    model: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    task: str | None = None,
    dtype: "str | torch.dtype" = "float32",
    last_token_logits: bool = False,
    trust_remote_code: bool = False,
    opset_version: int | None = None,
    target: str = "portable",
    verify: bool = True,
) -> dict[str, "Program"]:
    """Writes a transformers model as a folder of graphs, with its configuration and its tokenizer or processor.

    Args:
        model: An id on the Hugging Face Hub, or a folder written by `save_pretrained`.
        folder: Where to write. Other files in it stay, and after a failure it is as it was.
        task: What the graphs compute. By default, what the model's configuration says.
        dtype: float32, float16 or bfloat16.
        last_token_logits: Whether a decoder gives the logits of the last position only.
        trust_remote_code: Whether Python code that comes with the model may run.
        opset_version: As for `export`.
        target: As for `export`.
        verify: Whether to compare with PyTorch first. If not, weights are streamed where they can be.

    Returns:
        The program of each graph, by its file name.
    """
    require_transformers()
    from fx2onnx.integrations.transformers.pretrained import Request, write_folder

    request = Request(
        os.fspath(model), task, dtype, last_token_logits, trust_remote_code, opset_version, target, verify
    )
    return {name: written.program for name, written in write_folder(request, folder).items()}


def require_transformers() -> None:
    try:
        importlib.import_module("transformers")
    except ImportError as error:
        what = f"This needs transformers, which cannot be imported: {error}"
        remedy = "Install it with `pip install 'fx2onnx[transformers]'`."
        raise ExportError.of(Problem(what, None, remedy)) from None


def recognise_caches() -> None:
    """A program that has not loaded the cache classes has no cache to pass."""
    if "transformers.cache_utils" in sys.modules:
        importlib.import_module("fx2onnx.integrations.transformers.caches")


def unsaved_buffers(modules: Mapping[Any, str]) -> dict[str, "torch.Tensor"]:
    """By name, the buffers of models on the meta device that transformers computes instead of saving."""
    if "transformers.modeling_utils" not in sys.modules:
        return {}
    from fx2onnx.integrations.transformers.buffers import computed_buffers

    return computed_buffers(modules)
