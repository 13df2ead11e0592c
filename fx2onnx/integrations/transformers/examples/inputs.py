"""Example text, series and audio for a pretrained model, and which of their sizes vary."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from fx2onnx.core.signature import Dimension
from fx2onnx.integrations.huggingface.components import Example
from fx2onnx.integrations.huggingface.repository import bad_model
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained

BATCH = {0: "batch_size"}
TOKENS = {**BATCH, 1: "sequence_length"}

_TEXT = (
    "The old lighthouse stood at the end of the pier, and every evening its keeper climbed the stairs. "
    "He lit the lamp, looked out over the water, and wrote down the names of the ships that went by."
)
_SAMPLING_RATE = 16_000
_FEWEST_TOKENS = 16


def takes(forward: Callable[..., Any], name: str) -> bool:
    """Whether the function has a parameter of this name."""
    return name in inspect.signature(forward).parameters


def token_ids(pretrained: Pretrained, batch: int, length: int) -> torch.Tensor:
    """Example ids: of real text if there is a tokenizer, as trained models are ill-conditioned on noise."""
    config, tokenizer = pretrained.model.config.get_text_config(decoder=True), pretrained.tokenizer
    candidates = tokenizer(_TEXT, add_special_tokens=False)["input_ids"] if tokenizer is not None else []
    # A model of characters states no vocabulary.
    count = getattr(config, "vocab_size", None) or max(candidates, default=_FEWEST_TOKENS) + 1
    if not candidates or max(candidates) >= count:
        special = [getattr(config, f"{role}_token_id", None) for role in ("pad", "bos", "eos")]
        drawn = np.random.default_rng(0).integers(count, size=101).tolist()
        candidates = [token for token in drawn if token not in special]
    return torch.tensor(candidates)[torch.arange(batch * length).view(batch, length) % len(candidates)]


def text(pretrained: Pretrained, batch: int = 2) -> Example:
    """A batch of texts, of which one is padded."""
    config, tokenizer = pretrained.model.config, pretrained.tokenizer
    ids = token_ids(pretrained, batch, 9)
    mask = torch.ones_like(ids)
    if config.is_encoder_decoder and isinstance(end := getattr(config, "eos_token_id", None), int):
        ids[:, 0] = end  # their classifiers read the state at this token, which must survive cropping
    mask[1, -2:] = 0
    tensors = {"input_ids": ids, "attention_mask": mask}
    has_segments = getattr(getattr(config, "text_config", config), "type_vocab_size", 0) > 1
    if has_segments and (tokenizer is None or "token_type_ids" in tokenizer.model_input_names):
        tensors["token_type_ids"] = (torch.arange(9) > 4).long().repeat(batch, 1)
    if sizes := getattr(config, "type_vocab_sizes", None):  # TAPAS gives each token's place in a table
        tensors["token_type_ids"] = (torch.arange(9)[:, None] // 3 % torch.tensor(sizes)).repeat(batch, 1, 1)
    return Example(tensors, dict.fromkeys(tensors, TOKENS))


def choices(pretrained: Pretrained) -> Example:
    """A batch of questions, each with several texts to choose from."""
    tensors = {name: rows.view(2, 3, -1) for name, rows in text(pretrained, 6).arguments.items()}
    return Example(tensors, dict.fromkeys(tensors, BATCH | {1: "num_choices", 2: TOKENS[1]}))


def series(pretrained: Pretrained) -> Example:
    """A batch of time series, and for a model that is told it, the class of each one's frequency."""
    tensors = {"past_values": noise(2, 48).cumsum(1), "freq": torch.tensor([0, 1])}
    batch = {0: Dimension(BATCH[0], required=False)}
    return Example(tensors, {"past_values": batch | {1: TOKENS[1]}, "freq": batch})


def audio(pretrained: Pretrained) -> Example:
    """A batch of sounds, as the feature extractor gives them."""
    if pretrained.processor is None:
        return _audio_by_configuration(pretrained)
    tensors, long = (sounds_of(pretrained, 2, seconds) for seconds in (1, 2))
    shapes = {
        name: BATCH | {axis: TOKENS[1] for axis, size in enumerate(t.shape) if size != long[name].shape[axis]}
        for name, t in tensors.items()
    }
    return Example(tensors, shapes)


def sounds_of(pretrained: Pretrained, count: int, seconds: float, **settings: Any) -> dict[str, torch.Tensor]:
    """What the feature extractor makes of some sounds of noise."""
    if (extractor := pretrained.processor) is None:
        raise _no_feature_extractor(pretrained)
    rate = extractor.sampling_rate
    is_stereo = getattr(extractor, "feature_size", 1) == 2
    sounds = 0.1 * noise(count, *[2] * is_stereo, int(rate * seconds))
    return heard(pretrained, list(sounds.numpy()), **settings)


def heard(pretrained: Pretrained, sounds: list[np.ndarray], **settings: Any) -> dict[str, torch.Tensor]:
    """What the feature extractor makes of these sounds, in the dtypes of a graph."""
    if takes(pretrained.processor.__call__, "sampling_rate"):
        settings["sampling_rate"] = pretrained.processor.sampling_rate
    # NumPy's masks are 32 bits wide, and runtimes expect 64.
    return {
        name: t.to(pretrained.dtype) if t.is_floating_point() else t.long()
        for name, t in processed(pretrained, sounds, **settings).items()
    }


def _audio_by_configuration(pretrained: Pretrained) -> Example:
    config, main = pretrained.model.config, pretrained.model.main_input_name
    if hasattr(config, "conv_stride") or (main == "input_values" and not hasattr(config, "num_mel_bins")):
        return Example({main: noise(2, _SAMPLING_RATE)}, {main: TOKENS})
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return Example({main: noise(2, config.num_mel_bins, 2 * config.max_source_positions)}, {main: BATCH})
    raise _no_feature_extractor(pretrained)


def _no_feature_extractor(pretrained: Pretrained) -> Exception:
    what = f"{pretrained.repository.name} has no feature extractor to say what shape its sounds have"
    return bad_model(what, "Save one beside the model, with its save_pretrained.")


def processed(pretrained: Pretrained, *args: Any, **kwargs: Any) -> Mapping[str, torch.Tensor]:
    """The tensors that the processor makes of these arguments."""
    with pretrained.repository.loading("an example through the processor"):
        made = pretrained.processor(*args, return_tensors="pt", **kwargs)
    return {name: value for name, value in made.items() if isinstance(value, torch.Tensor)}


def noise(*shape: int) -> torch.Tensor:
    """Normal random numbers, the same every time."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
