"""Which pretrained model to export, and as what."""

from dataclasses import dataclass

import torch

from fx2onnx.core.errors import InputError
from fx2onnx.integrations.huggingface.repository import Repository
from fx2onnx.integrations.transformers.task_choice import tasks_named

DIFFUSION = "text-to-image"  # the task of every diffusers pipeline

_DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class PretrainedRequest:
    """The arguments of `export_pretrained` that choose the model, checked before any download."""

    model: str
    task: str | None = None
    dtype: str = "float32"
    revision: str | None = None
    last_token_logits: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if self.task not in (None, DIFFUSION):
            tasks_named(str(self.task))
        if self.dtype not in _DTYPES:
            raise InputError(
                f"A pretrained model cannot be exported in {self.dtype}. Use {', '.join(_DTYPES)}."
            )

    @property
    def torch_dtype(self) -> torch.dtype:
        """`dtype` as a `torch.dtype`."""
        return getattr(torch, self.dtype)

    def open(self) -> Repository:
        """The model's repository, with its small files downloaded."""
        return Repository(self.model, self.revision, self.trust_remote_code)
