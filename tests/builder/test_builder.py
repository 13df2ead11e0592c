import numpy as np
import pytest

from fx2onnx.builder import Builder, DType, Type, empty_model, inputs_of
from fx2onnx.builder.metadata import WEIGHT_NAME
from fx2onnx.builder.shape_inference import broadcast_dims
from fx2onnx.builder.sizes import UnknownSize
from fx2onnx.core.errors import Refusal
from fx2onnx.core.onnx_graph import attributes_of
from tests.passes.graphs import B, N, bools, build, f32, i64, op_counts, ops, run, weight


@pytest.fixture
def g():
    with (builder := Builder(empty_model(20))).active():
        yield builder


def ones(*dims):
    return np.ones(dims, np.float32)


def test_methods_and_python_operators_emit_nodes_in_order(g):
    y = g.Softmax(1 - g.input("x", f32(B, 3)), axis=None)
    assert ops(g.model) == ["Sub", "Softmax"]
    assert y.typed == f32(B, 3)
    assert not y.producer().attributes


def test_mistakes_fail_at_the_call(g):
    x, n = g.input("x", f32(2)), g.input("n", i64(2))
    with pytest.raises(TypeError, match="no attribute 'axis'"):
        g.Relu(x, axis=0)
    with pytest.raises(TypeError, match="got both"):
        g.Add(x, n)
    with pytest.raises(TypeError, match="cannot be an operand"):
        g.Mul(n, 0.5)
    with pytest.raises(Refusal, match="Pass opset_version=23"):
        g.RMSNormalization(x, x)


def test_python_operands_take_the_dtype_that_the_schema_implies(g):
    x = g.input("x", Type(DType.FLOAT16, (2, 3)))
    assert [v.dtype for v in inputs_of(g.Where(True, 1, x).producer())] == [DType.BOOL, x.dtype, x.dtype]
    assert inputs_of(g.Unsqueeze(x, [0]).producer())[1].dtype == DType.INT64


def test_constants_are_shared_by_their_bytes(g):
    assert g.constant(0.0) is g.constant(0.0)
    assert g.constant(np.nan) is g.constant(np.nan)
    assert len({g.constant(0.0), g.constant(-0.0), g.constant([0.0]), g.constant(0)}) == 4


def test_a_weight_has_a_name_and_is_no_literal(g):
    value = weight(g, "w", 2)
    assert (WEIGHT_NAME.get(value), value.literal) == ("w", None)


def test_helpers_emit_nothing_where_nothing_changes(g):
    x = g.input("x", f32(B, 3))
    same = [g.reshape(x, [-1, 3]), g.expand(x, [B, 3]), g.permute(x, [0, 1]), g.slice(x, 0), g.concat([x], 0)]
    assert all(value is x for value in same)
    assert ops(g.model) == []


def test_inference_keeps_symbolic_sizes(g):
    x, y = g.input("x", f32(B, 4)), g.input("y", f32(N, 4))
    assert g.Concat(x, y, axis=0).dims == (B + N, 4)
    assert (x @ g.transpose(y)).dims == (B, N)
    assert g.Reshape(x, [-1, 2]).dims == (2 * B, 2)
    assert g.Pad(x, [1, 0, 2, 0]).dims == (B + 3, 4)
    assert g.NonZero(x).dims[1] not in (B, N)
    assert broadcast_dims((B, 1, B, B), (N, 3, N)) == [B, N, 3, None]


def test_a_size_is_computed_once_and_rounds_as_python_does():
    model = build(lambda g, x: [g.value((B - 7) // 2), g.value((B - 7) % 3), g.value(B * B)], f32(B))
    assert op_counts(model)["Shape"] == 1
    assert run(model, ones(2)) == [-3, 1, 4]


def test_a_size_from_inside_a_subgraph_is_unknown_outside(g):
    x, found = g.input("x", f32(3)), []
    g.subgraph([], lambda: found.append(g.NonZero(x)) or found)
    with pytest.raises(UnknownSize):
        g.value(found[0].dims[1])


def test_an_if_joins_the_types_of_its_branches():
    model = build(lambda g, c, x: g.cond(c, lambda: [x], lambda: [g.concat([x, x], 0)]), bools(), f32(2, 3))
    assert [isinstance(size, int) for size in model.graph.outputs[0].dims] == [False, True]
    assert [run(model, np.array(c), ones(2, 3))[0].shape for c in (True, False)] == [(2, 3), (4, 3)]


def test_a_loop_returns_carries_and_then_scan_outputs():
    model = build(lambda g, x: g.loop(B, [x], lambda index, y: [y * 2, index]), f32(B))
    assert [value.typed for value in model.graph.outputs] == [f32(B), i64(B)]
    assert [y.tolist() for y in run(model, ones(3))] == [[8, 8, 8], [0, 1, 2]]


def test_a_check_fails_with_its_message_only_in_the_branch_that_is_taken():
    def body(g, condition, x):
        def checked():
            g.check(B > 2, "too few rows")
            return [x]

        return g.cond(condition, checked, lambda: [-x])

    model = build(body, bools(), f32(B))
    assert run(model, np.array(True), ones(3))[0].tolist() == [1, 1, 1]
    assert run(model, np.array(False), ones(1))[0].tolist() == [-1]
    with pytest.raises(Exception, match="too few rows"):
        run(model, np.array(True), ones(1))


@pytest.mark.parametrize(
    ("emit", "changed_at", "name", "old", "new"),
    [
        (lambda g, x: g.ReduceMax(x, [1]), 18, "axes", [1], None),
        (lambda g, x: g.ReduceMean(x, g.constant([1])), 18, "axes", [1], None),
        (lambda g, x: g.DFT(x, None, 2, outputs=x.typed), 20, "axis", 2, None),
        (lambda g, x: g.GridSample(x, x, mode="cubic"), 20, "mode", "bicubic", "cubic"),
    ],
)
def test_a_call_is_respelt_for_an_older_opset(emit, changed_at, name, old, new):
    models = [build(emit, f32(1, 2, 4, 2), opset=opset) for opset in (changed_at - 1, changed_at)]
    spellings = [attributes_of(model.graph[0]).get(name) for model in models]
    assert [list(s) if isinstance(s, tuple) else s for s in spellings] == [old, new]
    x = np.random.default_rng(0).random((1, 2, 4, 2), np.float32)
    np.testing.assert_allclose(run(models[0], x)[0], run(models[1], x)[0], atol=1e-6)
