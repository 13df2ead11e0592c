"""The components that each kind of task makes of a pretrained model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fx2onnx.integrations.huggingface.components import Component, Example
from fx2onnx.integrations.huggingface.pooling import sentence_head
from fx2onnx.integrations.huggingface.repository import SENTENCE_MODULES
from fx2onnx.integrations.transformers.decoders import cached_decoder
from fx2onnx.integrations.transformers.encoder_decoders import cross_attending_decoder, encoder_of
from fx2onnx.integrations.transformers.examples.choosing import MakeExample, example_for
from fx2onnx.integrations.transformers.examples.image_inputs import texts_and_images
from fx2onnx.integrations.transformers.examples.inputs import BATCH, noise, takes
from fx2onnx.integrations.transformers.examples.media import IMAGE
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained, quiet_transformers

MODEL, ENCODER, DECODER = "model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx"
EMBEDDER = "embed_tokens.onnx"

_INTERMEDIATE = "intermediate_embeddings"


def decoder(pretrained: Pretrained) -> list[Component]:
    """One step of generation."""
    return [cached_decoder(pretrained, MODEL)]


def encoder_and_decoder(pretrained: Pretrained) -> list[Component]:
    """The encoder, and one step of the decoder that attends to it."""
    encoder = encoder_of(pretrained)
    step = cross_attending_decoder(pretrained, encoder)
    return [pretrained.component(ENCODER, *encoder), pretrained.component(DECODER, *step)]


def predicting(*outputs: str, example: MakeExample | None = None) -> Callable[[Pretrained], list[Component]]:
    """For a task that is one call. Gives those of `outputs` that the model has, or else all its tensors."""
    return lambda pretrained: [_one_call(pretrained, pretrained.model, outputs, example)]


text_image_pairs = predicting(
    "logits_per_image", "logits_per_text", "text_embeds", "image_embeds", example=texts_and_images
)


def image_encoder_and_mask_decoder(pretrained: Pretrained) -> list[Component]:
    """For Segment Anything: the encoder runs once for an image, and the decoder for each set of points."""

    def encode(model: Any, pixel_values: Tensor) -> dict[str, Tensor]:
        embeddings = model.get_image_embeddings(pixel_values)
        if isinstance(embeddings, Tensor):
            return {"image_embeddings": embeddings}
        if takes(model.forward, _INTERMEDIATE):  # SAM-HQ reads the first of these too
            return {"image_embeddings": embeddings[0], _INTERMEDIATE: embeddings[1][0]}
        return {f"image_embeddings.{level}": tensor for level, tensor in enumerate(embeddings)}

    def decode(
        model: Any, /, input_points: Tensor, input_labels: Tensor, **levels: Tensor
    ) -> dict[str, Tensor]:
        embeddings = levels.get("image_embeddings", [*levels.values()])
        given = {"image_embeddings": embeddings} | {n: [x] for n, x in levels.items() if n == _INTERMEDIATE}
        result = model(input_points=input_points, input_labels=input_labels, **given)
        return {
            name: result[name]
            for name in ("iou_scores", "pred_masks", "object_score_logits")
            if name in result
        }

    model = pretrained.model
    pixels = example_for(pretrained, model.forward).arguments["pixel_values"][:1]
    with torch.no_grad(), pretrained.repository.loading("an example through the model"):
        levels = encode(model, pixels)
    points = (noise(1, 2, 3, 2).abs() * pixels.shape[-1] / 4).to(pretrained.dtype)
    prompts = {"input_points": points, "input_labels": torch.tensor([[[1, 0, 1], [1, 1, -1]]])}
    shapes = dict.fromkeys(prompts, BATCH | {1: "num_objects", 2: "num_points"}) | dict.fromkeys(
        levels, BATCH
    )
    return [
        pretrained.component(
            IMAGE.path, partial(encode, model), Example({"pixel_values": pixels}, {"pixel_values": BATCH})
        ),
        pretrained.component(
            "prompt_encoder_mask_decoder.onnx", partial(decode, model), Example(prompts | levels, shapes)
        ),
    ]


def features(pretrained: Pretrained) -> list[Component]:
    """The hidden states, and the pooler's output if it is trained."""
    if hasattr(pretrained.model, "get_text_features") and hasattr(pretrained.model, "get_image_features"):
        return text_image_pairs(pretrained)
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
        head = sentence_head(pretrained.holder_of(SENTENCE_MODULES)).to(pretrained.dtype).eval()
    example = example_for(pretrained, body.forward)
    return [pretrained.component(MODEL, partial(embed, pretrained.model, head), example)]


def _one_call(
    pretrained: Pretrained, body: nn.Module, outputs: Sequence[str], make_example: MakeExample | None = None
) -> Component:
    settings = _without_cache(pretrained, body)

    def predict(_: nn.Module, /, **inputs: Tensor) -> dict[str, Any]:
        result = body(**inputs, **settings, return_dict=True)
        tensors = {name: value for name, value in result.items() if isinstance(value, Tensor)}
        return {name: result[name] for name in outputs if name in result} or tensors

    example = example_for(pretrained, body.forward, make_example)
    return pretrained.component(MODEL, partial(predict, pretrained.model), example)


def _encoder(pretrained: Pretrained) -> nn.Module:
    """The encoder of an encoder-decoder model, unless it takes a backbone's features, as DETR's does."""
    model = pretrained.model
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    return (
        model
        if model.main_input_name == "pixel_values" and not takes(encoder.forward, "pixel_values")
        else encoder
    )


def _without_cache(pretrained: Pretrained, body: nn.Module) -> dict[str, bool]:
    makes_cache = body is pretrained.model and getattr(pretrained.model.config, "use_cache", False)
    return {"use_cache": False} if makes_cache else {}
