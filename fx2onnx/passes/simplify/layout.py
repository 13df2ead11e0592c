"""Clean-up of transposes and reshapes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, Type, Value, inputs_of, origin_of, outputs_of
from fx2onnx.builder.builder import constant_shape
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import Size, is_static, product
from fx2onnx.passes.rewriter.driver import Rules, emit_like
from fx2onnx.passes.rewriter.matching import (
    ELEMENTWISE,
    first_input,
    integers,
    is_used_once,
    known_from_inputs,
    operand,
    produced_by,
    result_of,
)

rules = Rules()
# These rules hide the patterns that others match, so they come last.
final_rules = Rules()

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_MOST_INDICES = 256


def perm_of(transpose: ir.Node) -> list[int]:
    """A Transpose's permutation, which by default reverses the axes."""
    return list(attribute(transpose, "perm") or reversed(range(first_input(transpose).rank)))


@rules.rewrites("Transpose")
def merge_transposes(g: Builder, node: ir.Node) -> Value | None:
    """Two permutations in a row are one, or none."""
    x, perm = first_input(node), perm_of(node)
    if inner := produced_by(x, "Transpose"):
        return g.permute(first_input(inner), [perm_of(inner)[axis] for axis in perm])
    return x if perm == sorted(perm) else None


@rules.rewrites("Transpose")
def merge_transposes_around_elementwise(g: Builder, node: ir.Node) -> Value | None:
    """Merges two transposes that have an elementwise operator between them."""
    x = first_input(node)
    between = produced_by(x, *ELEMENTWISE)
    if between is None or not is_used_once(x):
        return None
    tensors = [value for value in inputs_of(between) if value.rank]
    inner = produced_by(tensors[0], "Transpose") if len(tensors) == 1 else None
    if inner is None or not is_used_once(tensors[0]):
        return None
    moved = g.permute(first_input(inner), [perm_of(inner)[axis] for axis in perm_of(node)])
    inputs = [moved if value.rank else value for value in inputs_of(between)]
    g.origin = origin_of(between)
    return emit_like(g, between, *inputs, outputs=result_of(node).typed)


@rules.rewrites("Transpose")
def reshape_if_only_units_move(g: Builder, node: ir.Node) -> Value | None:
    """Replaces a Transpose that moves only axes of size 1 by a Reshape."""
    x, dims = first_input(node), result_of(node).dims
    order = [axis for axis in perm_of(node) if x.dims[axis] != 1]
    if order != sorted(order) or constant_shape(x.dims, dims) is None or _may_misreport_sizes(x):
        return None
    return g.reshape(x, dims)


@rules.rewrites(*_RESHAPES)
def merge_reshapes(g: Builder, node: ir.Node) -> Value | None:
    """Replaces a run of reshapes by one, or by none."""
    x, dims = first_input(node), result_of(node).dims
    if _may_misreport_sizes(x):
        return None
    if x.dims == dims:
        return x
    inner = produced_by(x, *_RESHAPES)
    if inner is None or _may_misreport_sizes(origin := first_input(inner)):
        return None
    if origin.dims == dims:
        return origin
    if (axes := _added_units(origin.dims, dims)) is not None:
        return g.Unsqueeze(origin, axes, outputs=Type(x.dtype, dims))
    if (axes := _added_units(dims, origin.dims)) is not None:
        return g.Squeeze(origin, axes, outputs=Type(x.dtype, dims))
    if constant_shape(origin.dims, dims) is not None:
        return g.reshape(origin, dims)
    if node.op_type == "Reshape" and attribute(node, "allowzero"):  # its shape does not refer to its input
        return emit_like(g, node, origin, inputs_of(node)[1])
    return g.reshape(origin, dims) if is_used_once(x) and known_from_inputs(g, dims) else None


@rules.rewrites("Split")
def unbind_without_squeezes(g: Builder, node: ir.Node) -> list[Value] | None:
    """Attention permutes [..., 3, heads, size] and unbinds it. Splitting 3 * heads needs no Squeeze."""
    permuted, parts = first_input(node), outputs_of(node)
    transpose, axis = produced_by(permuted, "Transpose"), attribute(node, "axis", 0) % permuted.rank
    if transpose is None or not is_used_once(permuted):
        return None
    if not all(
        p.dims[axis] == 1 and is_used_once(p) and p.consumers()[0].op_type in _RESHAPES for p in parts
    ):
        return None
    x, perm = first_input(transpose), perm_of(transpose)
    unbound = perm.pop(axis)
    pair = x.dims[unbound : unbound + 2]
    if len(pair) < 2 or not is_static(*pair) or not (produced_by(x, "Reshape") and is_used_once(x)):
        return None
    dims = (*x.dims[:unbound], product(pair), *x.dims[unbound + 2 :])
    if constant_shape(x.dims, dims) is None:
        return None
    joined = g.permute(g.reshape(x, dims), [source - (source > unbound) for source in perm])
    types = [Type(x.dtype, (*part.dims[:axis], *part.dims[axis + 1 :])) for part in parts]
    pieces = g.Split(joined, [pair[1]] * len(parts), axis=perm.index(unbound + 1), outputs=types)
    return [g.unsqueeze(piece, axis) for piece in pieces]


@final_rules.rewrites("Reshape")
def repeat_by_gather(g: Builder, node: ir.Node) -> Value | None:
    """Repeating each item of an axis, as grouped attention does with three operators, is one Gather."""
    expanded = first_input(node)
    expand = produced_by(expanded, "Expand") if is_used_once(expanded) else None
    unsqueeze = produced_by(first_input(expand), "Unsqueeze") if expand else None
    axes = integers(operand(unsqueeze, 1)) if unsqueeze else None
    if unsqueeze is None or axes is None or len(axes) != 1 or result_of(unsqueeze).rank != expanded.rank:
        return None
    x, axis = first_input(unsqueeze), axes[0] % expanded.rank - 1
    # Gather copies a block at a time, which is slow along the last axis.
    if not 0 <= axis < x.rank - 1:
        return None
    before, size, after, repeats = x.dims[:axis], x.dims[axis], x.dims[axis + 1 :], expanded.dims[axis + 1]
    if not is_static(size, repeats) or size * repeats > _MOST_INDICES:
        return None
    if expanded.dims != (*before, size, repeats, *after) or result_of(node).dims != (
        *before,
        size * repeats,
        *after,
    ):
        return None
    return g.Gather(x, np.repeat(np.arange(int(size), dtype=np.int64), int(repeats)), axis=axis)


def _added_units(short: Sequence[Size], long: Sequence[Size]) -> list[int] | None:
    """Where `long` has axes of size 1 that `short` lacks, if that is their only difference."""
    axes: list[int] = []
    for axis, size in enumerate(long):
        matched = axis - len(axes)
        if matched == len(short) or short[matched] != size:
            if size != 1:
                return None
            axes.append(axis)
    return axes if len(long) - len(axes) == len(short) else None


def _may_misreport_sizes(x: Value) -> bool:
    """Whether `x` is a scan output with dynamic sizes, which ONNX Runtime gives as 0 after no iterations.

    The Reshape that follows restores them, so it must stay.
    """
    return produced_by(x, "Loop", "Scan") is not None and not is_static(*x.dims[1:])
