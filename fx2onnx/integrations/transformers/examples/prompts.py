"""Calls of a whole model that sees or listens, which its parts are held to."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from fx2onnx.integrations.transformers.examples.inputs import takes, token_ids
from fx2onnx.integrations.transformers.examples.media import Medium
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # these mark the tokens of images

_WORDS = 4  # on each side of the image or sound
_MOST_TOKENS = 512  # of a text to calibrate on


class Prompt:
    """A call of the whole model, with the places and positions of its tokens."""

    def __init__(self, pretrained: Pretrained, medium: Medium, call: Mapping[str, Tensor]) -> None:
        model, ids = pretrained.model, call["input_ids"]
        self.is_feature = ids == medium.token(model)
        self.text_ids = ids.masked_fill(self.is_feature, 0)  # their token may have no embedding
        types = [name for name in TOKEN_TYPES if takes(model.forward, name)]
        self.call = {
            "attention_mask": torch.ones_like(ids),
            **dict.fromkeys(types, self.is_feature.long()),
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
    def around(cls, pretrained: Pretrained, medium: Medium, media: Mapping[str, Tensor], count: int) -> Self:
        """A few words on each side of the tokens for `count` features."""
        token, words = medium.token(pretrained.model), token_ids(pretrained, 1, 2 * _WORDS)
        before, after = words.masked_fill(words == token, 0).chunk(2, 1)
        ids = torch.cat([before, torch.full((1, count), token), after], 1)
        return cls(pretrained, medium, {"input_ids": ids, **media})


def as_call(pretrained: Pretrained, medium: Medium, sample: Any) -> Mapping[str, Tensor]:
    """A calibration sample as tensors. It is a text, an image or a sound, or what the processor makes."""
    with pretrained.repository.loading(f"a {type(sample).__name__} as a calibration sample"):
        if isinstance(sample, Mapping):
            return {name: torch.as_tensor(value) for name, value in sample.items()}
        if isinstance(sample, str):
            return pretrained.tokenizer(sample, return_tensors="pt", truncation=True, max_length=_MOST_TOKENS)
        return medium.of_sample(pretrained, sample)


def encoder_calls(
    pretrained: Pretrained, medium: Medium, samples: Iterable[Any]
) -> Iterator[dict[str, Tensor]] | None:
    """The calls of the medium's encoder that calibration samples hold. None if all of them are texts."""
    if all(isinstance(sample, str) for sample in samples):
        return None
    return filter(None, (medium.among(pretrained, as_call(pretrained, medium, sample)) for sample in samples))


def are_alike(in_parts: Tensor, whole: Tensor) -> bool:
    """Whether logits agree. Both ran the same kernels, so little but where positions start may differ."""
    tolerance = max(1e-4, 4 * torch.finfo(whole.dtype).eps) * float(whole[whole.isfinite()].abs().max())
    return whole.shape == in_parts.shape and torch.allclose(in_parts, whole, 0, tolerance)


def language_model_of(model: Any) -> Any:
    """What runs on embeddings alone: the model, unless it insists on an image, as BLIP-2 does."""
    pixels = inspect.signature(model.forward).parameters.get("pixel_values")
    return getattr(model, "language_model", model) if pixels and pixels.default is pixels.empty else model
