"""Expansions of activations, pooling and normalization."""

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, outputs_of
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.driver import emit_like
from fx2onnx.passes.rewriter.matching import first_input, operand, result_of


@expands("HardSwish", since=14)
def gate_by_hard_sigmoid(g: Builder, node: ir.Node) -> Value:
    """`x * hardsigmoid(x)`."""
    x = first_input(node)
    return x * g.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@expands("Celu", since=12)
def scale_elu(g: Builder, node: ir.Node) -> Value:
    """`alpha * elu(x / alpha)`."""
    x, alpha = first_input(node), attribute(node, "alpha", 1.0)
    return g.Elu(x / alpha) * alpha


def _is_on_inner_axis(node: ir.Node) -> bool:
    return attribute(node, "axis", -1) not in (-1, first_input(node).rank - 1)


@expands("Hardmax", "LogSoftmax", "Softmax", feature="axis", since=13, when=_is_on_inner_axis)
def softmax_on_last_axis(g: Builder, node: ir.Node) -> Value:
    """Moves the axis to the end and back, since the operator used to work on all axes from it on."""
    axis = attribute(node, "axis")
    return g.movedim(g.op(node.op_type, g.movedim(first_input(node), axis, -1), axis=-1), -1, axis)


def _pools_one_axis(node: ir.Node) -> bool:
    return first_input(node).rank == 3 and len(node.outputs) == 1


@expands("AveragePool", "MaxPool", feature="one_axis", when=_pools_one_axis)
def pool_as_image(g: Builder, node: ir.Node) -> Value:
    """Pools an image of one row."""
    x, (batch, channels, length) = g.unsqueeze(first_input(node), 2), result_of(node).dims
    per_axis = node.attributes.keys() & {"dilations", "kernel_shape", "strides"}
    changes = {name: [1, *attribute(node, name)] for name in sorted(per_axis)}
    if pads := attribute(node, "pads"):
        changes["pads"] = [0, pads[0], 0, pads[1]]
    return g.squeeze(emit_like(g, node, x, outputs=Type(x.dtype, (batch, channels, 1, length)), **changes), 2)


def _has_varying_channels(node: ir.Node) -> bool:
    return not is_static(first_input(node).dims[1])


@expands("AveragePool", "MaxPool", feature="varying_channels", when=_has_varying_channels)
def pool_channels_as_a_batch(g: Builder, node: ir.Node) -> Value | None:
    """Pools each channel as an image of its own."""
    if len(node.outputs) > 1:
        return None
    x, (batch, channels, *area) = first_input(node), result_of(node).dims
    images = g.reshape(x, [batch * channels, 1, *x.dims[2:]])
    pooled = emit_like(g, node, images, outputs=Type(x.dtype, (batch * channels, 1, *area)))
    return g.reshape(pooled, result_of(node).dims)


@expands("DepthToSpace", feature="varying_channels", when=_has_varying_channels)
def shuffle_by_transposing(g: Builder, node: ir.Node) -> Value | None:
    """Splits the channels into blocks, and moves those behind the rows and the columns."""
    x, side = first_input(node), attribute(node, "blocksize")
    if attribute(node, "mode") != "CRD":
        return None
    blocks = g.reshape(x, [*result_of(node).dims[:2], side, side, *x.dims[2:]])
    return g.reshape(g.Transpose(blocks, perm=[0, 1, 4, 2, 5, 3]), result_of(node).dims)


def _has_computed_parameters(node: ir.Node) -> bool:
    return len(node.outputs) == 1 and any(x.const_value is None for x in inputs_of(node)[1:])


@expands("BatchNormalization", feature="computed_parameters", when=_has_computed_parameters)
def normalize_by_arithmetic(g: Builder, node: ir.Node) -> Value:
    """Centres, scales and shifts each channel, in float32 or wider."""
    x, *parameters = inputs_of(node)
    dtype = DType.DOUBLE if x.dtype == DType.DOUBLE else DType.FLOAT
    weight, bias, mean, variance = (g.unsqueeze(g.cast(p, dtype), *range(1, x.rank - 1)) for p in parameters)
    scale = weight / g.Sqrt(variance + attribute(node, "epsilon", 1e-5))
    return g.cast((g.cast(x, dtype) - mean) * scale + bias, x.dtype)


@expands("LayerNormalization", feature="statistics", when=lambda node: len(node.outputs) > 1)
@expands("LayerNormalization", since=17)
def normalize_by_moments(g: Builder, node: ir.Node) -> list[Value]:
    """The norm in float32 or wider, in the sequence of operators that runtimes recognise and fuse."""
    x, weight = inputs_of(node)[:2]
    first, dtype = (
        attribute(node, "axis", -1) % x.rank,
        DType.DOUBLE if x.dtype == DType.DOUBLE else DType.FLOAT,
    )
    reduced = Type(dtype, (*x.dims[:first], *[1] * (x.rank - first)))

    def mean_of(values: Value) -> Value:
        return g.ReduceMean(values, list(range(first - x.rank, 0)), outputs=reduced)

    x = g.cast(x, dtype)
    mean = mean_of(x)
    centred = x - mean
    deviation = g.Sqrt(mean_of(g.Pow(centred, g.constant(2, dtype))) + attribute(node, "epsilon", 1e-5))
    y = centred / deviation * g.cast(weight, dtype)
    if (bias := operand(node, 2)) is not None:
        y = y + g.cast(bias, dtype)
    return [g.cast(new, old.dtype) for new, old in zip((y, mean, g.Reciprocal(deviation)), outputs_of(node))]
