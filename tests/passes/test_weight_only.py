"""Weights in blocks: the rounding, and the operators that each target gets."""

import io
from collections import Counter

import onnx
import pytest
import torch
from torch import nn

import fx2onnx
from fx2onnx import Quantization
from fx2onnx.passes.quantization.rounding import Inputs, Moments, round_matrix

TARGETS = ["portable", "onnxruntime"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def relative_error(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


def restored(rounded, block):
    scales, zeros = (x.float().repeat_interleave(block, 1) for x in (rounded.scales, rounded.zeros))
    columns = rounded.codes.shape[1]
    return (rounded.codes - zeros[:, :columns]) * scales[:, :columns]


def operators(program):
    return Counter(node.op_type for node in program.model.graph.all_nodes())


def weights_only(precision, **settings):
    return Quantization(precision, "weights", **settings)


@pytest.mark.parametrize(("bits", "most"), [(4, 0.08), (8, 0.006)])
@pytest.mark.parametrize("magnitude", [1e-12, 1.0, 1e12])
def test_rounding_is_close_at_any_magnitude_and_knows_its_error(bits, most, magnitude):
    matrix = torch.randn(24, 80) * magnitude
    matrix[3] = 0
    rounded = round_matrix(matrix, bits, 32)
    assert int(rounded.codes.max()) < 2**bits
    assert relative_error(restored(rounded, 32), matrix) == pytest.approx(rounded.error, rel=1e-3)
    assert rounded.error < most
    assert not restored(rounded, 32)[3].any()


def test_feedback_halves_the_error_on_correlated_inputs():
    matrix, x = (
        torch.randn(32, 160),
        torch.randn(4000, 24) @ torch.randn(24, 160) + 0.3 * torch.randn(4000, 160),
    )
    x[:, 5] = 0  # an input that calibration never saw
    plain, fed = round_matrix(matrix, 4, 32), round_matrix(matrix, 4, 32, Inputs(Moments.of([x])))
    errors = [relative_error(x @ restored(rounded, 32).T, x @ matrix.T) for rounded in (plain, fed)]
    assert errors[1] < errors[0] / 2
    assert errors[1] == pytest.approx(fed.error, rel=1e-2)
    assert relative_error(restored(fed, 32)[:, 5], matrix[:, 5]) < 0.2


def test_moments_are_summed_over_batches_and_strips():
    x = torch.randn(20, 400)
    moments = Moments.of(x.split(8))
    assert moments.vectors == 20
    torch.testing.assert_close(moments.total, x.T @ x, atol=1e-4, rtol=1e-4)


def test_one_massive_input_does_not_drown_the_others():
    matrix, x = torch.randn(32, 96), torch.randn(2000, 16) @ torch.randn(16, 96)
    massive = torch.cat([x, 1e5 * torch.eye(96)[:1]])
    rounded = round_matrix(matrix, 4, 32, Inputs(Moments.of([massive])))
    assert relative_error(x @ restored(rounded, 32).T, x @ matrix.T) < 0.03


class Everything(nn.Module):
    """Each way to read a weight, at sizes that fill neither the last block nor the last byte."""

    def __init__(self):
        super().__init__()
        self.table, self.tied = nn.Embedding(31, 75), nn.Embedding(41, 75)
        self.linear, self.conv, self.lstm = (
            nn.Linear(75, 75),
            nn.Conv1d(75, 75, 3, padding=1),
            nn.LSTM(75, 75),
        )
        self.both, self.scaled = nn.Parameter(torch.randn(75, 33) / 8), nn.Parameter(torch.randn(75, 35) / 8)
        self.experts = nn.Parameter(torch.randn(3, 75, 17))

    def forward(self, ids):
        x = self.linear(self.linear(self.table(ids) + self.tied(ids)))
        flat = x.flatten(0, 1)
        return (
            x @ self.tied.weight.T,
            self.conv(x.transpose(1, 2)),
            self.lstm(x)[0],
            (x @ self.both) @ self.both.T,
            torch.addmm(flat[:, :35], flat, self.scaled, beta=0.5, alpha=2),
            self.experts[ids % 3],
        )


@pytest.mark.parametrize(
    ("precision", "options", "most"),
    [
        ("int4", {"target": "portable"}, 0.25),
        ("int4", {"target": "onnxruntime"}, 0.25),
        ("int8", {"target": "portable"}, 0.03),
        ("int8", {"target": "onnxruntime"}, 0.03),
        ("int8", {"opset_version": 17}, 0.03),
    ],
)
def test_every_kind_of_weight_is_stored_once_and_runs_at_other_sizes(precision, options, most):
    model, file = Everything().eval(), io.BytesIO()
    program = fx2onnx.export(
        model,
        (torch.randint(31, (2, 5)),),
        file,
        dynamic_shapes=({0: "batch", 1: "length"},),
        quantize=weights_only(precision),
        **options,
    )
    onnx.checker.check_model(onnx.load_from_string(file.getvalue()), full_check=True)
    report = program.quantization
    assert report.bytes == len(file.getvalue()) < 0.35 * report.float_bytes
    assert len(report.layers) == 9 and all(layer.format != "float" for layer in report.layers)
    domains = {node.domain for node in program.model.graph}
    assert domains == ({"", "com.microsoft"} if options.get("target") == "onnxruntime" else {""})
    ids = torch.randint(31, (3, 7))
    with torch.no_grad():
        assert all(relative_error(got, wanted) < most for got, wanted in zip(program(ids), model(ids)))


@pytest.mark.exhaustive
def test_every_kind_of_weight_can_be_switched_alone():
    calls = [(torch.randint(31, (2, 5)),) for _ in range(2)]
    report = fx2onnx.export(Everything().eval(), calls[0], quantize="int4", calibration=calls).quantization
    assert {layer.weight for layer in report.layers if layer.share} >= {"linear.weight", "tied.weight"}
    assert sum(layer.share for layer in report.layers) == pytest.approx(1)


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_onnx_runtime_fuses_the_portable_form(precision, tmp_path):
    import onnxruntime

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)).eval()
    fx2onnx.export(
        model, (torch.randn(2, 64),), tmp_path / "a.onnx", quantize=weights_only(precision), verify=False
    )
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "b.onnx"), 4
    onnxruntime.InferenceSession(tmp_path / "a.onnx", settings)
    assert [node.op_type for node in onnx.load(tmp_path / "b.onnx").graph.node].count("MatMulNBits") == 2


@pytest.mark.parametrize("target", TARGETS)
def test_float16_weights(target):
    model, x = nn.Sequential(nn.Embedding(20, 64), nn.Linear(64, 32)).eval().half(), torch.arange(6)[None]
    program = fx2onnx.export(model, (x,), quantize="int4", target=target)
    assert program(x)[0].dtype == torch.float16
    assert 0 < program.quantization.error < 0.2


def test_calibration_helps_a_convolution():
    model = nn.Conv2d(8, 16, 3, stride=2, padding=(1, 2), dilation=(1, 2)).eval()
    images = [(torch.randn(2, 1, 1, 1) + 0.1 * torch.randn(2, 8, 12, 12),) for _ in range(8)]
    plain, fitted = (
        fx2onnx.export(model, images[0], quantize="int4", calibration=calls) for calls in (None, images[1:])
    )
    assert fitted.quantization.layers[0].format == "int4"
    errors = [
        relative_error(program(*images[0])[0], model(*images[0]).detach()) for program in (plain, fitted)
    ]
    assert errors[1] < errors[0] / 2


def test_weights_that_cannot_be_quantized_stay_as_they_are():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.good, self.infinite, self.read = (nn.Linear(64, 64) for _ in range(3))
            self.infinite.weight.data[0, 0] = torch.inf

        def forward(self, x):
            return self.good(x), self.infinite(x), self.read(x) + self.read.weight * x

    program = fx2onnx.export(Model().eval(), (torch.randn(1, 64),), quantize="int4")
    assert {layer.module: layer.format for layer in program.quantization.layers} == {
        "good": "int4",
        "infinite": "float",
    }
    assert operators(program)["DequantizeLinear"] == 1


def test_blocks_need_an_opset_that_has_them():
    with pytest.raises(fx2onnx.InputError, match="need opset 21"):
        fx2onnx.export(nn.Linear(64, 64).eval(), (torch.ones(1, 64),), quantize="int4", opset_version=20)
