"""Example images for a pretrained model, alone or with text, and which of their sizes vary."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fx2onnx.core.signature import Dimension
from fx2onnx.integrations.huggingface.components import Example
from fx2onnx.integrations.transformers.examples.inputs import BATCH, TOKENS, noise, processed, takes, text
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained

AREA = (256, 320)  # where the model takes any: small, so that verification is quick
_LINE = (48, 320)  # the usual size of a line of text


def images(pretrained: Pretrained, *, any_size: bool = False) -> Example:
    """A batch of images. With `any_size`, or if the processor keeps proportions, their sides may vary."""
    own_size, channels = (
        vision_setting(pretrained, "image_size"),
        vision_setting(pretrained, "num_channels", 3),
    )
    if pretrained.processor is None:
        size = own_size or getattr(_backbone(pretrained), "image_size", None) or AREA
        area = (size, size) if isinstance(size, int) else size
        is_free = type(pretrained.model).__name__.endswith("ObjectDetection")
        has_mask = is_free
    else:
        wide, tall = (_processed(pretrained, [size]) for size in (AREA, AREA[::-1]))
        if "pixel_values" not in wide or wide["pixel_values"].ndim != 4:  # cut into patches
            return by_comparison(_processed(pretrained, [AREA] * 2), _processed(pretrained, [AREA[::-1]] * 3))
        has_mask, is_free = "pixel_mask" in wide, wide["pixel_values"].shape != tall["pixel_values"].shape
        channels, *area = wide["pixel_values"].shape[1:]
        if is_free:  # a model with a result for each pixel may still take only its own size
            area = (own_size, own_size) if any_size and isinstance(own_size, int) else AREA
    is_free |= any_size or own_size is None

    def axes(first: int, prefix: str = "") -> dict[int, Any]:
        sides = {
            first + n: Dimension(prefix + side, required=False) for n, side in enumerate(("height", "width"))
        }
        return BATCH | sides if is_free else BATCH

    tensors = {"pixel_values": noise(2, channels, *area)}
    if has_mask:
        tensors["pixel_mask"] = torch.ones(2, *area, dtype=torch.int64)
        tensors["pixel_mask"][1, :, -area[1] // 4 :] = 0
    # The mask has sizes of its own, because transformers.js gives a coarser one.
    return Example(tensors, {"pixel_values": axes(2), "pixel_mask": axes(1, "mask_")})


def images_of_any_size(pretrained: Pretrained) -> Example:
    """Images for a task with a result for each pixel, whose users choose the resolution."""
    return images(pretrained, any_size=True)


def images_to_segment(pretrained: Pretrained) -> Example:
    """Images of any size, and for a model that is told the kind of segmentation, the tokens that tell it."""
    tensors, shapes = images_of_any_size(pretrained)
    if takes(pretrained.model.forward, "task_inputs"):
        length = pretrained.model.config.task_seq_len
        tensors["task_inputs"], shapes["task_inputs"] = torch.arange(2 * length).view(2, -1) % 7, BATCH
    return Example(tensors, shapes)


def images_of_persons(pretrained: Pretrained) -> Example:
    """Images, and for a model with an expert for each data set, the one to use for each image."""
    tensors, shapes = images(pretrained)
    if getattr(_backbone(pretrained), "num_experts", 1) > 1:
        tensors["dataset_index"], shapes["dataset_index"] = torch.tensor([0, 1]), BATCH
    return Example(tensors, shapes)


def image_pairs(pretrained: Pretrained) -> Example:
    """A batch of pairs of images, whose points are to be matched."""
    pixels = noise(1, 2, 3, *AREA).sigmoid()
    if pretrained.processor is not None:  # of its size, in case the model's sides cannot vary
        pixels = processed(pretrained, images=[[picture(AREA), picture(AREA[::-1])]])["pixel_values"]
    sides = {3 + n: Dimension(side, required=False) for n, side in enumerate(("height", "width"))}
    batch = {0: Dimension(BATCH[0], required=False)}
    return Example({"pixel_values": pixels}, {"pixel_values": batch | sides})


def lines_of_text(pretrained: Pretrained) -> Example:
    """Images of one line each. All are scaled to one height, and the width follows from the text."""
    pixels = noise(2, 3, *_LINE)
    if pretrained.processor is not None:
        pixels = _processed(pretrained, [_LINE] * 2)["pixel_values"]
    return Example(
        {"pixel_values": pixels}, {"pixel_values": BATCH | {3: Dimension("width", required=False)}}
    )


def masked_images(pretrained: Pretrained) -> Example:
    """Images, and which of their patches are hidden."""
    tensors, shapes = images(pretrained)
    height, width = (
        side // vision_setting(pretrained, "patch_size") for side in tensors["pixel_values"].shape[2:]
    )
    return Example(
        tensors | {"bool_masked_pos": noise(2, height * width) > 0}, shapes | {"bool_masked_pos": BATCH}
    )


def videos(pretrained: Pretrained) -> Example:
    """A batch of clips, each of the number of frames that the model was trained on."""
    config, name = pretrained.model.config, pretrained.model.main_input_name
    frames = getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", 2)
    size = vision_setting(pretrained, "image_size") or vision_setting(pretrained, "crop_size", AREA)
    area = (size, size) if isinstance(size, int) else size
    return Example(
        {name: noise(2, frames, vision_setting(pretrained, "num_channels", 3), *area)}, {name: BATCH}
    )


def texts_and_images(pretrained: Pretrained, *, texts: int = 3) -> Example:
    """Texts and images that are compared each with each, and so differ in number."""
    words, pictures = _unpadded_if_usual(pretrained, text(pretrained, texts)), images(pretrained)
    shapes = {name: axes | {0: "text_batch_size"} for name, axes in words.dynamic_shapes.items()}
    shapes |= {name: axes | {0: "image_batch_size"} for name, axes in pictures.dynamic_shapes.items()}
    return Example(words.arguments | pictures.arguments, shapes)


def queries_and_images(pretrained: Pretrained) -> Example:
    """Images with texts that name what to find: one for each image, or the same number for each."""
    if takes(pretrained.model.forward, "token_type_ids"):  # one text lists all, in its segments
        return images_with_text(pretrained)
    return texts_and_images(pretrained, texts=4)


def images_with_text(pretrained: Pretrained) -> Example:
    """Pairs of a text and an image. A model of documents also takes the box of each token."""
    (arguments, shapes), forward = text(pretrained), pretrained.model.forward
    if takes(forward, "bbox"):
        corners = torch.arange(arguments["input_ids"].numel()).view(2, -1, 1)
        arguments["bbox"], shapes["bbox"] = corners + torch.tensor([0, 10, 40, 30]), TOKENS
    if not takes(forward, "pixel_values"):
        return Example(arguments, shapes)
    pictures = images(pretrained)
    return Example(arguments | pictures.arguments, shapes | pictures.dynamic_shapes)


def by_comparison(
    example: Mapping[str, torch.Tensor],
    *others: Mapping[str, torch.Tensor],
    names: Mapping[tuple[int, ...], str] | None = None,
) -> Example:
    """The example, dynamic wherever one of the others has another size. Sizes that change alike are one.

    `names` names a dimension by its size in each call.
    """
    dimensions = dict(names or {})
    shapes: dict[str, Any] = {name: {} for name in example}
    for name, tensor in example.items():
        for axis, sizes in enumerate(zip(tensor.shape, *(other[name].shape for other in others))):
            if len(set(sizes)) > 1:
                label = f"{name}_size_{axis}" if dimensions or axis or sizes[0] > 2 else BATCH[0]
                shapes[name][axis] = dimensions.setdefault(sizes, label)
    return Example(dict(example), shapes)


def vision_setting(pretrained: Pretrained, key: str, default: Any = None) -> Any:
    """A setting of the part of the model that sees images."""
    config = pretrained.model.config
    parts = (getattr(config, part, None) for part in ("vision_config", "encoder"))
    found = (getattr(part, key, None) for part in (*parts, config))
    return next((value for value in found if value is not None), default)


def picture(area: tuple[int, int], channels: int = 3) -> np.ndarray:
    """An image of noise, as a processor takes it."""
    return np.random.default_rng(0).integers(256, size=(*area, channels), dtype=np.uint8)


def _backbone(pretrained: Pretrained) -> Any:
    return getattr(pretrained.model.config, "backbone_config", None)


def _processed(pretrained: Pretrained, areas: list[tuple[int, int]]) -> Mapping[str, torch.Tensor]:
    further = {
        "trimaps": [np.zeros(area, np.uint8) for area in areas],
        "boxes": [[[0, 0, width, height]] for height, width in areas],
    }
    given: dict[str, Any] = {
        name: value for name, value in further.items() if takes(pretrained.processor.preprocess, name)
    }
    if getattr(pretrained.processor, "apply_ocr", False):
        given["apply_ocr"] = False
    channels = 3 if "trimaps" in given else vision_setting(pretrained, "num_channels", 3)
    return processed(pretrained, images=[picture(area, channels) for area in areas], **given)


def _unpadded_if_usual(pretrained: Pretrained, example: Example) -> Example:
    """Leaves out the mask if the tokenizer gives none, as SigLIP's, which is trained on its padding."""
    if pretrained.tokenizer is not None and "attention_mask" not in pretrained.tokenizer.model_input_names:
        del example.arguments["attention_mask"]
    return example
