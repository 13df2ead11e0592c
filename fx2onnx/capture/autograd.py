"""Overrides of autograd's entry points. Torch's engine does the differentiating, and its calls are traced.

A trace runs below autograd, and restarts above it once the model asks for anything that needs a history.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fx2onnx.capture.environment.signals import NeedsAutograd
from fx2onnx.capture.function_mode import overrides, with_overrides_inside
from fx2onnx.capture.tracer.gradients import history_of
from fx2onnx.capture.tracer.tensors import Traced
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.errors import Problem, WarningKind


@overrides(torch._make_dual, Tensor.register_hook, Tensor.retain_grad)
def _needs_autograd(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    if not tracer.has_autograd:
        raise NeedsAutograd
    return NotImplemented


@overrides(Tensor.requires_grad.__get__, Tensor.grad_fn.__get__, Tensor.is_leaf.__get__)  # type: ignore[attr-defined, union-attr]
def _history(tracer: Tracer, x: Tensor) -> Any:
    """Restarts with autograd on if the model reads a tensor's history after enabling gradients."""
    if isinstance(x, Traced) and tracer.has_run_with_grad and not x.requires_grad:
        _needs_autograd(tracer)
        tracer.gradient_cuts.require_none_after_traced_leaves()
    return NotImplemented


@overrides(torch.autograd.grad)
def _grad(tracer: Tracer, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    _needs_autograd(tracer)
    tracer.gradient_cuts.require_none_after(pytree.tree_leaves(inputs))
    return NotImplemented


@overrides(Tensor.backward)
def _tensor_backward(tracer: Tracer, x: Tensor, gradient: Any = None, **options: Any) -> None:
    _backward(tracer, (x,), gradient, **options)


@overrides(torch.autograd.backward)
def _backward(
    tracer: Tracer, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **options: Any
) -> None:
    """As `backward`, by way of `autograd.grad`, which runs the same hooks but stores nothing in leaves."""
    _needs_autograd(tracer)
    if not (wanted := pytree.tree_leaves(inputs or ()) if not torch.is_tensor(inputs) else [inputs]):
        tracer.gradient_cuts.require_none()  # a hook may wait for a gradient anywhere
        wanted = _leaves_behind(tensors)
    tracer.gradient_cuts.require_none_after(wanted)
    if any(getattr(x, "_post_accumulate_grad_hooks", None) for x in wanted):
        tracer.abort(
            "The model calls backward(), and a tensor has a hook that runs after its gradient is stored.",
            "Remove that hook, or use torch.autograd.grad.",
        )
    arguments, options = (tensors, wanted, grad_tensors), options | {"allow_unused": True}
    # Hooks are the model's own code, and need the overrides.
    gradients = with_overrides_inside(torch.autograd.grad, tracer, *arguments, **options)
    if gradients is NotImplemented:
        gradients = torch.autograd.grad(*arguments, **options)
    with torch.set_grad_enabled(bool(options.get("create_graph"))):
        for x, gradient in {id(x): (x, gradient) for x, gradient in zip(wanted, gradients)}.values():
            if gradient is not None and not x.retains_grad:  # the engine has stored a retained one
                _accumulate(tracer, x, gradient)


def _leaves_behind(outputs: Any) -> list[Tensor]:
    """The leaves that the outputs were computed from. An output with no history counts as one."""
    seen: dict[int, Any] = {}
    sources = (source for x in outputs for source in history_of(x.grad_fn or x, seen))
    return [source for source in sources if isinstance(source, Tensor)]


def _accumulate(tracer: Tracer, x: Tensor, gradient: Tensor) -> None:
    stored = tracer.stored_gradients
    if _is_from_outside(tracer, x) or id(x) in stored.unknown:
        if id(x) in stored.used:
            _refuse_across_control_flow(tracer)
        stored.unknown[id(x)] = x
        return
    if not isinstance(x, Traced) and id(x) not in stored.used:
        stored.accumulating.add(id(x))
    old = stored.values[id(x)][1] if id(x) in stored.values else x.grad
    if old is None:
        stored.values[id(x)] = x, gradient.clone()
    else:
        stored.values[id(x)] = x, old + gradient if torch.is_grad_enabled() else old.add_(gradient)


@overrides(Tensor.grad.__get__)  # type: ignore[union-attr]
def _get_gradient(tracer: Tracer, x: Tensor) -> Any:
    stored = tracer.stored_gradients
    if id(x) in stored.unknown:
        _refuse_across_control_flow(tracer)
    if id(x) in stored.accumulating:
        what = "forward reads a gradient that backward() adds to in every call."
        what += " The graph always starts from today's gradient."
        remedy = "Call zero_grad() before backward(), or use torch.autograd.grad."
        stored.warnings.append(Problem(what, tracer.locator.here(), remedy, WarningKind.STATE))
        stored.accumulating.clear()
    stored.used[id(x)] = x
    return stored.values[id(x)][1] if id(x) in stored.values else NotImplemented


@overrides(Tensor.grad.__set__)  # type: ignore[union-attr]
def _set_gradient(tracer: Tracer, x: Tensor, gradient: Tensor | None) -> Any:
    stored = tracer.stored_gradients
    if _is_from_outside(tracer, x):
        _refuse_across_control_flow(tracer)
    stored.used[id(x)] = x
    stored.accumulating.discard(id(x))
    stored.unknown.pop(id(x), None)
    if x.retains_grad:
        return NotImplemented
    stored.values[id(x)] = x, gradient
    return None


def _is_from_outside(tracer: Tracer, x: Tensor) -> bool:
    """Whether the tensor is older than the model's present branch or loop."""
    depth = x.storage_view.storage.depth if isinstance(x, Traced) else 0
    return max(depth, tracer.stored_gradients.depth) < len(tracer.scopes)


def _refuse_across_control_flow(tracer: Tracer) -> None:
    tracer.abort(
        "A tensor's .grad is changed in a branch or loop that depends on the inputs, and is used.",
        "Use torch.autograd.grad there, which returns the gradient.",
    )
