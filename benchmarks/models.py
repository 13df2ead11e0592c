"""The benchmarks' models: real architectures with random weights, so that nothing is downloaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import timm
import torch
import torchvision
import transformers
from torch import nn

Inputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    example: Inputs  # what the exporters see
    timed: Inputs  # of other sizes, for the check against eager and for latency
    dynamic_axes: dict[str, dict[int, str]]


class FirstOutput(nn.Module):
    """A transformers model with a plain signature, which every exporter can take."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0]


def _vision(model: nn.Module) -> Workload:
    example, timed = ({"x": torch.randn(batch, 3, 224, 224)} for batch in (2, 1))
    return Workload(model, example, timed, {"x": {0: "batch"}})


def language_workload(model: nn.Module, length: int) -> Workload:
    def padded(batch: int, length: int) -> Inputs:
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[-1, -3:] = 0
        return {"input_ids": torch.randint(1000, (batch, length)), "attention_mask": mask}

    example = padded(2, 32)
    axes = {name: {0: "batch", 1: "length"} for name in example}
    return Workload(FirstOutput(model), example, padded(1, length), axes)


def _bert(length: int, **sizes: int) -> Workload:
    return language_workload(transformers.BertModel(transformers.BertConfig(**sizes)), length)


def _llama_135m() -> Workload:
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return language_workload(transformers.LlamaForCausalLM(config), 128)


MODELS: dict[str, Callable[[], Workload]] = {
    "resnet50": lambda: _vision(torchvision.models.resnet50()),
    "vit_small": lambda: _vision(timm.create_model("vit_small_patch16_224")),
    "swin_t": lambda: _vision(torchvision.models.swin_t()),
    "minilm": lambda: _bert(256, hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    "bert": lambda: _bert(128),
    "llama_135m": _llama_135m,
}


def build(name: str, models: Mapping[str, Callable[[], Workload]] = MODELS) -> Workload:
    """The same workload in every process."""
    torch.manual_seed(0)
    workload = models[name]()
    workload.model.eval()
    # New biases and norms are all zeros or ones, which an exporter could drop or share; trained ones are not.
    with torch.no_grad():
        for vector in workload.model.parameters():
            if vector.ndim == 1:
                vector += 0.02 * torch.randn_like(vector)
    return workload
