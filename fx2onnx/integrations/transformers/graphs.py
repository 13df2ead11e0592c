"""The components that each kind of task makes of a pretrained model."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from fx2onnx.integrations.huggingface.components import Component
from fx2onnx.integrations.transformers.decoders import cached_decoder, cross_attending_decoder, encoder_of
from fx2onnx.integrations.transformers.inputs import example_for
from fx2onnx.integrations.transformers.loading import Pretrained, quiet_transformers
from fx2onnx.integrations.transformers.pooling import sentence_head

MODEL, ENCODER, DECODER = "model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx"


def decoder(pretrained: Pretrained) -> list[Component]:
    """One step of generation."""
    return [pretrained.component(MODEL, *cached_decoder(pretrained))]


def encoder_and_decoder(pretrained: Pretrained) -> list[Component]:
    """The encoder, and one step of the decoder that attends to it."""
    encoder = pretrained.component(ENCODER, *encoder_of(pretrained))
    return [encoder, pretrained.component(DECODER, *cross_attending_decoder(pretrained, encoder.example))]


def predicting(*outputs: str) -> Callable[[Pretrained], list[Component]]:
    """For a task that is one call of the model, and gives those of these outputs that the model has."""
    return lambda pretrained: [_one_call(pretrained, pretrained.model, outputs)]


def features(pretrained: Pretrained) -> list[Component]:
    """The hidden states, and the pooler's output if it is trained."""
    has_random_pooler = any("pooler" in name for name in pretrained.untrained)
    outputs = ["last_hidden_state"] if has_random_pooler else ["last_hidden_state", "pooler_output"]
    return [_one_call(pretrained, _encoder(pretrained), outputs)]


def sentence_embeddings(pretrained: Pretrained) -> list[Component]:
    """The hidden states, and what sentence-transformers pools them into."""
    body = _encoder(pretrained)
    settings = _without_cache(pretrained, body)

    def embed(_: nn.Module, head: nn.Module, /, **inputs: Tensor) -> dict[str, Tensor]:
        tokens = body(**inputs, **settings)[0]
        return {"last_hidden_state": tokens, "sentence_embedding": head(tokens, inputs["attention_mask"])}

    with quiet_transformers():
        head = sentence_head(pretrained.repository).to(pretrained.dtype).eval()
    example = example_for(pretrained, body.forward)
    return [pretrained.component(MODEL, partial(embed, pretrained.model, head), example)]


def _one_call(pretrained: Pretrained, body: nn.Module, outputs: Sequence[str]) -> Component:
    settings = _without_cache(pretrained, body)

    def predict(_: nn.Module, /, **inputs: Tensor) -> dict[str, Tensor]:
        result = body(**inputs, **settings, return_dict=True)
        return {name: result[name] for name in outputs if name in result}

    example = example_for(pretrained, body.forward)
    return pretrained.component(MODEL, partial(predict, pretrained.model), example)


def _encoder(pretrained: Pretrained) -> nn.Module:
    model = pretrained.model
    return model.get_encoder() if model.config.is_encoder_decoder else model


def _without_cache(pretrained: Pretrained, body: nn.Module) -> dict[str, bool]:
    makes_cache = body is pretrained.model and getattr(pretrained.model.config, "use_cache", False)
    return {"use_cache": False} if makes_cache else {}
