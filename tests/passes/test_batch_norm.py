import numpy as np
import onnx_ir as ir
import pytest

from fx2onnx.builder import DType, Origin, Type, origin_of
from fx2onnx.passes.rewriter.provenance import history_of
from tests.passes.graphs import B, N, build, f32, finish, ops, optimize, optimized, weight

STATISTICS = ("weight", "bias", "running_mean", "running_var")


def statistics(g, name="bn", dtype=DType.FLOAT):
    return [weight(g, f"{name}.{part}", 6, dtype=dtype) for part in STATISTICS]


def module(g, x, parts=None):
    return g.BatchNormalization(x, *(parts or statistics(g)), epsilon=0.01)


def per_channel(g, vector, x):
    return g.unsqueeze(vector, *range(1, x.rank - 1))


def decomposed(g, x):
    scale, offset, mean, variance = statistics(g)
    inverse = g.Reciprocal(g.Sqrt(variance + 0.01))
    x = (x - per_channel(g, mean, x)) * per_channel(g, inverse, x)
    return per_channel(g, scale, x) * x + per_channel(g, offset, x)


def frozen(g, x):
    gain, offset, mean, variance = statistics(g)
    scale = gain / g.Sqrt(variance + 0.01)
    return x * per_channel(g, scale, x) + per_channel(g, offset - mean * scale, x)


def conv(g, x):
    return g.Conv(x, weight(g, "layer.weight", 6, 2, 1, 2), group=2, outputs=f32(B, 6, N, 2))


def conv_transpose(g, x):
    parameters = weight(g, "layer.weight", 4, 3, 1, 2), weight(g, "layer.bias", 6)
    return g.ConvTranspose(x, *parameters, group=2, outputs=f32(B, 6, N, 4))


def gemm(g, x):
    return g.Gemm(
        x, weight(g, "layer.weight", 6, 4), weight(g, "layer.bias", 6), transB=1, alpha=2.0, beta=0.5
    )


def matmul(g, x):
    return x @ weight(g, "layer.weight", 4, 6) + weight(g, "layer.bias", 6)


IMAGE = f32(B, 4, N, 3)


@pytest.mark.parametrize("norm", [module, decomposed, frozen])
@pytest.mark.parametrize(
    ("layer", "typed", "op_type"),
    [
        (conv, IMAGE, "Conv"),
        (conv_transpose, IMAGE, "ConvTranspose"),
        (gemm, f32(B, 4), "Gemm"),
        (matmul, f32(B, 4), "Gemm"),
    ],
)
def test_fuses_and_keeps_the_layers_names(layer, typed, op_type, norm):
    model = optimized(lambda g, x: norm(g, layer(g, x)), typed, tolerance=1e-5)
    assert ops(model) == [op_type]
    assert list(model.graph.initializers) == ["layer.weight", "layer.bias"]
    assert all(isinstance(value.const_value, ir.LazyTensor) for value in model.graph.initializers.values())


@pytest.mark.parametrize(("norms", "stored"), [(1, 2), (2, 4)])
def test_a_shared_convolution(norms, stored):
    def body(g, *images):
        w, parts = weight(g, "w", 6, 4, 1, 1), [statistics(g, f"bn{i}") for i in range(norms)]
        return [
            module(g, g.Conv(x, w, outputs=f32(B, 6, N, 3)), parts[i % norms]) for i, x in enumerate(images)
        ]

    model = optimized(body, IMAGE, IMAGE, tolerance=1e-5)
    assert (ops(model), len(model.graph.initializers)) == (["Conv", "Conv"], stored)


@pytest.mark.parametrize(
    ("body", "typed", "kept"),
    [
        (lambda g, x: [y := conv(g, x), module(g, y)], IMAGE, "BatchNormalization"),
        (lambda g, x: module(g, matmul(g, x)), f32(B, 6, 4), "BatchNormalization"),
        (
            lambda g, x: g.BatchNormalization(conv(g, x), *statistics(g), training_mode=1, outputs=3)[0],
            IMAGE,
            "BatchNormalization",
        ),
        (
            lambda g, x: module(g, g.reshape(x @ weight(g, "w", 4, 3), [-1, 6])),
            f32(B, 2, 4),
            "BatchNormalization",
        ),
        (lambda g, x: conv(g, x) * weight(g, "a", 2) + weight(g, "b", 2), IMAGE, "Mul"),
        (lambda g, x: module(g, conv(g, x)) + 1e-8, IMAGE, "Add"),
    ],
    ids=["read twice", "features last", "training", "features regrouped", "other axis", "literal"],
)
def test_what_must_not_fuse(body, typed, kept):
    assert kept in ops(optimized(body, typed, tolerance=1e-5))


def test_half_precision_is_rounded_once():
    def body(g, x):
        w = weight(g, "w", 6, 4, dtype=DType.FLOAT16)
        return module(g, g.Gemm(x, w, transB=1), statistics(g, dtype=DType.FLOAT16))

    model = build(body, Type(DType.FLOAT16, (B, 4)))
    w, scale, _, _, variance = (
        v.const_value.numpy().astype(float) for v in model.graph.initializers.values()
    )
    optimize(model, "portable")
    finish(model)
    expected = (w * (scale / np.sqrt(variance + 0.01))[:, None]).astype(np.float16)
    np.testing.assert_array_equal(model.graph.initializers["w"].const_value.numpy(), expected, strict=True)


def test_the_history_says_where_it_went():
    def body(g, x):
        g.origin = Origin(step="conv1")
        y = conv(g, x)
        g.origin = Origin(step="bn1")
        return module(g, y)

    model = optimized(body, IMAGE, tolerance=1e-5)
    assert origin_of(model.graph[0]) == Origin(step="conv1", passes=("fuse_batch_norm",))
    assert {step: str(record) for step, record in history_of(model).items()} == {"bn1": "folded into conv1"}


def test_tokens_that_are_flattened_to_be_normalised():
    model = optimized(lambda g, x: module(g, g.reshape(matmul(g, x), [-1, 6])), f32(B, 5, 4), tolerance=1e-5)
    assert ops(model) == ["Reshape", "Gemm"]
