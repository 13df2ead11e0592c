"""The choice of a grid of tiles for an image, as in LLaVA-NeXT, in a form that needs no branches."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from transformers.image_processing_utils import select_best_resolution

from fx2onnx.integrations.transformers.state.branchless import Replacement, replacing


def choosing_tiles_without_branches(model: nn.Module) -> AbstractContextManager[None]:
    """Within a trace, has the model's files use `best_resolution`. Eager runs keep transformers' own.

    That one starts a search from None, so each resolution on offer doubles the paths to trace.
    """
    if not torch.compiler.is_exporting():
        return nullcontext()
    files = filter(None, map(sys.modules.get, {type(part).__module__ for part in model.modules()}))
    name = select_best_resolution.__name__
    users = [file for file in files if getattr(file, name, None) is select_best_resolution]
    return replacing([Replacement(file, name, best_resolution) for file in users])


def best_resolution(original_size: Sequence[int], possible_resolutions: Sequence[Sequence[int]]) -> list[int]:
    """The height and width that keep most of an image's pixels. Of several, the first of the smallest."""
    offered, sides = torch.tensor(possible_resolutions), torch.tensor(original_size).double()
    scale = (offered.double() / sides).amin(1, keepdim=True)
    heights, widths = (sides * scale).floor().unbind(1)
    kept = torch.minimum(heights * widths, sides[0] * sides[1])
    areas = offered.prod(1)
    best = torch.where(kept == kept.max(), areas, areas.max() + 1).argmin(keepdim=True)
    return offered[best][0].tolist()
