"""Lists whose length is known only at run time behave as Python's do."""

import collections
import functools

import pytest
import torch
from torch import nn

import fx2onnx
from tests.capture.autograph.test_branches import every_path
from tests.support import ROWS, check, net, operators


def sliced(x):
    rows = [row * 2 for row in x]
    ends = rows[:1] + rows[-2:] + rows[::-2] + rows[1:-1] + rows[9:]
    return torch.stack(ends), len(ends)


def built_backwards(x):
    states, state = [], x.new_zeros(6)
    for row in reversed(x):
        state = state * 0.5 + row
        states.insert(0, state)
    return torch.stack(states)


def edited(x):
    rows = [row + 1 for row in x]
    rows.reverse()
    rows.insert(-1, x[0] * 3)
    rows.insert(99, x[0] * 4)
    rows[-2] = rows[0] - 1
    last = rows.pop()
    del rows[0]
    return torch.stack([last] + rows)  # noqa: RUF005


def as_a_stack(x):
    waiting, total = [x[0]], x.new_zeros(6)
    while waiting:
        top = waiting.pop()
        total = total + top
        if top.abs().max() > 2:
            waiting.extend([top / 2, top / 3])
    return total


def of_numbers(x):
    kept, means = [], []
    for index, row in enumerate(x):
        means.append(row.mean().item())
        if row[0] > row[1] or index == 0:
            kept.append(index)
    return x[kept], torch.tensor(kept), torch.tensor(means), sum(kept), max(kept), kept[-1], 2 in kept


def of_no_numbers(x):
    large = [index for index, row in enumerate(x) if row.mean() > 2]
    return torch.tensor(large, dtype=torch.long), x[large], sum(large)


def of_tuples(x):
    steps = []
    for index, row in enumerate(x):
        steps.append((row.sin(), {"total": row.sum(), "index": index, "kind": "row"}))
    sines, facts = zip(*steps)
    return torch.stack(sines), torch.stack([f["total"] * f["index"] for f in facts]), steps[-1][0]


def cut_and_named(x):
    chunks, rows, sums = x.split(2), x.unbind(), x.sum(1).tolist()
    return torch.cat([chunk.softmax(0) for chunk in chunks]), chunks[-1], torch.stack(rows[::-1]), sums[0]


def reduced_generators(x):
    if any(row.max() > 5 for row in x) and all(row.min() > 0 for row in x):
        return max(row.sum() for row in x)
    return min(row[0] for row in x)


@pytest.mark.parametrize(
    "function",
    [
        *(sliced, built_backwards, edited, as_a_stack, of_numbers, of_no_numbers, of_tuples),
        *(cut_and_named, reduced_generators),
    ],
)
@pytest.mark.sampled(5)
def test_a_list_matches_eager_at_every_length(function):
    assert "Loop" in operators(check(function, *every_path(), dynamic_shapes=(ROWS,), verify=True))


def test_suppression_written_by_hand():
    def suppress(points, scores):
        order, keep = scores.argsort(descending=True), []
        while order.numel() > 0:
            best = order[0].item()
            keep.append(best)
            order = order[1:][(points[order[1:]] - points[best]).norm(dim=1) > 1]
        return torch.tensor(keep, dtype=torch.long)

    torch.manual_seed(0)
    calls = [(torch.randn(count, 2), torch.rand(count)) for count in (9, 30, 1, 0)]
    check(suppress, *calls, dynamic_shapes=({0: "n"}, {0: "n"}))


def test_a_loop_collects_none_beside_its_tensors():
    def attend(x):
        outputs, weights = [], []
        for row in x:
            outputs.append(row.softmax(0))
            weights.append(None)
        return torch.stack(outputs) * len(weights) + (weights[-1] is None)

    check(attend, torch.randn(3, 6), torch.randn(1, 6), torch.randn(5, 6), dynamic_shapes=(ROWS,))


def test_a_cell_with_no_first_state():
    def forward(self, x):
        state, outputs = None, []
        for t in range(x.shape[0]):
            state = self.cell(x[t : t + 1], state)
            outputs.append(state[0])
        return torch.cat(outputs)

    check(net(forward, cell=nn.LSTMCell(6, 3)), *every_path(), dynamic_shapes=(ROWS,))


def test_unpacking_named_chunks_holds_for_their_number():
    def halves(x):
        chunks = x.split(2)
        first, second = chunks
        return first.sum() - second.sum()

    with pytest.warns(fx2onnx.ExportWarning, match="holds only where"):
        program = check(halves, torch.randn(4), torch.randn(3), dynamic_shapes=(ROWS,))
    with pytest.raises(fx2onnx.InputError):
        program(torch.randn(6))


def writes_after_a_copy(x):
    first = x[0].clone()
    rows = [first]
    for row in x:
        rows.append(row * 2)
    others = list(rows)
    first += 1
    return torch.stack(others)


def writes_through_an_item(x):
    chunks = x.split(2)
    chunks[0].add_(1)
    return x


def returns_tuples(x):
    return [(row, row + 1) for row in x]


def sorts(x):
    rows = [row.sum() for row in x]
    rows.sort()
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (writes_after_a_copy, "share memory"),
        (writes_through_an_item, "share memory"),
        (returns_tuples, "varying number of tuples"),
        (sorts, "cannot be searched, sorted"),
    ],
)
def test_what_a_list_cannot_do_is_refused(function, message):
    with pytest.raises(fx2onnx.CaptureError, match=message):
        fx2onnx.export(function, (torch.randn(4, 6),), dynamic_shapes=(ROWS,))


def mapped_and_reduced(x):
    return torch.stack(list(map(torch.sin, x))), functools.reduce(torch.maximum, x)


def joined_otherwise(x):
    ragged = [x[: index + 1] for index in range(len(x))]
    return torch.vstack(ragged), torch.hstack(list(x.unbind())), nn.utils.rnn.pad_sequence(ragged)


def in_chunks(x):
    return torch.cat([chunk.softmax(0) for chunk in x.chunk(3)])


def in_groups(x):
    counts = torch.bincount(x.argmax(1))
    return torch.stack([group.sum(0) for group in x.split(counts.tolist())])


def sizes_of_groups(x):
    return torch.bincount(x.argmax(1)).tolist()


def centred(x, sizes):
    return torch.cat([group - group.sum(0) for group in x.split(sizes)])


def in_groups_across_functions(x):
    return centred(x, sizes_of_groups(x))


def in_windows(x):
    """As Qwen3-ASR's encoder: a count in a tensor repeats a list, which then holds both ints and tensors."""
    sizes = [0]
    for length in (x > 0).sum(1):
        sizes += [2] * (length // 2)
        if length % 2 != 0:
            sizes += [length % 2]
    return torch.tensor(sizes).cumsum(0), torch.tensor(sizes, dtype=torch.float32)


def through_a_window(x):
    window = collections.deque([x[0] * 0, x[0] * 0], maxlen=2)
    for row in x:
        window.append(row)
    return window[0] - window[1]


@pytest.mark.parametrize(
    "function",
    [
        mapped_and_reduced,
        joined_otherwise,
        in_chunks,
        in_groups,
        in_groups_across_functions,
        in_windows,
        through_a_window,
    ],
)
def test_other_ways_to_go_through_rows(function):
    check(function, *every_path(), dynamic_shapes=(ROWS,))


def test_an_item_that_may_be_an_int_or_a_tensor_is_not_read():
    def last(x):
        sizes = [0]
        for length in (x > 0).sum(1):
            if length > 2:
                sizes.append(length)
        return x * isinstance(sizes[-1], int)

    with pytest.raises(fx2onnx.CaptureError, match="both ints and tensors"):
        fx2onnx.export(last, (torch.randn(4, 6),), dynamic_shapes=(ROWS,))


def test_tokens_are_split_among_experts():
    def forward(self, x):
        choices = x[:, :3].argmax(1)
        groups = x[choices.argsort(stable=True)].split(torch.bincount(choices, minlength=3).tolist())
        return torch.cat([expert(group) for expert, group in zip(self.experts, groups)])

    experts = nn.ModuleList(nn.Linear(6, 2) for _ in range(3))
    check(net(forward, experts=experts), *every_path(), dynamic_shapes=(ROWS,))
