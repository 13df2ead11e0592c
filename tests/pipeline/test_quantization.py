"""What all schemes share: calibration calls, activations, the search, the report and verification."""

import io

import onnx_ir as ir
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fx2onnx
from fx2onnx import InputError, Quantization, VerificationError
from fx2onnx.core.signature import Call
from fx2onnx.passes.quantization.layers import find_layers, number_values
from fx2onnx.pipeline import quantizing
from fx2onnx.pipeline.quantization import progress, segments
from fx2onnx.pipeline.quantization.activations import GraphCalibrator
from fx2onnx.pipeline.quantization.calls import read_calls
from fx2onnx.pipeline.quantization.metrics import KL_DIVERGENCE, RELATIVE_ERROR, Metric
from fx2onnx.verification import load_graph, verify_file

BATCH = ({0: "batch"},)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Towers(nn.Module):
    """Six layers of one size, of which the third counts a hundred times as much."""

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(nn.Linear(64, 64) for _ in range(6))

    def forward(self, x):
        return sum(tower(x) * (100 if index == 2 else 1) for index, tower in enumerate(self.towers))


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.rare, self.never = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        rows = []
        for row in x:
            rows.append(self.step(row + 1))
            if row[0] > 0:
                x = x + self.rare(row * 2)
        if x.sum() > 1e6:
            x = self.never(x * 3)
        return x, torch.stack(rows)


def calls(count=8, width=64):
    return [(torch.randn(4 + index, width),) for index in range(count)]


def export(model, quantize="int4", width=64, **options):
    return fx2onnx.export(
        model.eval(), (torch.randn(3, width),), dynamic_shapes=BATCH, quantize=quantize, **options
    )


def formats(program):
    return {layer.module: layer.format for layer in program.quantization.layers}


def test_the_layer_that_hurts_is_found_widened_and_reported():
    program = export(Towers(), calibration=iter(calls()))
    report, worst = program.quantization, program.quantization.layers[0]
    assert (worst.module, worst.format) == ("towers.2", "int8")
    assert worst.share > 0.99 and worst.source.endswith(f".py:{Towers.forward.__code__.co_firstlineno + 1}")
    assert report.error < report.narrowest_error / 5
    assert (report.calibration_calls, report.measured_on) == (7, "1 held-out call")
    assert report.milliseconds > 0 and report.float_milliseconds > 0
    assert "towers.2" in str(report) and "within the budget of 0.5" in str(report)


def test_a_budget_of_error_is_met_with_few_layers():
    program = export(Towers(), Quantization("int4", max_error=0.004), calibration=calls())
    assert program.quantization.error <= 0.004
    assert formats(program)["towers.2"] == "float"
    assert list(formats(program).values()).count("int4") >= 3


def test_a_budget_of_size_is_kept_and_spent():
    model = Towers()
    least = export(model, verify=False).quantization.bytes
    program = export(model, Quantization("int4", max_size=least + 5000), f=(file := io.BytesIO()))
    assert least + 2500 < len(file.getvalue()) <= least + 5000
    assert formats(program)["towers.2"] == "int8"
    with pytest.raises(InputError, match="smallest file in int4"):
        export(model, Quantization("int4", max_size=least - 1))
    with pytest.raises(InputError, match="Raise max_error or max_size"):
        export(model, Quantization("int4", max_size=least + 10, max_error=1e-3))


def test_kept_modules():
    program = export(Towers(), Quantization("int4", keep=["towers.[01]"]), verify=False)
    assert [module for module, name in formats(program).items() if name == "float"] == [
        "towers.0",
        "towers.1",
    ]
    assert program.quantization.error is None
    with pytest.raises(InputError, match="No layer to keep matches 'head'"):
        export(Towers(), Quantization("int4", keep=["head"]))
    with pytest.warns(fx2onnx.ExportWarning, match="Nothing was quantized"):
        export(Towers(), Quantization("int4", keep=["towers"]))


class Cancelling(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
        self.b.weight.data = self.a.weight.data + 1e-3 * torch.randn(64, 64)

    def forward(self, x):
        return self.a(x) - self.b(x)


def test_a_ruined_file_is_not_written_and_calibration_rescues_it(tmp_path):
    with pytest.raises(
        VerificationError, match=r"(?s)too far from the float graph.*budget is 0.5.*test_quantization"
    ):
        export(Cancelling(), f=tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    assert export(Cancelling(), calibration=calls()).quantization.error <= 0.5


def test_verify_measures_the_graph_as_it_is_now():
    program = export(nn.Linear(64, 64), verify=False)
    assert program.verify(examples=calls(2)).largest_error < 1e-4
    assert 0.01 < program.quantization.error < 0.2
    scales = program.model.graph.initializers["weight.scales"]
    scales.const_value = ir.Tensor(scales.const_value.numpy() * 3, name=scales.name)
    with pytest.raises(VerificationError, match="too far"):
        program.verify()
    with pytest.raises(InputError, match="quantized program cannot be replaced"):
        program.apply_weights({"weight": torch.ones(64, 64)})
    with pytest.raises(InputError, match="quantized program cannot be left out"):
        program.save(io.BytesIO(), include_initializers=False)


def test_a_quantized_file_is_verified_by_its_budget(tmp_path):
    model, call = nn.Linear(64, 64).eval(), Call((torch.randn(3, 64),), {})
    fx2onnx.export(model, call.args, tmp_path / "model.onnx", quantize="int4", verify=False)
    assert (
        "within the budget of 0.5"
        in verify_file(load_graph(tmp_path / "model.onnx"), model, [call]).quantized
    )
    with pytest.raises(VerificationError, match="too far from the model"):
        verify_file(load_graph(tmp_path / "model.onnx"), nn.Linear(64, 64).eval(), [call])


def test_explain_shows_each_layers_format():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).eval(), torch.randn(2, 64)
    explained = fx2onnx.explain(model, (x,), quantize="int4", target="onnxruntime")
    linear = explained.operations[0].onnx
    assert "MatMulNBits" in [node.op_type for node in linear.nodes]
    assert linear.passes[-1].startswith("int4, own error 0.0")
    assert "within the budget" in explained.as_text() and "within the budget" in explained.as_html()


def test_activations_inside_branches_and_loops(monkeypatch):
    monkeypatch.setattr(segments, "_MOST_RESULTS", 1)
    data = calls(3, 32)
    program = export(Flow(), None, 32, verify=False)
    conversion = program.conversion
    stored = read_calls(program.model.graph, conversion.source, conversion.signature, data)
    g = quantizing._draft(conversion)
    number_values(g.model.graph)
    modules = {layer.nodes[0].inputs[0]: layer.location.module for layer in find_layers(g)}
    calibrator = GraphCalibrator(lambda: quantizing._draft(conversion), stored.calibration)
    seen = {modules[value]: list(tensors) for value, tensors in calibrator.activations(list(modules), "")}
    assert not seen["never"]
    first = data[0][0][0]
    torch.testing.assert_close(seen["step"][0].flatten(), first + 1)
    assert len(seen["step"]) == 4 + 6  # the second call is held out
    assert 0 < len(seen["rare"]) < 10 and all(x.flatten()[0] > 0 for x in seen["rare"])


@pytest.mark.parametrize("target", ["portable", "onnxruntime"])
def test_layers_inside_branches_and_loops(target):
    model, x = Flow(), torch.randn(5, 32)
    program = export(model, width=32, calibration=calls(4, 32), target=target, verify=False)
    assert formats(program).keys() == {"step", "rare", "never"} and "float" not in formats(program).values()
    for got, wanted in zip(program(x), model(x)):
        assert (got - wanted).norm() < 0.2 * wanted.norm()


def test_a_streamed_checkpoint_gives_the_same_file_a_segment_at_a_time(tmp_path, monkeypatch):
    model, data, files = Towers(), calls(), [io.BytesIO(), io.BytesIO()]
    whole = export(model, calibration=data, f=files[0]).quantization
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    with torch.device("meta"):
        model = Towers()
    monkeypatch.setattr(quantizing, "_MOST_STREAMED_BYTES_LOADED", 0)
    monkeypatch.setattr(segments, "_MOST_BYTES", 40_000)
    parts = export(model, calibration=data, f=files[1], weights=tmp_path / "weights.safetensors").quantization
    assert files[0].getvalue() == files[1].getvalue()
    assert parts.error == pytest.approx(whole.error, rel=1e-3) and parts.milliseconds is None
    with pytest.raises(InputError, match="no weights to quantize"):
        export(model)


def test_progress_is_reported():
    class Log(dict):
        def begin(self, step):
            self[step], self.step = None, step

        def advance(self, done, total):
            self[self.step] = done / total

    with progress.reporting_to(log := Log()):
        export(nn.Linear(64, 64), calibration=calls(2))
    assert log["Calibrating and rounding weights"] == log["Measuring the error"] == 1


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "is empty"),
        (iter(()), "is empty"),
        (torch.ones(4, 64), "is a Tensor"),
        (
            [(torch.ones(1, 64),), (torch.ones(1, 63),)],
            r"call 2 .* \[1, 63\], where the graph takes \[batch, 64\]",
        ),
        ([(torch.ones(64),)], "as many axes"),
        ([(torch.ones(1, 64, dtype=torch.uint8),)], "is torch.uint8"),
        ([(torch.full((1, 64), torch.nan),)], "call 1 .* NaN or infinity"),
        ([(torch.full((1, 64), 1e300, dtype=torch.float64),)], "NaN or infinity"),
        ([(torch.ones(1, 64), torch.ones(1))], "call 1 .* do not fit"),
        (["some text"], "is a str"),
    ],
)
def test_bad_calibration_data(calibration, message):
    with pytest.raises(InputError, match=message):
        export(nn.Linear(64, 64), calibration=calibration)


def test_a_call_that_the_graph_fails_on_is_named():
    model, ids = (
        nn.Sequential(nn.Embedding(9, 64), nn.Linear(64, 64)).eval(),
        torch.ones(1, 2, dtype=torch.int64),
    )
    with pytest.raises(InputError, match="fails on calibration call 3"):
        fx2onnx.export(model, (ids,), quantize="int4", calibration=[(ids,), (ids,), (ids * 99,)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Quantization("int3"), "Use 'int8', 'int4' or 'float16'"),
        (lambda: Quantization("int4", "static"), "no scheme 'static'"),
        (lambda: Quantization(block_size=48), "cannot hold 48"),
        (lambda: Quantization(max_error=float("nan")), "positive number"),
        (lambda: Quantization(keep="head"), "list of names"),
        (lambda: export(nn.Linear(64, 4), True), "Cannot quantize to True"),
        (lambda: export(nn.Linear(64, 4), optimize=False), "Leave `optimize` on"),
        (lambda: export(nn.Linear(64, 4), None, calibration=calls()), "is for quantization"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_metrics():
    def error(name, got, wanted):
        return Metric(name, (0,)).error([([torch.tensor(got)], [torch.tensor(wanted)])])

    assert error(RELATIVE_ERROR, [3.0, 5.0, -torch.inf], [3.0, 4.0, -torch.inf]) == pytest.approx(0.2)
    assert error(RELATIVE_ERROR, [torch.nan], [1.0]) == torch.inf
    assert error(RELATIVE_ERROR, [0.0], [0.0]) == 0
    assert error(RELATIVE_ERROR, [1, 2, 3, 9, 9], [1, 2, 3, 4]) == pytest.approx(0.5)
    assert error(KL_DIVERGENCE, [[[7.0, 7.0]]], [[[0.0, -torch.inf]]]) == pytest.approx(0.693, abs=1e-3)
    assert error(KL_DIVERGENCE, [[[torch.nan, 0.0]]], [[[0.0, 0.0]]]) == torch.inf
