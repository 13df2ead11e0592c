"""Whether one output of the graph agrees with eager's."""

from collections.abc import Sequence

import torch

_SCALE_SAMPLE = 10_007  # a prime, so that the sample does not fall in step with an axis
_SCALE_OF_ZEROS = 1e-2
_NOISE_MARGIN = 8
_OUTLIER = 100


def largest_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest absolute difference between finite elements."""
    return float(_distance(actual, expected).max()) if expected.numel() else 0.0


def describe_difference(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: float, nudged: Sequence[torch.Tensor] = ()
) -> str | None:
    """Where two tensors of one dtype and shape differ by more than rounding explains, if anywhere.

    `nudged` holds eager's results for inputs a rounding error away. Where those move, the computation
    is ill-conditioned or at a tie, and the graph may be off by a like amount.
    """
    if not expected.numel():
        return None
    wrong = actual != expected
    if expected.is_floating_point():
        allowed = tolerance * (_widened(expected).abs() + _scale_of(expected))
        if nudged:
            noise = torch.stack([_distance(other, expected) for other in nudged]).amax(dim=0)
            allowed += _NOISE_MARGIN * noise.clamp(min=noise.median())
        close = expected.isfinite() & actual.isfinite() & (_distance(actual, expected) <= allowed)
        wrong &= ~close & ~(expected.isnan() & actual.isnan())
    else:
        for other in nudged:
            wrong &= other == expected
    if not wrong.any():
        return None

    severity = (actual.double() - expected.double()).abs().nan_to_num(nan=torch.inf).where(wrong, -1)
    index = tuple(int(i) for i in torch.unravel_index(severity.argmax(), expected.shape))
    place = f" at {list(index)}" if index else ""
    return (
        f"in {int(wrong.sum()):,} of {expected.numel():,} elements: "
        f"it has {_number(actual[index])}{place}, where PyTorch has {_number(expected[index])}"
    )


def _number(element: torch.Tensor) -> str:
    return f"{element.item():.7g}" if element.is_floating_point() else str(element.item())


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize <= 4 else tensor.double()


def _distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (_widened(first) - _widened(second)).abs().nan_to_num(nan=0, posinf=0)


def _scale_of(tensor: torch.Tensor) -> float:
    """The size of a typical element, leaving out zeros and a mask's huge fill value."""
    elements = _widened(tensor).flatten()
    if len(elements) > _SCALE_SAMPLE:
        elements = elements[torch.arange(_SCALE_SAMPLE) * len(elements) // _SCALE_SAMPLE]
    sizes = elements[elements.isfinite() & (elements != 0)].abs()
    if not len(sizes):
        return _SCALE_OF_ZEROS
    # However often a fill value occurs, it counts once towards this median.
    return float(sizes[sizes <= _OUTLIER * sizes.unique().median()].double().mean())
