"""Losses whose definitions in torch fail, or are slow, at dynamic sizes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fx2onnx.capture.function_mode import overrides
from fx2onnx.capture.tracer.registry import register_decomposition

aten = torch.ops.aten

NONE, MEAN, SUM = range(3)


def reduced(losses: Tensor, reduction: int) -> Tensor:
    """The losses under one of torch's reductions."""
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _by_class(scores: Tensor) -> tuple[int, list[int]]:
    """The axis of the classes, and the shape that lays a vector along it."""
    axis = min(1, scores.ndim - 1)
    return axis, [-1, *[1] * (scores.ndim - 1 - axis)]


@register_decomposition(aten.nll_loss, aten.nll_loss2d, aten.nll_loss_nd)
def nll_loss(
    log_probs: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: Any = -100,
    smoothing: float = 0.0,
) -> Tensor:
    dtype, (axis, along_classes) = log_probs.dtype, _by_class(log_probs)
    precise = torch.promote_types(dtype, torch.float32)  # a count of targets soon outgrows float16
    target = target.long() if log_probs.ndim > 1 else target.long().reshape(())
    counts = target != ignore_index
    classes = torch.where(counts, target, 0)
    losses = -log_probs.gather(axis, classes.unsqueeze(axis)).squeeze(axis).to(precise)
    shares = counts.to(precise)
    if weight is not None:
        shares = shares * weight.take(classes)
        losses = losses * shares
    if smoothing:
        weighted = log_probs if weight is None else log_probs * weight.view(along_classes)
        losses = losses * (1 - smoothing) - weighted.mean(axis, dtype=precise) * smoothing
    losses = torch.where(counts, losses, 0)
    return (losses.sum() / shares.sum() if reduction == MEAN else reduced(losses, reduction)).to(dtype)


@register_decomposition(aten.cross_entropy_loss)
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: Any = -100,
    smoothing: float = 0.0,
) -> Tensor:
    axis, along_classes = _by_class(logits)
    log_probs = logits.log_softmax(axis)
    if not target.is_floating_point():
        return nll_loss(log_probs, target, weight, reduction, ignore_index, smoothing)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / logits.shape[axis]
    terms = log_probs * target
    return reduced(-(terms if weight is None else terms * weight.view(along_classes)).sum(axis), reduction)


if hasattr(F, "linear_cross_entropy"):

    @overrides(F.linear_cross_entropy)
    def _linear_cross_entropy(tracer: Any, *args: Any, options: Any = None, **kwargs: Any) -> Any:
        """The options only save memory, by working through the batch in chunks."""
        return NotImplemented if options is None else F.linear_cross_entropy(*args, **kwargs)


@register_decomposition(aten.margin_ranking_loss)
def margin_ranking_loss(
    a: Tensor, b: Tensor, target: Tensor, margin: float = 0.0, reduction: int = MEAN
) -> Tensor:
    losses = -target * (a - b) + margin
    return reduced(losses.clamp(min=0), reduction)


@register_decomposition(aten.hinge_embedding_loss)
def hinge_embedding_loss(x: Tensor, target: Tensor, margin: float = 1.0, reduction: int = MEAN) -> Tensor:
    return reduced(
        torch.where(target != 1, (margin - x).clamp(min=0), 0) + torch.where(target != -1, x, 0), reduction
    )


@register_decomposition(aten.multilabel_margin_loss)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    """Each row of the target lists its classes, up to the first negative entry."""
    if not x.ndim:
        x, target = x.unsqueeze(0), target.reshape(1)
    is_listed = (target < 0).cumsum(-1) == 0
    classes = torch.where(is_listed, target, 0)
    is_other = torch.zeros_like(target).scatter_add(-1, classes, is_listed.long()) == 0
    margins = (1 - x.gather(-1, classes).unsqueeze(-1) + x.unsqueeze(-2)).clamp(min=0)
    losses = torch.where(is_listed.unsqueeze(-1) & is_other.unsqueeze(-2), margins, 0).sum((-2, -1))
    return reduced(losses / x.shape[-1], reduction)
