"""Decides whether two values agree, and describes how they differ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fx2onnx.core.tensors import as_real

_SCALE_SAMPLE = 10_007  # a prime, so that the sample does not fall in step with an axis
_SCALE_OF_ZEROS = 1e-2
_NOISE_MARGIN = 8
_OUTLIER = 100
_BLOCK = 1 << 20
_SHARE_OF_A_COLUMN = 0.01  # of its largest element, by which a small column may be off
_FINEST_SHARE = 5e-3  # of the whole tensor's tolerance: a few units in the last place of a typical element
_FEW_COLUMNS, _FEW_ROWS = 100, 4  # of many short columns, some just happen to be small


@dataclass(frozen=True)
class Tolerance:
    """The error allowed in an element: `atol + rtol * abs(expected)`, plus what noise explains."""

    rtol: float
    atol: float | None = None  # by default, `rtol` times the size of a typical element
    most_noise: float = math.inf  # relative, and absolute for elements under 1
    scales_by_column: bool = False  # whether `atol` shrinks where a whole slice is small
    least_atol: float = 0.0

    def atol_for(self, expected: torch.Tensor) -> float:
        """The absolute tolerance for a tensor."""
        return self.rtol * _scale_of(expected) if self.atol is None else self.atol


def tensors_of(value: Any) -> list[torch.Tensor]:
    """The tensors of a number, tensor or sequence, as the graph has them: real, and on the CPU."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_of(item)]
    tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return [as_real(tensor.detach().cpu())]


def largest_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest absolute difference between finite elements."""
    return max((float(_distance(*pair).max()) for pair in _blocks(actual, expected)), default=0.0)


def describe_difference(
    actual: Any, expected: Any, tolerance: Tolerance, perturbed: Sequence[Any] = ()
) -> str | None:
    """How two values differ by more than rounding explains, or None if they agree.

    `perturbed` holds what `expected` becomes after a rounding error. Where that moves an element, the
    computation is ill-conditioned or at a tie, and `actual` may be off by a like amount.
    """
    actuals, expecteds = tensors_of(actual), tensors_of(expected)
    if fault := describe_form(actuals, expecteds):
        return fault
    for position, (got, wanted) in enumerate(zip(actuals, expecteds)):
        nearby = [t for near in perturbed for t in tensors_of(near)[position:][:1] if t.shape == wanted.shape]
        if fault := _describe_elements(got, wanted, tolerance, nearby):
            return fault
    return None


def describe_form(
    actuals: Sequence[torch.Tensor], expecteds: Sequence[torch.Tensor], *, sizes_matter: bool = True
) -> str | None:
    """How two lists of tensors differ in length, dtype or shape, or None if they do not."""
    if len(actuals) != len(expecteds):
        return f"is {len(actuals)} tensor(s), where PyTorch gives {len(expecteds)}"
    for actual, expected in zip(actuals, expecteds):
        if actual.dtype != expected.dtype:
            return f"is {actual.dtype}, where PyTorch gives {expected.dtype}"
        if actual.ndim != expected.ndim or (sizes_matter and actual.shape != expected.shape):
            return f"has the shape {list(actual.shape)}, where PyTorch gives {list(expected.shape)}"
    return None


def _describe_elements(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, perturbed: Sequence[torch.Tensor]
) -> str | None:
    if expected.numel() > _BLOCK and expected.itemsize > 1 and torch.equal(actual, expected):
        return None  # such as a large table that the model hands on unchanged
    atol = tolerance.atol_for(expected) if expected.is_floating_point() else 0.0
    bounds = torch.tensor(atol, dtype=torch.float64).expand(expected.shape)
    if tolerance.scales_by_column and atol and expected.numel():
        bounds = _atol_by_column(expected, atol).expand(expected.shape)
    parts = _blocks(actual, expected, bounds, *perturbed)
    blocks = [_wrong(a, e, tolerance, bound, near) for a, e, bound, *near in parts]
    if not any(block.any() for block in blocks):
        return None
    wrong = torch.cat(blocks).view(expected.shape)
    severity = (actual[wrong].double() - expected[wrong].double()).abs().nan_to_num(nan=torch.inf)
    index = tuple(wrong.nonzero()[severity.argmax()].tolist())
    place = f" at {list(index)}" if index else ""
    return (
        f"differs in {len(severity):,} of {expected.numel():,} elements: "
        f"it has {_number(actual[index])}{place}, where PyTorch has {_number(expected[index])}"
    )


def _atol_by_column(expected: torch.Tensor, atol: float) -> torch.Tensor:
    """Bounds that broadcast to `expected`, and are lower along a slice whose elements are all small.

    One tensor may hold scores beside pixel boxes. A slice of exact zeros has no scale of its own.
    """
    least = atol * (_FINEST_SHARE if expected.itemsize >= 4 else 1 / 4)
    bounds = torch.tensor(atol, dtype=torch.float64)
    for axis, length in enumerate(expected.shape):
        if length > 1 and (length <= _FEW_COLUMNS or expected.numel() >= _FEW_ROWS * length):
            columns = (expected if expected.itemsize > 1 else expected.float()).unsqueeze(-1)
            others = [other for other in range(columns.ndim) if other != axis]
            largest = columns.amax(others, True).maximum(-columns.amin(others, True)).squeeze(-1).double()
            own = (largest * _SHARE_OF_A_COLUMN).clamp(least, atol).where(largest > 0, atol)
            if (own < atol).any():
                bounds = bounds.minimum(own)
    return bounds


def _wrong(
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    atol: torch.Tensor,
    perturbed: list[torch.Tensor],
) -> torch.Tensor:
    """A mask of the elements that are beyond the tolerance."""
    if not expected.is_floating_point():
        return torch.stack([actual != expected, *(other == expected for other in perturbed)]).all(dim=0)
    actual, expected = _widened(actual), _widened(expected)
    allowed = atol.clamp(min=tolerance.least_atol).to(expected.dtype) + tolerance.rtol * expected.abs()
    if perturbed:
        noise = torch.stack([_distance(other, expected) for other in perturbed]).amax(dim=0)
        most = tolerance.most_noise * expected.abs().clamp(min=1)
        allowed += (_NOISE_MARGIN * noise.clamp(min=noise.median())).minimum(most)
    close = expected.isfinite() & actual.isfinite() & ((actual - expected).abs() <= allowed)
    return ~(close | (actual == expected) | (expected.isnan() & actual.isnan()))


def _blocks(*tensors: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """The tensors, flattened and split alike. Comparing whole logits at once would copy gigabytes."""
    return list(zip(*(tensor.reshape(-1).split(_BLOCK) for tensor in tensors))) if tensors[0].numel() else []


def _number(element: torch.Tensor) -> str:
    return f"{element.item():.7g}" if element.is_floating_point() else str(element.item())


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize <= 4 else tensor.double()


def _distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (_widened(first) - _widened(second)).abs().nan_to_num(nan=0, posinf=0)


def _scale_of(tensor: torch.Tensor) -> float:
    """The size of a typical element, leaving out zeros and a mask's huge fill value."""
    elements = tensor.flatten()
    if len(elements) > _SCALE_SAMPLE:
        elements = elements[torch.arange(_SCALE_SAMPLE) * len(elements) // _SCALE_SAMPLE]
    elements = _widened(elements)
    sizes = elements[elements.isfinite() & (elements != 0)].abs()
    if not len(sizes):
        return _SCALE_OF_ZEROS
    # However often a fill value occurs, it counts once towards this median.
    return float(sizes[sizes <= _OUTLIER * sizes.unique().median()].double().mean())
