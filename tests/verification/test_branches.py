"""The search for calls that take each branch of a graph."""

import pytest
import torch

import fx2onnx
from fx2onnx import VerificationError
from fx2onnx.core.signature import Call
from fx2onnx.verification import verify_file
from fx2onnx.verification.calls.branches import BranchProbe, Runaway
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from tests.verification.test_comparison import NAMED_ROWS, randn, verified

CONDITIONS = {
    "high mean": lambda x: x.mean() > 0.9,
    "far sum": lambda x: x.sum() < -500,
    "narrow band": lambda x: 2.3 < x.mean() < 2.35,
    "band of masks": lambda x: (x.mean() > 2.3) & (x.mean() < 2.35),
    "small spread": lambda x: x.std() < 0.05,
    "all positive": lambda x: (x > 0).all(),
    "all zero": lambda x: not x.any(),
    "one element": lambda x: x[0, 1].item() > 20,
    "ranking": lambda x: x[0].argmax() == 1,
    "exact count": lambda x: x.sum().long() == 37,
    "not a number": lambda x: x.isnan().any(),
    "size and data": lambda x: x.shape[0] > 4 and x.mean() > 3,
}


def gate(condition, factor):
    def forward(x):
        if condition(x):
            return x * factor + factor
        return x

    return forward


@pytest.mark.parametrize("name", CONDITIONS)
@pytest.mark.sampled(3)
def test_a_fault_in_a_branch_that_the_example_misses_is_found(name):
    right, wrong = gate(CONDITIONS[name], 2), gate(CONDITIONS[name], 3)
    assert not CONDITIONS[name](randn(4, 3))
    assert not verified(right, verify=False).unreached
    with pytest.raises(VerificationError):
        verified(wrong, right, verify=False)


def test_nested_branches_on_several_inputs_are_reached():
    def forward(x, y, mode, flags):
        if x.mean() > 2:
            if y.mean() < -2:
                return x + y
            if mode == 7:
                return x - y
        return x * y if flags.any() else y

    call = randn(2, 3), randn(2, 3), torch.tensor(0), torch.zeros(3, dtype=torch.bool)
    assert not fx2onnx.export(forward, call).verify().unreached


def test_a_branch_that_no_input_takes_is_named():
    def forward(x):
        if x.sigmoid().mean() > 2:
            return x * 2
        return x

    line = forward.__code__.co_firstlineno + 1
    (branch,) = verified(forward).unreached
    assert branch.startswith("the true branch at ") and branch.endswith(f"test_branches.py:{line}")


def test_a_file_that_lacks_one_of_the_models_branches_differs():
    graph = fx2onnx.export(lambda x: x + 0, (randn(4, 3),), dynamic_shapes=NAMED_ROWS).model
    with pytest.raises(VerificationError):
        verify_file(graph, gate(CONDITIONS["high mean"], 2), [Call((randn(4, 3),), {})])


def halving(limit, first=0.0, later=0.0, none=0.0):
    def forward(x):
        iterations = torch.zeros(())
        while x.abs().max() > limit:
            x, iterations = x / 2, iterations + 1
        return x + none * (iterations == 0) + first * (iterations == 1) + later * (iterations > 1)

    return forward


@pytest.mark.parametrize("limit", [0.1, 10])
@pytest.mark.parametrize("fault", ["none", "first", "later"])
@pytest.mark.sampled(2)
def test_a_loop_is_run_for_no_iteration_one_and_several(fault, limit):
    with pytest.raises(VerificationError):
        verified(halving(limit, **{fault: 1.0}), halving(limit), verify=False)


def test_a_branch_inside_a_loop_is_reached():
    def rows(factor):
        def forward(x):
            total = x[0] * 0
            for index in range(x.shape[0]):
                if x[index].sum() > 40:
                    total = total + factor
            return total

        return forward

    assert not verified(rows(2)).unreached
    with pytest.raises(VerificationError):
        verified(rows(3), rows(2), verify=False)


def doubling(x):
    while x.sum() < 100:
        x = x * 2
    return x


def growing(x):
    while x.sum() < 100:
        x = torch.cat([x, x])
    return x


def counting_down(x):
    left = x.shape[0]
    while left != 0:
        left -= 2
        x = x + 1
    return x


@pytest.mark.parametrize("forward", [doubling, growing, counting_down])
def test_a_loop_that_never_ends_on_other_inputs_does_not_hang(forward):
    assert verified(forward, x=randn(4, 3).abs()).calls


@pytest.mark.parametrize("join", [torch.stack, lambda parts: torch.cat(parts[1:])])
def test_a_loop_that_collects_too_much_is_stopped(join, monkeypatch):
    def forward(x):
        parts = [x]
        while x.sum() < 100:
            x = x * 2
            parts.append(x)
        return join(parts)

    monkeypatch.setattr("fx2onnx.verification.calls.branches._MOST_ELEMENTS_COLLECTED", 500)
    short, long = {"x": torch.ones(4, 3)}, {"x": torch.full((4, 3), 1e-30)}  # 4 and 103 iterations
    probe = BranchProbe(GraphUnderTest.of(fx2onnx.export(forward, (short["x"],), verify=False).model), short)
    assert probe.coverage_of(short, 1000).branches
    with pytest.raises(Runaway):
        probe.coverage_of(long, 1000)


@pytest.mark.exhaustive
def test_a_model_that_never_ends_where_the_graph_does_is_skipped():
    assert "rows=1" in verified(lambda x: x + x.shape[0] // 2, counting_down).skipped


def test_a_graph_that_never_ends_differs(monkeypatch):
    monkeypatch.setattr("fx2onnx.verification.checker._LEAST_SECONDS", 0.1)
    monkeypatch.setattr("fx2onnx.verification.checker._MOST_SLOWDOWN", 0)
    with pytest.raises(VerificationError, match="does not end"):
        verified(doubling, torch.tanh, x=torch.zeros(4, 3), verify=False)


def test_the_search_divides_no_integer_by_zero():
    def forward(x):
        return x + 1 if (100 // x).sum() + (100 % x).sum() > 5000 else x

    assert verified(forward, x=torch.ones(4, 3, dtype=torch.long)).unreached
