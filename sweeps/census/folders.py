"""Saves a small random model as a folder, once it is seen to run in eager on what its processor gives."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from fx2onnx.core.errors import brief
from fx2onnx.integrations.transformers.examples.inputs import takes
from fx2onnx.integrations.transformers.loading.pretrained import SOUNDS
from sweeps.architectures.subject import enliven
from sweeps.census.cases import CENSUS_TASKS, Case
from sweeps.census.processors import feature_extractors_for, image_processors_for, tokenizer_for
from sweeps.census.shrinking import VOCABULARY, Widths, shrunk
from sweeps.census.stock import stock_configuration

# The reasons why a case is not tried.
NO_PACKAGE = "needs a missing package"
DOES_NOT_SHRINK = "does not shrink"
NO_PROCESSOR = "no processor can be built"
EAGER_FAILS = "fails in eager once shrunk"

_MOST_WEIGHTS = 40e6
_IMAGES = ("pixel_values", "flattened_patches")
_ASKS_FOR_INPUTS = re.compile(r"required (positional|keyword-only) argument|(have to|must) (specify|provide)")


class NotTried(Exception):
    """No folder can be made. The text starts with one of the reasons above."""

    def __init__(self, reason: str, cause: object) -> None:
        described = f"{type(cause).__name__}: {cause}" if isinstance(cause, Exception) else cause
        super().__init__(brief(f"{NO_PACKAGE if isinstance(cause, ImportError) else reason}: {described}"))


@dataclass
class Candidate:
    """A model with what prepares its inputs."""

    model: Any
    processor: Any
    failure: NotTried | None = None  # set if the census cannot run it

    def save(self, folder: Path) -> None:
        has_text = takes(self.model.forward, "input_ids") or self.model.config.is_encoder_decoder
        tokenizer = tokenizer_for(self.model.config.model_type) if has_text else None
        for part in (self.model, self.processor, tokenizer):
            if part is not None:
                part.save_pretrained(folder)


def candidate_for(case: Case) -> Candidate:
    """The smallest instance that runs, or else the first that can be built. Raises `NotTried`."""
    first, failures = None, []
    for widths in Widths:
        try:
            model = _model(case, widths)
            for processor in _processors(case, model):
                if (candidate := _tried(case, model, processor)).failure is None:
                    return candidate
                first = first or candidate
        except NotTried as failure:
            if str(failure).startswith((NO_PACKAGE, NO_PROCESSOR)):
                raise
            failures.append(failure)
    if first is None:
        raise failures[0]
    return first


def _model(case: Case, widths: Widths) -> Any:
    torch.manual_seed(0)
    task = CENSUS_TASKS[case.task]
    try:
        stock = stock_configuration(case.kind)
        config = shrunk(stock, widths, **_for_the_task(stock, case.task))
        build = getattr(loader := task.loader(config), "from_config", None) or loader._from_config
        with torch.device("meta"):
            size = sum(w.numel() for w in build(config).state_dict().values())
        if size <= _MOST_WEIGHTS:
            return build(config, dtype=torch.float32).eval()
    except Exception as error:
        raise NotTried(DOES_NOT_SHRINK, error) from error
    raise NotTried(DOES_NOT_SHRINK, f"{size / 1e6:.0f} million weights remain")


def _for_the_task(stock: PreTrainedConfig, task: str) -> dict[str, Any]:
    """What a model that was trained for the task sets, and the stock configuration leaves open."""
    own = vars(stock)
    wanted = {"pad_token_id": 0, "decoder_start_token_id": 1, "vocab_size": VOCABULARY}
    wanted |= dict.fromkeys(("image_token_id", "image_token_index"), VOCABULARY // 2)
    settings: dict[str, Any] = {key: value for key, value in wanted.items() if own.get(key, value) is None}
    settings["architectures"] = CENSUS_TASKS[task].class_names(stock)[:1]  # an auto class may have several
    if task == "text-generation" and "is_decoder" in own:
        settings["is_decoder"] = True
    return settings


def _processors(case: Case, model: Any) -> Iterator[Any]:
    try:
        if model.main_input_name in SOUNDS or case.task == "audio-text-to-text":
            yield from feature_extractors_for(model.config)
        elif any(takes(model.forward, name) for name in _IMAGES) and case.task != "text-generation":
            yield from image_processors_for(model.config)
        else:
            yield None
    except Exception as error:
        raise NotTried(NO_PROCESSOR, error) from error


@torch.no_grad()
def _tried(case: Case, model: Any, processor: Any) -> Candidate:
    try:
        enliven(model, call := _call(case, model, processor))
        call()
    except Exception as error:
        # To find further inputs is the exporter's job, so their absence is no fault of the folder.
        if not _ASKS_FOR_INPUTS.search(str(error)):
            return Candidate(model.eval(), processor, NotTried(EAGER_FAILS, error))
    return Candidate(model.eval(), processor)


def _call(case: Case, model: Any, processor: Any) -> Any:
    """A function that runs the model as its user would. It owes nothing to the exporter's examples."""
    ids = torch.tensor([[5, 9, 6, 7, 11, 8, 12, 10]])
    if isinstance(end := getattr(model.config, "eos_token_id", None), int):
        ids[0, -1] = end
    ids = ids[:, None].repeat(1, 2, 1) if case.task == "multiple-choice" else ids
    text = (
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if takes(model.forward, "input_ids")
        else {}
    )
    if model.config.is_encoder_decoder and takes(model.forward, "decoder_input_ids") and ids.ndim == 2:
        text["decoder_input_ids"] = ids
    media = {} if case.task == "audio-text-to-text" else _media(model, processor)

    def given(function: Any, tensors: dict[str, Any]) -> Any:
        return function(**{name: tensor for name, tensor in tensors.items() if takes(function, name)})

    def call() -> None:
        if not any(hasattr(model.config, f"{medium}_token_id") for medium in ("image", "audio")):
            given(model.forward, text | media)
            return
        given(model.forward, text)
        if case.task == "image-text-to-text" and hasattr(model, "get_image_features") and processor:
            given(model.get_image_features, media)

    return call


def _media(model: Any, processor: Any) -> dict[str, Any]:
    """An image or a sound, as the model takes it."""
    random, main = np.random.default_rng(0), model.main_input_name
    if main in SOUNDS and processor is not None:
        rate = processor.sampling_rate
        return dict(
            processor(random.normal(0, 0.1, rate).astype("f"), sampling_rate=rate, return_tensors="pt")
        )
    if main == "input_values":
        return {main: torch.randn(1, 16_000)}
    if processor is None:
        vision = vars(getattr(model.config, "vision_config", None) or model.config)
        size = vision.get("image_size") or 224
        area = (size, size) if isinstance(size, int) else size
        return {"pixel_values": torch.randn(1, vision.get("num_channels", 3), *area)}
    frames = vars(model.config).get("num_frames") if "Video" in type(model).__name__ else None
    return processed_image(processor, (224, 224), 2 if "Matching" in type(model).__name__ else frames or 1)


def processed_image(processor: Any, area: tuple[int, int], copies: int = 1) -> dict[str, Any]:
    """What the processor makes of an image of noise."""
    image = np.random.default_rng(1).integers(256, size=(*area, 3), dtype=np.uint8)
    further = {"trimaps": [image[..., 0]], "boxes": [[[0, 0, *area[::-1]]]]}
    settings: dict[str, Any] = {
        key: value for key, value in further.items() if takes(processor.preprocess, key)
    }
    settings |= {"apply_ocr": False} if hasattr(processor, "apply_ocr") else {}
    return dict(processor([image] * copies, return_tensors="pt", **settings))
