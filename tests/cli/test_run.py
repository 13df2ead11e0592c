import sys

import onnx
import pytest
import torch
from typer.testing import CliRunner

from fx2onnx.cli import app

SCRIPT = """
import sys
from torch.onnx import export
from neighbour_of_script import model, x

if __name__ == "__main__":
    print(sys.argv[1:])
    export(model, x, "m.onnx", dynamo=False, opset_version=int(sys.argv[1]))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/neighbour_of_script.py").write_text(
        "import torch\nmodel, x = torch.nn.ReLU(), torch.ones(2)"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    original = torch.onnx.export

    def invoke(source, *words):
        (tmp_path / "tools/script.py").write_text(source)
        result = CliRunner().invoke(app, ["run", *words])
        assert torch.onnx.export is original
        return result

    return invoke


def test_the_script_gets_all_that_follows_its_name(run):
    result = run(SCRIPT, "tools/script.py", "17", "--opset", "19", "--help", "--", "-m")
    assert (result.exit_code, result.stdout.strip()) == (
        0,
        str(["17", "--opset", "19", "--help", "--", "-m"]),
    )
    model = onnx.load("m.onnx")
    assert (model.producer_name, model.opset_import[0].version) == ("fx2onnx", 17)


def test_an_old_opset_is_refused_unless_overruled(run):
    result = run(SCRIPT, "tools/script.py", "9")
    assert result.exit_code == 1
    assert "opset_version=9" in result.stderr and "script.py:8" in result.stderr
    assert "Traceback" not in result.stderr
    assert run(SCRIPT, "--opset", "18", "tools/script.py", "9").exit_code == 0
    assert onnx.load("m.onnx").opset_import[0].version == 18


def test_the_scripts_own_endings(run):
    assert run("raise SystemExit(7)", "tools/script.py").exit_code == 7
    result = run("{}['key']", "tools/script.py")
    assert result.exit_code == 1
    assert "KeyError" in result.stderr and "runpy" not in result.stderr
    assert "SyntaxError" in run("def", "tools/script.py").stderr


def test_a_module_that_exports_nothing(run):
    result = run("print(__name__)", "-m", "tools.script")
    assert (result.exit_code, result.stdout) == (0, "__main__\n")
    assert "did not call torch.onnx.export" in result.stderr


def test_a_missing_script(run):
    result = run("", "absent.py")
    assert result.exit_code == 1 and "There is no file absent.py" in result.stderr
