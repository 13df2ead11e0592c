"""The graphs of a pretrained model, each as a function with an example call.

The functions are partials over the model, so that weights keep the names of its state dict.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fx2onnx.integrations.transformers.decoders import cached_decoder, cross_attending_decoder, encoder_of
from fx2onnx.integrations.transformers.inputs import Example, example_for
from fx2onnx.integrations.transformers.loading import Pretrained, quiet_transformers
from fx2onnx.integrations.transformers.pooling import sentence_head
from fx2onnx.integrations.transformers.tasks import FEATURES, SENTENCES

MODEL, ENCODER, DECODER = "model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx"


class Graph(NamedTuple):
    """A function to export as one file, with its example."""

    function: Callable[..., Any]
    example: Example


def graphs_of(pretrained: Pretrained, last_token_logits: bool) -> dict[str, Graph]:
    """The graphs of the model's task, by file name."""
    model, task = pretrained.model, pretrained.task
    if task.graphs == "decoder":
        return {MODEL: Graph(*cached_decoder(pretrained, last_token_logits))}
    if task.graphs == "encoder-decoder":
        encode, example = encoder_of(pretrained)
        decoder = cross_attending_decoder(pretrained, example, last_token_logits)
        return {ENCODER: Graph(encode, example), DECODER: Graph(*decoder)}

    is_encoder_only = task in (FEATURES, SENTENCES) and model.config.is_encoder_decoder
    body = model.get_encoder() if is_encoder_only else model
    example = example_for(pretrained, body.forward)
    settings = (
        {"use_cache": False} if getattr(model.config, "use_cache", False) and not is_encoder_only else {}
    )
    has_random_pooler = any("pooler" in name for name in pretrained.untrained)
    outputs = [name for name in task.outputs if not (name == "pooler_output" and has_random_pooler)]

    def predict(_: nn.Module, /, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        result = body(**inputs, **settings, return_dict=True)
        return {name: result[name] for name in outputs if name in result}

    def embed(_: nn.Module, head: nn.Module, /, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        tokens = body(**inputs, **settings)[0]
        return {"last_hidden_state": tokens, "sentence_embedding": head(tokens, inputs["attention_mask"])}

    if task is SENTENCES:
        with quiet_transformers():
            head = sentence_head(pretrained.repository).to(pretrained.dtype).eval()
        return {MODEL: Graph(partial(embed, model, head), example)}
    return {MODEL: Graph(partial(predict, model), example)}
