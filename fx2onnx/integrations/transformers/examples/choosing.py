"""Chooses the example for a model by its signature."""

from collections.abc import Callable
from typing import Any

from fx2onnx.integrations.huggingface.components import Example
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE, bad_model
from fx2onnx.integrations.transformers.examples.image_inputs import images, images_with_text, videos
from fx2onnx.integrations.transformers.examples.inputs import audio, series, takes, text
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained

MakeExample = Callable[[Pretrained], Example]

_BY_MAIN_INPUT: dict[str, MakeExample] = {
    "input_ids": text,
    "pixel_values": images,
    "flattened_patches": images,
    "pixel_values_videos": videos,
    "input_values": audio,
    "input_features": audio,
    "past_values": series,
}


def example_for(
    pretrained: Pretrained, forward: Callable[..., Any], make: MakeExample | None = None
) -> Example:
    """What the tokenizer or processor would give, as far as `forward` takes it."""
    # A model that is put together from any encoder and decoder leaves the name to its encoder.
    names = (getattr(part, "main_input_name", "") for part in (pretrained.model, forward.__self__))  # type: ignore[attr-defined]
    aliases = (name for name in _BY_MAIN_INPUT if takes(forward, name))  # of Perceiver's `inputs`
    main = next((n for n in (*names, *aliases) if n in _BY_MAIN_INPUT), pretrained.model.main_input_name)
    if main == "pixel_values" and hasattr(pretrained.model.config, "num_frames"):
        main = "pixel_values_videos"
    make = make or (images_with_text if takes(forward, "bbox") else _BY_MAIN_INPUT.get(main))
    if make is None:
        what = f"No example can be made for {main}, the input of {type(pretrained.model).__name__}"
        raise bad_model(what, OWN_EXAMPLE)
    tensors, shapes = make(pretrained)
    arguments = {
        name: tensor.to(pretrained.dtype) if tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
        if takes(forward, name)
    }
    return Example(arguments, {name: shapes[name] for name in arguments})
