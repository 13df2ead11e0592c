"""The check that an export gets by default."""

import io
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import fx2onnx
from fx2onnx import VerificationError, extend
from tests.support import net
from tests.verification.test_branches import counting_down, doubling, growing
from tests.verification.test_comparison import NAMED_ROWS, randn


def gated(x):
    return x.tanh() if x.mean() > 5 else x


@pytest.fixture
def wrong_tanh():
    with extend.scope():
        extend.lowers(torch.ops.aten.tanh)(lambda g, x: g.Sin(x))
        yield


def test_converted_control_flow_is_checked_unless_the_caller_declines(wrong_tanh, tmp_path):
    with pytest.raises(VerificationError, match=r"(?s)lowering of aten.tanh.*verify=False"):
        fx2onnx.export(gated, (randn(4, 3),), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
    fx2onnx.export(gated, (randn(4, 3),), verify=False)


def test_a_condition_that_the_graph_has_lost_is_found():
    def forward(x):
        if x.mean() > 3 and not torch.compiler.is_exporting():
            x = x * 2
        return x + 1

    with pytest.raises(VerificationError, match=r"x \+4"):
        fx2onnx.export(forward, (randn(4, 3),))


def test_calls_of_torchs_exporter_are_checked_too(wrong_tanh):
    model = net(lambda self, x: gated(x))
    with fx2onnx.torch_onnx_backend():
        with pytest.raises(VerificationError):
            torch.onnx.export(model, (randn(4, 3),), io.BytesIO())
        torch.onnx.export(model, (randn(4, 3),), io.BytesIO(), verify=False)


def test_a_plain_model_is_never_run(wrong_tanh, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    fx2onnx.export(nn.Tanh().eval(), (randn(4, 3),), dynamic_shapes=NAMED_ROWS)


def test_without_the_runtime_the_file_is_written_with_a_warning(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(fx2onnx.ExportWarning, match="not compared") as caught:
        fx2onnx.export(gated, (randn(4, 3),), tmp_path / "m.onnx")
    assert [warning.message.kind for warning in caught] == ["unverified"]
    assert (tmp_path / "m.onnx").exists()


def test_large_weights_are_copied_only_for_a_graph_with_control_flow(wrong_tanh, monkeypatch):
    def alike(self, x):
        return self.layer(x).tanh() * (1 if x.shape[0] > 5 else 1)  # noqa: RUF034

    monkeypatch.setattr("fx2onnx.api.default_check._MOST_BYTES_OF_ANY_GRAPH", 0)
    fx2onnx.export(net(alike, layer=nn.Linear(3, 3)), (randn(4, 3),), dynamic_shapes=NAMED_ROWS)
    model = net(lambda self, x: self.layer(gated(x)), layer=nn.Linear(3, 3))
    with pytest.raises(VerificationError):
        fx2onnx.export(model, (randn(4, 3),))
    monkeypatch.setattr("fx2onnx.api.default_check._MOST_BYTES_WHERE_FAULTS_ARE_LIKELY", 0)
    with pytest.warns(fx2onnx.ExportWarning, match="second copy"):
        fx2onnx.export(model, (randn(4, 3),))


def rejecting(x):
    if x.mean() < 100:
        raise ValueError
    return x


@pytest.mark.parametrize("forward", [doubling, growing, counting_down, rejecting])
def test_an_example_without_a_result_is_exported(forward):
    fx2onnx.export(forward, (torch.zeros(3, 3),), dynamic_shapes=NAMED_ROWS)


def at_random(x):
    return x[:1] if torch.rand(()) > 0.5 else x * 2


def redrawing(x):
    while torch.rand(()) > 0.3:
        x = torch.cat([x, x[:1]])
    return x


def at_zero(x):
    return x + 1 if (x - x.mean()).mean() > 0 else x - 1


def at_one(x):
    if x.mean() < 10:
        return x + 1 if x.flatten().softmax(0).sum() >= 1 else x[:1]
    return x


def in_python(x):
    return x * (2 if nn.functional.normalize(x.flatten(), dim=0).norm().item() < 1 else 3)


def overflowing(x):
    return (x.exp() / x.exp().sum()).relu() if x.mean() > 200 else x


def of_logarithms(x):
    return nn.functional.max_pool1d(x.log(), 2, 1) if x.mean() < -0.5 else x[:, 1:]


def tied(x):
    return x.relu().flatten().topk(3)[1] if x.mean() < -2 else x.flatten().argsort()[:3]


def chaotic(x):
    return (x * x * 50).sin() if x.mean() > 500 else x


@pytest.mark.parametrize(
    "forward", [at_random, redrawing, at_zero, at_one, in_python, overflowing, of_logarithms, tied, chaotic]
)
@pytest.mark.sampled(3)
def test_what_eager_leaves_open_gives_no_alarm(forward):
    for seed in range(6):
        torch.manual_seed(seed)
        fx2onnx.export(forward, (torch.randn(4, 37),), dynamic_shapes=NAMED_ROWS)


def test_the_model_and_all_generators_are_left_as_they_were():
    def forward(self, x):
        self.total += x.sum(0)
        if not torch.compiler.is_exporting():
            random.random(), np.random.rand(), torch.rand(1, generator=self.generator)
        x = x.add_(1) + torch.rand_like(x)
        return x * 2 if x.mean() > 0 else x

    def state():
        tensors = model.total, x, torch.get_rng_state(), model.generator.get_state()
        return [tensor.tolist() for tensor in tensors], random.getstate(), str(np.random.get_state())

    model, x = net(forward, generator=torch.Generator()), randn(4, 3)
    model.register_buffer("total", torch.zeros(3))
    before = state()
    fx2onnx.export(model, (x,), dynamic_shapes=NAMED_ROWS)
    assert state() == before
