"""Which calls are checked, and what counts as a difference."""

import copy
import math

import onnx_ir as ir
import pytest
import torch
from torch import nn

import fx2onnx
from fx2onnx import VerificationError
from fx2onnx.verification.compare.comparison import Tolerance, describe_difference
from fx2onnx.verification.compare.variation import resized

NAMED_ROWS = ({0: "rows"},)


class Switchable(nn.Module):
    """Exports as `exported`, and then behaves as `later`, as if the exporter had got it wrong."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def verified(exported, later=None, x=None, dynamic_shapes=NAMED_ROWS, **options):
    model = Switchable(exported).eval()
    x = randn(4, 3) if x is None else x
    program = fx2onnx.export(model, (x,), dynamic_shapes=dynamic_shapes, **options)
    model.function = later or exported
    return program.verify()


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def descriptions(report):
    return [call.description for call in report.calls]


def test_a_right_graph_is_checked_on_each_example_and_at_other_sizes():
    report = verified(torch.tanh, examples=[(randn(9, 3),)])
    assert descriptions(report)[:4] == ["example 1", "example 2", "rows=1", "rows=5"]
    assert 0 <= report.largest_error < 1e-6


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (
            lambda x: x * 2.002,
            r"differs in 12 of 12 elements: it has -?\d.* at \[\d, \d\], where PyTorch has",
        ),
        (lambda x: x * (2 if len(x) > 1 else 3), "for rows=1"),
        (lambda x: x * (2 if len(x) <= 4 else 3), "for rows=5"),
        (lambda x: x[torch.arange(len(x)) % 4] * 2, "rows=5"),
        (lambda x: (x * 2).double(), "is torch.float32, where PyTorch gives torch.float64"),
        (lambda x: (x * 2)[None], r"shape \[4, 3\], where PyTorch gives \[1, 4, 3\]"),
        (lambda x: (x * 2).where(x > 0, math.nan), "where PyTorch has nan"),
        (lambda x: (x * 2, x), "is 1 tensor.*where PyTorch gives 2"),
    ],
)
def test_a_difference_is_described(later, message):
    with pytest.raises(VerificationError, match=message):
        verified(lambda x: x * 2, later)


def test_a_false_declared_shape_is_a_difference():
    program = fx2onnx.export(nn.Tanh().eval(), (randn(4, 4),), dynamic_shapes=NAMED_ROWS)
    program.model.graph.outputs[0].shape = ir.Shape(["rows", "rows"])
    with pytest.raises(VerificationError, match="declared as"):
        program.verify()


def test_sizes_that_the_model_rejects_are_skipped():
    report = verified(lambda x: x.view(-1, 6) + 1)
    assert report.skipped[:2] == ("rows=1", "rows=5")
    assert "rows=8" in descriptions(report)


def test_sizes_stay_within_the_declared_range():
    report = verified(torch.tanh, dynamic_shapes=({0: torch.export.Dim("rows", min=2, max=4)},))
    assert descriptions(report) == ["the example", "rows=2", "rows=3"]


def test_both_sides_of_a_size_condition_are_checked():
    def branching(x):
        return torch.cond(x.shape[0] * 3 > 200, lambda x: x * 3, lambda x: x * 2, (x,))

    assert {"rows=66", "rows=67"} <= set(descriptions(verified(branching)))
    with pytest.raises(VerificationError, match="rows=67"):
        verified(branching, lambda x: x * 2)


def test_a_graph_may_refuse_the_sizes_that_the_export_warned_of():
    with pytest.warns(fx2onnx.ExportWarning, match="holds only where"):
        report = verified(lambda x: x * math.factorial(2 + x.shape[0] % 2 * 9))
    assert "rows=5" in report.skipped
    assert "rows=8" in descriptions(report)


def test_token_ids_stay_valid_at_other_sizes():
    ids = torch.tensor([[6, 5, 0], [1, 6, 2]])
    report = verified(nn.Embedding(7, 4), x=ids, dynamic_shapes=({0: "batch", 1: "length"},))
    assert not report.skipped
    assert {"batch=1, length=3", "batch=2, length=1", "batch=4, length=6"} <= set(descriptions(report))


def test_tiling_keeps_masks_and_makes_measurements_distinct():
    mask, values = torch.tensor([0.0, 1.0, -math.inf]), randn(3)
    generator = torch.Generator().manual_seed(0)
    assert resized(mask, [5], generator).tolist() == [0, 1, -math.inf, 0, 1]
    assert len(resized(values, [9], generator).unique()) == 9


def test_random_outputs_are_compared_by_shape_and_the_others_by_value():
    def noisy(x, factor=2):
        return {"noisy": x + torch.rand_like(x), "plain": x * factor}

    assert verified(noisy).random_outputs == ("noisy",)
    with pytest.raises(VerificationError, match="plain differs"):
        verified(noisy, lambda x: noisy(x, 3))
    with pytest.raises(VerificationError, match="PyTorch also returns extra"):
        verified(noisy, lambda x: noisy(x) | {"extra": x})
    with pytest.raises(VerificationError, match="shape"):
        verified(noisy, lambda x: noisy(x) | {"noisy": torch.rand(2)})


def test_a_random_graph_of_a_deterministic_model_differs():
    with pytest.raises(VerificationError, match="differs"):
        verified(lambda x: x + torch.rand_like(x), lambda x: x)


def test_updated_buffers_are_compared_and_nothing_is_left_changed():
    class Counter(nn.Module):
        step = 1

        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += self.step * x.sum(0)
            return x.mul_(2) + torch.rand_like(x)

    model, x = Counter().eval(), randn(4, 3)
    program = fx2onnx.export(model, (x,), dynamic_shapes=NAMED_ROWS)
    before = copy.deepcopy((model.total, x, torch.get_rng_state()))
    program.verify()
    torch.testing.assert_close((model.total, x, torch.get_rng_state()), before, rtol=0, atol=0)
    model.step = 2
    with pytest.raises(VerificationError, match=r"total\.next differs"):
        program.verify()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_tolerance_suits_the_dtype(dtype):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 8)).to(dtype)
    assert verified(layers, x=randn(4, 3).to(dtype)).largest_error < 10 * torch.finfo(dtype).eps


def test_numbers_in_and_out_are_compared():
    program = fx2onnx.export(
        lambda x, n: (x * n, x.shape[0] + n), (randn(2, 3), 2), examples=[(randn(4, 3), 5)]
    )
    assert len(program.verify().calls) > 3


def test_the_tensors_of_a_list_are_resized_with_the_other_inputs():
    def call(rows, count):
        return randn(rows, 3), [randn(rows, 2 + index) for index in range(count)]

    program = fx2onnx.export(lambda x, more: x * more[-1].sum(1, True), call(4, 2), examples=[call(6, 3)])
    assert len(program.verify().calls) > 3


def test_rounding_in_an_ill_conditioned_result_is_no_difference():
    def cancelling(x, error=0):
        return x * 1000.3 - x * 700.2 - x * 300.1 + error

    assert verified(lambda x: x * 1000.3 - x * 300.1 - x * 700.2, cancelling).largest_error > 1e-5
    with pytest.raises(VerificationError):
        verified(cancelling, lambda x: cancelling(x, 0.01))


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([1e-9, 2e-9], [1e-9, 2.1e-9], False),
        ([1e9, 2e9 + 1e4], [1e9, 2e9], True),
        ([1e-7, 1.0], [0.0, 1.0], True),
        ([-1e9, -1e9, -1e9, 1.0, 2.1], [-1e9, -1e9, -1e9, 1.0, 2.0], False),
        ([math.nan, math.inf], [math.nan, math.inf], True),
        ([-math.inf], [math.inf], False),
        ([3e38], [math.inf], False),
        ([math.nan], [1.0], False),
        ([2**60], [2**60 + 1], False),
        ([], [], True),
    ],
)
def test_what_counts_as_the_same(actual, expected, agrees):
    assert (
        describe_difference(torch.tensor(actual), torch.tensor(expected), Tolerance(1e-4)) is None
    ) == agrees
