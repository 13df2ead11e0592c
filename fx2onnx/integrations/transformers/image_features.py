"""The vision encoder of a vision-language model: from what its processor gives to a row for each token."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fx2onnx.capture.environment.signals import as_in_eager
from fx2onnx.core.pytree import Path, leaves
from fx2onnx.integrations.huggingface.components import Example
from fx2onnx.integrations.huggingface.repository import bad_model
from fx2onnx.integrations.transformers.image_inputs import AREA, by_comparison, picture, vision_setting
from fx2onnx.integrations.transformers.inputs import noise, processed, takes
from fx2onnx.integrations.transformers.loading import Pretrained

# Tiles only add to the number of images, and one is much quicker to verify than seventeen.
_TILING = ("do_image_splitting", "crop_to_patches")
_KEEPING_ALL_IN_ORDER = ("split", "unbind", "reshape", "view", "flatten", "squeeze", "unsqueeze")


def image_encoder(pretrained: Pretrained) -> tuple[Callable[..., Any], Example, Tensor]:
    """The encoder as a function, its example of one image, and the features of that image."""
    model, failure = pretrained.model, None
    for example in _examples(pretrained):
        try:
            features, last = _observe(model, example.arguments)
        except Exception as error:
            failure = error
            continue
        return partial(_encode, model, last), example, features
    what = f"{type(model).__name__} rejects the example image: {type(failure).__name__}: {failure}"
    raise bad_model(what, "Save the model's own processor beside it, with its save_pretrained.") from failure


def image_inputs(pretrained: Pretrained, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of a processor's tensors that the encoder takes, in the dtypes of its graph."""
    model: Any = pretrained.model
    taken = {name: t for name, t in tensors.items() if takes(model.get_image_features, name)}
    if (mask := taken.get("pixel_attention_mask")) is not None and mask.ndim == 4:
        taken["pixel_attention_mask"] = mask.bool()  # as transformers.js gives it
    return {name: t.to(pretrained.dtype) if t.is_floating_point() else t for name, t in taken.items()}


def features_of(model: Any, images: Mapping[str, Tensor]) -> Tensor:
    """A row for each token of the images, in order."""
    return _rows(model.get_image_features(**images, return_dict=True).pooler_output)


def _examples(pretrained: Pretrained) -> Iterator[Example]:
    """What the processor makes of an image. Without one, the usual layouts, for the model to choose from."""
    taken = partial(image_inputs, pretrained)
    if (processor := pretrained.processor) is not None:
        whole = {flag: False for flag in _TILING if hasattr(processor, flag)}
        wide, large = picture((192, 320)), picture((640, 384))
        one, other, several = (
            taken(processed(pretrained, images=images, **whole))
            for images in ([[wide]], [[large]], [[wide, large, wide], [large]])
        )
        # Integers other than masks give each image's size. Models loop over those, so they get one at a time.
        has_sizes = any(not t.is_floating_point() and "mask" not in name for name, t in one.items())
        yield by_comparison(one, other if has_sizes else several)
        return
    size = vision_setting(pretrained, "image_size", AREA)
    image = (
        vision_setting(pretrained, "num_channels", 3),
        *((size, size) if isinstance(size, int) else size),
    )

    def stacked(*counts: int) -> dict[str, Tensor]:
        mask = torch.ones(*counts, *image[1:])
        return taken({"pixel_values": noise(*counts, *image), "pixel_attention_mask": mask})

    yield by_comparison(stacked(1), stacked(2))
    yield by_comparison(stacked(1, 1), stacked(2, 3))


class _Encoded(Exception):
    """Ends `get_image_features` once it has the features of all images in one tensor."""


def _encode(model: Any, last: tuple[str, Path] | None, /, **images: Tensor) -> dict[str, Tensor]:
    if last is None:
        return {"image_features": features_of(model, images)}
    (name, path), found = last, []

    def stop(module: nn.Module, args: Any, result: Any) -> None:
        found.append(dict(leaves(result))[path])
        raise as_in_eager(_Encoded())

    with model.get_submodule(name).register_forward_hook(stop), suppress(_Encoded):
        model.get_image_features(**images, return_dict=True)
    return {"image_features": _rows(found[0])}


def _rows(features: Any) -> Tensor:
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    return torch.cat([piece.flatten(0, -2) for piece in features])


def _observe(model: Any, images: Mapping[str, Tensor]) -> tuple[Tensor, tuple[str, Path] | None]:
    """The features, and the module with the place in its result that holds them, if one does.

    Most models end by splitting that result into a list with an item for each image, and join the list again
    to use it. A graph is simpler without it, and runs in runtimes that have no sequences.
    """
    results: list[tuple[str, Any]] = []

    def note(name: str, module: nn.Module, args: Any, result: Any) -> None:
        # Flattened now, as the model may put the list in its place.
        results.append((name, list(leaves(result))))

    with ExitStack() as hooks, _Pieces() as pieces:
        for name, module in model.named_modules():
            if name.count(".") < 2:  # the results of all layers would fill the memory
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        features = model.get_image_features(**images, return_dict=True).pooler_output
    rows, calls = _rows(features), Counter(name for name, _ in results)
    wholes = {pieces.whole_of(piece) for piece in ([features] if isinstance(features, Tensor) else features)}
    for name, tensors in reversed(results):
        for path, tensor in tensors:
            is_source = (
                isinstance(tensor, Tensor) and wholes == {pieces.whole_of(tensor)} and calls[name] == 1
            )
            if is_source and torch.equal(_rows(tensor), rows):
                return rows, (name, path)
    return rows, None


class _Pieces(TorchFunctionMode):
    """Notes which tensors were made from another only by splitting and reshaping it."""

    def __init__(self) -> None:
        super().__init__()
        self._wholes = WeakIdKeyDictionary()

    def whole_of(self, tensor: Tensor) -> object:
        """A token that is the same for all pieces of one tensor."""
        return self._wholes.setdefault(tensor, object())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ in _KEEPING_ALL_IN_ORDER and args:
            for piece in [result] if isinstance(result, Tensor) else result:
                self._wholes[piece] = self.whole_of(args[0])
        return result
