"""Puts the samples that files hold in place of their paths, for calibration."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fx2onnx.integrations.transformers.loading.pretrained import Pretrained
from fx2onnx.serialization.samples import Kind, SampleFiles, spread


@dataclass(frozen=True)
class WithFilesRead:
    """The samples, read anew each time that they are iterated over."""

    pretrained: Pretrained
    samples: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return _read(self.pretrained, self.samples)


def _read(pretrained: Pretrained, samples: Iterable[Any]) -> Iterator[Any]:
    """The samples. A string is a path unless the model reads text."""
    main = pretrained.model.main_input_name
    kinds: tuple[Kind, ...] = ("images",) if main == "pixel_values" else ("audio",)
    if main == "input_ids":
        kinds = ("images", "text") if hasattr(pretrained.model.config, "vision_config") else ("text",)
    for sample in samples:
        if isinstance(sample, os.PathLike) or (isinstance(sample, str) and "text" not in kinds):
            sample = SampleFiles(Path(sample))
        if not isinstance(sample, SampleFiles):
            yield sample
            continue
        for content in sample.read(
            *kinds, sampling_rate=getattr(pretrained.processor, "sampling_rate", None)
        ):
            yield from _rows({main: content} if isinstance(content, Tensor) else content)


def _rows(content: Any) -> Iterable[Any]:
    """Each sample of a file of tensors, which may hold a list of calls or one large batch."""
    if isinstance(content, list):
        return spread(content)
    if not isinstance(content, Mapping):
        return [content]
    batches = {name: x for name, x in content.items() if isinstance(x, Tensor) and x.ndim > 1}
    if len(counts := {len(x) for x in batches.values()}) != 1:
        return [content]
    return ({name: x[row, None] for name, x in batches.items()} for row in spread(range(*counts)))
