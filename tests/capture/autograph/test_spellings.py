"""The less usual ways in which Python chooses, and guards on numbers."""

import functools
import math

import numpy as np
import pytest
import torch
from torch import nn

import fx2onnx
from tests.capture.autograph.test_branches import every_path
from tests.support import ROWS, check, net, operators


def matching(x):
    match x.shape[0] % 5:
        case 0:
            return x.sin()
        case 1 | 2:
            x = x + 1
        case rest if x.mean() > rest:
            x = x * rest
        case _:
            x = -x
    return x * 2


def walrus(x):
    if len(x) > 2 and (mean := x.mean()) > 0:
        x = x - mean
    elif len(x) == 1 or (low := x.min()) > -1:
        x = x * 3
    else:
        x = x / low
    return x


def endless_until_return(x):
    while True:
        if x.abs().max() < 1:
            return x
        x = x / 2


@functools.lru_cache
def ramp(length):
    return torch.arange(length).unsqueeze(1)


def arithmetic_on_sizes(x):
    length = x.shape[0]
    pairs, rest = divmod(length, 2)
    padded = 1 << (length - 1).bit_length()
    scaled = x / np.sqrt(length) + ramp(length)
    return scaled, pairs, rest, padded, int(np.prod(x.shape)), math.ceil(math.log2(length))


def tables(x):
    scales = {1: 0.5, 2: 3.0, 7: -1.0}
    return x * (scales[len(x)] if len(x) in scales else 2.0)  # noqa: SIM401


def logging(x):
    print(f"{x.mean().item():.3f} over {x.shape[0]:4d} rows")
    return x + 1


@pytest.mark.parametrize(
    "function", [matching, walrus, endless_until_return, arithmetic_on_sizes, tables, logging]
)
def test_it_matches_eager_on_every_path(function):
    check(function, *every_path(), torch.ones(8, 6), dynamic_shapes=(ROWS,))
    assert "__format__" not in vars(torch.SymFloat)


def test_a_tensor_chooses_among_modules():
    def forward(self, x):
        return self.experts[x.sum(0)[:3].argmax()](x)

    experts = nn.ModuleList(nn.Linear(6, 2) for _ in range(3))
    check(net(forward, experts=experts), *every_path(), dynamic_shapes=(ROWS,))


def test_a_key_that_a_table_lacks_fails_as_in_eager():
    def scaled(x):
        return x * {2: 3.0, 4: 5.0}[x.shape[0]]

    program = check(scaled, torch.ones(2), torch.ones(4), dynamic_shapes=(ROWS,))
    with pytest.raises(fx2onnx.InputError):
        program(torch.ones(3))


def mask_unless_single(x):
    return None if x.shape[0] == 1 else x > 0


def test_branches_that_only_the_caller_can_merge():
    def masked(x):
        mask = mask_unless_single(x)
        return x if mask is None else x * mask

    program = check(masked, *every_path(), dynamic_shapes=(ROWS,), verify=True)
    assert operators(program).count("If") == 1


RAMPS = {}


def cached_by_size(x):
    key = x.shape[0], x.dtype
    if key not in RAMPS:
        RAMPS[key] = torch.arange(x.shape[0], dtype=x.dtype).unsqueeze(1)
    return x + RAMPS[key] * {3: 2.0}.get(len(x), 1.0)


@pytest.mark.parametrize("earlier_calls", [0, 2])
def test_a_cache_by_size_serves_every_size_and_is_left_alone(earlier_calls):
    RAMPS.clear()
    for x in every_path()[:earlier_calls]:
        cached_by_size(x)
    program = fx2onnx.export(cached_by_size, (every_path()[0],), dynamic_shapes=(ROWS,))
    assert len(RAMPS) == earlier_calls
    for x in every_path():
        torch.testing.assert_close(program(x)[0], cached_by_size(x))


def test_the_old_constructors_take_dynamic_sizes():
    def made(x):
        return torch.Tensor(len(x), 6).zero_() + x.new(len(x), 1).fill_(2) + torch.LongTensor([len(x)])

    check(made, *every_path(), dynamic_shapes=(ROWS,))


def test_the_else_of_a_loop():
    def first_large(x):
        for index in range(len(x)):
            if x[index, 0] > x[index, 1]:
                break
        else:
            index = -1
        return x[index]

    check(first_large, *every_path(), dynamic_shapes=(ROWS,))
