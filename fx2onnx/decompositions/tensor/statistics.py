"""Covariances, whose definitions in torch read the data."""

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition

aten = torch.ops.aten


def _covariances(x: Tensor, correction: int, fweights: Tensor | None, aweights: Tensor | None) -> Tensor:
    x = (x if x.ndim == 2 else x.reshape(1, x.numel())) * 1.0
    x = x if aweights is None else x.to(torch.promote_types(x.dtype, aweights.dtype))
    real = x.dtype.to_real()
    weights = torch.ones(x.shape[1], dtype=real)
    for given in (fweights, aweights):
        weights = weights if given is None else weights * given.to(real)
    total = weights.sum()
    deviations = x - (x * weights).sum(1, keepdim=True) / total
    spent = correction if aweights is None else correction * (weights * aweights.to(real)).sum() / total
    return deviations @ (deviations * weights).mH / (total - spent).clamp(min=0)


@register_decomposition(aten.cov)
def cov(
    x: Tensor, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    return _covariances(x, correction, fweights, aweights).squeeze()


@register_decomposition(aten.corrcoef)
def corrcoef(x: Tensor) -> Tensor:
    covariances = _covariances(x, 1, None, None)
    deviations = covariances.diagonal().real.sqrt()
    ratios = covariances / deviations[:, None] / deviations
    if ratios.is_complex():
        return torch.view_as_complex(torch.view_as_real(ratios).clamp(-1, 1)).squeeze()
    return ratios.clamp(-1, 1).squeeze()
