"""In-place updates: every later read of any alias sees the write."""

import random

import pytest
import torch
from torch import nn

import fx2onnx
from tests.support import ROWS, check, net, operators

VIEWS = [
    lambda t: t[1:],
    lambda t: t[..., ::2],
    lambda t: t[-1] if t.ndim > 1 else t[:2],
    lambda t: t.transpose(0, -1),
    lambda t: t.movedim(0, -1),
    lambda t: t.unsqueeze(1),
    lambda t: t.reshape(-1),
    lambda t: t.flatten(),
    lambda t: t.contiguous(),
    lambda t: t.clone(),
    lambda t: t.detach(),
    lambda t: t.float(),
    lambda t: t.narrow(-1, 0, 1),
    lambda t: t.diagonal(0, -2, -1) if t.ndim > 1 else t,
    lambda t: t.split([1, t.shape[-1] - 1], -1)[1],
    lambda t: t.unfold(-1, 1, 2),
]
WRITES = [
    lambda t: t.add_(1),
    lambda t: t.mul_(t.sum().clamp(-2, 2)),
    lambda t: t.copy_(t.flip(0)),
    lambda t: t.zero_(),
    lambda t: t.relu_(),
    lambda t: t.masked_fill_(t > 1, -3),
    lambda t: t.__setitem__((..., 0), 5),
    lambda t: t.__setitem__(t < 0, 2),
    lambda t: t.__setitem__(torch.tensor([0]), t[-1:] * 2),
    lambda t: torch.add(t.clone(), 2, out=t),
]


def run(steps, x):
    tensors = [x]
    for function, index in steps:
        result = function(tensors[index])
        tensors += [result] if function in VIEWS else []
    return tensors


@pytest.mark.parametrize("seed", range(25))
def test_random_views_and_writes_match_eager(seed):
    choices, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    calls = [torch.randint(-3, 4, (rows, 4, 5), generator=generator).float() for rows in (6, 5, 8)]
    steps = []
    while len(steps) < 12:
        step = (
            choices.choice(choices.choice([VIEWS, WRITES])),
            choices.randrange(len(run(steps, calls[0].clone()))),
        )
        if all(tensor.numel() for tensor in run([*steps, step], calls[1].clone())):
            steps.append(step)
    check(lambda x: run(steps, x), *calls, dynamic_shapes=(ROWS,), atol=0, rtol=0)


def resizes_an_empty_out(x):
    out = torch.empty(0)
    torch.cat([x, x], 1, out=out)
    return out


def several_outs(x):
    values, places = x.new_empty(x.shape[0]), x.new_empty(x.shape[0], dtype=torch.long)
    torch.max(x, 1, out=(values, places))
    return values, places


def changes_shape_in_place(x):
    y = x.clone()
    same = y
    y.unsqueeze_(0).transpose_(1, 2)
    same += 1
    return y


def keeps_the_dtype(x):
    y = x.half()
    y += x
    counts = x.long()
    counts[0] = 2.7
    counts |= 1
    return y, counts


def through_data(x):
    y = x.clone()
    y.data.mul_(2)
    y.data = y + 1
    return y


def through_strides(x):
    y = x.clone()
    y[1:].as_strided((2, 2), (1, 4)).fill_(9)
    return y, y.t().as_strided((3,), (2,)), y.as_strided((2,), (1,), y[2].storage_offset())


def through_unbind(x):
    y = x.clone()
    first, _, last = y.unbind(1)
    first += last
    return y


def several_tensors(x):
    parts = [x.clone(), x * 2]
    torch._foreach_add_(parts, 1)
    return parts


def a_literal_starts_afresh(x):
    total = torch.tensor([1.0, 2.0, 3.0])
    total += x.sum(0)
    return total


def a_broadcast_sees_the_write(x):
    row = x[0].clone()
    wide, _ = torch.broadcast_tensors(row, x)
    row.neg_()
    return wide


@pytest.mark.parametrize(
    "function",
    [
        *(resizes_an_empty_out, several_outs, changes_shape_in_place, keeps_the_dtype, through_data),
        *(
            through_strides,
            through_unbind,
            several_tensors,
            a_literal_starts_afresh,
            a_broadcast_sees_the_write,
        ),
    ],
)
def test_write_matches_eager(function):
    check(function, torch.randn(4, 3) * 3, torch.randn(6, 3) * 3, dynamic_shapes=(ROWS,), atol=1e-2)


def test_in_place_operators_cost_one_trace_and_no_extra_nodes(capsys):
    def function(x):
        print("traced")
        return (x * 2).add_(1).relu_()

    assert operators(fx2onnx.export(function, (torch.ones(2),))) == ["Mul", "Add", "Relu"]
    assert capsys.readouterr().out == "traced\n"


def test_arguments_are_left_as_they_were():
    x, items = torch.ones(3), [torch.ones(3)]
    fx2onnx.export(lambda x, items: (x.add_(1), items.append(x), items[0].zero_()), (x, items))
    assert x.tolist() == items[0].tolist() == [1, 1, 1]
    assert len(items) == 1


@pytest.mark.parametrize("reads_first", [True, False])
def test_weights_that_overlap_are_not_silently_treated_as_separate(reads_first):
    def forward(self, x):
        x = x + self.head.sum() if reads_first else x
        self.table += x
        return self.head * 1

    table = torch.zeros(4)
    model = net(forward, table=nn.Buffer(table), head=nn.Buffer(table[:2]))
    with pytest.raises(fx2onnx.CaptureError, match="may or may not have changed"):
        fx2onnx.export(model, (torch.ones(4),))


def test_strides_read_from_a_view_of_a_transposed_tensor():
    def overlapping_chunks(x):
        x = x.transpose(0, 1)
        x = x.view(x.shape[0], torch.div(x.shape[1], 4, rounding_mode="trunc"), 4)
        sizes, strides = list(x.shape), list(x.stride())
        sizes[1], strides[1] = sizes[1] * 2 - 1, strides[1] // 2
        return x.as_strided(sizes, strides)

    check(overlapping_chunks, torch.randn(8, 3), torch.randn(12, 2), dynamic_shapes=({0: "n", 1: "m"},))
