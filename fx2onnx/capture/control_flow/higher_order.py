"""PyTorch's structured control flow, and the wrappers that exported programs contain."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.flex_attention import math_attention
from torch.utils import _pytree as pytree

from fx2onnx.capture.control_flow.join import flatten_joinable
from fx2onnx.capture.control_flow.lists import JoinError
from fx2onnx.capture.control_flow.replay import replay
from fx2onnx.capture.control_flow.structured import Iteration, loop, tree_cond
from fx2onnx.capture.environment.patches import patched
from fx2onnx.capture.tracer.tracer import active_tracer

Function = Callable[..., Any]


def trace_higher_order(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces a call of a higher-order operator, such as `torch.cond` or `scan`."""
    tracer = active_tracer()
    if op.name() not in _BY_NAME:
        tracer.abort(
            f"The higher-order operator {op.name()} cannot be exported.", "Write it with plain operators."
        )
    functions = [replay(arg) if isinstance(arg, fx.GraphModule) else arg for arg in args]
    try:
        return _BY_NAME[op.name()](*functions, **kwargs)
    except JoinError as error:
        tracer.abort(
            f"A result of {op.name()} is {error}.", "Give it one structure, dtype and rank throughout."
        )


def _cond(test: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    return tree_cond(test, lambda: if_true(*operands), lambda: if_false(*operands))


def _while_loop(
    test: Function, body: Function, carries: Sequence[Any], extras: Sequence[Any], **_: str
) -> Any:
    specs = []

    def iteration(index: Any, *carried: Any) -> Iteration:
        leaves, spec = flatten_joinable(body(*carried, *extras))
        specs.append(spec)
        return Iteration(leaves, keep_going=_only(test(*leaves, *extras)))

    finals, _scan_outputs = loop(None, carries, iteration, starts=_only(test(*carries, *extras)))
    return pytree.tree_unflatten(finals, specs[-1])


def _scan(
    body: Function, carries: Sequence[Tensor], xs: Sequence[Tensor], additional_inputs: Any, **_: str
) -> Any:
    structures = []

    def iteration(index: Any, *carried: Tensor) -> Iteration:
        leaves, spec = flatten_joinable(body(*carried, *(x[index] for x in xs), *additional_inputs))
        slices = leaves[len(carried) :]
        structures.append((spec, slices))
        return Iteration(leaves[: len(carried)], [item for item in slices if item is not None])

    finals, scan_outputs = loop(xs[0].shape[0], carries, iteration)
    spec, slices = structures[-1]
    return pytree.tree_unflatten(
        [*finals, *(item if item is None else scan_outputs.pop(0) for item in slices)], spec
    )


def _associative_scan(combine: Function, xs: Sequence[Tensor], additional_inputs: Any = ()) -> Any:
    """Scans sequentially. There is no neutral element, so the first slice is passed on uncombined."""
    specs = []

    def iteration(index: Any, *totals: Tensor) -> Iteration:
        slices = [x[index] for x in xs]
        combined, spec = flatten_joinable(combine(*totals, *slices, *additional_inputs))
        specs.append(spec)
        is_first = torch.scalar_tensor(index, dtype=torch.int64) == 0
        results = [torch.where(is_first, item, total) for item, total in zip(slices, combined)]
        return Iteration(results, results)

    _, scan_outputs = loop(xs[0].shape[0], [x.new_zeros(x.shape[1:]) for x in xs], iteration)
    return pytree.tree_unflatten(scan_outputs, specs[-1])


@contextmanager
def generic_scans_as_loops() -> Iterator[None]:
    """Within this, a scan with `combine_mode="generic"` over a dynamic length becomes a loop.

    Torch halves the input recursively, which would specialize its length.
    """
    module = importlib.import_module("torch._higher_order_ops.associative_scan")
    halving = module.generic_associative_scan

    def scan(combine_batches: Function, xs: Sequence[Tensor], **options: Any) -> Any:
        def combine(*slices: Tensor) -> list[Tensor]:
            return [
                batch[0] for batch in pytree.tree_leaves(combine_batches(*(item[None] for item in slices)))
            ]

        is_static = isinstance(xs[0].shape[0], int)
        return halving(combine_batches, xs, **options) if is_static else _associative_scan(combine, xs)

    with patched(module, "generic_associative_scan", scan):
        yield


def _only(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) else result


def _with_autocast(device: str, dtype: Any, enabled: bool, cached: bool, body: Function, *args: Any) -> Any:
    with torch.autocast(device, dtype, enabled, cached):
        return body(*args)


_BY_NAME: dict[str, Function] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda body, xs, extras, **_: _scan(body, [], xs, extras),
    "associative_scan": _associative_scan,
    "flex_attention": math_attention,
    "wrap_with_autocast": _with_autocast,
    "wrap_with_set_grad_enabled": lambda enabled, body, *args, **kwargs: body(*args, **kwargs),
    "wrap": lambda body, *args, **kwargs: body(*args, **kwargs),
    "tag_activation_checkpoint": lambda body, *args, **options: body(*args),
    "wrap_activation_checkpoint": lambda body, *args, **options: body(*args),
    "hints_wrapper": lambda body, args, kwargs, hints: body(*args, **kwargs),
    "invoke_subgraph": lambda body, identifier, *args: body(*args),
}
