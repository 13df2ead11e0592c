"""transformers: its caches as arguments, and from a pretrained model to a folder that runtimes load.

Importing this package does not import transformers.
"""

import importlib
import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from fx2onnx.core.errors import ExportError, InputError, Problem

if TYPE_CHECKING:
    import onnx_ir as ir
    import torch

    from fx2onnx.api.program import Program
    from fx2onnx.capture.inputs.source import Source
    from fx2onnx.core.signature import Signature


def export_pretrained(
    model: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    task: str | None = None,
    dtype: "str | torch.dtype" = "float32",
    revision: str | None = None,
    last_token_logits: bool = False,
    trust_remote_code: bool = False,
    opset_version: int | None = None,
    target: str = "portable",
    native_dtypes: bool = False,
    verify: bool = True,
) -> dict[str, "Program"]:
    """Writes a transformers model as a folder: graphs, configuration, and tokenizer or processor.

    Args:
        model: An id on the Hugging Face Hub, or a folder written by `save_pretrained`.
        folder: Where to write. Other files in it stay, and after a failure it is as it was.
        task: What the graphs compute. By default, what the model's configuration says.
        dtype: float32, float16 or bfloat16.
        revision: A branch, tag or commit on the Hub.
        last_token_logits: Whether a decoder gives the logits of the last position only.
        trust_remote_code: Whether Python code that comes with the model may run.
        opset_version: As for `export`.
        target: As for `export`.
        native_dtypes: As for `export`.
        verify: Whether to compare with PyTorch first. If not, weights are streamed where they can be.

    Returns:
        The program of each graph, by its file name.
    """
    require_transformers()
    from fx2onnx.integrations.transformers.pretrained import write_folder
    from fx2onnx.integrations.transformers.request import Request

    if not isinstance(model, (str, os.PathLike)):
        raise InputError(
            f"The model is a {type(model).__name__}. Give its id, or a folder from its save_pretrained."
        )
    dtype_name = str(dtype).removeprefix("torch.")
    request = Request(os.fspath(model), task, dtype_name, revision, last_token_logits, trust_remote_code)
    options = {"opset_version": opset_version, "target": target, "native_dtypes": native_dtypes}
    return write_folder(request, folder, options, verify).programs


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


def verify_generation(graph: "ir.Model", source: "Source", signature: "Signature") -> int:
    """For a model of transformers with its cache, compares the tokens that it and the graph generate.

    Returns how many were compared. The source is the model itself, or a partial over it.
    """
    models = sys.modules.get("transformers.modeling_utils")
    model = source.model.args[0] if isinstance(source.model, partial) and source.model.args else source.model
    if models is None or not isinstance(model, models.PreTrainedModel):
        return 0
    from fx2onnx.integrations.transformers.generation import verify_continuation

    return verify_continuation(graph, model, source, signature).tokens


def unsaved_buffers(modules: Mapping[Any, str]) -> dict[str, "torch.Tensor"]:
    """By name, the buffers of models on the meta device that transformers computes instead of saving."""
    if "transformers.modeling_utils" not in sys.modules:
        return {}
    from fx2onnx.integrations.transformers.buffers import computed_buffers

    return computed_buffers(modules)
