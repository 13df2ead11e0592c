"""PyTorch's structured control flow, and the wrappers that exported programs contain."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.flex_attention import math_attention
from torch.utils import _pytree as pytree

from fx2onnx.capture.control_flow.join import JOINABLE
from fx2onnx.capture.control_flow.lists import JoinError
from fx2onnx.capture.control_flow.replay import replay
from fx2onnx.capture.control_flow.structured import Iteration, cond, loop
from fx2onnx.capture.environment.patches import patched
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.equality import same_value

Function = Callable[..., Any]


def trace_higher_order(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tracer = active_tracer()
    if op.name() not in _BY_NAME:
        tracer.abort(
            f"The higher-order operator {op.name()} cannot be exported.", "Write it with plain operators."
        )
    functions = [replay(arg) if isinstance(arg, fx.GraphModule) else arg for arg in args]
    try:
        return _BY_NAME[op.name()](*functions, **kwargs)
    except JoinError as mismatch:
        tracer.abort(
            f"A result of {op.name()} is {mismatch}.", "Give it one structure, dtype and rank throughout."
        )


def _cond(test: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    outlines = []

    def arm(function: Function) -> list[Any]:
        leaves, spec = _flattened(function(*operands))
        outlines.append((spec, [... if isinstance(leaf, JOINABLE) else leaf for leaf in leaves]))
        if outlines[0][0] != spec or not all(map(same_value, outlines[0][1], outlines[-1][1])):
            raise JoinError("structured differently in the two branches")
        return [leaf for leaf in leaves if isinstance(leaf, JOINABLE)]

    merged = iter(cond(test, lambda: arm(if_true), lambda: arm(if_false)))
    spec, outline = outlines[0]
    return pytree.tree_unflatten([next(merged) if leaf is ... else leaf for leaf in outline], spec)


def _while_loop(
    test: Function, body: Function, carries: Sequence[Any], extras: Sequence[Any], **_: str
) -> Any:
    shapes = []

    def turn(index: Any, *carried: Any) -> Iteration:
        leaves, spec = _flattened(body(*carried, *extras))
        shapes.append(spec)
        return Iteration(leaves, keep_going=_only(test(*leaves, *extras)))

    finals, _stacks = loop(None, carries, turn, starts=_only(test(*carries, *extras)))
    return pytree.tree_unflatten(finals, shapes[-1])


def _scan(
    body: Function, carries: Sequence[Tensor], xs: Sequence[Tensor], additional_inputs: Any, **_: str
) -> Any:
    outlines = []

    def turn(index: Any, *carried: Tensor) -> Iteration:
        leaves, spec = _flattened(body(*carried, *(x[index] for x in xs), *additional_inputs))
        rows = leaves[len(carried) :]
        outlines.append((spec, rows))
        return Iteration(leaves[: len(carried)], [row for row in rows if row is not None])

    finals, stacks = loop(xs[0].shape[0], carries, turn)
    spec, rows = outlines[-1]
    return pytree.tree_unflatten([*finals, *(row if row is None else stacks.pop(0) for row in rows)], spec)


def _associative_scan(combine: Function, xs: Sequence[Tensor], additional_inputs: Any = ()) -> Any:
    """The first row has nothing to be combined with, and there is no neutral element to start from."""
    specs = []

    def turn(index: Any, *totals: Tensor) -> Iteration:
        rows = [x[index] for x in xs]
        combined, spec = _flattened(combine(*totals, *rows, *additional_inputs))
        specs.append(spec)
        is_first = torch.scalar_tensor(index, dtype=torch.int64) == 0
        results = [torch.where(is_first, row, total) for row, total in zip(rows, combined)]
        return Iteration(results, results)

    _, stacks = loop(xs[0].shape[0], [x.new_zeros(x.shape[1:]) for x in xs], turn)
    return pytree.tree_unflatten(stacks, specs[-1])


@contextmanager
def generic_scans_as_loops() -> Iterator[None]:
    """With `combine_mode="generic"`, torch halves the rows recursively, and so would fix their number."""
    module = importlib.import_module("torch._higher_order_ops.associative_scan")
    halving = module.generic_associative_scan

    def scan(combine_batches: Function, xs: Sequence[Tensor], **options: Any) -> Any:
        def combine(*rows: Tensor) -> list[Tensor]:
            return [batch[0] for batch in pytree.tree_leaves(combine_batches(*(row[None] for row in rows)))]

        is_static = isinstance(xs[0].shape[0], int)
        return halving(combine_batches, xs, **options) if is_static else _associative_scan(combine, xs)

    with patched(module, "generic_associative_scan", scan):
        yield


def _flattened(result: Any) -> tuple[list[Any], pytree.TreeSpec]:
    return pytree.tree_flatten(result, is_leaf=lambda value: isinstance(value, JOINABLE))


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
