"""An audio codec as two graphs: from sound to codes, and back."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fx2onnx.integrations.huggingface.components import Component, Example
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE, bad_model
from fx2onnx.integrations.transformers.examples.image_inputs import by_comparison
from fx2onnx.integrations.transformers.examples.inputs import sounds_of, takes
from fx2onnx.integrations.transformers.graphs import ENCODER
from fx2onnx.integrations.transformers.loading.pretrained import SOUNDS, Pretrained

_DECODER = "decoder_model.onnx"
_CODES = ("audio_codes", "latents")  # the second, of a codec that does not quantize
_SCALES = "audio_scales"  # EnCodec's: for each chunk a tensor, or None unless it normalizes
_BATCHES_AND_SECONDS = ((2, 0.5), (3, 0.5), (2, 2.5))


def is_codec(model_class: Any) -> bool:
    """Whether the model encodes and decodes sound."""
    return {"encode", "decode"} <= vars(model_class).keys() and model_class.main_input_name in SOUNDS


@torch.no_grad()
def codec(pretrained: Pretrained) -> list[Component]:
    """The encoder and the decoder."""
    model: Any = pretrained.model
    calls = [
        {name: x for name, x in sounds.items() if name in SOUNDS and takes(model.encode, name)}
        for sounds in (sounds_of(pretrained, *sizes) for sizes in _BATCHES_AND_SECONDS)
    ]
    with pretrained.repository.loading("an example through the model"):
        codes = [_encode(model, **call) for call in calls]
    if not codes[0]:
        raise bad_model(f"The encoder of {type(model).__name__} gives no {' or '.join(_CODES)}", OWN_EXAMPLE)
    return [
        pretrained.component(ENCODER, partial(_encode, model), _example(calls)),
        pretrained.component(_DECODER, partial(_decode, model), _example(codes)),
    ]


def _example(calls: list[dict[str, Tensor]]) -> Example:
    return by_comparison(*calls, names={(2, 3, 2): "batch_size"})


def _encode(model: Any, /, **sounds: Tensor) -> dict[str, Tensor]:
    result = model.encode(**sounds, **({"sample": False} if takes(model.encode, "sample") else {}))
    codes = next(({name: result[name]} for name in _CODES if name in result), {})
    if getattr(model.config, "normalize", False) and _SCALES in result:
        codes[_SCALES] = torch.stack(result[_SCALES])
    return codes


def _decode(model: Any, /, **codes: Any) -> dict[str, Tensor]:
    if takes(model.decode, _SCALES):
        codes.setdefault(_SCALES, [None] * len(codes["audio_codes"]))
    return {"audio_values": model.decode(**codes)[0]}
