"""Example inputs for a pretrained model, and which of their sizes vary."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from fx2onnx.core.signature import Dimension
from fx2onnx.integrations.huggingface.components import Example
from fx2onnx.integrations.huggingface.repository import bad_model
from fx2onnx.integrations.transformers.loading import Pretrained

BATCH = {0: "batch_size"}
TOKENS = {**BATCH, 1: "sequence_length"}

_TEXT = (
    "The old lighthouse stood at the end of the pier, and every evening its keeper climbed the stairs. "
    "He lit the lamp, looked out over the water, and wrote down the names of the ships that went by."
)
_AREA = (256, 320)  # where the model takes any: small, so that verification is quick
_SAMPLING_RATE = 16_000


def example_for(pretrained: Pretrained, forward: Callable[..., Any]) -> Example:
    """What the tokenizer or processor would give, as far as `forward` takes it."""
    main = pretrained.model.main_input_name
    makers = {"input_ids": _text, "pixel_values": _images, "input_values": _audio, "input_features": _audio}
    if main not in makers:
        what = f"No example can be made for {main}, the input of {type(pretrained.model).__name__}"
        raise bad_model(what, "Pass the model and example inputs to fx2onnx.export.")
    tensors, shapes = makers[main](pretrained)
    arguments = {
        name: tensor.to(pretrained.dtype) if tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
        if takes(forward, name)
    }
    return Example(arguments, {name: shapes[name] for name in arguments})


def takes(forward: Callable[..., Any], name: str) -> bool:
    """Whether the function has a parameter of this name."""
    return name in inspect.signature(forward).parameters


def token_ids(pretrained: Pretrained, batch: int, length: int) -> torch.Tensor:
    """Example ids: of real text if there is a tokenizer, as trained models are ill-conditioned on noise."""
    config, tokenizer = pretrained.model.config.get_text_config(decoder=True), pretrained.tokenizer
    candidates = tokenizer(_TEXT, add_special_tokens=False)["input_ids"] if tokenizer is not None else []
    if not candidates or max(candidates) >= config.vocab_size:
        special = [getattr(config, f"{role}_token_id", None) for role in ("pad", "bos", "eos")]
        drawn = np.random.default_rng(0).integers(config.vocab_size, size=101).tolist()
        candidates = [token for token in drawn if token not in special]
    return torch.tensor(candidates)[torch.arange(batch * length).view(batch, length) % len(candidates)]


def _text(pretrained: Pretrained) -> Example:
    config, tokenizer = pretrained.model.config, pretrained.tokenizer
    ids = token_ids(pretrained, 2, 9)
    mask = torch.ones_like(ids)
    if config.is_encoder_decoder and isinstance(end := getattr(config, "eos_token_id", None), int):
        ids[:, 0] = end  # their classifiers read the state at this token, which must survive cropping
    mask[1, -2:] = 0
    tensors = {"input_ids": ids, "attention_mask": mask}
    has_segments = getattr(config, "type_vocab_size", 0) > 1
    if has_segments and (tokenizer is None or "token_type_ids" in tokenizer.model_input_names):
        tensors["token_type_ids"] = (torch.arange(9) > 4).long().repeat(2, 1)
    return Example(tensors, dict.fromkeys(tensors, TOKENS))


def _images(pretrained: Pretrained) -> Example:
    config, processor = pretrained.model.config, pretrained.processor
    own_size, channels = getattr(config, "image_size", None), getattr(config, "num_channels", 3)
    if processor is None:
        area = (own_size, own_size) if isinstance(own_size, int) else own_size or _AREA
        has_mask = is_free = type(pretrained.model).__name__.endswith("ObjectDetection")
    else:
        wide, tall = (
            _processed(pretrained, images=[np.zeros((*size, channels), np.uint8)])
            for size in (_AREA, _AREA[::-1])
        )
        has_mask, is_free = "pixel_mask" in wide, wide["pixel_values"].shape != tall["pixel_values"].shape
        area = _AREA if is_free else wide["pixel_values"].shape[-2:]
    is_free |= own_size is None

    def axes(first: int, prefix: str = "") -> dict[int, Any]:
        sides = {
            first + n: Dimension(prefix + side, required=False) for n, side in enumerate(("height", "width"))
        }
        return BATCH | sides if is_free else BATCH

    tensors = {"pixel_values": _noise(2, channels, *area)}
    if has_mask:
        tensors["pixel_mask"] = torch.ones(2, *area, dtype=torch.int64)
        tensors["pixel_mask"][1, :, -area[1] // 4 :] = 0
    # The mask has sizes of its own, because transformers.js gives a coarser one.
    return Example(tensors, {"pixel_values": axes(2), "pixel_mask": axes(1, "mask_")})


def _audio(pretrained: Pretrained) -> Example:
    if pretrained.processor is None:
        return _audio_by_configuration(pretrained)
    rate = pretrained.processor.sampling_rate
    short, long = (
        _processed(pretrained, list(0.1 * _noise(2, samples).numpy()), sampling_rate=rate)
        for samples in (rate, 2 * rate)
    )
    # NumPy's masks are 32 bits wide, and runtimes expect 64.
    tensors = {name: t if t.is_floating_point() else t.long() for name, t in short.items()}
    shapes = {
        name: BATCH | {axis: TOKENS[1] for axis, size in enumerate(t.shape) if size != long[name].shape[axis]}
        for name, t in tensors.items()
    }
    return Example(tensors, shapes)


def _audio_by_configuration(pretrained: Pretrained) -> Example:
    config, main = pretrained.model.config, pretrained.model.main_input_name
    if hasattr(config, "conv_stride") or (main == "input_values" and not hasattr(config, "num_mel_bins")):
        return Example({main: _noise(2, _SAMPLING_RATE)}, {main: TOKENS})
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return Example({main: _noise(2, config.num_mel_bins, 2 * config.max_source_positions)}, {main: BATCH})
    what = f"{pretrained.repository.name} has no feature extractor to say what shape {main} has"
    raise bad_model(what, "Save one beside the model, with its save_pretrained.")


def _processed(pretrained: Pretrained, *args: Any, **kwargs: Any) -> Mapping[str, torch.Tensor]:
    with pretrained.repository.loading("an example through the processor"):
        made = pretrained.processor(*args, return_tensors="pt", **kwargs)
    return {name: value for name, value in made.items() if isinstance(value, torch.Tensor)}


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
