"""Turns each in-place operator into its functional variant and a write, which every alias then sees."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx2onnx.capture.environment.signals import Abort
from fx2onnx.capture.tracer.aliasing import shared_when
from fx2onnx.capture.tracer.tensors import AliasLink, MaybeClobbered, Storage, Traced, View, ViewOp
from fx2onnx.capture.tracer.tracer import Tracer, unknown_layout
from fx2onnx.core.op_schemas import arguments_of, bind, overloads_of
from fx2onnx.core.pytree import flattened
from fx2onnx.core.symbolic import from_expr, is_static
from fx2onnx.core.types import TensorType

aten = torch.ops.aten


def apply_in_place(tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces an operator that writes. Returns NotImplemented if it has no functional variant."""
    variant = functional_variant(op)
    if variant is None:
        return NotImplemented
    given = bind(op, args, kwargs)
    written = [argument for argument in arguments_of(op) if argument.is_written]
    targets = [given[argument.name] for argument in written]
    kept = {argument.name for argument in arguments_of(variant)}
    options = {name: value for name, value in kwargs.items() if name in kept}
    if "dtype" in kept and given.get("dtype") is None and written[0].is_out:
        options["dtype"] = targets[0].dtype

    if tracer.has_autograd and any(_is_outer(tracer, x) for x in flattened(targets) if x is not None):
        tracer.cut_gradients(args)  # autograd takes the write for one that every path makes

    with tracer.reentered():
        # The variant may lack a default that the operator has.
        results = variant(*(given[a.name] for a in arguments_of(op) if not a.is_keyword), **options)
        if torch.Tag.inplace_view in op.tags:
            return rebind(tracer, targets[0], results)
        results = list(results) if len(variant._schema.returns) > 1 else [results]
        # A variant returns the operator's own results, if it has any, before the updated arguments.
        returned, updates = results[: -len(targets)], results[-len(targets) :]
        for argument, target, update in zip(written, targets, updates):
            for tensor, value in zip(flattened(target), flattened(update)):
                if argument.is_out and _is_resized(tracer, tensor, value):
                    old = tracer.traced(tensor).storage_view
                    rebind(tracer, tensor, value.to(tensor.dtype, copy=True))
                    if 0 not in old.type.shape:  # eager may have reused that storage
                        _overwrite(tracer, old.storage, MaybeClobbered(tracer.locator.here()))
                elif tensor is not None:
                    write(tracer, tensor, value)
    returned = returned or targets[: len(op._schema.returns)]
    return returned[0] if len(returned) == 1 else tuple(returned) or None


def _is_resized(tracer: Tracer, out: Tensor, value: Tensor) -> bool:
    """Whether an `out` argument certainly has another shape than the result, which eager then gives it."""
    old, new = (tracer.traced(x).storage_view.type.shape for x in (out, value))
    differs = any(m != n and is_static(m, n) for m, n in zip(old, new))
    return old == (0,) or len(old) != len(new) or differs


def write(tracer: Tracer, target: Tensor, value: Tensor) -> None:
    """Makes `value` the target's content. The tracer must be the current dispatch mode."""
    view = tracer.traced(target).storage_view
    if not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(
            f"result type {value.dtype} can't be cast to the desired output type {target.dtype}"
        )
    value = value.to(target.dtype)
    if tracer.traced(value).storage_view.type.shape != view.type.shape:
        value = value.expand(target.shape)

    written = _write_through_links(tracer, view, value, None)
    for storage in _maybe_clobbered(written):
        _overwrite(tracer, storage, MaybeClobbered(tracer.locator.here()))


def _write_through_links(
    tracer: Tracer, view: View, value: Tensor, came_by: AliasLink | None
) -> dict[Storage, list[AliasLink]]:
    """Writes to a view, and under its condition to the other end of each link. The links form a tree.

    Returns each storage that was written, with those of its links that could not be followed.
    """
    _store(tracer, view, value)
    storage = view.storage
    written: dict[Storage, list[AliasLink]] = {storage: []}
    storage.links = [link for link in storage.links if link.copy() is not None]
    for link in list(storage.links):
        if link is came_by or (copy := link.copy()) is None:
            continue
        condition = shared_when(link)
        if condition is sympy.false:
            continue
        is_readable = all(isinstance(end.node, fx.Node) for end in (copy, link.source.storage))
        if condition is None or not is_readable or not tracer.is_in_scope(link.graph):
            written[storage].append(link)
            continue
        whole = View(tracer.present(copy), copy)
        whole.type = link.type
        ends = (whole, link.source) if storage is copy else (link.source, whole)
        new, old = (Traced(tracer, end) for end in ends)
        is_shared = aten.scalar_tensor(tracer.shape_env.wrap(from_expr(condition)), dtype=torch.bool)
        content = torch.where(is_shared, new.reshape(old.shape), old)
        written |= _write_through_links(tracer, old.storage_view, content, link)
    return written


def _maybe_clobbered(written: dict[Storage, list[AliasLink]]) -> list[Storage]:
    """The storages that a write may or may not have reached."""
    origin = next(iter(written))
    found: dict[Storage, None] = {}
    waiting = [(other, False) for storage in written for other in storage.may_alias]
    waiting += [(link.other_end(storage), True) for storage, links in written.items() for link in links]  # type: ignore[misc]
    seen = set()
    while waiting:
        storage, is_by_link = step = waiting.pop()
        if storage is None or storage is origin or step in seen or (is_by_link and storage in written):
            continue
        seen.add(step)
        found[storage] = None
        links = (link for link in storage.links if shared_when(link) is not sympy.false)
        waiting += [(link.other_end(storage), True) for link in links]  # type: ignore[misc]
        if is_by_link:  # otherwise, those that share with both are in the list already
            waiting += [(other, False) for other in storage.may_alias]
    return list(found)


def _overwrite(tracer: Tracer, storage: Storage, node: fx.Node | MaybeClobbered) -> None:
    # A copy that the other branch made is not there on this path, and that branch's results may hold it.
    if all(tracer.is_in_scope(link.graph) for link in storage.links if link.copy() is storage):
        tracer.numpy.before_write(storage, node)
        tracer.overwrite(storage, node)


def _is_outer(tracer: Tracer, x: Tensor) -> bool:
    """Whether the tensor's storage comes from outside the present branch or loop."""
    return tracer.traced(x).storage_view.storage.depth < len(tracer.scopes)


def _store(tracer: Tracer, view: View, value: Tensor) -> None:
    """Scatters a view's new content into its storage."""
    refreshed = []
    while view.parent is not None and view.step is not None:
        refreshed.append((view, tracer.argument(value)))
        scatter = _SCATTERS.get(view.step.op, _scatter_by_position)
        value = scatter(Traced(tracer, view.parent), value, view.step)
        view = view.parent
    storage = view.storage
    _overwrite(tracer, storage, tracer.argument(value))
    for ancestor, node in refreshed:
        ancestor.node, ancestor.seen = node, storage.node


def rebind(tracer: Tracer, target: Tensor, source: Tensor) -> Tensor:
    """Makes the target another name for `source`, as `target.data = source` does."""
    if _is_outer(tracer, target) or not isinstance(target, Traced):
        tracer.abort(
            "A weight, or a tensor from outside a branch or loop, has its shape or storage changed in place.",
            "Assign the result to a variable instead, as in `x = x.unsqueeze(0)`.",
        )
    view = tracer.traced(source).storage_view
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        target.data = Traced(tracer, view)
    target.storage_view = view
    return target


def as_strided(
    tracer: Tracer, x: Tensor, size: Sequence[Any], stride: Sequence[Any], offset: Any = None
) -> Tensor:
    """Traces `as_strided` as a view of x's flattened storage, in which the strides count."""
    base, _ = _derivation(tracer, x)
    if (storage := base.storage_view.storage) in tracer.guessed_strides:
        tracer.guessed_strides[storage] = None  # strides made from the tensor's own suit any layout
    elif not storage.is_layout_known:
        raise Abort(unknown_layout("as_strided", tracer.locator.here()))
    typed, guess = base.storage_view.type, tracer.shape_env.guess
    distances = [n if isinstance(n, int) else guess(n.expr) for n in typed.strides]
    order = sorted(range(len(distances)), key=lambda axis: -distances[axis])
    shape, strides = (tuple(part[axis] for axis in order) for part in (typed.shape, typed.strides))
    if not TensorType(typed.dtype, shape, strides).is_contiguous or typed.dtype != x.dtype:
        tracer.abort(
            "as_strided reads memory whose layout has gaps.", "Call `.contiguous()` on the tensor first."
        )
    with tracer.reentered():
        flat = base.permute(order).view(-1)
    offset = storage_offset(tracer, x) if offset is None else offset
    return tracer.record(aten.as_strided.default, (flat, size, stride, offset), {})


def storage_offset(tracer: Tracer, x: Tensor) -> Any:
    """The tensor's storage offset, found by replaying its view ops on the elements' positions.

    Types leave the offset out, so that all rows of a tensor share one type.
    """
    base, steps = _derivation(tracer, x)
    if all(step.op in _KEEP_THE_START for step in steps):
        return 0
    with tracer.reentered():
        positions = torch.arange(base.numel()).as_strided(base.shape, base.stride(), 0)
        return functools.reduce(_take_view, steps, positions).reshape(-1)[0].item()


def _derivation(tracer: Tracer, x: Tensor) -> tuple[Traced, list[ViewOp]]:
    """The tensor that owns x's storage, and the views that lead from it to x."""
    steps: list[ViewOp] = []
    view = tracer.traced(x).storage_view
    while view.parent is not None and view.step is not None:
        # A `view` whose strides could not be worked out was given dense ones, which count from itself.
        if view.step.op in _VIEWS and view.type.is_contiguous and not view.parent.type.is_contiguous:
            break
        steps.insert(0, view.step)
        view = view.parent
    return Traced(tracer, view), steps


@functools.cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    """The overload that returns what `op` writes, such as `add` for `add_`, or None."""

    def schema_key(candidate: OpOverload) -> list[tuple[str, bool]]:
        shown = (a for a in arguments_of(candidate) if not a.is_out and a.name not in _FACTORY_OPTIONS)
        return [(a.type, a.is_keyword) for a in shown]

    name = op._opname
    plain = f"__{name[3:]}" if name.startswith("__i") and name.endswith("__") else name.removesuffix("_")
    namespace = getattr(torch.ops, op.namespace)
    packets = [getattr(namespace, n) for n in (f"{plain}_functional", plain) if hasattr(namespace, n)]
    return next((other for other in overloads_of(*packets) if schema_key(other) == schema_key(op)), None)


_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")


# How a view's new content goes back into its parent: (parent, content, step) -> the parent's new content.


def _take_view(parent: Tensor, step: ViewOp) -> Tensor:
    view = step.op(parent, *step.args, **step.kwargs)
    return view if step.piece is None else view[step.piece]


def _scatter_by_position(parent: Tensor, content: Tensor, step: ViewOp) -> Tensor:
    """Scatters through any view, by taking the same view of the elements' positions."""
    positions = _take_view(torch.arange(parent.numel()).view(parent.shape), step)
    return parent.reshape(-1).scatter(0, positions.reshape(-1), content.reshape(-1)).view(parent.shape)


def _scatter_narrow(parent: Tensor, content: Tensor, step: ViewOp) -> Tensor:
    dim, start, length = step.args
    start = start if statically_known_true(start >= 0) else start % torch.sym_max(parent.shape[dim], 1)
    return aten.slice_scatter(parent, content, dim, start, start + length)


def _scatter_piece(parent: Tensor, content: Tensor, step: ViewOp) -> Tensor:
    dim = bind(step.op, (parent, *step.args), step.kwargs)["dim"]
    if step.op is aten.unbind.int:
        return aten.select_scatter(parent, content, dim, step.piece)
    start = sum(piece.shape[dim] for piece in step.op(parent, *step.args, **step.kwargs)[: step.piece])
    return aten.slice_scatter(parent, content, dim, start, start + content.shape[dim])


def _unpermute(parent: Tensor, content: Tensor, step: ViewOp) -> Tensor:
    order = [axis % parent.ndim for axis in step.args[0]]
    return content.permute([order.index(axis) for axis in range(parent.ndim)])


_RESHAPES = [
    *overloads_of(aten.alias, aten.detach, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze),
    *overloads_of(
        aten.view.default, aten._unsafe_view, aten.reshape, aten.view_as, aten.reshape_as, aten.ravel
    ),
]
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.view_as.default)
_OWN_INVERSES = list(overloads_of(aten.t, aten.transpose, aten._conj, aten._neg_view))
_SPLITS = list(
    overloads_of(aten.split, aten.split_with_sizes, aten.chunk, aten.tensor_split.sections, aten.unbind.int)
)
_KEEP_THE_START = {*_RESHAPES, *_OWN_INVERSES, aten.permute.default, aten.expand.default}
_SCATTERS: dict[OpOverload, Callable[[Tensor, Tensor, ViewOp], Tensor]] = {
    **dict.fromkeys(_RESHAPES, lambda parent, content, step: content.reshape(parent.shape)),
    **dict.fromkeys(_OWN_INVERSES, lambda parent, content, step: _take_view(content, step)),
    **dict.fromkeys(_SPLITS, _scatter_piece),
    aten.permute.default: _unpermute,
    aten.diagonal.default: lambda parent, content, step: aten.diagonal_scatter(parent, content, *step.args),
    aten.narrow.default: _scatter_narrow,
    aten.slice.Tensor: lambda parent, content, step: aten.slice_scatter(parent, content, *step.args),
    aten.select.int: lambda parent, content, step: aten.select_scatter(parent, content, *step.args),
    aten.view.dtype: lambda parent, content, step: content.contiguous().view(parent.dtype),
    aten.view_as_real.default: lambda parent, content, step: torch.view_as_complex(content.contiguous()),
    aten.view_as_complex.default: lambda parent, content, step: torch.view_as_real(content),
}
