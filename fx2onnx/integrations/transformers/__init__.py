"""transformers: its caches as arguments, and from a pretrained model to a folder that runtimes load.

Importing this package does not import transformers.
"""

import importlib
import os
from typing import TYPE_CHECKING

from fx2onnx.core.errors import ExportError, InputError, Problem

if TYPE_CHECKING:
    import torch

    from fx2onnx.api.program import Program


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
    from fx2onnx.integrations.transformers.request import PretrainedRequest

    if not isinstance(model, (str, os.PathLike)):
        raise InputError(
            f"The model is a {type(model).__name__}. Give its id, or a folder from its save_pretrained."
        )
    dtype_name = str(dtype).removeprefix("torch.")
    request = PretrainedRequest(
        os.fspath(model), task, dtype_name, revision, last_token_logits, trust_remote_code
    )
    options = {"opset_version": opset_version, "target": target, "native_dtypes": native_dtypes}
    return write_folder(request, folder, options, verify).programs


def require_transformers() -> None:
    """Raises an error with a remedy unless transformers can be imported."""
    try:
        importlib.import_module("transformers")
    except ImportError as error:
        what = f"This needs transformers, which cannot be imported: {error}"
        remedy = "Install it with `pip install 'fx2onnx[transformers]'`."
        raise ExportError.of(Problem(what, None, remedy)) from None
