"""Decides whether eager has one right result for a call. Where it has none, a difference proves nothing."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fx2onnx.core.pytree import flattened
from fx2onnx.verification.compare.comparison import Tolerance, describe_difference, tensors_of
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.compare.reference import Rejection
from fx2onnx.verification.compare.trial import TestCall
from fx2onnx.verification.compare.variation import perturbed_leaves, perturbing_layers

_RUNS = 12
_ROUNDING_ERRORS = 16
_UNSTABLE_RANKINGS = re.compile("topk|(arg)?sort|kthvalue|(nan)?median|mode")
_MAY_DROP_NAN = re.compile("relu|pool|max|min|clamp|clip|hardtanh|sort|topk|median")


def is_undetermined(test_call: TestCall, tested: GraphUnderTest, wrong: Sequence[int]) -> bool:
    """Whether eager's result for the call depends on rounding, ties, overflow or random numbers.

    `wrong` are the positions of the outputs that differ, and none if the graph failed.
    """
    hazards = _Hazards()
    try:
        test_call.reference_model.run_eagerly(test_call.call, hazards)
        is_random = test_call.reference.drew_random_numbers and not wrong
        return hazards.found or is_random or _is_unstable(test_call, tested, wrong or list(tested.outputs))
    except Rejection:  # the call lies on the edge of what the model accepts
        return True


def _is_unstable(test_call: TestCall, tested: GraphUnderTest, positions: Sequence[int]) -> bool:
    """Whether rounding errors move one of these outputs beyond its tolerance, as they do at a threshold."""
    reference_model, generator = test_call.reference_model, torch.Generator().manual_seed(0)
    with perturbing_layers(reference_model.source.model, generator):
        for _ in range(_RUNS):
            near = reference_model.run_eagerly(
                perturbed_leaves(test_call.call, generator), _PerturbingScalars(generator)
            )
            for index in (index for index in positions if index < len(near.outputs)):
                tolerance = Tolerance(tested.error_budgets[tested.outputs[index]].tolerance)
                if describe_difference(near.outputs[index], test_call.reference.outputs[index], tolerance):
                    return True
    return False


class _Hazards(TorchFunctionMode):
    """Detects what runtimes may treat differently: overflow, NaN in a comparing kernel, ties in a sort."""

    def __init__(self) -> None:
        super().__init__()
        self.found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.found or torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name, operands = getattr(func, "__name__", ""), list(flattened((args, tuple(kwargs.values()))))
        were_finite = all(map(_is_finite, operands))
        self.found = bool(_MAY_DROP_NAN.search(name)) and any(map(_has_nan, operands))
        result = func(*args, **kwargs)
        if were_finite and "empty" not in name and not all(map(_is_finite, flattened(result))):
            self.found = True
        if _UNSTABLE_RANKINGS.fullmatch(name) and not kwargs.get("stable") and _is_dense(operands[0]):
            self.found |= _has_ties(operands[0], result)
        return result


class _PerturbingScalars(TorchFunctionMode):
    """Adds a rounding error to each computed one-element float, since conditions test those."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling() or not _is_dense(result) or result.numel() != 1:
            return result
        sources = [arg for arg in flattened(args) if isinstance(arg, torch.Tensor)]
        is_new = bool(sources) and result._base is None and all(result is not source for source in sources)
        if not is_new or not result.is_floating_point():
            return result
        error = (2 * torch.rand((), generator=self._generator).item() - 1) * _ROUNDING_ERRORS
        return result * (1 + error * torch.finfo(result.dtype).eps)


def _has_ties(x: torch.Tensor, ranking: Any) -> bool:
    """Whether one of the chosen values occurs twice. `argsort` returns no values, and chooses all."""
    if isinstance(ranking, torch.Tensor) and not ranking.ndim:  # a median, without its index
        return False
    chosen = x if isinstance(ranking, torch.Tensor) else ranking[0]
    x, chosen = tensors_of([x.double(), chosen.double()])
    return bool(torch.isin(x, chosen).sum() > len(chosen.unique()))


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _is_wide_float(value: Any) -> bool:
    return _is_dense(value) and value.is_floating_point() and value.itemsize > 1


def _is_finite(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return not _is_wide_float(value) or bool(value.isfinite().all())


def _has_nan(value: Any) -> bool:
    return _is_wide_float(value) and bool(value.isnan().any())
