import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from typer.testing import CliRunner

import fx2onnx
from fx2onnx.cli import app

NET = ["nets.py:built", "--input", "x=float32[batch=2,3]"]


def export(*arguments, output="m.onnx"):
    return CliRunner().invoke(app, ["export", *arguments, "-o", output])


def summary_of(*arguments):
    result = export(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def run(**inputs):
    return onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"]).run(None, inputs)[0]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fx2onnx", "export", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "x=float32[batch=2,3,224,224]" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "onnx", "numpy"}


def test_the_file_computes_with_the_given_weights_at_any_batch_size():
    layer = torch.nn.Linear(3, 2)
    torch.save(layer.state_dict(), "w.pt")
    result = export(
        *[
            "torch.nn:Linear",
            "--arg",
            "3",
            "--arg",
            "2",
            "--weights",
            "w.pt",
            "--input",
            "input=float32[batch=2,3]",
        ]
    )
    assert (result.exit_code, result.stderr) == (0, "")
    for fact in ("input: float32[batch, 3]", "float32[batch, 2]", "Nodes", "Size", "largest error"):
        assert fact in result.stdout
    x = torch.arange(15.0).view(5, 3)
    np.testing.assert_allclose(run(input=x.numpy()), layer(x).detach(), atol=1e-5)


def test_json_is_all_that_standard_output_holds():
    summary = summary_of(*NET, "--opset", "18")
    assert summary["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 3]}]
    assert summary["bytes"] == Path("m.onnx").stat().st_size
    assert summary["nodes"] == len(onnx.load("m.onnx").graph.node)
    assert (summary["opset"], summary["verified"], summary["warnings"]) == (18, True, [])
    assert summary["calls_checked"] > 1
    assert summary["largest_error"] < 1e-5


def test_the_bundled_example_needs_no_input_and_gives_the_same_bytes_each_time():
    assert summary_of("fx2onnx.examples:classifier")["verified"]
    first = Path("m.onnx").read_bytes()
    assert not summary_of("fx2onnx.examples:classifier", "--no-verify")["verified"]
    assert Path("m.onnx").read_bytes() == first
    assert run(images=np.ones((3, 3, 17, 9), np.float32)).shape == (3, 10)


def test_a_pt2_file_keeps_its_dynamic_sizes():
    layer, sizes = torch.nn.Linear(3, 2).eval(), ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(layer, (torch.ones(2, 3),), dynamic_shapes=sizes), "layer.pt2")
    assert summary_of("layer.pt2")["verified"]
    x = torch.ones(7, 3)
    np.testing.assert_allclose(run(input=x.numpy()), layer(x).detach(), atol=1e-5)


def test_what_differs_between_input_files_stays_variable():
    for rows in (2, 5):
        np.savez(f"{rows}.npz", x=np.ones((rows, 3), np.float32), scale=rows / 4)
    x, scale = summary_of("nets.py:built", "--inputs", "2.npz", "--inputs", "5.npz")["inputs"]
    assert isinstance(x["shape"][0], str)
    assert (scale["name"], scale["shape"]) == ("scale", [])


def test_random_weights_are_pointed_out():
    result = export("nets.py:Net", *NET[1:])
    assert result.exit_code == 0
    assert "warning: The weights are random" in result.stderr


def test_training_mode_is_random_and_needs_no_warning():
    summary = summary_of(*NET, "--train")
    assert (summary["outputs_checked_by_shape_only"], summary["warnings"]) == (["output"], [])


def test_without_the_runtime_the_file_is_written_and_said_to_be_unverified(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    summary = summary_of(*NET)
    assert not summary["verified"]
    assert "pip install onnxruntime" in summary["warnings"][0]
    onnx.checker.check_model("m.onnx")


def test_a_mismatch_does_not_replace_a_good_file(monkeypatch):
    true_export = fx2onnx.export

    def faulty_export(*args, **kwargs):
        program = true_export(*args, **kwargs)
        next(node for node in program.model.graph if node.op_type == "Tanh").op_type = "Sigmoid"
        return program

    monkeypatch.setattr("fx2onnx.api.export.export", faulty_export)
    Path("m.onnx").write_text("good")
    result = export("torch.nn:Tanh", "--input", "input=float32[4]")
    assert result.exit_code == 1
    assert "differs" in result.stderr
    assert Path("m.onnx").read_text() == "good"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nets.py:built"], "--input 'x="),
        (["nets.py:built", "--input", "x=float32[2,4]"], "nets.py:"),
        (["nets.py:Opaque", "--input", "x=float32[3,3]"], "nets.opaque"),
        ([*NET, "--weights", "absent.pt"], "absent.pt does not exist"),
        ([*NET, "--opset", "9"], "Opset 9"),
        ([*NET, "--target", "phone"], "portable"),
    ],
)
def test_bad_input_gets_a_few_lines_and_no_file(arguments, cause):
    result = export(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert isinstance(result.exception, SystemExit)
    assert cause in result.stderr
    assert "Unexpected" not in result.stderr
    assert len(result.stderr.splitlines()) < 10
    assert not Path("m.onnx").exists()


def test_the_traceback_can_be_asked_for():
    assert isinstance(export("nets.py:broken", "--traceback").exception.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("output", "cause"), [("absent/m.onnx", "Create its folder"), ("nets.py", "read from")]
)
def test_a_bad_output_is_found_before_the_model_is_loaded(output, cause):
    result = export(*NET, output=output)
    assert result.exit_code == 1
    assert cause in result.stderr
    assert "chatter" not in result.stderr


def test_names_from_the_model_are_shown_as_text():
    result = export("nets.py:Named[bold]\x1b[2J")
    assert "Named[bold]\\x1b[2J" in result.stderr
    result = export("nets.py:Named", "--input", "x=float32[2]")
    assert result.exit_code == 0
    assert "\x1b" not in result.output


def test_a_terminal_shows_progress():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "fx2onnx", "export", *NET, "-o", "absent/m.onnx"]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}):
        os.close(terminal)
        shown = b""
        while b"error:" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert b"Loading nets.py:built" in shown
