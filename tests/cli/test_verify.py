import json
from pathlib import Path

import onnx
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from fx2onnx.cli import app

LINEAR = ["torch.nn:Linear", "--arg", "3", "--arg", "2", "--weights", "w.safetensors"]


def command(*arguments):
    return CliRunner().invoke(app, list(arguments))


@pytest.fixture(autouse=True)
def layer(project):
    layer = torch.nn.Linear(3, 2).eval()
    save_file(layer.state_dict(), "w.safetensors")
    assert not command("export", *LINEAR, "--input", "input=float32[batch=2,3]", "-o", "m.onnx").exit_code
    return layer


def test_the_file_says_what_inputs_to_try():
    result = command("verify", "m.onnx", *LINEAR, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verified"]) == (0, True)
    assert "batch=1" in [call["description"] for call in report["calls"]]
    assert "largest error" in command("verify", "m.onnx", *LINEAR).stdout


@pytest.mark.filterwarnings("ignore")
def test_a_file_of_another_exporter(layer):
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(layer, (torch.ones(2, 3),), "other.onnx", dynamo=False, **names)
    assert "n=1" in command("verify", "other.onnx", *LINEAR).stdout


def test_other_weights_are_named(layer):
    save_file(layer.state_dict() | {"bias": torch.ones(2)}, "w.safetensors")
    result = command("verify", "m.onnx", *LINEAR, "--json")
    diagnosis = json.loads(result.stdout)["diagnosis"]
    assert (result.exit_code, diagnosis["cause"], diagnosis["culprit"]) == (1, "weights", "bias")


def test_an_edited_graph_fails_and_is_left_alone():
    model = onnx.load("m.onnx")
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("alpha", 2.0))
    onnx.save(model, "m.onnx")
    result = command("verify", "m.onnx", *LINEAR, "--reproducer", "fault.py")
    assert result.exit_code == 1
    assert "first operator to diverge is aten.linear" in result.stderr
    assert Path("fault.py").exists()
    assert onnx.load("m.onnx") == model


def test_state_and_intermediates_are_matched():
    source = ["torch.nn:BatchNorm1d", "--arg", "3", "--train", "--input", "input=float32[batch=4,3]"]
    assert not command(
        "export", *source, "--state-as-inputs", "--intermediate", ":rsqrt", "-o", "m.onnx"
    ).exit_code
    assert "largest error" in command("verify", "m.onnx", *source).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx", *LINEAR], "Cannot read absent.onnx"),
        (["nets.py", *LINEAR], "not an ONNX file"),
        (["empty.onnx", *LINEAR], "holds no graph"),
        (["m.onnx", *LINEAR, "--input", "input=float32[3]"], "The file takes input of the shape"),
        (["m.onnx", *LINEAR, "--rtol", "-1"], "rtol cannot be"),
        (["m.onnx", *LINEAR, "--reproducer", "m.onnx"], "End its name in .py"),
        (["m.onnx", "nets.py:Tied", *["--input", "float32[2,3]"] * 2], "do not fit the model's"),
    ],
)
def test_bad_input(arguments, message):
    Path("empty.onnx").touch()
    result = command("verify", *arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
