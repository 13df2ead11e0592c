"""Turns the failure of an operator into a branch, where the model has a handler for it.

A listed operator fails under conditions on sizes that are stated here, or else whatever the sizes, which
running it once shows. Any other is refused.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from fx2onnx.capture.autograph.paths import exceptions
from fx2onnx.capture.autograph.paths.paths import TEST_FOR_IT, Paths
from fx2onnx.capture.environment.signals import as_in_eager
from fx2onnx.capture.tracer.tracer import Tracer, active_tracer
from fx2onnx.core.op_schemas import bind, writes
from fx2onnx.core.pytree import flattened, map_nested
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, Symbolic, expr_of, is_static

# Each condition under which an operator raises, with the exception's class.
Failures = Iterator[tuple[Any, type[Exception]]]
Arguments = dict[str, Any]


class _Unknown(Exception):
    """The conditions under which a call fails cannot be stated."""


def raise_as_eager_would(paths: Paths, op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> None:
    """Raises on the paths where eager does, if the model would catch that."""
    if not paths.handlers.would_catch_an_operator():
        return
    tracer, rule = paths.tracer, _RULES.get(op._opname.removesuffix("_")) if op.namespace == "aten" else None
    rule = rule or (_elementwise if torch.Tag.pointwise in op.tags else _unlisted)
    try:
        for condition, kind in list(rule(op, bind(op, args, kwargs))):
            paths.raise_if(expr_of(tracer.shape_env.unwrap(condition)), kind)
    except _Unknown:
        what = (
            f"The model catches the errors of {op._opname}, and the graph cannot tell when eager raises one."
        )
        tracer.abort(what, f"{TEST_FOR_IT} Or move the call out of the `try`.")
    _raise_if_always_failing(tracer, op, args, kwargs)


def _raise_if_always_failing(tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> None:
    """Runs the real kernel, which may reject a dtype, rank or option that the meta function accepts."""
    numbers: list[Symbolic] = []

    def plain(number: Any) -> Any:
        if not isinstance(number, Symbolic):
            return number
        numbers.append(number)
        known = tracer.shape_env.known(number.expr)
        return tracer.shape_env.guess(number.expr) if known is None else known

    def real(arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return plain(tracer.shape_env.unwrap(arg))
        typed = tracer.traced(arg).storage_view.type
        shape, strides = ([plain(n) for n in part] for part in (typed.shape, typed.strides))
        extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
        return torch.ones(extent, dtype=typed.dtype).as_strided(shape, strides)

    try:
        with _disable_current_modes(), torch.random.fork_rng(devices=[]):
            op(*map_nested(real, args), **{name: map_nested(real, arg) for name, arg in kwargs.items()})
    except Exception as error:
        if not numbers:
            raise as_in_eager(error) from None
        # The sizes that were tried may not be any that lead here.
        facts = [(c, holds) for c, holds in tracer.shape_env.facts.items() if isinstance(holds, bool)]
        if all(bool(tracer.shape_env.guess(c)) == holds for c, holds in facts):
            raise exceptions.simulated(type(error)) from None


def _unlisted(op: OpOverload, given: Arguments) -> Failures:
    raise _Unknown


def _whatever_the_sizes(op: OpOverload, given: Arguments) -> Failures:
    return iter(())


def _elementwise(op: OpOverload, given: Arguments) -> Failures:
    tensors = _tensors(given)
    is_division = op._opname.removesuffix("_") in ("remainder", "fmod", "floor_divide") or given.get(
        "rounding_mode"
    )
    if is_division and not any(x.is_floating_point() for x in tensors) and type(given["other"]) is not int:
        raise _Unknown
    for first, second in itertools.combinations(tensors, 2):
        is_target = writes(op) and first is tensors[0]
        for m, n in zip(reversed(first.shape), reversed(second.shape)):
            yield (m != n) & (n != 1) & (is_target or m != 1), RuntimeError


def _creation(op: OpOverload, given: Arguments) -> Failures:
    sizes = given.get("size") or [given[name] for name in ("n", "m", "end") if name in given]
    if "start" in given and any(type(arg) in SYMBOLIC_TYPES for arg in given.values()):
        raise _Unknown
    return ((size < 0, RuntimeError) for size in sizes if type(size) in SYMBOLIC_TYPES)


def _select(op: OpOverload, given: Arguments) -> Failures:
    if given["self"].ndim:
        active_tracer().shape_env.require_index(given["index"], given["self"].shape[given["dim"]])
    return iter(())


def _extreme(op: OpOverload, given: Arguments) -> Failures:
    x, dims = given["self"], given.get("dim")
    if "other" in given:
        yield from _elementwise(op, given)
    elif dims is None or dims == []:
        yield x.numel() == 0, IndexError if op._opname.startswith("arg") else RuntimeError
    elif x.ndim:
        yield from ((x.shape[dim] == 0, IndexError) for dim in flattened(dims))


def _reshape(op: OpOverload, given: Arguments) -> Failures:
    x, shape = given["self"], given.get("size", given.get("shape"))
    view = active_tracer().traced(x).storage_view
    is_dense = view.type.is_contiguous and view.storage.is_layout_known
    if shape is None or (op._opname == "view" and not is_dense):
        yield from _of_static_sizes(op, given) if view.storage.is_layout_known else _unlisted(op, given)
        return
    stated = [size for size in shape if type(size) is not int or size != -1]
    if any(
        active_tracer().shape_env.bounds(size.node.expr).lower < 0 for size in stated if type(size) is not int
    ):
        raise _Unknown
    count = math.prod(stated)
    is_inferred = len(stated) < len(shape)
    yield (
        (count == 0) | (x.numel() % torch.sym_max(count, 1) != 0) if is_inferred else x.numel() != count,
        RuntimeError,
    )


def _one_element(op: OpOverload, given: Arguments) -> Failures:
    yield given["self"].numel() != 1, RuntimeError


def _product(op: OpOverload, given: Arguments) -> Failures:
    a, b, *_ = _tensors(given)
    if a.ndim and b.ndim:
        yield a.shape[-1] != b.shape[-1 if op._opname == "linear" or b.ndim == 1 else -2], RuntimeError
    for m, n in zip(reversed(a.shape[:-2]), reversed(b.shape[:-2])):
        yield (m != n) & (op._opname == "bmm" or (m != 1) & (n != 1)), RuntimeError


def _concatenation(op: OpOverload, given: Arguments) -> Failures:
    first, *others = given["tensors"]
    if not first.ndim or any(other.ndim != first.ndim for other in others):
        yield from _of_static_sizes(op, given) if first.ndim else ()
        return
    free = given["dim"] % first.ndim if op._opname != "stack" else None
    for other in others:
        yield from (
            (m != n, RuntimeError) for a, (m, n) in enumerate(zip(first.shape, other.shape)) if a != free
        )


def _masking(op: OpOverload, given: Arguments) -> Failures:
    mask, *others = given["indices"]
    if others or mask.dtype != torch.bool:
        raise _Unknown
    return ((m != n, IndexError) for m, n in zip(mask.shape, given["self"].shape))


def _of_static_sizes(op: OpOverload, given: Arguments, batch_axes: int = 0) -> Failures:
    tracer = active_tracer()
    sizes = [size for x in _tensors(given) for size in tracer.traced(x).storage_view.type.shape][batch_axes:]
    if not is_static(*sizes, *map(tracer.shape_env.unwrap, flattened(tuple(given.values())))):
        raise _Unknown
    return iter(())


def _batched(op: OpOverload, given: Arguments) -> Failures:
    is_batched = (
        op._opname[-2:] not in ("1d", "2d", "3d") or _tensors(given)[0].ndim == int(op._opname[-2]) + 2
    )
    return _of_static_sizes(op, given, batch_axes=int(is_batched and not given.get("training")))


def _tensors(given: Arguments) -> list[Tensor]:
    return [arg for arg in flattened(tuple(given.values())) if isinstance(arg, Tensor)]


_NAMES: dict[Callable[[OpOverload, Arguments], Failures], str] = {
    _whatever_the_sizes: """
        alias all any argsort chunk clone contiguous count_nonzero cumprod cumsum detach diagonal dropout
        empty_like flatten flip full_like lift_fresh lift_fresh_copy log_softmax logsumexp mean mT nonzero
        numpy_T ones_like permute prod rand_like randn_like slice softmax sort std sum t to _to_copy
        transpose tril triu type_as unbind unsqueeze var zero zeros_like""",
    _elementwise: """
        __and_ __or_ __xor_ copy fill floor_divide gelu hardtanh leaky_relu masked_fill rsub softplus
        where""",
    _creation: """
        arange empty eye full new_empty new_full new_ones new_zeros ones rand randn scalar_tensor zeros""",
    _select: "select",
    _extreme: "amax amin argmax argmin max min",
    _reshape: "reshape view",
    _one_element: "is_nonzero item _local_scalar_dense",
    _product: "bmm linear matmul mm mv",
    _concatenation: "cat concat concatenate stack",
    _masking: "index",
    _of_static_sizes: """
        einsum expand expand_as linalg_vector_norm narrow pad repeat roll scaled_dot_product_attention split
        split_with_sizes squeeze topk unflatten unfold""",
    _batched: """
        adaptive_avg_pool2d avg_pool1d avg_pool2d batch_norm conv1d conv2d conv3d conv_transpose2d
        layer_norm max_pool1d max_pool2d upsample_bilinear2d upsample_nearest2d""",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
