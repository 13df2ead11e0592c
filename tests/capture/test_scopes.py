"""Branches nest only as deep as a file can be read, and what they make stays inside them."""

import enum

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from packaging.version import Version

import fx2onnx
from fx2onnx.builder import Builder
from fx2onnx.capture.control_flow.structured import cond
from fx2onnx.capture.tracer.tracer import MAX_NESTING
from fx2onnx.passes.legalize.nesting import check_nesting


def nested(depth):
    def function(x, level=0):
        if level == depth:
            return x.cummax(0).values  # whose lowering is a Loop
        return cond(x[0] > level, lambda: [function(x, level + 1)], lambda: [x * level])[0]

    return lambda x: function(x)


def test_the_deepest_graph_can_be_read_and_run(tmp_path):
    x, path = torch.tensor([99.0, 100, 3]), tmp_path / "deep.onnx"
    program = fx2onnx.export(nested(MAX_NESTING), (x,), path, dynamic_shapes=({0: "n"},), verify=False)
    onnx.checker.check_model(onnx.load(path), full_check=True)
    if Version(onnxruntime.__version__) < Version("1.32"):
        pytest.skip("In ONNX Runtime 1.24, each level doubles the time to load.")
    assert program(x)[0].tolist() == [99, 100, 100]


def test_a_deeper_one_is_refused():
    def function(x):
        return nested(MAX_NESTING + 1)(x) if torch.compiler.is_exporting() else x

    with pytest.raises(fx2onnx.CaptureError, match=f"more than {MAX_NESTING} deep"):
        fx2onnx.export(function, (torch.ones(3),))


def test_subgraphs_that_capture_did_not_make_are_counted():
    def wrapped(graph):
        return ir.Graph([], [], nodes=[ir.node("Loop", [], {"body": graph})])

    def builder(graph):
        graph.opset_imports[""] = 18
        return Builder(ir.Model(graph, ir_version=10))

    graph = ir.Graph([], [], nodes=[])
    for _ in range(30):
        graph = wrapped(graph)
    check_nesting(builder(graph))
    with pytest.raises(fx2onnx.CaptureError, match="more than 30 deep"):
        check_nesting(builder(wrapped(graph)))


def test_a_tensor_that_escapes_from_a_branch_is_refused():
    def function(x):
        kept = []

        def keep(x):
            kept.append(x.sin())
            return x.cos()

        return torch.cond(x.sum() > 0, keep, lambda x: x * 2, (x,)) + kept[0]

    with pytest.raises(fx2onnx.CaptureError, match=r"made inside a branch or a loop, at .*test_scopes\.py"):
        fx2onnx.export(lambda x: function(x) if torch.compiler.is_exporting() else x, (torch.ones(3),))


def test_constants_of_two_branches_must_be_the_same_and_not_only_equal():
    mode = enum.StrEnum("Mode", ["fast"]).fast

    def function(x):
        y, name = torch.ops.higher_order.cond(x.sum() > 0, lambda x: (x, mode), lambda x: (x, "fast"), (x,))
        return y * (name is mode)

    with pytest.raises(fx2onnx.CaptureError, match="structured differently"):
        fx2onnx.export(lambda x: function(x) if torch.compiler.is_exporting() else x, (torch.ones(3),))
