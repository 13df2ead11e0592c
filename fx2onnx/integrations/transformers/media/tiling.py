"""The choice of a grid of tiles for an image, as in LLaVA-NeXT, in a form that needs no branches."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from transformers.image_processing_utils import select_best_resolution

from fx2onnx.capture.environment.patches import patched


@contextmanager
def choosing_tiles_without_branches(model: nn.Module) -> Iterator[None]:
    """Within a trace, has the model's files use `best_resolution`. Eager runs keep transformers' own.

    That one starts a search from None, so each resolution on offer doubles the paths to trace.
    """
    name, files = select_best_resolution.__name__, {type(part).__module__ for part in model.modules()}
    with ExitStack() as stack:
        for file in map(sys.modules.get, files if torch.compiler.is_exporting() else ()):
            if file and getattr(file, name, None) is select_best_resolution:
                stack.enter_context(patched(file, name, best_resolution))
                # The trace also takes the branch that complains of tiles which do not fit.
                stack.enter_context(patched(logging.getLogger(file.__name__), "disabled", True))
        yield


def best_resolution(original_size: Sequence[int], possible_resolutions: Sequence[Sequence[int]]) -> list[int]:
    """The height and width that keep most of an image's pixels. Of several, the first of the smallest."""
    offered, sides = torch.tensor(possible_resolutions), torch.tensor(original_size).double()
    scale = (offered.double() / sides).amin(1, keepdim=True)
    heights, widths = (sides * scale).floor().unbind(1)
    kept = torch.minimum(heights * widths, sides[0] * sides[1])
    areas = offered.prod(1)
    best = torch.where(kept == kept.max(), areas, areas.max() + 1).argmin(keepdim=True)
    return offered[best][0].tolist()
