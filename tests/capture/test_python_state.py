"""An export leaves Python and torch as it found them, and warns of state that the graph does not carry."""

import functools
import random
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

import fx2onnx
from tests.support import ROWS, check, net

X = torch.arange(24.0).view(4, 6)


def previous_frame(self, x):
    y = x if self.state is None else x - self.state
    self.state = x
    return y


def first_call_sets_the_mean(self, x):
    if self.state is None:
        self.state = x.mean()
    return x - self.state


def history(self, x):
    self.state.append(x)
    return torch.stack(self.state).mean(0)


def count_in_a_dict(self, x):
    self.state["step"] += 1
    return x * (self.state["step"] > 100)


def count_in_an_array(self, x):
    self.state += 1
    return x * float(self.state[0])


@pytest.mark.parametrize(
    ("forward", "make"),
    [
        (previous_frame, lambda: None),
        (first_call_sets_the_mean, lambda: None),
        (history, list),
        (count_in_a_dict, lambda: {"step": 0}),
        (count_in_an_array, lambda: np.zeros(1)),
    ],
)
def test_state_that_later_calls_read_is_warned_of_and_put_back(forward, make):
    model = net(forward, state=make())
    with pytest.warns(fx2onnx.ExportWarning, match="forward changes.*state") as caught:
        fx2onnx.export(model, (X,))
    assert len(caught) == 1
    np.testing.assert_equal(model.state, make())


def grid(self, x):
    if self.state.shape != x.shape:
        self.state = torch.arange(x.numel()).view(x.shape).float()
    return x + self.state


def growing_table(self, x):
    if len(x) > self.length:
        self.length, self.state = len(x), torch.arange(len(x))[:, None].float()
    return x * self.state[: len(x)]


def last_activations(self, x):
    self.log.append(x)
    self.peak = x.max()
    return x * 2


@pytest.mark.parametrize("shapes", [None, (ROWS,)])
@pytest.mark.parametrize("forward", [grid, growing_table, last_activations])
def test_caches_and_logs_are_not_warned_of(forward, shapes):
    model = net(forward, state=torch.zeros(1, 1), length=1, log=[])
    check(model, X, X * 2, dynamic_shapes=shapes)
    assert (model.length, model.log, model.state.shape) == (1, [], (1, 1))


@pytest.mark.parametrize(
    "draw",
    [
        *(random.random, np.random.rand, random.Random(0).random, np.random.default_rng(0).random),
        *(lambda: np.random.default_rng().random(), lambda: random.SystemRandom().random()),
    ],
)
def test_a_draw_that_is_baked_in_is_warned_of(draw):
    with pytest.warns(fx2onnx.ExportWarning, match="random numbers"):
        fx2onnx.export(lambda x: x + draw(), (X,))


def test_a_generator_that_forward_seeds_is_not_warned_of():
    check(lambda x: x + np.random.default_rng(3).random() + random.Random(3).random(), X)


FEATURES = {}


def test_no_proxy_stays_in_a_cache_a_global_or_a_hook():
    table, seen = functools.lru_cache(lambda n: torch.arange(n).cos()), {}

    def forward(self, x):
        FEATURES["last"] = self.layer(x)
        return x * table(6)

    model = net(forward, layer=nn.Linear(6, 6))
    model.layer.register_forward_hook(lambda module, args, result: seen.update(result=result))
    fx2onnx.export(model, (X,), dynamic_shapes=(ROWS,))
    assert (FEATURES, seen, type(table(6))) == ({}, {}, torch.Tensor)


def patched_things():
    classes = (torch.SymInt, torch.SymBool, torch.SymFloat, nn.RNNBase)
    flags = torch.compiler.is_compiling(), torch.onnx.is_in_onnx_export(), sys.gettrace(), "type" in globals()
    return [dict(vars(kind)) for kind in classes], flags, torch._C._len_torch_dispatch_stack()


def test_exports_in_several_threads_are_right_and_leave_no_patch():
    before, programs = patched_things(), {}

    def export(scale):
        def function(x):
            return x * scale if x.mean() > 0 and type(len(x)) is int else -x

        programs[scale] = fx2onnx.export(function, (X,), dynamic_shapes=(ROWS,))

    threads = [threading.Thread(target=export, args=(scale,)) for scale in (2, 3, 4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert patched_things() == before
    assert [programs[scale](X)[0].equal(X * scale) for scale in (2, 3, 4)] == [True] * 3


def test_ctrl_c_is_not_swallowed_and_leaves_no_patch(ctrl_c):
    def function(x):
        try:
            if type(x) is torch.Tensor and x.mean() > 0:
                signal.raise_signal(signal.SIGINT)
        except BaseException:
            pass
        return x + 1

    before, code = patched_things(), function.__code__
    with pytest.raises(KeyboardInterrupt):
        fx2onnx.export(function, (X,))
    assert patched_things() == before and function.__code__ is code


def test_a_function_that_a_library_generates_and_caches_still_works_after_the_export():
    @functools.cache
    def generated():
        namespace = {}
        exec("import torch\ndef double(x): return torch.add(x, x)", namespace)
        return namespace["double"]

    check(lambda x: generated()(x), torch.ones(2))
