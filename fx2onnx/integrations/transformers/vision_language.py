"""A vision-language model as three graphs: the vision encoder, the token embeddings and the decoder.

The caller embeds the prompt, writes the image features over the image tokens, and decodes from there.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from fx2onnx.api.program import Program
from fx2onnx.integrations.huggingface.components import Component, Example, TokenAgreement
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE, bad_model
from fx2onnx.integrations.transformers.calibration import with_empty_state
from fx2onnx.integrations.transformers.decoders import cached_decoder, decoder_inputs
from fx2onnx.integrations.transformers.encoder_decoders import run_decoder
from fx2onnx.integrations.transformers.examples import example_for
from fx2onnx.integrations.transformers.generation import STEPS, compare_generated, empty_past, generate
from fx2onnx.integrations.transformers.graphs import DECODER, VISION_ENCODER
from fx2onnx.integrations.transformers.image_features import image_inputs, observed_example, other_image
from fx2onnx.integrations.transformers.inputs import BATCH, TOKENS, processed, takes, token_ids
from fx2onnx.integrations.transformers.loading import Pretrained
from fx2onnx.integrations.transformers.own_text import own_samples
from fx2onnx.integrations.transformers.vision.captioning import as_encoder_decoder
from fx2onnx.integrations.transformers.vision.embeddings import Embeddings
from fx2onnx.integrations.transformers.vision.features import Encoder, image_encoder_of
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.runtime.target_session import deployed_session

_WORDS = 4  # on each side of the image
_MOST_TOKENS = 512  # of a text to calibrate on
_TYPES = ("token_type_ids", "mm_token_type_ids")  # these mark the tokens of images
_REMEDY = f"For the language model alone, give text-generation as the task. Otherwise: {OWN_EXAMPLE}"


@dataclass(frozen=True, kw_only=True)
class InParts(Pretrained):
    """A vision-language model, with the functions that embed its tokens and its images."""

    embeddings: Embeddings
    encoder: Encoder
    images: Example
    prompt: "_Prompt"  # around those images
    token_types: tuple[str, ...] = ()  # the inputs by which the tokens of an image attend to each other

    def features_of(self, images: Mapping[str, Tensor]) -> Tensor:
        """A row for each token of the images, in order."""
        return self.encoder(self.model, **images)["image_features"]

    def text_inputs(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """The decoder's inputs for these tokens. `mask` covers the past too."""
        inputs = decoder_inputs(self.model, ids, mask)
        inputs.pop("input_ids")
        inputs = {"inputs_embeds": self.embeddings.of_tokens(self.model, ids), **inputs}
        if self.prompt.has_grid_positions:
            inputs["position_ids"] = inputs["position_ids"].repeat(len(self.prompt.positions), 1, 1)
        for name in self.token_types:
            inputs[name] = (torch.arange(mask.shape[1]) % 4 > 1).long().repeat(len(mask), 1)
        return inputs

    def prompt_inputs(self, prompt: "_Prompt", features: Tensor) -> dict[str, Tensor]:
        """The decoder's inputs for a whole prompt, with these features in the place of the images."""
        inputs = self.text_inputs(prompt.text_ids, prompt.call["attention_mask"])
        inputs["inputs_embeds"][prompt.is_image] = features
        own = {"position_ids": prompt.positions, **prompt.call}
        return {name: own.get(name, tensor) for name, tensor in inputs.items()}


@torch.no_grad()
def in_parts(pretrained: Pretrained) -> InParts:
    """Takes the model apart. Refuses one whose parts would not add up to it."""
    model: Any = pretrained.model
    if image_encoder_of(model) is None or getattr(model.config, "image_token_id", None) is None:
        raise bad_model(f"{type(model).__name__} does not put image features in the place of tokens", _REMEDY)
    if model.config.is_encoder_decoder:
        raise bad_model(f"{type(model).__name__} encodes the image and the prompt together", OWN_EXAMPLE)
    images, features = observed_example(pretrained)
    prompt, keywords = _Prompt.around(pretrained, images.arguments, features.tokens), dict[str, Any]()
    with pretrained.repository.loading("an example through the model"):
        with model.get_decoder().register_forward_pre_hook(
            lambda _, args, given: keywords.update(given), with_kwargs=True
        ):
            whole = model(**prompt.call, use_cache=False)[0]
        embeddings = Embeddings.observed(keywords, prompt.is_image, features)
        embeddings.teach(model)
        encoder = features.encoder(embeddings.image_columns)
        rows, types = features.rows_of(embeddings.image_columns), [n for n in _TYPES if n in prompt.call]
        # mm_token_type_ids mostly serves only to derive positions, and is then no input of the decoder.
        for token_types in dict.fromkeys([tuple(n for n in types if n == _TYPES[0]), tuple(types)]):
            parts = InParts(
                **vars(pretrained),
                embeddings=embeddings,
                encoder=encoder,
                images=images,
                prompt=prompt,
                token_types=token_types,
            )
            if _are_alike(model(**parts.prompt_inputs(prompt, rows), use_cache=False)[0], whole):
                return parts
    what = f"{type(model).__name__} gives its decoder more than embeddings of tokens and images"
    raise bad_model(what, _REMEDY)


@torch.no_grad()
def with_encoder_and_decoder(pretrained: Pretrained) -> Pretrained:
    """The same, with a `forward` that can skip the encoder. Refuses a model that it would change."""
    if takes(pretrained.model.forward, "encoder_outputs"):
        return pretrained
    pretrained = pretrained.in_memory()
    model: Any = pretrained.model
    if takes(model.get_decoder().forward, "encoder_hidden_states"):
        images, ids = example_for(pretrained, model.forward).arguments, token_ids(pretrained, 2, _WORDS)
        with pretrained.repository.loading("an example through the model"):
            whole = model(**images, input_ids=ids).logits
            model.__class__ = as_encoder_decoder(model.__class__)
            if _are_alike(run_decoder(model, ids, model.get_encoder()(**images)[0], None)[0], whole):
                return pretrained
    raise bad_model(f"The decoder of {type(model).__name__} does not just attend to its encoder", OWN_EXAMPLE)


def _are_alike(in_parts: Tensor, whole: Tensor) -> bool:
    # Both run the same kernels, so they differ by little more than positions that start elsewhere.
    tolerance = max(1e-4, 4 * torch.finfo(whole.dtype).eps) * float(whole[whole.isfinite()].abs().max())
    return whole.shape == in_parts.shape and torch.allclose(in_parts, whole, 0, tolerance)


@torch.no_grad()
def vision_language(parts: InParts) -> list[Component]:
    """The three components."""

    def embed(model: Any, input_ids: Tensor) -> dict[str, Tensor]:
        return {"inputs_embeds": parts.embeddings.of_tokens(model, input_ids)}

    axes = {"position_ids": {1: BATCH[0], 2: TOKENS[1]}} if parts.prompt.has_grid_positions else {}
    axes[_TYPES[1]] = BATCH | {1: "total_sequence_length"}
    words = Example({"input_ids": token_ids(parts, 2, 9)}, {"input_ids": TOKENS})
    return [
        parts.component(VISION_ENCODER, partial(parts.encoder, parts.model), parts.images),
        parts.component("embed_tokens.onnx", partial(embed, parts.model), words),
        cached_decoder(parts, DECODER, parts.text_inputs, axes),
    ]


@torch.no_grad()
def verify_vision_language(
    pretrained: InParts, encoder: Program, embedder: Program, decoder: Program
) -> TokenAgreement:
    """Checks generation by the three graphs together, against the model's own `generate`."""
    # Varying the example cannot reach another image size if an input spells the size out.
    images = other_image(pretrained) or pretrained.images.arguments
    with closing(deployed_session(encoder.model)) as session:
        (features,) = session.run(images)
    prompt = _Prompt.around(pretrained, images, len(features))
    names, length = [str(value.name) for value in decoder.model.graph.inputs], prompt.text_ids.shape[1]

    with ExitStack() as stack:
        embedding, decoding = (
            stack.enter_context(closing(deployed_session(p.model))) for p in (embedder, decoder)
        )

        def run(feeds: Mapping[str, Any]) -> Any:
            (embeddings,) = embedding.run({"input_ids": feeds["input_ids"]})
            if embeddings.shape[1] >= length:
                embeddings[:, :length][prompt.is_image] = features
            types = nn.functional.pad(prompt.is_image.long(), (0, feeds["attention_mask"].shape[1] - length))
            offered = {**feeds, "inputs_embeds": embeddings, **dict.fromkeys(_TYPES, types)}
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
        model: Any = pretrained.model
        result = model.generate(
            **prompt.call,
            **greedy,
            logits_processor=[follow_the_graph],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return [torch.stack(result.logits, 1).to(made.logits.dtype)]

    return compare_generated(decoder.model, pretrained.model, made, score)


def vision_language_calls(
    pretrained: InParts, component: Component, settings: Quantization, samples: Iterable[Any] | None
) -> Iterator[dict[str, Any]] | None:
    """The component's calibration calls. A sample is a text, an image, or the processor's tensors."""
    if (
        samples is None
        and settings.precision == "int4"
        and component.path == DECODER
        and pretrained.tokenizer is not None
    ):
        with pretrained.repository.loading("text to calibrate on"):
            samples = own_samples(pretrained, is_decoder=True) or None
    if samples is None or component.path not in (VISION_ENCODER, DECODER):
        return None
    calls = (_as_call(pretrained, sample) for sample in samples)
    if component.path == DECODER:
        return (_decoder_call(pretrained, component.example, call) for call in calls)
    has_images = any(not isinstance(sample, str) for sample in samples)
    return filter(None, (image_inputs(pretrained, call) for call in calls)) if has_images else None


def _as_call(pretrained: Pretrained, sample: Any) -> Mapping[str, Tensor]:
    with pretrained.repository.loading(f"a {type(sample).__name__} as a calibration sample"):
        if isinstance(sample, Mapping):
            return {name: torch.as_tensor(value) for name, value in sample.items()}
        if isinstance(sample, str):
            return pretrained.tokenizer(sample, return_tensors="pt", truncation=True, max_length=_MOST_TOKENS)
        return processed(pretrained, images=[[sample]])


@torch.no_grad()
def _decoder_call(pretrained: InParts, example: Example, call: Mapping[str, Tensor]) -> dict[str, Any]:
    with pretrained.repository.loading("a calibration sample through the model"):
        images = image_inputs(pretrained, call)
        features = pretrained.features_of(images) if images else torch.zeros((), dtype=pretrained.dtype)
        prompt = (
            _Prompt(pretrained, call)
            if "input_ids" in call
            else _Prompt.around(pretrained, images, len(features))
        )
        return with_empty_state(example, pretrained.prompt_inputs(prompt, features), len(prompt.text_ids))


class _Prompt:
    """A call of the whole model, with the places and positions of its tokens."""

    def __init__(self, pretrained: Pretrained, call: Mapping[str, Tensor]) -> None:
        model, ids = pretrained.model, call["input_ids"]
        self.is_image = ids == model.config.image_token_id
        self.text_ids = ids.masked_fill(self.is_image, 0)  # the image token may have no embedding
        types = [name for name in _TYPES if takes(model.forward, name)]
        self.call = {
            "attention_mask": torch.ones_like(ids),
            **dict.fromkeys(types, self.is_image.long()),
            **call,
        }
        self.positions = (self.call["attention_mask"].cumsum(1) - 1).clamp(min=0)
        # Such a model gives a token a position in time, height and width.
        self.has_grid_positions = hasattr(model.base_model, "get_rope_index")
        if self.has_grid_positions:
            index: Any = model.base_model.get_rope_index
            with pretrained.repository.loading("the positions of an example"):
                self.positions = index(**{name: t for name, t in self.call.items() if takes(index, name)})[0]

    @classmethod
    def around(cls, pretrained: Pretrained, images: Mapping[str, Tensor], image_tokens: int) -> Self:
        """A few words on each side of the images' tokens."""
        image_token, words = pretrained.model.config.image_token_id, token_ids(pretrained, 1, 2 * _WORDS)
        before, after = words.masked_fill(words == image_token, 0).chunk(2, 1)
        ids = torch.cat([before, torch.full((1, image_tokens), image_token), after], 1)
        return cls(pretrained, {"input_ids": ids, **images})
