"""A vision-language model as three graphs: the vision encoder, the token embeddings and the decoder.

The caller embeds the prompt, writes the image features over the image tokens, and decodes from there.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from fx2onnx.api.program import Program
from fx2onnx.integrations.huggingface.components import Component, Example, TokenAgreement
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE, bad_model
from fx2onnx.integrations.transformers.calibration import with_empty_state
from fx2onnx.integrations.transformers.decoders import cached_decoder, decoder_inputs
from fx2onnx.integrations.transformers.generation import STEPS, compare_generated, empty_past, generate
from fx2onnx.integrations.transformers.graphs import DECODER, VISION_ENCODER
from fx2onnx.integrations.transformers.image_features import features_of, image_encoder, image_inputs
from fx2onnx.integrations.transformers.inputs import BATCH, TOKENS, processed, takes, token_ids
from fx2onnx.integrations.transformers.loading import Pretrained
from fx2onnx.integrations.transformers.own_text import own_samples
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.runtime.target_session import deployed_session

_WORDS = 4  # on each side of the image
_MOST_TOKENS = 512  # of a text to calibrate on
_REMEDY = f"For the language model alone, give text-generation as the task. Otherwise: {OWN_EXAMPLE}"


@torch.no_grad()
def vision_language(pretrained: Pretrained) -> list[Component]:
    """The three components. Refuses a model that they would not add up to."""
    model = pretrained.model
    if not hasattr(model, "get_image_features") or getattr(model.config, "image_token_id", None) is None:
        raise bad_model(f"{type(model).__name__} does not put image features in the place of tokens", _REMEDY)
    encode, images, features = image_encoder(pretrained)
    prompt = _Prompt.around(pretrained, images.arguments, len(features))
    prompt.require_same_in_parts(features)

    def embed(model: Any, input_ids: Tensor) -> dict[str, Tensor]:
        return {"inputs_embeds": model.get_input_embeddings()(input_ids)}

    axes = {"position_ids": {1: BATCH[0], 2: TOKENS[1]}} if prompt.has_grid_positions else {}
    words = Example({"input_ids": token_ids(pretrained, 2, 9)}, {"input_ids": TOKENS})
    return [
        pretrained.component(VISION_ENCODER, encode, images),
        pretrained.component("embed_tokens.onnx", partial(embed, model), words),
        cached_decoder(pretrained, DECODER, prompt.text_inputs, axes),
    ]


@torch.no_grad()
def verify_vision_language(
    pretrained: Pretrained, encoder: Program, embedder: Program, decoder: Program
) -> TokenAgreement:
    """Checks generation by the three graphs together, against the model's own `generate`."""
    images = encoder.conversion.source.calls[0].kwargs
    with closing(deployed_session(encoder.model)) as session:
        (features,) = session.run(images)
    prompt, names = (
        _Prompt.around(pretrained, images, len(features)),
        [str(v.name) for v in decoder.model.graph.inputs],
    )
    length = prompt.text_ids.shape[1]

    with ExitStack() as stack:
        embedding, decoding = (
            stack.enter_context(closing(deployed_session(p.model))) for p in (embedder, decoder)
        )

        def run(feeds: Mapping[str, Any]) -> Any:
            (embeddings,) = embedding.run({"input_ids": feeds["input_ids"]})
            if embeddings.shape[1] >= length:
                embeddings[:, :length][prompt.is_image] = features
            types = nn.functional.pad(prompt.is_image.long(), (0, feeds["attention_mask"].shape[1] - length))
            offered = {**feeds, "inputs_embeds": embeddings, "token_type_ids": types}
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
    pretrained: Pretrained, component: Component, settings: Quantization, samples: Iterable[Any] | None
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
def _decoder_call(pretrained: Pretrained, example: Example, call: Mapping[str, Tensor]) -> dict[str, Any]:
    with pretrained.repository.loading("a calibration sample through the model"):
        images = image_inputs(pretrained, call)
        features = (
            features_of(pretrained.model, images) if images else torch.zeros((), dtype=pretrained.dtype)
        )
        prompt = (
            _Prompt(pretrained, call)
            if "input_ids" in call
            else _Prompt.around(pretrained, images, len(features))
        )
        return with_empty_state(example, prompt.decoder_inputs(features), len(prompt.text_ids))


class _Prompt:
    """A call of the whole model, and the same as its decoder takes it."""

    def __init__(self, pretrained: Pretrained, call: Mapping[str, Tensor]) -> None:
        self._pretrained, model, ids = pretrained, pretrained.model, call["input_ids"]
        self.is_image = ids == model.config.image_token_id
        self.text_ids = ids.masked_fill(self.is_image, 0)  # the image token may have no embedding
        types = [name for name in ("token_type_ids", "mm_token_type_ids") if takes(model.forward, name)]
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

    def decoder_inputs(self, features: Tensor) -> dict[str, Tensor]:
        """The decoder's inputs for the whole prompt, with these features in the place of the images."""
        inputs = self.text_inputs(self.text_ids, self.call["attention_mask"])
        inputs["inputs_embeds"][self.is_image] = features
        own = {"position_ids": self.positions, **self.call}
        return {name: own.get(name, tensor) for name, tensor in inputs.items()}

    def text_inputs(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """The decoder's inputs for these tokens. `mask` covers the past too."""
        model = self._pretrained.model
        inputs = decoder_inputs(model, ids, mask)
        inputs = {"inputs_embeds": model.get_input_embeddings()(inputs.pop("input_ids")), **inputs}
        if self.has_grid_positions:
            inputs["position_ids"] = inputs["position_ids"].repeat(len(self.positions), 1, 1)
        if "token_type_ids" in self.call:  # the tokens of an image attend to each other
            inputs["token_type_ids"] = (torch.arange(mask.shape[1]) % 4 > 1).long().repeat(len(mask), 1)
        return inputs

    def require_same_in_parts(self, features: Tensor) -> None:
        """Refuses a model whose decoder knows more of the image than the features among its embeddings."""
        model = self._pretrained.model
        with self._pretrained.repository.loading("an example through the model"):
            whole = model(**self.call, use_cache=False)[0]
            in_parts = model(**self.decoder_inputs(features), use_cache=False)[0]
        # Both run the same kernels, so they differ by little more than positions that start elsewhere.
        tolerance = max(1e-4, 4 * torch.finfo(whole.dtype).eps) * float(whole[whole.isfinite()].abs().max())
        if whole.shape != in_parts.shape or not torch.allclose(in_parts, whole, 0, tolerance):
            what = f"{type(model).__name__} gives its decoder more than embeddings of tokens and images"
            raise bad_model(what, _REMEDY)
