import json
from pathlib import Path

from typer.testing import CliRunner

from fx2onnx.cli import app

CONVOLUTION = ["torch.nn:Conv2d", *["--arg", "3", "--arg", "4", "--arg", "3"], "--input", "float32[1,3,8,8]"]


def explain(*arguments):
    return CliRunner().invoke(app, ["explain", *arguments])


def test_batch_norm_shows_its_steps_and_code():
    text = explain(
        "torch.nn:BatchNorm2d", "--arg", "4", "--input", "input=float32[2,4,8,8]", "--train"
    ).stdout
    for part in (
        "var_mean(",
        "1e-05",
        "rsqrt(",
        "updates running_var",
        "decompositions.py:",
        "batch_norm_cpu",
    ):
        assert part in text


def test_json_has_the_cost():
    assert json.loads(explain(*CONVOLUTION, "--json").stdout)["multiply_adds"] == 6 * 6 * 4 * 27


def test_a_page_is_written_but_never_over_the_source():
    assert not explain(*CONVOLUTION, "--html", "page.html").exit_code
    assert "aten.conv2d" in Path("page.html").read_text()
    assert "is read from" in explain("nets.py:built", "--input", "float32[2,3]", "--html", "nets.py").stderr


def test_an_unknown_module_gets_suggestions():
    result = explain("nets.py:built", "--input", "float32[2,3]", "--module", "bdy")
    assert result.exit_code == 1
    assert "body" in result.stderr
