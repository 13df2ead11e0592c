"""All that a language model is given for each token, side by side in one row.

Qwen3-VL adds further image features to deeper layers, and Gemma 4 has an embedding for each layer. As further
columns of `inputs_embeds`, these reach the decoder through any caller that knows only the usual three graphs.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fx2onnx.core.pytree import Path, leaves, map_leaves
from fx2onnx.integrations.transformers.media.features import EMBEDDINGS, Columns, ObservedFeatures
from fx2onnx.integrations.transformers.media.interception import keywords_of

_OF_THE_GRAPH = ("inputs_embeds", "attention_mask", "position_ids")
_IN_TRANSIT = "further_embeddings"  # the keyword that takes them past the outer model's own arguments


class _Further(NamedTuple):
    """One tensor among the language model's keyword arguments."""

    shape: tuple[int, ...]  # of one token's entry
    width: int
    is_of_images: bool  # it has rows for the image tokens only, which the model adds where a mask says
    of_images: Columns


@dataclass(frozen=True)
class Embeddings:
    """The layout of a row: the token's embedding, then an entry of each further tensor."""

    width: int  # of the embedding alone
    keywords: Mapping[str, Any]  # the arguments that hold the further tensors, and their masks
    further: Mapping[Path, _Further]

    @classmethod
    def observed(cls, keywords: Mapping[str, Any], is_image: Tensor, features: ObservedFeatures) -> Self:
        """The layout for a language model that was called so. Leaves out what it cannot account for."""
        kept, further = {}, dict[Path, _Further]()
        for name, value in keywords.items():
            tensors = {path: x for path, x in leaves(value, (name,)) if isinstance(x, Tensor)}
            if name in _OF_THE_GRAPH or not tensors:
                continue
            found = {
                p: _further(x, is_image, features) for p, x in tensors.items() if not _marks(x, is_image)
            }
            if all(found.values()):
                kept[name] = value
                further |= {path: entry for path, entry in found.items() if entry}
        return cls(keywords["inputs_embeds"].shape[-1] if further else 0, kept, further)

    @property
    def image_columns(self) -> list[Columns]:
        """Where the vision encoder gets the parts of a row."""
        return [EMBEDDINGS, *(entry.of_images for entry in self.further.values())]

    def of_tokens(self, model: Any, input_ids: Tensor) -> Tensor:
        """The rows of text tokens. They have zeros where only images have something to add."""
        embeddings, given = model.get_input_embeddings()(input_ids), {}
        if not all(entry.is_of_images for entry in self.further.values()):
            # Each token by itself, as it comes during generation.
            alone = keywords_of(model.get_decoder(), lambda: model(input_ids=input_ids.reshape(-1, 1)))
            embeddings = alone["inputs_embeds"].reshape(embeddings.shape)
            given = dict(leaves({name: alone.get(name) for name in self.keywords}))
        rest = [
            embeddings.new_zeros(*input_ids.shape, entry.width)
            if entry.is_of_images
            else given[path].reshape(*input_ids.shape, entry.width).to(embeddings.dtype)
            for path, entry in self.further.items()
        ]
        return torch.cat([embeddings, *rest], 2) if rest else embeddings

    def teach(self, model: Any) -> None:
        """Has the model take whole rows as its `inputs_embeds` from now on."""
        if self.further:
            model.register_forward_pre_hook(self._split, with_kwargs=True)
            model.get_decoder().register_forward_pre_hook(_unpack, with_kwargs=True)

    def _split(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        widths = [self.width, *(entry.width for entry in self.further.values())]
        if (rows := kwargs.get("inputs_embeds")) is None or rows.shape[-1] != sum(widths):
            return None
        embeddings, *rest = rows.split(widths, 2)
        columns, tokens = dict(zip(self.further, rest)), rows.shape[:2]

        def filled(path: Path, leaf: Any) -> Any:
            if (entry := self.further.get(path)) is not None:
                return (
                    columns[path].flatten(0, 1)
                    if entry.is_of_images
                    else columns[path].unflatten(2, entry.shape)
                )
            # A mask, which now covers every token: adding the zeros of a text token changes nothing.
            return leaf.new_ones(*tokens, *leaf.shape[2:]) if isinstance(leaf, Tensor) else leaf

        keywords = map_leaves(filled, self.keywords)
        parameters = inspect.signature(model.forward).parameters
        own = {name: keywords.pop(name) for name in self.keywords if name in parameters}
        return args, kwargs | own | {"inputs_embeds": embeddings, _IN_TRANSIT: keywords}


def _unpack(language_model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    further = kwargs.pop(_IN_TRANSIT, {})
    return args, kwargs | further


def _marks(tensor: Tensor, is_image: Tensor) -> bool:
    """Whether the tensor is a mask of the image tokens."""
    is_mask = tensor.dtype == torch.bool and tensor.shape[:2] == is_image.shape
    return is_mask and bool((tensor.reshape(*is_image.shape, -1) == is_image[..., None]).all())


def _further(tensor: Tensor, is_image: Tensor, features: ObservedFeatures) -> _Further | None:
    is_of_images = tensor.ndim == 2 and len(tensor) == features.tokens
    is_of_all = tensor.ndim > 2 and tensor.shape[:2] == is_image.shape
    if not tensor.is_floating_point() or not (is_of_images or is_of_all):
        return None
    entries = tensor if is_of_images else tensor[is_image]
    if (columns := features.find(rows := entries.flatten(1))) is None:
        return None
    return _Further(entries.shape[1:], rows.shape[1], is_of_images, columns)
