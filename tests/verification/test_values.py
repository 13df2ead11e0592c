"""Other values than the example's, small columns, free signs, and what counts as a skip."""

import contextlib
import copy
import signal

import pytest
import torch
from torch import nn

import fx2onnx
from fx2onnx import VerificationError
from fx2onnx.verification.calls import sizes
from fx2onnx.verification.compare.reference import ReferenceModel
from tests.verification.test_comparison import NAMED_ROWS, randn, verified

IDS = torch.zeros(2, 3, dtype=torch.long)
LOOKUPS = {
    "embedding": lambda table: lambda ids: nn.functional.embedding(ids, table),
    "int32, flattened": lambda table: lambda ids: table[ids.int().flatten()],
    "bag": lambda table: lambda ids: nn.functional.embedding_bag(ids, table),
    "one-hot": lambda table: lambda ids: nn.functional.one_hot(ids, 50).float() @ table,
    "wrapped": lambda table: lambda ids: table[ids % 50],
}


@pytest.mark.parametrize("rows", [slice(2, None), 17, 49])
@pytest.mark.parametrize("name", LOOKUPS)
def test_wrong_rows_of_a_table_are_found(name, rows):
    table = randn(50, 4)
    spoilt = table.clone()
    spoilt[rows] = 0
    with pytest.raises(VerificationError, match="x below 50"):
        verified(LOOKUPS[name](spoilt), LOOKUPS[name](table), x=IDS)


def test_indices_with_an_offset_and_bags_with_offsets_give_no_alarm():
    table, bag = nn.Embedding(50, 4), nn.EmbeddingBag(50, 4)
    assert "x below 25, part 1" in [
        call.description for call in verified(lambda x: table(x + 2), x=IDS).calls
    ]
    fx2onnx.export(bag.eval(), (torch.tensor([1, 2, 4, 5, 4]), torch.tensor([0, 2, 3])), verify=True)


def test_indices_that_say_where_to_write_stay_as_they_are():
    table = randn(6, 3)
    report = verified(
        lambda x: table.index_put((x,), table[x] * table[:4]), x=torch.arange(4), dynamic_shapes=None
    )
    assert len(report.calls) == 1


def test_an_example_of_zeros_does_not_hide_the_weights():
    layer = nn.Linear(3, 2)
    other = copy.deepcopy(layer)
    other.weight.data.mul_(2)
    with pytest.raises(VerificationError, match="at random"):
        verified(other, layer, x=torch.zeros(4, 3))


@pytest.mark.parametrize("factor", [0, 1.1])
@pytest.mark.parametrize("arrange", [lambda y: y, lambda y: y.T[None], lambda y: y[0]])
def test_small_scores_count_beside_pixel_boxes(arrange, factor):
    def detector(factor):
        return lambda x: arrange(torch.cat([x.sigmoid() * 640, x[:, :1].sigmoid() * 0.02 * factor], 1))

    verified(detector(1))
    with pytest.raises(VerificationError, match="differs"):
        verified(detector(factor), detector(1))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: torch.cat([x, (x - x.mean(1, True)).sum(1, True)], 1),
        lambda x: (x + torch.tensor([0, -18, 3])).sigmoid(),
        lambda x: nn.functional.gelu(x + torch.tensor([0, -6, 3])),
        lambda x: (x * 30).softmax(1),
        lambda x: torch.fft.rfft(torch.cat([x, x, x], 1)),
    ],
)
def test_a_column_of_rounding_errors_is_no_difference(forward):
    verified(forward)


def in_a_branch(x):
    return torch.linalg.svd(x, full_matrices=False)[2] if x.sum() < 50 else x[:3] * 2


SPECTRAL = {
    "left": lambda x: torch.linalg.svd(x, full_matrices=False)[0],
    "full": lambda x: tuple(torch.linalg.svd(x)),
    "legacy": lambda x: tuple(torch.svd(x)),
    "wide": lambda x: torch.linalg.svd(x.T, full_matrices=False)[2],
    "complex": lambda x: torch.linalg.svd(torch.complex(x, x.cos()), full_matrices=False)[0],
    "projection": lambda x: (x @ torch.linalg.eigh(x.T @ x)[1][:, -2:]).relu(),
    "upper, batched": lambda x: torch.linalg.eigh(torch.stack([x[:3], x[3:]]), "U")[1],
    "Hermitian": lambda x: torch.linalg.eigh(torch.complex(x[:3], x[3:]))[1],
    "in a branch": in_a_branch,
}


@pytest.mark.parametrize("name", SPECTRAL)
@pytest.mark.sampled(2)
def test_the_signs_of_eigenvectors_and_singular_vectors_are_free(name):
    verified(SPECTRAL[name], x=randn(6, 3), dynamic_shapes=NAMED_ROWS if name in ("left", "full") else None)


def test_nothing_but_their_signs_is_free():
    with pytest.raises(VerificationError):
        verified(lambda x: SPECTRAL["left"](x).flip(1), SPECTRAL["left"])
    with pytest.raises(VerificationError):
        verified(lambda x: (SPECTRAL["left"](x), -x), lambda x: (SPECTRAL["left"](x), x))


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_of_the_verifier_is_no_skip(monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(sizes, "resized", fail)
    with pytest.raises(error):
        verified(torch.tanh)


def test_ctrl_c_in_the_model_is_no_skip():
    def interrupted(x):
        if len(x) == 1:
            raise KeyboardInterrupt
        return x.tanh()

    with pytest.raises(KeyboardInterrupt):
        verified(torch.tanh, interrupted)


def test_ctrl_c_that_the_model_swallows_still_ends_the_verification(ctrl_c):
    def swallowing(x):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return x.tanh()

    with pytest.raises(KeyboardInterrupt):
        verified(torch.tanh, swallowing)
    assert torch.is_grad_enabled()


def test_a_failure_of_the_runtime_is_no_skip():
    with pytest.raises(VerificationError, match="rejects the call"):
        verified(lambda x: x[2], lambda x: x[min(2, len(x) - 1)])


def test_one_row_need_not_broadcast_to_a_count_in_the_data():
    def placed(patches, grid):
        positions = torch.arange(grid.prod().item())
        return (patches.relu() * positions.sin()[:, None]).exp().cos() + 1

    shapes = ({0: "patches"}, None)
    program = fx2onnx.export(placed, (randn(6, 4), torch.tensor([2, 3])), dynamic_shapes=shapes, verify=False)
    others = sizes.OtherSizes(ReferenceModel.of(program.conversion))
    assert [others.may_be_refused({"patches": count}) for count in (1, 6)] == [True, False]
    assert program.verify().calls
