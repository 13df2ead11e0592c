"""Inner values that are added to a graph's outputs."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fx2onnx
from tests.support import ROWS, net


def outputs_of(model, x, intermediates):
    program = fx2onnx.export(model, x[:2], dynamic_shapes=(ROWS,), intermediates=intermediates, verify=True)
    return dict(zip((value.name for value in program.model.graph.outputs), program(x)))


def test_a_modules_output_survives_folding_and_later_writes():
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.ReLU(inplace=True)).eval()
    model[1].running_mean += 1
    found = outputs_of(model, x := torch.randn(5, 2, 4), ["0", "1"])
    assert list(found) == ["output", "0", "1"]
    assert_close(list(found.values()), [model(x), model[0](x), model[:2](x)])


@pytest.mark.filterwarnings("ignore:The model is in training mode")
def test_the_steps_of_batch_norm():
    names = {"batch_mean": "0:var_mean[1]", "inverse_deviation": "0:rsqrt"}
    found = outputs_of(nn.Sequential(nn.BatchNorm1d(3)), x := torch.randn(5, 3, 4), names)
    assert_close(found["batch_mean"].flatten(), x.mean((0, 2)))
    assert_close(found["inverse_deviation"].flatten(), (x.var((0, 2), correction=0) + 1e-5).rsqrt())


def test_every_step_that_explain_names_can_be_an_output():
    model, x = nn.Sequential(nn.LayerNorm(4)).eval(), torch.randn(5, 4)
    (operation,) = fx2onnx.explain(model, x, dynamic_shapes=(ROWS,)).operations
    found = outputs_of(model, x, [f"0:{step.name}" for step in operation.steps])
    assert len(found) > len(operation.steps) > 3
    assert_close(list(found.values())[-1], model(x))


def test_a_module_that_is_called_twice():
    model = net(lambda self, x: self.step(self.step(x)) + 1, step=nn.Tanh())
    found = outputs_of(model, x := torch.randn(3, 2), ["step"])
    assert_close([found["step"], found["step#2"]], [x.tanh(), x.tanh().tanh()])


@pytest.mark.parametrize(
    ("choice", "message"),
    [("stpe", "closest are step"), ("step", "inside a branch"), ("idle", "never called")],
)
def test_what_cannot_be_an_output(choice, message):
    model = net(lambda self, x: self.step(x) if x.sum() > 0 else x, step=nn.Tanh(), idle=nn.ReLU())
    with pytest.raises(fx2onnx.InputError, match=message):
        fx2onnx.export(model, torch.ones(2), intermediates=[choice])
