"""What a published folder holds beside the model: a tokenizer, and a processor of images or audio."""

import string
from collections.abc import Iterator
from typing import Any

import tokenizers
import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from sweeps.census.cases import whole_of

_FREE_SIDE = 256  # for a model that states no size
_PATCHES = 64
# A setting of a processor, and the settings of the configuration that it must agree with.
_IMAGE_SETTINGS = {
    "patch_size": ("patch_size",),
    "merge_size": ("spatial_merge_size",),
    "temporal_patch_size": ("temporal_patch_size",),
}
_AUDIO_SETTINGS = {"feature_size": ("num_mel_bins",), "num_mel_bins": ("num_mel_bins",)}


def tokenizer_for(kind: str) -> Any:
    """A tokenizer of letters that gives the same inputs as the type's own, whose vocabulary is on the Hub."""
    letters = ["<pad>", "<s>", "</s>", "<unk>", *string.ascii_lowercase, *" .,"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, [], unk_token="<unk>")
    )
    own = getattr(transformers, _listed(TOKENIZER_MAPPING_NAMES, kind) or "", None)
    names = vars(own).get("model_input_names") if own else None
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        unk_token="<unk>",
        model_input_names=names or ["input_ids", "attention_mask"],
    )


def image_processors_for(config: PreTrainedConfig) -> Iterator[Any]:
    """The type's image processor, fitted to the configuration and then as it comes. None if it has none."""
    if not (names := _listed(IMAGE_PROCESSOR_MAPPING_NAMES, config.model_type)):
        yield None
        return
    kind = getattr(transformers, names.get("torchvision") or names["pil"])
    stock = kind()
    vision = _part(config, "vision_config", "encoder", "vit_config", "backbone_config")
    size = _setting(vision, config, "image_size", "img_size") or _FREE_SIDE
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    settings = _agreeing(stock, vision, _IMAGE_SETTINGS)
    sides = {"height": height, "width": width, "shortest_edge": height, "longest_edge": width}
    for name in ("size", "crop_size", "pad_size", "max_image_size"):
        if isinstance(given := stock.to_dict().get(name), dict):
            given = {key: value for key, value in given.items() if value is not None}
            is_area = given.get("longest_edge", 0) > 10_000
            if not is_area and given.keys() <= sides.keys():
                settings[name] = {key: sides[key] for key in given}
    settings |= {name: _PATCHES for name in ("max_patches",) if (getattr(stock, name, 0) or 0) > 1000}
    yield kind(**settings)
    yield stock


def feature_extractors_for(config: PreTrainedConfig) -> Iterator[Any]:
    """The type's feature extractor, fitted to the configuration and then as it comes. None if it has none."""
    audio = _part(config, "audio_config", "encoder_config", "encoder")
    if hasattr(
        config, "feature_projection_input_dim"
    ):  # transformers lists one of raw sound for Wav2Vec2-BERT
        yield transformers.SeamlessM4TFeatureExtractor()
    names = (_listed(FEATURE_EXTRACTOR_MAPPING_NAMES, part.model_type) for part in (config, audio))
    if not (name := next(filter(None, names), None)):
        yield None
        return
    stock = (kind := getattr(transformers, name))()
    if settings := _agreeing(stock, audio, _AUDIO_SETTINGS):
        yield kind(**settings)
    yield stock


def _listed(mapping: Any, kind: str) -> Any:
    """The entry of the type, of its whole, or of the type that it is a mixture of experts of."""
    return mapping.get(kind) or mapping.get(whole_of(kind)) or mapping.get(kind.removesuffix("_moe"))


def _part(config: PreTrainedConfig, *names: str) -> PreTrainedConfig:
    parts = (vars(config).get(name) for name in names)
    return next((part for part in parts if isinstance(part, PreTrainedConfig)), config)


def _setting(part: PreTrainedConfig, whole: PreTrainedConfig, *names: str) -> Any:
    return next(filter(None, (vars(config).get(name) for config in (whole, part) for name in names)), None)


def _agreeing(stock: Any, config: PreTrainedConfig, table: dict[str, tuple[str, ...]]) -> dict[str, Any]:
    wanted = {name: _setting(config, config, *keys) for name, keys in table.items()}
    return {
        name: value
        for name, value in wanted.items()
        if type(value) is int and type(own := getattr(stock, name, None)) is int and own != value
    }
