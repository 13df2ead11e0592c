"""Whether two values agree."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

_SCALE_SAMPLE = 10_007  # a prime, so that the sample does not fall in step with an axis
_SCALE_OF_ZEROS = 1e-2
_NOISE_MARGIN = 8
_OUTLIER = 100
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * abs(expected)`, and by what noise explains."""

    rtol: float
    atol: float | None = None  # by default, `rtol` times the size of a typical element
    most_noise: float = math.inf  # relative, and absolute for elements under 1

    def atol_for(self, expected: torch.Tensor) -> float:
        return self.rtol * _scale_of(expected) if self.atol is None else self.atol


def tensors_of(value: Any) -> list[torch.Tensor]:
    """A number, a tensor or a sequence of them, in the graph's form."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_of(item)]
    tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    tensor = tensor.detach().cpu().resolve_conj()
    return [torch.view_as_real(tensor) if tensor.is_complex() else tensor]


def largest_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest absolute difference between finite elements."""
    return max((float(_distance(*pair).max()) for pair in _blocks(actual, expected)), default=0.0)


def describe_difference(
    actual: Any, expected: Any, tolerance: Tolerance, nudged: Sequence[Any] = ()
) -> str | None:
    """How two values differ by more than rounding explains, if they do.

    `nudged` holds what `expected` becomes after a rounding error. Where that moves it, the computation
    is ill-conditioned or at a tie, and `actual` may be off by a like amount.
    """
    actuals, expecteds = tensors_of(actual), tensors_of(expected)
    if fault := describe_form(actuals, expecteds):
        return fault
    for position, (got, wanted) in enumerate(zip(actuals, expecteds)):
        nearby = [t for near in nudged for t in tensors_of(near)[position:][:1] if t.shape == wanted.shape]
        if fault := _describe_elements(got, wanted, tolerance, nearby):
            return fault
    return None


def describe_form(
    actuals: Sequence[torch.Tensor], expecteds: Sequence[torch.Tensor], *, sizes_matter: bool = True
) -> str | None:
    if len(actuals) != len(expecteds):
        return f"is {len(actuals)} tensor(s), where PyTorch gives {len(expecteds)}"
    for actual, expected in zip(actuals, expecteds):
        if actual.dtype != expected.dtype:
            return f"is {actual.dtype}, where PyTorch gives {expected.dtype}"
        if actual.ndim != expected.ndim or (sizes_matter and actual.shape != expected.shape):
            return f"has the shape {list(actual.shape)}, where PyTorch gives {list(expected.shape)}"
    return None


def _describe_elements(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, nudged: Sequence[torch.Tensor]
) -> str | None:
    atol = tolerance.atol_for(expected) if expected.is_floating_point() else 0.0
    blocks = [_wrong(a, e, tolerance, atol, near) for a, e, *near in _blocks(actual, expected, *nudged)]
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


def _wrong(
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    atol: float,
    nudged: list[torch.Tensor],
) -> torch.Tensor:
    if not expected.is_floating_point():
        return torch.stack([actual != expected, *(other == expected for other in nudged)]).all(dim=0)
    actual, expected = _widened(actual), _widened(expected)
    allowed = atol + tolerance.rtol * expected.abs()
    if nudged:
        noise = torch.stack([_distance(other, expected) for other in nudged]).amax(dim=0)
        most = tolerance.most_noise * expected.abs().clamp(min=1)
        allowed += (_NOISE_MARGIN * noise.clamp(min=noise.median())).minimum(most)
    close = expected.isfinite() & actual.isfinite() & ((actual - expected).abs() <= allowed)
    return ~(close | (actual == expected) | (expected.isnan() & actual.isnan()))


def _blocks(*tensors: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """Comparing makes several copies, which for a language model's logits would take gigabytes."""
    return list(zip(*(tensor.flatten().split(_BLOCK) for tensor in tensors))) if tensors[0].numel() else []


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
