"""`export_pretrained`: from a model of a Hugging Face library to a folder that runtimes load.

Importing this module imports none of those libraries.
"""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fx2onnx.core.errors import InputError
from fx2onnx.integrations.huggingface.extras import import_extra

if TYPE_CHECKING:
    import torch

    from fx2onnx.api.program import Program
    from fx2onnx.integrations.huggingface.components import FolderPlan
    from fx2onnx.integrations.huggingface.folder import WrittenFolder
    from fx2onnx.integrations.transformers.request import PretrainedRequest
    from fx2onnx.passes.quantization.settings import Quantization
    from fx2onnx.pipeline.quantization.progress import ProgressReporter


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
    quantize: "str | Quantization | None" = None,
    calibration: Iterable[Any] | str | os.PathLike[str] | None = None,
) -> dict[str, "Program"]:
    """Writes a transformers model, a PEFT adapter or a diffusers pipeline as a folder that runtimes load.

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
        quantize: As for `export`.
        calibration: What the model's processor takes (strings, images or arrays of audio), or what it gives.
            Or the path of a file or folder of them, or a list of such paths.

    Returns:
        The program of each graph, by its file name.
    """
    import_extra("transformers")
    from fx2onnx.integrations.huggingface.folder import NoProgress
    from fx2onnx.integrations.transformers.request import PretrainedRequest
    from fx2onnx.serialization.samples import SampleFiles

    if not isinstance(model, (str, os.PathLike)):
        raise InputError(
            f"The model is a {type(model).__name__}. Give its id, or a folder from its save_pretrained."
        )
    dtype_name = str(dtype).removeprefix("torch.")
    request = PretrainedRequest(
        os.fspath(model), task, dtype_name, revision, last_token_logits, trust_remote_code
    )
    options = {
        "opset_version": opset_version,
        "target": target,
        "native_dtypes": native_dtypes,
        "quantize": quantize,
    }
    if isinstance(calibration, (str, os.PathLike)):
        calibration = [SampleFiles(Path(calibration))]
    return export_folder(request, folder, options, verify, NoProgress(), calibration).programs


def export_folder(
    request: "PretrainedRequest",
    destination: str | os.PathLike[str],
    options: Mapping[str, Any],
    verify: bool,
    progress: "ProgressReporter",
    calibration: Iterable[Any] | None = None,
) -> "WrittenFolder":
    """Exports a pretrained model into a folder, atomically. `options` are keywords of `export`."""
    from fx2onnx.integrations.huggingface.folder import write_folder

    source = Path(request.model).expanduser()
    if request.model and source.exists() and os.path.exists(destination) and source.samefile(destination):
        raise InputError(f"{destination} is the folder that the model is read from. Write to another.")
    progress.begin(f"Loading {request.model}")
    make_plan = partial(plan_folder, request, may_stream=not verify)
    return write_folder(make_plan, destination, options, verify, progress, calibration)


def plan_folder(request: "PretrainedRequest", *, may_stream: bool) -> "FolderPlan":
    """Loads the model with its library. With `may_stream`, it stays on the meta device if it can."""
    from fx2onnx.integrations.huggingface.repository import PIPELINE_INDEX
    from fx2onnx.integrations.transformers.planning import plan_model

    repository = request.open()
    if not repository.has(PIPELINE_INDEX):
        return plan_model(repository, request, may_stream)
    import_extra("diffusers")
    from fx2onnx.integrations.diffusers.planning import plan_pipeline

    return plan_pipeline(repository, request)
