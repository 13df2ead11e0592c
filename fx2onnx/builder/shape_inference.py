"""The types of a node's outputs: ONNX's own inference, plus rules that keep symbolic sizes.

Which dtypes an operator accepts is not checked here. Dtype legalization deals with that.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from fx2onnx.builder.values import Value
from fx2onnx.core.dtypes import DType
from fx2onnx.core.onnx_schemas import Schema
from fx2onnx.core.symbolic import Size, Symbolic, ceil_div, certainly, is_static, maximum, product

# None stands for a size that only the run can tell.
Dims: TypeAlias = Sequence[Size | None]
_TypeKey: TypeAlias = tuple[DType, tuple[int | str | None, ...], bytes | None]

_MOST_ELEMENTS_READ = 16


def infer(
    schema: Schema, inputs: Sequence[Value | None], attributes: Mapping[str, Any], count: int
) -> list[tuple[DType, Dims]]:
    """The dtype and sizes of each of `count` outputs."""
    names: dict[Symbolic, str] = {}
    keys = tuple(None if value is None else _type_key(value, names) for value in inputs)
    frozen = tuple((name, _hashable(attribute)) for name, attribute in attributes.items())
    inferred = _infer_cached(schema, keys, frozen, count)
    rule = _RULES.get(schema.definition.name)
    if rule and (dims := rule(*inputs, **attributes)) is not None:
        return [(dtype, dims) for dtype, _ in inferred]
    if any(dims is None for _, dims in inferred):
        raise TypeError(
            f"the rank of {schema.definition.name}'s result is unknown: pass its type as `outputs`"
        )
    sizes: dict[Any, Symbolic] = {name: size for size, name in names.items()}
    return [(dtype, [d if isinstance(d, int) else sizes.get(d) for d in dims]) for dtype, dims in inferred]


def _type_key(value: Value, names: dict[Symbolic, str]) -> _TypeKey:
    """A cache key for the value's type. Symbols are numbered as they appear, so like nodes share one."""
    dims = tuple(d if isinstance(d, int) else names.setdefault(d, f"d{len(names)}") for d in value.dims)
    data = value.literal if value.const_value is not None and value.rank < 2 else None
    readable = data is not None and data.size <= _MOST_ELEMENTS_READ
    return value.dtype, dims, data.tobytes() if data is not None and readable else None


def _hashable(attribute: Any) -> Any:
    if isinstance(attribute, ir.Tensor):
        return attribute.dtype, attribute.tobytes()
    return tuple(attribute) if isinstance(attribute, list) else attribute


@functools.lru_cache(maxsize=8192)
def _infer_cached(
    schema: Schema, inputs: tuple[_TypeKey | None, ...], attributes: tuple[tuple[str, Any], ...], count: int
) -> list[tuple[DType, Any]]:
    op_type = schema.definition.name
    bound: dict[str, DType] = {}
    types, data = {}, {}
    for index, key in enumerate(inputs):
        if key is None:
            continue
        dtype, dims, content = key
        variable, name = schema.input_variable(index), f"in{index}"
        if bound.setdefault(variable, dtype) != dtype:
            raise TypeError(f"{op_type} got both {bound[variable]} and {dtype}")
        allowed = schema.allowed[variable]
        compute_dtype = dtype if dtype in allowed else min(allowed)
        if compute_dtype != dtype and DType.FLOAT not in allowed and not dtype.is_integer():
            raise TypeError(f"input {index} of {op_type} cannot be {dtype}")
        types[name] = onnx.helper.make_tensor_type_proto(compute_dtype, dims)
        if content is not None and compute_dtype == dtype:
            data[name] = onnx.TensorProto(data_type=dtype, dims=dims, raw_data=content)  # type: ignore[arg-type]

    names = [f"out{index}" for index in range(count)]
    node = onnx.helper.make_node(
        op_type, ["" if o is None else f"in{i}" for i, o in enumerate(inputs)], names
    )
    node.attribute.extend(_attribute_proto(schema, name, value) for name, value in attributes)
    opsets = [onnx.helper.make_opsetid("", schema.definition.since_version)]
    found = onnx.shape_inference.infer_node_outputs(
        schema.definition, node, types, data, opset_imports=opsets
    )

    results = []
    for index, name in enumerate(names):
        tensor = found.get(name, onnx.TypeProto()).tensor_type
        sizes = [d.dim_value if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim]
        dtype = bound.get(schema.output_variable(index)) or DType(tensor.elem_type)
        results.append((dtype, sizes if tensor.HasField("shape") else None))
    return results


def _attribute_proto(schema: Schema, name: str, value: Any) -> onnx.AttributeProto:
    kind = schema.attribute_types[name]
    if kind == ir.AttributeType.TENSOR:
        value = ir.Tensor(np.frombuffer(value[1], value[0].numpy()))
    return ir.serde.serialize_attribute(ir.convenience.convert_attribute(name, value, kind))


def broadcast_dims(*shapes: Sequence[Size]) -> Dims:
    """The sizes that the shapes broadcast to. None where different dynamic sizes meet."""
    result: list[Size | None] = []
    for sizes in sizes_by_axis(*shapes):
        static = [size for size in sizes if isinstance(size, int)]
        result.append(static[0] if static else sizes.pop() if len(sizes) == 1 else None)
    return result


def sizes_by_axis(*shapes: Sequence[Size]) -> list[set[Size]]:
    """For each axis of a broadcast, the sizes other than 1 that meet there, or else {1}."""
    axes = range(-max(map(len, shapes)), 0)
    return [{shape[axis] for shape in shapes if len(shape) >= -axis} - {1} or {1} for axis in axes]


def _unknown(shape: Value) -> Dims:
    return [None] * int(shape.dims[0])


def _reshape(x: Value, shape: Value, allowzero: int = 0) -> Dims:
    if shape.content is None:
        return _unknown(shape)
    dims = [x.dims[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape.content)]
    others = product(size for size in dims if size != -1)
    return [size if size != -1 else None if others == 0 else product(x.dims) // others for size in dims]


def _expand(x: Value, shape: Value) -> Dims:
    if shape.content is None:
        return [None] * max(x.rank, int(shape.dims[0]))
    return broadcast_dims(x.dims, shape.content)


def _concat(*parts: Value, axis: int) -> Dims:
    dims = [next(filter(is_static, sizes), sizes[0]) for sizes in zip(*(part.dims for part in parts))]
    dims[axis] = sum(part.dims[axis] for part in parts)
    return dims


def _range(start: Value, limit: Value, delta: Value) -> Dims | None:
    if not (start.content and limit.content and delta.content and certainly(delta.content[0] > 0)):
        return None
    return [maximum(ceil_div(limit.content[0] - start.content[0], delta.content[0]), 0)]


def _tile(x: Value, repeats: Value) -> Dims:
    return _unknown(repeats) if repeats.content is None else [a * b for a, b in zip(x.dims, repeats.content)]


def _pad(x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, mode: str = "") -> Dims:
    padded = range(x.rank) if axes is None else axes.content
    if pads.content is None or padded is None:
        return [None] * x.rank
    dims = list(x.dims)
    for axis, before, after in zip(padded, pads.content, pads.content[len(padded) :]):
        dims[axis] += before + after
    return dims


def _slice(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Any:
    bounds = [value for value in (starts, ends, axes, steps) if value is not None]
    if all(value.literal is not None for value in bounds):
        return None
    cut = range(x.rank) if axes is None or axes.content is None else [axis % x.rank for axis in axes.content]
    return [None if axis in cut else size for axis, size in enumerate(x.dims)]


def _top_k(x: Value, k: Value, axis: int = -1, **_: int) -> Dims:
    count = k.content[0] if k.content else None
    return [count if index == axis % x.rank else size for index, size in enumerate(x.dims)]


# A rule gets the node's inputs and attributes. It returns None to use ONNX's inference.
_RULES: dict[str, Callable[..., Dims | None]] = {
    "Concat": _concat,
    "ConstantOfShape": lambda shape, **_: _unknown(shape) if shape.content is None else shape.content,
    "Expand": _expand,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Tile": _tile,
    "TopK": _top_k,
}
