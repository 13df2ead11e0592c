"""A vision-language model whose encoder reads image and prompt together, such as Florence-2, as four graphs.

The caller embeds the prompt, puts the image features among its rows, encodes that, and decodes embeddings.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from fx2onnx.api.program import Program
from fx2onnx.integrations.huggingface.components import Component, Example, TokenAgreement
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE, bad_model
from fx2onnx.integrations.transformers.calibration import with_empty_state
from fx2onnx.integrations.transformers.decoders import NEW_TOKENS
from fx2onnx.integrations.transformers.encoder_decoders import attended, cross_attending_decoder, run_decoder
from fx2onnx.integrations.transformers.examples.image_features import image_inputs, other_image
from fx2onnx.integrations.transformers.examples.inputs import TOKENS, token_ids
from fx2onnx.integrations.transformers.examples.media import IMAGE
from fx2onnx.integrations.transformers.examples.prompts import (
    Prompt,
    are_alike,
    as_call,
    encoder_calls,
    language_model_of,
)
from fx2onnx.integrations.transformers.generation import STEPS, verify_attending
from fx2onnx.integrations.transformers.graphs import DECODER, EMBEDDER, ENCODER
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained
from fx2onnx.integrations.transformers.media.features import EMBEDDINGS, Encoder, ObservedFeatures
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.runtime.target_session import deployed_session


@dataclass(frozen=True, kw_only=True)
class WithPromptEncoder(Pretrained):
    """The model, with the function that embeds its images."""

    image_encoder: Encoder
    images: Example

    @classmethod
    def of(cls, pretrained: Pretrained, images: Example, features: ObservedFeatures) -> Self:
        """Takes the model apart. Refuses one whose parts would not add up to it."""
        parts = cls(**vars(pretrained), image_encoder=features.encoder([EMBEDDINGS]), images=images)
        model, ids = pretrained.model, token_ids(pretrained, 1, NEW_TOKENS)
        with pretrained.repository.loading("an example through the model"):
            prompt = parts.prompt_for(images.arguments)
            states = _encode(model, **parts.encoder_inputs(prompt))["last_hidden_state"]
            decode = partial(run_decoder, language_model_of(model), states=states, mask=None)
            logits = _on_embeddings(model, decode, **_embed(model, ids))[0]
            if are_alike(logits, model(**prompt.call, decoder_input_ids=ids)[0]):
                return parts
        what = f"{type(model).__name__} gives its encoder more than embeddings of tokens and images"
        raise bad_model(what, OWN_EXAMPLE)

    def prompt_for(self, call: Mapping[str, Tensor]) -> Prompt:
        """The call, with a few words around its images if it has no text."""
        if "input_ids" in call:
            return Prompt(self, IMAGE, call)
        images = image_inputs(self, call)
        return Prompt.around(self, IMAGE, images, len(self.image_encoder.rows(self.model, images)))

    def encoder_inputs(self, prompt: Prompt) -> dict[str, Tensor]:
        """The prompt's embeddings, with the features of its images in their places, and its mask."""
        inputs = _embed(self.model, prompt.text_ids) | {"attention_mask": prompt.call["attention_mask"]}
        if images := image_inputs(self, prompt.call):
            features = self.image_encoder.rows(self.model, images)
            inputs["inputs_embeds"][prompt.is_feature] = features
        return inputs

    @torch.no_grad()
    def components(self) -> list[Component]:
        """The vision encoder, the token embeddings, the encoder and the decoder."""

        def see(model: Any, /, **images: Tensor) -> dict[str, Tensor]:
            rows = self.image_encoder.rows(model, images)
            return {"image_features": rows[None]}  # transformers.js joins them to a batch of one prompt

        model, ids = self.model, token_ids(self, 2, 9)
        prompts = _embed(model, ids) | {"attention_mask": (torch.arange(9) < torch.tensor([[9], [7]])).long()}
        encoder = partial(_encode, model), Example(prompts, dict.fromkeys(prompts, TOKENS))
        decode, (given, shapes) = cross_attending_decoder(
            replace(self, model=language_model_of(model)), encoder
        )
        step = Example(
            _embed(model, given.pop("input_ids")) | given, {"inputs_embeds": shapes.pop("input_ids")} | shapes
        )
        return [
            self.component(IMAGE.path, partial(see, model), self.images),
            self.component(
                EMBEDDER, partial(_embed, model), Example({"input_ids": ids}, {"input_ids": TOKENS})
            ),
            self.component(ENCODER, *encoder),
            self.component(DECODER, partial(_on_embeddings, model, decode), step),
        ]

    @torch.no_grad()
    def verify(self, *programs: Program) -> TokenAgreement:
        """Checks generation by the four graphs together, against PyTorch."""
        prompt = self.prompt_for(images := other_image(self) or self.images.arguments)
        with ExitStack() as stack:
            see, embed, encode, decode = (
                stack.enter_context(closing(deployed_session(program.model))).run for program in programs
            )

            def step(feeds: Mapping[str, Any]) -> Any:
                rest = {name: x for name, x in feeds.items() if name != "input_ids"}
                return decode({"inputs_embeds": embed({"input_ids": feeds["input_ids"]})[0], **rest})

            (embeddings,) = embed({"input_ids": prompt.text_ids})
            embeddings[prompt.is_feature] = see(images)[0][0]
            inputs = {"inputs_embeds": embeddings, "attention_mask": prompt.call["attention_mask"]}
            return verify_attending(
                language_model_of(self.model),
                programs[-1],
                step,
                attended(inputs, {"last_hidden_state": encode(inputs)[0]}),
                lambda: _encode(self.model, **self.encoder_inputs(prompt))["last_hidden_state"],
            )

    def calibration_calls(
        self, component: Component, settings: Quantization, samples: Iterable[Any] | None
    ) -> Iterator[dict[str, Any]] | None:
        """The component's calls. A sample is a text, an image, or the processor's tensors."""
        if samples is None or component.path == EMBEDDER:
            return None
        if component.path == IMAGE.path:
            return encoder_calls(self, IMAGE, samples)
        return (self._calibration_call(component, as_call(self, IMAGE, sample)) for sample in samples)

    @torch.no_grad()
    def _calibration_call(self, component: Component, call: Mapping[str, Tensor]) -> dict[str, Any]:
        with self.repository.loading("a calibration sample through the model"):
            inputs = self.encoder_inputs(prompt := self.prompt_for(call))
            if component.path == ENCODER:
                return inputs
            greedy = {"max_new_tokens": 2 * STEPS, "do_sample": False, "num_beams": 1}
            made = self.model.generate(**prompt.call, **greedy)  # type: ignore[operator]
            given = _embed(self.model, made) | attended(inputs, _encode(self.model, **inputs))
        return with_empty_state(component.example, given, len(made))


def _embed(model: Any, input_ids: Tensor) -> dict[str, Tensor]:
    return {"inputs_embeds": model.get_input_embeddings()(input_ids)}


def _encode(model: Any, /, **inputs: Tensor) -> dict[str, Tensor]:
    return {"last_hidden_state": model.get_encoder()(**inputs)[0]}


def _on_embeddings(model: Any, decode: Any, /, inputs_embeds: Tensor, **inputs: Any) -> Any:
    """`decode` of the tokens that have these embeddings. Florence-2 cannot be given them as such."""
    table = language_model_of(model).get_decoder()
    table = getattr(table, "decoder", table).get_input_embeddings()
    with table.register_forward_hook(lambda *_: inputs_embeds):
        return decode(inputs_embeds.new_zeros(inputs_embeds.shape[:2], dtype=torch.int64), **inputs)
