"""What the operators on images share: batch and channel axes first, then the spatial ones."""

from collections.abc import Sequence

from fx2onnx.builder import Builder, Value
from fx2onnx.core.symbolic import Number, Size


def batched(g: Builder, x: Value, spatial_rank: int) -> Value:
    """The tensor with both a batch and a channel axis, of which PyTorch lets the first be left out."""
    return g.unsqueeze(x, *range(spatial_rank + 2 - x.rank))


def unbatched(g: Builder, y: Value, like: Value) -> Value:
    """`y` without the leading axes that `like` lacks."""
    return g.squeeze(y, *range(y.rank - like.rank))


def along(g: Builder, values: Value, axis: int, rank: int) -> Value:
    """Values shaped to broadcast against a tensor of this rank, with their own axes starting at `axis`."""
    return g.unsqueeze(values, *range(values.rank, rank - axis % rank))


def pad_spatially(g: Builder, x: Value, pads: Sequence[Size], fill: Number | None = None) -> Value:
    """Pads, or crops, the last axes. `pads` has all the amounts before, then all those after."""
    count = len(pads) // 2
    others = [0] * (x.rank - count)
    return g.Pad(x, [*others, *pads[:count], *others, *pads[count:]], fill)
