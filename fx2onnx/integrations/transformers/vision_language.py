"""A vision-language model as three graphs: the vision encoder, the token embeddings and the decoder.

The caller embeds the prompt, writes the image features over the image tokens, and decodes from there.
"""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fx2onnx.api.program import Program
from fx2onnx.integrations.huggingface.components import Component, Example, TokenAgreement
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE, bad_model
from fx2onnx.integrations.transformers.decoders import cached_decoder, decoder_inputs
from fx2onnx.integrations.transformers.generation import STEPS, compare_generated, empty_past, generate
from fx2onnx.integrations.transformers.graphs import DECODER, VISION_ENCODER
from fx2onnx.integrations.transformers.image_features import image_encoder
from fx2onnx.integrations.transformers.inputs import BATCH, TOKENS, takes, token_ids
from fx2onnx.integrations.transformers.loading import Pretrained
from fx2onnx.runtime.session import Session

_WORDS = 4  # on each side of the image
_REMEDY = f"For the language model alone, give text-generation as the task. Otherwise: {OWN_EXAMPLE}"


@torch.no_grad()
def vision_language(pretrained: Pretrained) -> list[Component]:
    """The three components. Refuses a model that they would not add up to."""
    model = pretrained.model
    if not hasattr(model, "get_image_features") or getattr(model.config, "image_token_id", None) is None:
        raise bad_model(f"{type(model).__name__} does not put image features in the place of tokens", _REMEDY)
    encode, images, features = image_encoder(pretrained)
    prompt = _Prompt(pretrained, images.arguments, len(features))
    prompt.require_same_in_parts(features)

    def embed(model: Any, input_ids: Tensor) -> dict[str, Tensor]:
        return {"inputs_embeds": model.get_input_embeddings()(input_ids)}

    decode, (arguments, shapes) = cached_decoder(pretrained, prompt.text_inputs)
    if prompt.has_grid_positions:
        shapes["position_ids"] = {1: BATCH[0], 2: TOKENS[1]}
    if "token_type_ids" in arguments:
        shapes["token_type_ids"] = shapes["attention_mask"]
    words = Example({"input_ids": token_ids(pretrained, 2, 9)}, {"input_ids": TOKENS})
    return [
        pretrained.component(VISION_ENCODER, encode, images),
        pretrained.component("embed_tokens.onnx", partial(embed, model), words),
        pretrained.component(DECODER, decode, Example(arguments, shapes)),
    ]


@torch.no_grad()
def verify_vision_language(
    pretrained: Pretrained, encoder: Program, embedder: Program, decoder: Program
) -> TokenAgreement:
    """Checks generation by the three graphs together, against the model's own `generate`."""
    images = encoder.conversion.source.calls[0].kwargs
    with closing(Session(encoder.model)) as session:
        (features,) = session.run(images)
    prompt, names = _Prompt(pretrained, images, len(features)), [v.name for v in decoder.model.graph.inputs]
    length = prompt.ids.shape[1]

    with ExitStack() as stack:
        embedding, decoding = (stack.enter_context(closing(Session(p.model))) for p in (embedder, decoder))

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


class _Prompt:
    """Words around one image, as a call of the whole model and as the decoder takes them."""

    def __init__(self, pretrained: Pretrained, images: Mapping[str, Tensor], image_tokens: int) -> None:
        self._pretrained, model = pretrained, pretrained.model
        before, after = token_ids(pretrained, 1, 2 * _WORDS).chunk(2, 1)
        self.is_image = nn.functional.pad(torch.ones(1, image_tokens, dtype=torch.bool), (_WORDS, _WORDS))
        # The image token may lie beyond the table of embeddings.
        self.text_ids = torch.cat([before, before.new_zeros(1, image_tokens), after], 1)
        self.text_ids[self.text_ids == model.config.image_token_id] = 0
        self.ids = self.text_ids.masked_fill(self.is_image, model.config.image_token_id)
        types = {
            n: self.is_image.long()
            for n in ("token_type_ids", "mm_token_type_ids")
            if takes(model.forward, n)
        }
        self.call = {"input_ids": self.ids, "attention_mask": torch.ones_like(self.ids), **types, **images}

        self.positions = torch.arange(self.ids.shape[1])[None]
        # Such a model gives a token a position in time, height and width.
        self.has_grid_positions = hasattr(model.base_model, "get_rope_index")
        if self.has_grid_positions:
            index: Any = model.base_model.get_rope_index
            with pretrained.repository.loading("the positions of an example"):
                self.positions = index(**{name: t for name, t in self.call.items() if takes(index, name)})[0]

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
            inputs = self.text_inputs(self.text_ids, self.call["attention_mask"])
            inputs["inputs_embeds"][self.is_image] = features
            inputs |= {"position_ids": self.positions, "token_type_ids": self.is_image.long()}
            in_parts = model(**{n: t for n, t in inputs.items() if takes(model.forward, n)}, use_cache=False)[
                0
            ]
        # Both run the same kernels, so they differ by little more than positions that start elsewhere.
        tolerance = max(1e-5, 4 * torch.finfo(whole.dtype).eps)
        if (
            whole.shape != in_parts.shape
            or not (whole - in_parts).abs().max() <= tolerance * whole.abs().max()
        ):
            what = f"{type(model).__name__} gives its decoder more than embeddings of tokens and images"
            raise bad_model(what, _REMEDY)
