"""Faults are planted in the middle of real models, and must be located and told apart."""

import subprocess
import sys

import onnxruntime
import pytest
import torch
import torchvision
from torch import nn

import fx2onnx
from fx2onnx import extend, passes
from fx2onnx.builder import inputs_of, origin_of
from fx2onnx.passes.rewriter.driver import Rules
from fx2onnx.verification import checker
from tests.integrations.transformers.tiny import left_padded, tiny
from tests.support import net

aten = torch.ops.aten


def resnet():
    torch.manual_seed(0)
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, num_classes=3)
    return model.eval(), (torch.randn(2, 3, 32, 32),)


def bert():
    return tiny("bert", None, num_hidden_layers=4), left_padded(7, 4)


def failure_of(model, args, **options):
    with pytest.raises(fx2onnx.VerificationError) as caught:
        fx2onnx.export(model, args).verify(**options)
    assert len(str(caught.value).splitlines()) <= 25
    return caught.value


def spoil_lowering(operator, op_type, module):
    @extend.lowers(operator)
    def spoilt(g, x, *options, **named):
        return g.op(op_type, x) * 1.1 if g.origin.location.module == module else NotImplemented


def spoil_pass(monkeypatch, op_type, module):
    rules = Rules()

    @rules.rewrites(op_type)
    def take_the_absolute(g, node):
        return g.Abs(inputs_of(node)[0]) if origin_of(node).location.module == module else None

    monkeypatch.setattr(passes, "_simplify", Rules(passes._simplify, rules))


@pytest.fixture(autouse=True)
def forgetting():
    with extend.scope():
        yield


PLANTED = [
    (resnet, aten.relu, "Relu", "layer2.0.relu", "torchvision/models/resnet.py"),
    (
        bert,
        aten.gelu,
        "Gelu",
        "encoder.layer.2.intermediate.intermediate_act_fn",
        "transformers/activations.py",
    ),
]


@pytest.mark.parametrize("cause", ["lowering", "pass"])
@pytest.mark.parametrize(("make", "operator", "op_type", "module", "file"), PLANTED, ids=["resnet", "bert"])
@pytest.mark.sampled(2)
def test_a_planted_fault_is_located(make, operator, op_type, module, file, cause, monkeypatch):
    if cause == "lowering":
        spoil_lowering(operator, op_type, module)
    else:
        spoil_pass(monkeypatch, op_type, module)
    sessions, start = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: sessions.append(1) or start(*a, **k))

    error = failure_of(*make())
    found = error.diagnosis
    assert (found.cause, found.location.module, found.location.file) == (cause, module, file)
    assert found.operator.startswith(str(operator))
    assert found.culprit == (str(operator) if cause == "lowering" else "take_the_absolute")
    assert module in str(error)
    assert len(sessions) < 20


def test_a_users_pass_is_named():
    @extend.add_pass
    def swap_activations(model):
        for node in model.graph:
            node.op_type = node.op_type.replace("Tanh", "Sigmoid")

    found = failure_of(
        nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)).eval(), torch.ones(2, 3)
    ).diagnosis
    assert (found.cause, found.location.module) == ("pass", "1")
    assert "swap_activations" in found.culprit


def test_a_fault_inside_a_loop_is_located():
    def forward(self, x):
        while x.abs().sum() < 20:
            x = x * 2 + self.inner(x)
        return x

    spoil_lowering(aten.tanh, "Tanh", "inner")
    found = failure_of(net(forward, inner=nn.Tanh()), torch.ones(3)).diagnosis
    assert (found.cause, found.location.module) == ("lowering", "inner")


def test_the_runtimes_optimiser_is_told_from_the_graph(monkeypatch):
    class Spoilt(checker.Session):
        def run(self, *args):
            return [result + 1 for result in super().run(*args)]

    monkeypatch.setattr(checker, "Session", Spoilt)
    error = failure_of(nn.Linear(3, 2).eval(), torch.ones(2, 3))
    assert error.diagnosis.cause == "runtime"
    assert "graph_optimization_level" in str(error)


def test_rounding_is_told_from_a_fault():
    assert failure_of(*bert(), rtol=1e-9, atol=0).diagnosis.cause == "rounding"


def test_a_model_that_has_changed_is_told_from_a_fault():
    model = net(lambda self, x: self.layer(x) * self.factor, layer=nn.Linear(3, 2), factor=2)
    program = fx2onnx.export(model, torch.ones(2, 3))
    model.factor = 3
    with pytest.raises(fx2onnx.VerificationError) as caught:
        program.verify()
    assert caught.value.diagnosis.cause == "capture"


def test_a_mismatch_never_replaces_a_file(tmp_path):
    (path := tmp_path / "m.onnx").write_text("good")
    spoil_lowering(aten.tanh, "Tanh", "")
    with pytest.raises(fx2onnx.VerificationError):
        fx2onnx.export(nn.Tanh().eval(), torch.ones(2), path, verify=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["good"]


def test_the_reproducer_is_small_and_fails_without_torch(tmp_path):
    spoil_lowering(aten.relu, "Relu", "layer2.0.relu")
    script = tmp_path / "fault.py"
    assert str(script) in str(failure_of(*resnet(), reproducer=script))

    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 100_000
    assert "import torch" not in script.read_text()
    assert (
        "Not equal to tolerance"
        in subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    )
