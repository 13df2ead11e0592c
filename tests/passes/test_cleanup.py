"""Each case is a graph, its inputs, and the operators that must be left."""

import pytest

from fx2onnx.builder import DType, Type
from tests.passes.graphs import SIZES, B, N, bools, f32, i64, ops, optimized, weight

F16, F32, F64, I8, I64 = DType.FLOAT16, DType.FLOAT, DType.DOUBLE, DType.INT8, DType.INT64


def casts(*dtypes):
    def body(g, x):
        for dtype in dtypes:
            x = g.Cast(x, to=dtype)
        return g.Abs(x)

    return body


def padded_conv(pads, fill=None, **attributes):
    return lambda g, x: g.Conv(g.Pad(x, pads, fill, **attributes), weight(g, "w", 2, 2, 3), pads=[1, 0])


def unbound(order):
    def body(g, x):
        permuted = g.permute(g.reshape(x, [B, N, 3, 2, 2]), order)
        count = permuted.dims[0]
        return [g.squeeze(part, 0) for part in g.Split(permuted, [1] * count, outputs=count)]

    return body


def repeated(axis, dims):
    return lambda g, x: g.reshape(g.expand(g.unsqueeze(x, axis), dims), [B, 6, N])


def halves(g, x, middle):
    return g.concat([-g.slice(x, -1, middle), g.slice(x, -1, 0, 2)], -1)


ELEMENTWISE = {
    "exact round trip": (casts(F64, F32), [f32(N)], "Abs"),
    "rounding round trip": (casts(F16, F32), [f32(N)], "Cast Cast Abs"),
    "truncating round trip": (casts(I64, F32), [f32(N)], "Cast Cast Abs"),
    "bool through int": (casts(I64, F32), [bools(N)], "Cast Abs"),
    "int through float": (casts(F32, I64), [i64(N)], "Cast Cast Abs"),
    "narrowed through float": (casts(F32, I8), [Type(DType.INT16, (N,))], "Cast Cast Abs"),
    "identity": (lambda g, x: g.Identity(g.Exp(g.Identity(x))), [f32(N)], "Exp"),
    "input as output": (lambda g, x: x * 1.0, [f32(N)], "Identity"),
    "neutral floats": (lambda g, x: g.Exp(g.Pow(1.0 * x / 1.0 - 0.0, 1.0) + -0.0), [f32(N)], "Exp"),
    "neutral integers": (lambda g, x: g.Abs(0 + x - 0), [i64(N)], "Abs"),
    "not neutral": (lambda g, x: 1.0 / ((x + 0.0 + 1e-8) * 1.000001), [f32(N)], "Add Add Mul Div"),
    "times zero": (lambda g, x: x * 0.0, [f32(N)], "Mul"),
    "neutral but larger": (lambda g, x: x * g.full([2, 1], 1, F32), [f32(N)], "Expand"),
    "double negation": (lambda g, x, y: ~~x & y, [bools(N), bools(N)], "And"),
    "not less, integers": (lambda g, x: ~(x < 1), [i64(N)], "GreaterOrEqual"),
    "not less, floats": (lambda g, x: ~(g.Log(x) < 1.0), [f32(N)], "Log Less Not"),
    "and true": (lambda g, x: ~(g.full([B, N], True, DType.BOOL) & x), [bools(B, N)], "Not"),
    "or true": (lambda g, x: x | True, [bools(N)], "Shape Expand"),
    "where true": (lambda g, x: g.Where(True, g.Exp(x), g.Sin(x)), [f32(N)], "Exp"),
    "where not": (lambda g, c, x: g.Where(~c, x, 2.0), [bools(N), f32(N)], "Where"),
    "needless expand": (lambda g, x, y: x + g.expand(y, [B, N]), [f32(B, N), f32(N)], "Add"),
    "needed expand": (lambda g, x: g.Exp(g.expand(x, [4, N])), [f32(N)], "Exp Expand"),
}
LAYOUT = {
    "transposes cancel": (lambda g, x: g.Exp(g.transpose(g.transpose(x))), [f32(B, N)], "Exp"),
    "transposes merge": (lambda g, x: g.transpose(g.permute(x, [1, 0, 2])), [f32(B, N, 4)], "Transpose"),
    "around a scale": (lambda g, x: g.transpose(2.0 / g.transpose(x, 0, 1)), [f32(B, N, 4)], "Transpose Div"),
    "around a vector": (
        lambda g, x, y: g.transpose(g.transpose(x) * y),
        [f32(4, 4), f32(4)],
        "Transpose Mul Transpose",
    ),
    "unbind": (unbound([2, 0, 3, 1, 4]), [f32(B, N, 12)], "Reshape Transpose Split"),
    "unbind the last axis": (
        unbound([4, 0, 3, 1, 2]),
        [f32(B, N, 12)],
        "Reshape Transpose Split Squeeze Squeeze",
    ),
    "repeated heads": (repeated(2, [B, 2, 3, N]), [f32(B, 2, N)], "Gather"),
    "tiled heads": (repeated(1, [B, 3, 2, N]), [f32(B, 2, N)], "Unsqueeze Expand Shape Shape Concat Reshape"),
    "unit axes move": (lambda g, x: g.transpose(x), [f32(B, 1, 4)], "Reshape"),
    "unsqueezes": (lambda g, x: g.unsqueeze(g.unsqueeze(x, 0), 2), [f32(B, N)], "Unsqueeze"),
    "there and back": (lambda g, x: g.Exp(g.reshape(g.flatten(x), [B, N])), [f32(B, N)], "Exp"),
    "zeros refer to the input": (
        lambda g, x: g.reshape(g.reshape(x, [2, N, 6]), [2, N, 2, 3]),
        [f32(N, 12)],
        "Reshape",
    ),
    "two dynamic sizes": (
        lambda g, x: g.reshape(g.reshape(x, [N, B, 4]), [N, B, 2, 2]),
        [f32(B, N, 4)],
        "Shape Shape Concat Reshape",
    ),
}
SLICING = {
    "whole slice": (lambda g, x: g.Exp(g.Slice(x, [0], [99], [1])), [f32(N, 4)], "Exp"),
    "up to its size": (lambda g, x: g.Exp(g.Slice(x, [0], [N], [0])), [f32(N, 4)], "Exp"),
    "maybe whole": (lambda g, x: g.Slice(x, [0], [4], [0]), [f32(N, 4)], "Slice"),
    "reversal": (lambda g, x: g.Slice(x, [-1], [-99], [1], [-1]), [f32(N, 4)], "Slice"),
    "two axes": (lambda g, x: g.slice(g.slice(x, 1, 1, 4, 2), 0, 1), [f32(N, 4)], "Slice"),
    "one axis twice": (lambda g, x: g.slice(g.slice(x, 0, 1), 0, 0, -1), [f32(N, 4)], "Slice Slice"),
    "halves": (lambda g, x: halves(g, x, 2), [f32(N, 4)], "Split Neg Concat"),
    "with a gap": (lambda g, x: halves(g, x, 3), [f32(N, 4)], "Slice Neg Slice Concat"),
    "part of a concat": (lambda g, x: g.slice(g.concat([x, g.Exp(x)], 1), 1, 4), [f32(N, 4)], "Exp"),
    "across parts": (lambda g, x: g.slice(g.concat([x, x], 1), 1, 3), [f32(N, 4)], "Concat Slice"),
    "item of a stack": (lambda g, x: g.Gather(g.stack([x, g.Exp(x)], 0), -1), [f32(N)], "Exp"),
    "gather all": (lambda g, x: g.Exp(g.Gather(x, [0, 1], axis=1)), [f32(N, 2)], "Exp"),
    "gather reordered": (lambda g, x: g.Gather(x, [1, 0], axis=1), [f32(N, 2)], "Gather"),
    "nested concat": (
        lambda g, x, e: g.concat([g.concat([x, e, -x], 0), x], 0),
        [f32(N), f32(0)],
        "Neg Concat",
    ),
    "other axis": (lambda g, x: g.concat([g.concat([x, x], 0)] * 2, 1), [f32(N, 2)], "Concat Concat"),
    "split and joined": (lambda g, x: -g.concat(g.Split(x, [1, 3], outputs=2), 0), [f32(4, N)], "Neg"),
    "split and swapped": (
        lambda g, x: g.concat(g.Split(x, [1, 3], outputs=2)[::-1], 0),
        [f32(4, N)],
        "Split Concat",
    ),
}
LAYERS = {
    "rsqrt": (lambda g, x: x * g.Reciprocal(g.Sqrt(g.Relu(x))), [f32(N)], "Relu Sqrt Div"),
    "any reciprocal": (lambda g, x: x * g.Reciprocal(x), [f32(N)], "Reciprocal Mul"),
    "zero padding": (padded_conv([0, 0, 1, 0, 0, 2]), [f32(B, 2, 4)], "Conv"),
    "other padding": (padded_conv([0, 0, 1, 0, 0, 2], 1.0), [f32(B, 2, 4)], "Pad Conv"),
    "reflection": (padded_conv([0, 0, 1, 0, 0, 2], mode="reflect"), [f32(B, 2, 4)], "Pad Conv"),
    "cropping": (padded_conv([0, 0, -1, 0, 0, 2]), [f32(B, 2, 4)], "Pad Conv"),
    "channel padding": (padded_conv([0, 1, 0, 0, 0, 0]), [f32(B, 1, 4)], "Pad Conv"),
    "linear": (lambda g, x: x @ g.transpose(weight(g, "w", 2, 4)) + weight(g, "b", 2), [f32(B, 4)], "Gemm"),
    "flag flips": (lambda g, x, y: g.Gemm(g.transpose(x), y, transA=1), [f32(B, 4), f32(4, N)], "Gemm"),
    "larger bias": (lambda g, x: x @ weight(g, "w", 4, 1) + weight(g, "b", 2), [f32(B, 4)], "MatMul Add"),
    "integer product": (lambda g, x: x @ g.transpose(x), [i64(B, 4)], "Transpose MatMul"),
    "expanded batch": (lambda g, x, y: g.expand(y, [B, 2, N]) @ x, [f32(B, N, 4), f32(1, 2, N)], "MatMul"),
}
CASES = ELEMENTWISE | LAYOUT | SLICING | LAYERS


@pytest.mark.parametrize("name", CASES)
def test_cleanup(name):
    body, types, expected = CASES[name]
    sizes = [*SIZES, {"B": 2, "N": 0}] if name in ELEMENTWISE | LAYOUT else SIZES
    model = optimized(body, *types, sizes=sizes, tolerance=1e-5 if name in LAYERS else 0)
    assert ops(model) == expected.split()
