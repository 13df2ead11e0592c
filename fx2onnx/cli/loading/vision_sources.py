"""Sources by name from timm and torchvision: pretrained where possible, with their own input."""

import importlib
import inspect
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from fx2onnx.cli.loading.calibration import Normalization
from fx2onnx.cli.loading.problems import bad_input, failing_as, suggestion
from fx2onnx.cli.loading.source import LoadedSource, SourceRequest, warn_of_random_weights
from fx2onnx.core.signature import Call

_BATCH = 2
_CLIP_FRAMES = {"swin3d": 32}
_USUAL_CLIP_FRAMES = 16
_ANY_IMAGE = (320, 384)  # for models that name no size of their own


def load_timm(request: SourceRequest) -> LoadedSource:
    """The model for `timm:NAME`, with a batch of images of its own size."""
    timm = _library("timm")
    name, settings = request.name, _keywords(request)
    architecture, _, tag = name.partition(".")
    on_hub = ":" in name  # as in hf-hub:timm/resnet18.a1_in1k
    if not on_hub:
        if not timm.is_model(architecture):
            raise bad_input(
                f"timm has no model {architecture!r}", suggestion(architecture, timm.list_models())
            )
        with_tags = timm.models.get_arch_pretrained_cfgs(architecture)
        if tag and name not in with_tags:
            raise bad_input(f"timm has no weights {name!r}", suggestion(name, with_tags))
    available = on_hub or timm.models.is_model_pretrained(name)
    pretrained = settings.setdefault("pretrained", available and not request.has_weights)
    with failing_as(f"Cannot build timm:{name}", _remedy(pretrained, "pretrained=False")):
        model = timm.create_model(name, **settings)
    if not pretrained and not request.has_weights and "checkpoint_path" not in settings:
        warn_of_random_weights(f"timm:{name} was built without pretrained ones")

    channels, *area = model.pretrained_cfg.get("input_size", (3, 224, 224))
    area = settings.get("img_size", area)
    source = _batched(model, [settings.get("in_chans", channels), *_pair(area)])
    return _normalized(source, model.pretrained_cfg.get("mean"), model.pretrained_cfg.get("std"))


def load_torchvision(request: SourceRequest) -> LoadedSource:
    """The model for `torchvision:NAME`, with the images or clips that its family takes."""
    models = _library("torchvision").models
    name, _, tag = request.name.lower().partition(".")
    if name not in models.list_models():
        raise bad_input(f"torchvision has no model {name!r}", suggestion(name, models.list_models()))
    published = models.get_model_weights(name).__members__
    if tag and tag.upper() not in published:
        raise bad_input(f"torchvision has no weights {tag!r} for {name}", suggestion(tag.upper(), published))
    weights = published.get(tag.upper() or "DEFAULT")

    build, settings = models.get_model_builder(name), _keywords(request)
    pretrained = settings.setdefault("weights", None if request.has_weights else weights) is not None
    if "weights_backbone" in inspect.signature(build).parameters:
        settings.setdefault("weights_backbone", None)  # else a download that nobody asked for
    with failing_as(f"Cannot build torchvision:{name}", _remedy(pretrained, "weights=None")):
        model = build(**settings)
    if not pretrained and not request.has_weights:
        warn_of_random_weights(f"torchvision:{name} was built without pretrained ones")

    transforms = weights.transforms() if weights else None
    area = _pair(getattr(transforms, "crop_size", None) or getattr(transforms, "resize_size", _ANY_IMAGE))
    match build.__module__.split(".")[2:]:
        case ["detection", *_]:  # these take a list of images, and resize each themselves
            return _normalized(LoadedSource.of(model, Call(([torch.rand(3, *area)],), {})), [0.0], [1.0])
        case ["optical_flow", *_]:
            return _batched(model, [3, *area], [3, *area])
        case ["video", *_]:
            return _batched(model, [3, _CLIP_FRAMES.get(name.split("_")[0], _USUAL_CLIP_FRAMES), *area])
        case _:
            source = _batched(model, [3, *_pair(settings.get("image_size", area))])
            return _normalized(source, getattr(transforms, "mean", None), getattr(transforms, "std", None))


def _library(name: str) -> ModuleType:
    with failing_as(f"{name}: sources need the {name} package", f"Install it with `pip install {name}`."):
        return importlib.import_module(name)


def _keywords(request: SourceRequest) -> dict[str, Any]:
    if request.arguments.args:
        raise bad_input(f"{request.name} takes arguments by name only", "Write, say, --arg num_classes=10.")
    return dict(request.arguments.kwargs)


def _remedy(pretrained: bool, without_weights: str) -> str:
    if not pretrained:
        return "Check the --arg options."
    return (
        "Check any --arg options. If the weights could not be downloaded, check the connection, "
        f"pass --weights FILE, or take random ones with --arg {without_weights}."
    )


def _normalized(source: LoadedSource, mean: Any, deviation: Any) -> LoadedSource:
    return (
        replace(source, normalization=Normalization(tuple(mean), tuple(deviation)))
        if mean and deviation
        else source
    )


def _pair(size: Any) -> list[int]:
    sizes = [size] if isinstance(size, int) else list(size)
    return [sizes[0], sizes[-1]]


def _batched(model: torch.nn.Module, *shapes: list[int]) -> LoadedSource:
    example = Call(tuple(torch.randn(_BATCH, *shape) for shape in shapes), {})
    return LoadedSource.of(model, example, tuple({0: "batch"} for _ in shapes))
