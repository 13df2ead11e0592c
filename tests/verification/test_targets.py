"""Verification in a target's own runtime: in one with known faults, and in the real ones."""

import json
import random
import runpy
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import fx2onnx
from fx2onnx import ExportWarning, VerificationError
from fx2onnx.cli import app
from fx2onnx.runtime import process
from fx2onnx.runtime.target_session import RUNTIMES, TargetRejection, TargetSession
from fx2onnx.targets import PORTABLE, TARGETS
from sweeps.operators.cases import Case
from sweeps.operators.judging import judge
from sweeps.outcomes import Verdict
from tests.support import net
from tests.verification.test_comparison import randn

FAULTY = Path(__file__).with_name("faulty_runtime")
ROWS = ({0: "rows"},)
ONNX_RUNTIME = f"ONNX Runtime {onnxruntime.__version__}"
in_both = pytest.mark.parametrize("target", [pytest.param(t, marks=pytest.mark.consumers) for t in RUNTIMES])


@pytest.fixture(scope="module")
def idle_faulty_processes():
    idle = {}
    yield idle
    for each in idle.values():
        each.stop()


@pytest.fixture
def faulty(monkeypatch, idle_faulty_processes):
    """Puts the faulty runtime in the place of tract, and has the target rewrite nothing for it."""
    monkeypatch.delitem(sys.modules, "tract", raising=False)
    monkeypatch.syspath_prepend(FAULTY)
    monkeypatch.setattr(process, "_idle", idle_faulty_processes)
    monkeypatch.setitem(TARGETS, "tract", replace(PORTABLE, name="tract", runtime="tract"))


def ending_in(operator):
    def forward(x):
        y = (x + 1).relu()
        y = operator(y)
        return y.softmax(1) * 2

    return forward


def failure_of(operator, **options):
    with pytest.raises(VerificationError) as raised:
        fx2onnx.export(ending_in(operator), (randn(2, 3),), target="tract", **options)
    return raised.value


def test_the_report_names_the_runtime(faulty):
    program = fx2onnx.export(ending_in(torch.exp), (randn(2, 3),), dynamic_shapes=ROWS, target="tract")
    report = program.verify()
    assert (report.runtime, report.runtime_note) == ("tract 0.0", "")
    assert "rows=1" in [call.description for call in report.calls]


@pytest.mark.parametrize(
    ("operator", "op_type", "text"),
    [
        (torch.tanh, "Tanh", "The graph in tract differs from PyTorch for the example"),
        (torch.sinh, "Sinh", "tract 0.0 cannot load the graph: Translating node"),
        (torch.atan, "Atan", "An error that names no node"),
    ],
)
def test_a_fault_of_the_runtime_stops_an_export_at_its_line(faulty, tmp_path, operator, op_type, text):
    error = failure_of(operator, f=tmp_path / "m.onnx")
    found = error.diagnosis
    assert (found.cause, found.culprit, found.operator) == ("target", "tract", op_type)
    assert found.location.code == "y = operator(y)"
    assert text in str(error) and "verify=False" in str(error)
    assert not list(tmp_path.iterdir())


def test_calling_a_program_stays_in_onnx_runtime(faulty):
    x, forward = randn(2, 3), ending_in(torch.tanh)
    torch.testing.assert_close(fx2onnx.export(forward, (x,), target="tract", verify=False)(x)[0], forward(x))


def test_a_graph_that_cannot_be_compared_must_still_load(faulty):
    with pytest.warns(ExportWarning, match="random"):
        assert failure_of(lambda y: y.sinh() + random.random()).diagnosis.operator == "Sinh"


def test_a_runtime_that_passes_over_a_check_is_found(faulty):
    def forward(x):
        return x.asinh().squeeze(0)  # of another rank for one row, which is ruled out

    with (
        pytest.warns(ExportWarning),
        pytest.raises(VerificationError, match="passes over the run-time check"),
    ):
        fx2onnx.export(forward, (randn(2, 3),), dynamic_shapes=ROWS, target="tract")


@pytest.mark.exhaustive
def test_an_abort_at_another_size_is_an_error_with_its_line(faulty):
    error = failure_of(torch.erf, dynamic_shapes=ROWS)
    assert "for rows=1" in str(error) and "Its process died (Aborted). one row" in str(error)
    assert (error.diagnosis.operator, error.diagnosis.location.code) == ("Erf", "y = operator(y)")


@pytest.mark.exhaustive
def test_a_session_outlives_an_abort_and_a_hang(faulty):
    def session_of(function):
        program = fx2onnx.export(lambda x: function(x), (randn(2, 3),), dynamic_shapes=ROWS)
        return closing(TargetSession(program.model, RUNTIMES["tract"]))

    x = randn(2, 3)
    with session_of(torch.erf) as session:
        with pytest.raises(TargetRejection, match="died"):
            session.run({"x": x[:1]})
        torch.testing.assert_close(session.run({"x": x})[0], x.erf())
    with session_of(torch.cosh) as session, pytest.raises(TimeoutError):
        session.run({"x": x}, seconds=0.1)


def test_the_quantized_graph_itself_goes_to_the_runtime(faulty):
    model = nn.Sequential(nn.Linear(64, 64)).eval()
    settings = fx2onnx.Quantization("int8", scheme="static")
    with pytest.raises(VerificationError, match="does not run in tract"):
        fx2onnx.export(
            model, (randn(2, 64),), target="tract", quantize=settings, calibration=[(randn(8, 64)[:2],)]
        )
    report = fx2onnx.export(model, (randn(2, 64),), target="tract", quantize="float16").quantization
    assert report.target_runtime == "tract 0.0" and report.target_error == pytest.approx(report.error)
    assert "in tract 0.0" in str(report)


def test_the_commands_name_the_runtime_that_a_file_is_for(faulty, tmp_path):
    def command(*arguments):
        return CliRunner().invoke(app, [*arguments, "--input", "float32[2,3]"])

    path = str(tmp_path / "m.onnx")
    assert "tract 0.0" in command("export", "torch.nn:ReLU", "--target", "tract", "-o", path).stdout
    assert json.loads(command("verify", path, "torch.nn:ReLU", "--json").stdout)["runtime"] == "tract 0.0"
    assert not command("export", "torch.nn:Tanh", "--target", "tract", "-o", path, "--no-verify").exit_code
    found = json.loads(command("verify", path, "torch.nn:Tanh", "--json").stdout)["diagnosis"]
    assert (found["cause"], found["operator"]) == ("target", "Tanh")


@pytest.mark.parametrize(
    ("target", "note"),
    [
        ("portable", ""),
        ("openvino", "OpenVINO was not run, since it is missing: pip install 'fx2onnx[openvino]'"),
        ("tensorrt", "TensorRT was not run"),
        ("web", "was not run"),
    ],
)
def test_the_report_says_when_the_targets_runtime_was_not_used(monkeypatch, target, note):
    monkeypatch.setitem(sys.modules, "openvino", None)
    report = fx2onnx.export(lambda x: x.relu(), (randn(2),), target=target).verify()
    assert report.runtime == ONNX_RUNTIME
    assert note in report.runtime_note and bool(note) == bool(report.runtime_note)


def test_a_script_of_a_runtimes_name_is_not_run(monkeypatch, tmp_path):
    (tmp_path / "tract.py").write_text("raise SystemExit")
    monkeypatch.delitem(sys.modules, "tract", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert not RUNTIMES["tract"].is_installed


@pytest.mark.exhaustive
def test_a_broken_installation_warns_by_default_and_fails_on_request(faulty, monkeypatch, tmp_path):
    (tmp_path / "tract").mkdir()
    (tmp_path / "tract/__init__.py").write_text("raise OSError('no such library')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(process, "_idle", {})
    with pytest.warns(ExportWarning, match="tract does not start: OSError: no such library"):
        program = fx2onnx.export(lambda x: x.relu(), (randn(2),), target="tract")
    with pytest.raises(fx2onnx.ExportError, match="pip install"):
        program.verify()


@pytest.mark.exhaustive
def test_the_reproducer_runs_in_the_runtime_at_fault(faulty, tmp_path):
    program = fx2onnx.export(ending_in(torch.tanh), (randn(2, 3),), target="tract", verify=False)
    with pytest.raises(VerificationError):
        program.verify(reproducer=tmp_path / "fault.py")
    try:
        with pytest.raises(AssertionError, match="Not equal"):
            runpy.run_path(tmp_path / "fault.py")
    finally:
        del sys.modules["tract"]


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("operator", "verdict"), [("exp", Verdict.PASS), ("sinh", Verdict.FAILS), ("tanh", Verdict.WRONG)]
)
def test_the_sweep_tells_a_failure_from_a_wrong_answer(faulty, operator, verdict):
    assert judge(Case(operator, "float32", "static"), target="tract", runtime="tract").verdict is verdict


@in_both
def test_a_network_is_verified_in_the_real_runtime(target):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 64)).eval()
    program = fx2onnx.export(model, (randn(2, 3, 6, 6),), dynamic_shapes=ROWS, target=target)
    report = program.verify()
    assert report.runtime.startswith(RUNTIMES[target].name) and len(report.calls) > 2
    calls = [(torch.randn(2, 3, 6, 6),) for _ in range(8)]
    settings = fx2onnx.Quantization("int8", scheme="static")
    quantized = fx2onnx.export(
        model, calls[0], target=target, quantize=settings, calibration=calls
    ).quantization
    assert quantized.target_runtime == report.runtime and 0 < quantized.target_error < 0.05


@in_both
def test_an_operator_that_the_real_runtime_lacks_is_found(monkeypatch, target):
    monkeypatch.setitem(TARGETS, target, replace(PORTABLE, name=target, runtime=RUNTIMES[target].name))
    with pytest.raises(VerificationError, match="cannot load") as raised:
        fx2onnx.export(net(lambda self, x: torch.linalg.det(x.relu()) + 1), (randn(3, 3),), target=target)
    assert raised.value.diagnosis.operator == "Det"


@pytest.mark.consumers
def test_openvinos_telemetry_is_never_imported(monkeypatch, tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(process, "_idle", {})
    assert fx2onnx.export(lambda x: x.relu(), (randn(2),), target="openvino").verify().runtime != ONNX_RUNTIME
    assert not (tmp_path / "imported").exists()
