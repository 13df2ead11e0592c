"""Example images for the vision encoder of a vision-language model."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fx2onnx.core.signature import Dimension
from fx2onnx.integrations.huggingface.components import Example
from fx2onnx.integrations.transformers.examples.image_inputs import (
    AREA,
    by_comparison,
    picture,
    vision_setting,
)
from fx2onnx.integrations.transformers.examples.inputs import noise, processed, takes
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained
from fx2onnx.integrations.transformers.media.features import features_method

# Tiles only add to the number of images, and one is much quicker to verify than seventeen.
_TILING = ("do_image_splitting", "crop_to_patches")
_OF_A_BATCH = ("batch_num_images",)  # the encoder takes one image at a time, which is the default
# Their proportions differ too, since a processor may scale all images to one area.
_WIDE, _LARGE, _NARROW = (192, 320), (640, 384), (448, 112)


def other_image(pretrained: Pretrained) -> dict[str, Tensor] | None:
    """The encoder's inputs for an image of another shape than the example's, if there is a processor."""
    return None if pretrained.processor is None else _processed(pretrained, [[_NARROW]])


def of_sample(pretrained: Pretrained, sample: Any) -> dict[str, Tensor]:
    """The encoder's inputs for an image."""
    return image_inputs(pretrained, processed(pretrained, images=[[sample]]))


def image_inputs(pretrained: Pretrained, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of a processor's tensors that the encoder takes, in the dtypes of its graph."""
    encode = features_method(pretrained.model, "image")
    taken = {name: t for name, t in tensors.items() if takes(encode, name) and name not in _OF_A_BATCH}
    if (mask := taken.get("pixel_attention_mask")) is not None and mask.ndim == 4:
        taken["pixel_attention_mask"] = mask.bool()  # as transformers.js gives it
    return {name: t.to(pretrained.dtype) if t.is_floating_point() else t for name, t in taken.items()}


def _processed(pretrained: Pretrained, prompts: list[list[tuple[int, int]]]) -> dict[str, Tensor]:
    """The encoder's inputs for some prompts, each with images of these heights and widths."""
    whole = {flag: False for flag in _TILING if hasattr(pretrained.processor, flag)}
    images = [[picture(area) for area in areas] for areas in prompts]
    return image_inputs(pretrained, processed(pretrained, images=images, **whole))


def examples(pretrained: Pretrained) -> Iterator[Example]:
    """What the processor makes of an image. Without one, the usual layouts, for the model to choose from."""
    if pretrained.processor is not None:
        one = _processed(pretrained, [[_WIDE]])
        # Integers other than masks give each image's size. Models loop over those, so they get one at a time.
        has_sizes = any(not t.is_floating_point() and "mask" not in name for name, t in one.items())
        if has_sizes:
            others = (_processed(pretrained, [[area]]) for area in (_LARGE, _NARROW))
            yield _never_broadcast(by_comparison(one, *others))
        else:
            yield by_comparison(one, _processed(pretrained, [[_WIDE, _LARGE, _WIDE], [_LARGE]]))
        return
    size = vision_setting(pretrained, "image_size", AREA)
    image = (
        vision_setting(pretrained, "num_channels", 3),
        *((size, size) if isinstance(size, int) else size),
    )

    def stacked(*counts: int) -> dict[str, Tensor]:
        mask = torch.ones(*counts, *image[1:])
        return image_inputs(
            pretrained, {"pixel_values": noise(*counts, *image), "pixel_attention_mask": mask}
        )

    yield by_comparison(stacked(1), stacked(2))
    yield by_comparison(stacked(1, 1), stacked(2, 3))


def _never_broadcast(example: Example) -> Example:
    """Says that there are several patches. Eager would repeat a single one to fill any stated size."""
    shapes = {
        name: {
            axis: Dimension(label, least=min(2, tensor.shape[axis]))
            for axis, label in example.dynamic_shapes[name].items()
        }
        for name, tensor in example.arguments.items()
    }
    return Example(example.arguments, shapes)
