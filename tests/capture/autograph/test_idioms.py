"""Python that real models write around dynamic sizes and counts."""

import dataclasses
import itertools
import logging

import numpy as np
import pytest
import torch

import fx2onnx
from tests.support import ROWS, check, operators

pytestmark = pytest.mark.filterwarnings("error::fx2onnx.ExportWarning")


def batches():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(rows, 3, generator=generator) for rows in (3, 7, 4, 1)]


def lists_of_rows(x):
    doubled = [2.0]
    doubled.extend(x[:, 0].tolist())
    return torch.stack(list(x)), torch.tensor(doubled), torch.cat([x] * len(x))


def counted_pieces(x):
    sums = [piece.sum() for piece in x.t().flatten().tensor_split(len(x) + 1)]
    return torch.cat(x.chunk(3)[::-1]), torch.stack(x.chunk(len(x))), torch.stack(sums)


def stores_at_a_tensor_index(x):
    rows, at = [x, x + 1, x + 2], x[0].argmax()
    rows[at] = -x
    scales = [1.0, 2.0, 3.0]
    scales[at - 1] += 5.0
    return torch.stack(rows) * scales[0]


def first_matches(x):
    half = next(k for k in range(len(x) + 1) if 2 * k >= len(x))
    return x * half, next((k for k in range(len(x)) if x[k, 0] > 1), -1)


def runs_of_one_kind(x):
    total, weights = 0, iter(torch.arange(1, 9) + x.shape[0])
    for kind, run in itertools.groupby((x[:, 0] > 0).long().tolist()):
        total += len(list(run)) * (kind + 1) * next(weights).item()
    return total


def counts_through_numpy(x):
    counts = torch.bincount(x.argmax(1), minlength=3).cpu().numpy()
    ends = np.cumsum(counts)
    return x[counts[0] : ends[1]], x * counts.max(), torch.from_numpy(ends)


@dataclasses.dataclass(frozen=True)
class Key:
    rows: int


def keyed_by_an_object(x):
    return x * {Key(4): 2.0}.setdefault(Key(len(x)), 3.0)


def reads_its_locals(x):
    scale = 2 if len(x) > 3 else 3
    return x * sum(value for name, value in locals().items() if name == "scale")


@pytest.mark.parametrize(
    "function",
    [
        *(lists_of_rows, counted_pieces, stores_at_a_tensor_index, first_matches, runs_of_one_kind),
        *(counts_through_numpy, keyed_by_an_object, reads_its_locals),
    ],
)
def test_idiom(function):
    check(function, *batches(), dynamic_shapes=(ROWS,), verify=False)


def test_repeated_numbers_need_no_loop():
    def offsets(x):
        return x.new_tensor([0.5, 2.0] * len(x))

    assert "Loop" not in operators(check(offsets, *batches(), dynamic_shapes=(ROWS,), verify=False))


def test_squeeze_from_a_batch_of_one_holds_at_any_batch():
    check(lambda x: x + x.sin().squeeze(), *reversed(batches()), dynamic_shapes=(ROWS,), verify=False)


def test_a_list_with_an_item_for_each_row_has_their_number():
    def unpacked(x):
        rows = []
        for index in range(len(x)):
            rows.append(x[index] * 2)
        a, b, c = rows
        return a + b * c

    check(unpacked, torch.rand(3, 4), torch.rand(3, 6), dynamic_shapes="auto", verify=False)


def test_sizes_of_one_under_auto():
    def scaled(x, gain, shift):
        shape = torch.broadcast_shapes(x.shape, shift.shape)
        return torch.broadcast_tensors(x, gain)[1] * float(gain) + shift.expand(shape)

    calls = [(torch.rand(1, n), torch.rand(1), torch.rand(1)) for n in (3, 5)]
    check(scaled, *calls, dynamic_shapes="auto", verify=False)


def typed_count(x):
    count = (x > 0).sum(0).numpy()[0]
    return x * isinstance(count, int)


def narrow_scalar(x):
    return x * x.numpy()[0, 0]


@pytest.mark.parametrize("function", [typed_count, narrow_scalar])
def test_numpy_scalars_do_not_pass_for_pythons(function):
    with pytest.raises(fx2onnx.CaptureError, match="NumPy"):
        fx2onnx.export(function, (torch.rand(2, 3),))


def test_one_trace_finds_several_functions_to_rewrite(caplog):
    with caplog.at_level(logging.DEBUG, "fx2onnx"):
        check(lambda x: _padded(_halved(x)), *batches(), dynamic_shapes=(ROWS,), verify=False)
    assert [message.partition(": ")[2] for message in caplog.messages] == [
        "rewrote _halved, _padded, which need the value of a symbol"
    ]


def _halved(x):
    return x / 2 if x.shape[0] > 3 else x


def _padded(x):
    return x + 1 if x.sum() > 0 else x - 1


def sum_of_windows(x):
    total, start = torch.zeros(3), 0
    while start < len(x):
        rows = torch.arange(start, min(len(x), start + 3))
        start = int(rows[-1]) + 1
        window, inner, position = x[rows], torch.tensor(0.0), 0
        while position < len(window):  # runs at least once, so `inner` has one rank afterwards
            inner, position = inner + window[position], position + 1
        if window.shape != (max(1, len(window)), 3):
            raise NotImplementedError
        total[1:] += inner[1:]
    return total


def test_a_tensor_that_was_indexed_is_not_empty():
    program = check(sum_of_windows, *batches(), dynamic_shapes=(ROWS,))
    assert "If" not in operators(program)


def test_a_tensor_may_be_empty_if_the_model_catches_the_index_error():
    def last_or_count(x):
        kept = x[x[:, 0] > 0]
        try:
            last = kept[-1]
        except IndexError:
            last = torch.ones(3)
        return last * max(1, len(kept)) if len(kept) > 0 else -last

    check(last_or_count, torch.ones(2, 3), -torch.ones(2, 3))


def test_one_restart_serves_a_guard_and_an_earlier_identity_test(caplog):
    def flagged(x):
        return x * 2 if (x.shape[0] > 3) is True else x

    def forward(x):
        x = flagged(x)
        return -x if x.shape[0] > 5 else x

    with caplog.at_level(logging.DEBUG, "fx2onnx"):
        check(forward, *batches(), dynamic_shapes=(ROWS,))
    assert caplog.text.count("Restarting") == 1
