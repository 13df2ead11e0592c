"""A language model that sees or listens, as three graphs: an encoder, the token embeddings and the decoder.

The caller embeds the prompt, writes the encoder's features over their tokens, and decodes from there.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fx2onnx.api.program import Program
from fx2onnx.integrations.huggingface.components import Component, Example, TokenAgreement
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE, bad_model
from fx2onnx.integrations.transformers.calibration import with_empty_state
from fx2onnx.integrations.transformers.decoders import NEW_TOKENS, cached_decoder, decoder_inputs
from fx2onnx.integrations.transformers.encoder_decoders import run_decoder
from fx2onnx.integrations.transformers.examples.choosing import example_for
from fx2onnx.integrations.transformers.examples.inputs import BATCH, TOKENS, takes, token_ids
from fx2onnx.integrations.transformers.examples.media import Medium
from fx2onnx.integrations.transformers.examples.prompts import (
    TOKEN_TYPES,
    Prompt,
    are_alike,
    as_call,
    encoder_calls,
    language_model_of,
)
from fx2onnx.integrations.transformers.generation import STEPS, compare_generated, empty_past, generate
from fx2onnx.integrations.transformers.graphs import DECODER, EMBEDDER
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained
from fx2onnx.integrations.transformers.media.captioning import as_encoder_decoder
from fx2onnx.integrations.transformers.media.embeddings import Embeddings
from fx2onnx.integrations.transformers.media.features import Encoder
from fx2onnx.integrations.transformers.own_text import own_samples
from fx2onnx.integrations.transformers.prompt_encoders import WithPromptEncoder
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.runtime.target_session import deployed_session

_REMEDY = f"For the language model alone, give text-generation as the task. Otherwise: {OWN_EXAMPLE}"


@dataclass(frozen=True, kw_only=True)
class InParts(Pretrained):
    """The model, with the functions that embed its tokens and its images or sounds."""

    medium: Medium
    embeddings: Embeddings
    encoder: Encoder
    media: Example
    prompt: Prompt  # around those
    token_types: tuple[str, ...] = ()  # the inputs by which the tokens of an image attend to each other

    def text_inputs(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """The decoder's inputs for these tokens. `mask` covers the past too."""
        inputs = decoder_inputs(language_model_of(self.model), ids, mask)
        inputs.pop("input_ids")
        inputs = {"inputs_embeds": self.embeddings.of_tokens(self.model, ids), **inputs}
        if self.prompt.has_grid_positions:
            inputs["position_ids"] = inputs["position_ids"].repeat(len(self.prompt.positions), 1, 1)
        for name in self.token_types:
            inputs[name] = (torch.arange(mask.shape[1]) % 4 > 1).long().repeat(len(mask), 1)
        return inputs

    def prompt_inputs(self, prompt: Prompt, features: Tensor) -> dict[str, Tensor]:
        """The decoder's inputs for a whole prompt, with these features in their places."""
        inputs = self.text_inputs(prompt.text_ids, prompt.call["attention_mask"])
        inputs["inputs_embeds"][prompt.is_feature] = features
        own = {"position_ids": prompt.positions, **prompt.call}
        return {name: own.get(name, tensor) for name, tensor in inputs.items()}

    @torch.no_grad()
    def components(self) -> list[Component]:
        """The three components."""

        def embed(model: Any, input_ids: Tensor) -> dict[str, Tensor]:
            return {"inputs_embeds": self.embeddings.of_tokens(model, input_ids)}

        axes = {"position_ids": {1: BATCH[0], 2: TOKENS[1]}} if self.prompt.has_grid_positions else {}
        axes[TOKEN_TYPES[1]] = BATCH | {1: "total_sequence_length"}
        words = Example({"input_ids": token_ids(self, 2, 9)}, {"input_ids": TOKENS})
        return [
            self.component(self.medium.path, partial(self.encoder, self.model), self.media),
            self.component(EMBEDDER, partial(embed, self.model), words),
            cached_decoder(
                replace(self, model=language_model_of(self.model)), DECODER, self.text_inputs, axes
            ),
        ]

    @torch.no_grad()
    def verify(self, encoder: Program, embedder: Program, decoder: Program) -> TokenAgreement:
        """Checks generation by the three graphs together, against the model's own `generate`."""
        # Varying the example cannot reach another image size if an input spells the size out.
        media = self.medium.other(self) or self.media.arguments
        with closing(deployed_session(encoder.model)) as session:
            (features,) = session.run(media)
        prompt = Prompt.around(self, self.medium, media, len(features))
        names, length = [str(value.name) for value in decoder.model.graph.inputs], prompt.text_ids.shape[1]

        with ExitStack() as stack:
            embedding, decoding = (
                stack.enter_context(closing(deployed_session(p.model))) for p in (embedder, decoder)
            )

            def run(feeds: Mapping[str, Any]) -> Any:
                (embeddings,) = embedding.run({"input_ids": feeds["input_ids"]})
                if embeddings.shape[1] >= length:
                    embeddings[:, :length][prompt.is_feature] = features
                types = nn.functional.pad(
                    prompt.is_feature.long(), (0, feeds["attention_mask"].shape[1] - length)
                )
                offered = {**feeds, "inputs_embeds": embeddings, **dict.fromkeys(TOKEN_TYPES, types)}
                return decoding.run({name: offered[name] for name in names})

            first = {"input_ids": prompt.text_ids, "attention_mask": prompt.call["attention_mask"]}
            made = generate(
                decoder.model, run, first | {"position_ids": prompt.positions} | empty_past(decoder, 1)
            )

        def follow_the_graph(ids: Tensor, scores: Tensor) -> Tensor:
            chosen = made.tokens[:, ids.shape[1] - length, None]
            return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0)

        def score() -> list[Tensor]:
            greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": STEPS, "eos_token_id": None}
            model: Any = self.model
            result = model.generate(
                **prompt.call,
                **greedy,
                logits_processor=[follow_the_graph],
                output_logits=True,
                return_dict_in_generate=True,
            )
            return [torch.stack(result.logits, 1).to(made.logits.dtype)]

        return compare_generated(decoder.model, self.model, made, score)

    def calibration_calls(
        self, component: Component, settings: Quantization, samples: Iterable[Any] | None
    ) -> Iterator[dict[str, Any]] | None:
        """The component's calls. A sample is a text, an image or a sound, or the processor's tensors."""
        if (
            samples is None
            and settings.precision == "int4"
            and component.path == DECODER
            and self.tokenizer is not None
        ):
            with self.repository.loading("text to calibrate on"):
                samples = own_samples(self, is_decoder=True) or None
        if samples is None or component.path not in (self.medium.path, DECODER):
            return None
        if component.path == self.medium.path:
            return encoder_calls(self, self.medium, samples)
        calls = (as_call(self, self.medium, sample) for sample in samples)
        return (self._decoder_call(component.example, call) for call in calls)

    @torch.no_grad()
    def _decoder_call(self, example: Example, call: Mapping[str, Tensor]) -> dict[str, Any]:
        with self.repository.loading("a calibration sample through the model"):
            media = self.medium.among(self, call)
            features = self.encoder.rows(self.model, media) if media else torch.zeros((), dtype=self.dtype)
            prompt = (
                Prompt(self, self.medium, call)
                if "input_ids" in call
                else Prompt.around(self, self.medium, media, len(features))
            )
            return with_empty_state(example, self.prompt_inputs(prompt, features), len(prompt.text_ids))


@torch.no_grad()
def in_parts(pretrained: Pretrained, medium: Medium) -> InParts | WithPromptEncoder:
    """Takes the model apart. Refuses one whose parts would not add up to it."""
    model: Any = pretrained.model
    if medium.token(model) is None:
        what = f"{type(model).__name__} does not put {medium.name} features in the place of tokens"
        raise bad_model(what, _REMEDY)
    media, features = medium.observed_example(pretrained)
    if (language_model := language_model_of(model)).config.is_encoder_decoder:
        return WithPromptEncoder.of(pretrained, media, features)
    prompt, keywords = Prompt.around(pretrained, medium, media.arguments, features.tokens), dict[str, Any]()
    with pretrained.repository.loading("an example through the model"):
        with model.get_decoder().register_forward_pre_hook(
            lambda _, args, given: keywords.update(given), with_kwargs=True
        ):
            whole = model(**prompt.call, use_cache=False)[0]
        embeddings = Embeddings.observed(keywords, prompt.is_feature, features)
        embeddings.teach(model)
        encoder = features.encoder(embeddings.image_columns)
        rows, types = features.rows_of(embeddings.image_columns), [n for n in TOKEN_TYPES if n in prompt.call]
        # mm_token_type_ids mostly serves only to derive positions, and is then no input of the decoder.
        for token_types in dict.fromkeys([tuple(n for n in types if n == TOKEN_TYPES[0]), tuple(types)]):
            parts = InParts(
                **vars(pretrained),
                embeddings=embeddings,
                encoder=encoder,
                medium=medium,
                media=media,
                prompt=prompt,
                token_types=token_types,
            )
            if are_alike(language_model(**parts.prompt_inputs(prompt, rows), use_cache=False)[0], whole):
                return parts
    what = (
        f"{type(model).__name__} gives its decoder more than embeddings of tokens and {medium.name} features"
    )
    raise bad_model(what, _REMEDY)


@torch.no_grad()
def with_encoder_and_decoder(pretrained: Pretrained) -> Pretrained:
    """The same, with a `forward` that can skip the encoder. Refuses a model that it would change."""
    if takes(pretrained.model.forward, "encoder_outputs"):
        return pretrained
    pretrained = pretrained.in_memory()
    model: Any = pretrained.model
    if takes(model.get_decoder().forward, "encoder_hidden_states"):
        images, ids = example_for(pretrained, model.forward).arguments, token_ids(pretrained, 2, NEW_TOKENS)
        with pretrained.repository.loading("an example through the model"):
            whole = model(**images, input_ids=ids).logits
            model.__class__ = as_encoder_decoder(model.__class__)
            if are_alike(run_decoder(model, ids, model.get_encoder()(**images)[0], None)[0], whole):
                return pretrained
    raise bad_model(f"The decoder of {type(model).__name__} does not just attend to its encoder", OWN_EXAMPLE)
