"""Probes read node names out of ONNX Runtime's errors. These tests fail if its errors stop naming nodes."""

import pytest
import torch

import fx2onnx
from fx2onnx.runtime.probe import RunFailure, evaluate
from fx2onnx.verification.calls.branches import BranchProbe, Runaway
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from tests.verification.test_branches import doubling


def test_a_failure_names_the_node_of_the_original_graph():
    model = fx2onnx.export(lambda ids: torch.ones(3, 2)[ids].sin(), torch.tensor([0])).model
    with pytest.raises(RunFailure) as caught:
        evaluate(model, {model.graph.inputs[0]: torch.tensor([7])}, model.graph.outputs)
    assert caught.value.node.op_type == "Gather"
    assert caught.value.node.graph is model.graph


def test_a_loop_is_stopped_at_the_limit_of_iterations():
    feeds = {"x": torch.ones(1)}
    tested = GraphUnderTest.of(fx2onnx.export(doubling, feeds["x"], verify=False).model)
    probe = BranchProbe(tested, feeds)
    assert probe.coverage_of(feeds, most_iterations=10).branches
    with pytest.raises(Runaway):
        probe.coverage_of(feeds, most_iterations=3)
