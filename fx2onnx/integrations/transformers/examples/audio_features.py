"""Example sounds for the audio encoder of a language model that listens."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fx2onnx.core.signature import Dimension
from fx2onnx.integrations.huggingface.components import Example
from fx2onnx.integrations.transformers.examples.inputs import BATCH, heard, sounds_of, takes
from fx2onnx.integrations.transformers.loading.pretrained import SOUNDS, Pretrained
from fx2onnx.integrations.transformers.media.features import features_method

_NAME = "audio"


def examples(pretrained: Pretrained) -> Iterator[Example]:
    """One sound, of any length that the model takes. An extractor may pad them all alike by default."""
    short, long = (_of_seconds(pretrained, seconds) for seconds in (2, 3))
    main = next(name for name in SOUNDS if name in short)
    sizes = {name: list(zip(tensor.shape, long[name].shape)) for name, tensor in short.items()}
    length = next((pair for pair in sizes[main] if pair[0] != pair[1]), max(sizes[main]))

    def dimension(name: str, axis: int, pair: tuple[int, int]) -> Dimension:
        label = BATCH[0] if axis == 0 else "audio_length" if pair == length else f"{name}_size_{axis}"
        return Dimension(label, required=False)

    shapes = {
        name: {
            axis: dimension(name, axis, pair)
            for axis, pair in enumerate(pairs)
            if axis == 0 or pair == length or pair[0] != pair[1]
        }
        for name, pairs in sizes.items()
    }
    yield Example(short, shapes)


def other_sound(pretrained: Pretrained) -> dict[str, Tensor]:
    """The encoder's inputs for a sound of another length than the example's."""
    return _of_seconds(pretrained, 3.3)


def of_sample(pretrained: Pretrained, sample: Any) -> dict[str, Tensor]:
    """The encoder's inputs for an array of audio samples."""
    return sound_inputs(
        pretrained, _renamed(pretrained, heard(pretrained, [np.asarray(sample)], **_masked(pretrained)))
    )


def sound_inputs(pretrained: Pretrained, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of a processor's tensors that the encoder takes, in the dtypes of its graph."""
    encode = features_method(pretrained.model, _NAME)
    taken = {name: t for name, t in tensors.items() if takes(encode, name) and name != "input_ids"}
    return {name: t.to(pretrained.dtype) if t.is_floating_point() else t.long() for name, t in taken.items()}


def _of_seconds(pretrained: Pretrained, seconds: float) -> dict[str, Tensor]:
    return sound_inputs(
        pretrained, _renamed(pretrained, sounds_of(pretrained, 1, seconds, **_masked(pretrained)))
    )


def _masked(pretrained: Pretrained) -> dict[str, bool]:
    can_mask = pretrained.processor is not None and takes(
        pretrained.processor.__call__, "return_attention_mask"
    )
    return {"return_attention_mask": True} if can_mask else {}


def _renamed(pretrained: Pretrained, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives the extractor's mask the encoder's name for it, as the model's processor does."""
    parameters = inspect.signature(features_method(pretrained.model, _NAME)).parameters
    own = next((name for name in parameters if name.endswith("_mask") and name not in tensors), "")
    return {own if name == "attention_mask" else name: tensor for name, tensor in tensors.items()}
