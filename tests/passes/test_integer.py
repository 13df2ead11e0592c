"""Static and dynamic int8: the kernels that ONNX Runtime ends up with, and the error."""

import io
from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import fx2onnx
from fx2onnx import Quantization
from fx2onnx.passes.quantization.integer_weights import finest_steps, neighbouring_taps, round_levels
from fx2onnx.passes.quantization.rounding import Inputs, Moments


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def kernels(tmp_path):
    """Counts the operators of a program's graph once the runtime has optimized it."""

    def count(program):
        program.save(stream := io.BytesIO())
        onnx.checker.check_model(stream.getvalue(), full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level, settings.optimized_model_filepath = 3, str(tmp_path / "optimized.onnx")
        onnxruntime.InferenceSession(stream.getvalue(), settings)
        return Counter(operators(onnx.load(settings.optimized_model_filepath).graph))

    def operators(graph):
        for node in graph.node:
            yield node.op_type
            yield from (inner for attribute in node.attribute for inner in operators(attribute.g))

    return count


def calls(*shape, count=8):
    return [(torch.randn(shape),) for _ in range(count)]


def quantized(model, data, scheme="auto", *, max_error=0.2, keep=(), **options):
    """With a budget that is met at once, no layer is widened."""
    settings = Quantization("int8", scheme, max_error=max_error, keep=keep)
    return fx2onnx.export(model.eval(), data[0], quantize=settings, calibration=data, **options)


@torch.no_grad()
def error(program, model, *args):
    wanted = model(*args)
    return float((program(*args)[0] - wanted).norm() / wanted.norm())


def conv(inputs, outputs, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second = conv(3, 8), conv(8, 8), conv(8, 8, bias=False)
        self.depthwise, self.grouped, self.last = conv(8, 8, groups=8), conv(8, 12, groups=2), conv(20, 16, 1)
        self.head = nn.Linear(16, 10)

    def forward(self, image):
        x = self.stem(image).relu()
        x = (x + self.second(self.first(x).relu())).relu()
        x = nn.functional.max_pool2d(x, 2)
        x = torch.cat([nn.functional.relu6(self.depthwise(x)), self.grouped(x).relu()], 1)
        x = self.last(nn.functional.interpolate(x, scale_factor=2.0))
        return self.head(nn.functional.hardswish(x).mean((2, 3)))


class Encoder(nn.Module):
    """Two of its channels are far larger than the rest, as in trained transformers."""

    def __init__(self):
        super().__init__()
        self.norm, self.query, self.key = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32, bias=False)
        self.out = nn.Linear(32, 32)
        with torch.no_grad():
            self.norm.weight[:2] = 80
            self.query.weight[:, :2] /= 80
            self.key.weight[:, :2] /= 80

    def forward(self, x):
        x = self.norm(x)
        return self.out(self.query(x) * self.key(x))


@pytest.mark.parametrize("options", [{"target": "onnxruntime"}, {"opset_version": 13}], ids=str)
def test_a_net_stays_in_integers_from_its_second_convolution_to_its_last(kernels, options):
    model, sizes = Branches(), {"image": {0: "batch", 2: "height", 3: "width"}}
    program = quantized(model, calls(2, 3, 12, 12), dynamic_shapes=sizes, **options)
    found = kernels(program)
    assert (found["QLinearConv"], found["QLinearAdd"], found["QLinearConcat"]) == (5, 1, 1)
    assert (found["QuantizeLinear"], found["DequantizeLinear"]) == (1, 1)
    assert error(program, model, torch.randn(3, 3, 16, 10)) < 0.01
    assert program.quantization.scheme == "static and dynamic int8"


@pytest.mark.parametrize(("layer", "shape"), [(nn.Conv1d, (2, 5, 40)), (nn.Conv3d, (1, 5, 8, 8, 8))])
def test_other_ranks_strides_and_an_odd_number_of_channels(kernels, layer, shape):
    model = nn.Sequential(layer(5, 7, 3, dilation=2), nn.ReLU(), layer(7, 6, 2, stride=2))
    program = quantized(model, calls(*shape))
    assert kernels(program)["QLinearConv"] == 2
    assert error(program, model, torch.randn(shape)) < 0.03


def test_channels_of_any_magnitude_are_equalized():
    model, sizes = nn.Sequential(conv(8, 16), nn.ReLU(), conv(16, 8)), torch.logspace(0, -2, 16)
    with torch.no_grad():
        model[0].weight *= sizes.view(-1, 1, 1, 1)
        model[0].bias *= sizes
        model[2].weight /= sizes.view(-1, 1, 1)
    assert error(quantized(model, calls(2, 8, 10, 10)), model, torch.randn(2, 8, 10, 10)) < 0.06


def test_relu6_still_clips_and_dead_channels_keep_their_bias():
    model = nn.Sequential(conv(8, 8), nn.ReLU6(), conv(8, 8))
    with torch.no_grad():
        model[0].weight[:3] *= 30
        model[2].weight[0], model[2].weight[1], model[2].bias[:2] = 0, 1e-12, 2.0
    program, x = quantized(model, calls(2, 8, 10, 10)), torch.randn(2, 8, 10, 10)
    assert error(program, model, x) < 0.02
    torch.testing.assert_close(program(x)[0][:, :2], torch.full((2, 2, 10, 10), 2.0), atol=0.03, rtol=0)


@pytest.mark.parametrize("inputs", [64, 7])
@pytest.mark.parametrize("compensates", [True, False])
def test_no_input_can_saturate_a_pair_of_products(inputs, compensates):
    weight, x = torch.rand(9, inputs, 16) * 2 - 0.5, torch.randn(300, 4) @ torch.randn(4, inputs)
    steps, feedback = finest_steps(weight), Inputs(Moments.of([x])) if compensates else None
    codes = round_levels(weight / steps, feedback, neighbouring_taps([3, 3], [1, 1], 0.8)).int()
    pairs = nn.functional.pad(codes.flatten(0, 1), (0, 0, 0, inputs % 2)).unflatten(0, (-1, 2))
    assert 255 * max(int(pairs.clamp(min=0).sum(1).max()), -int(pairs.clamp(max=0).sum(1).min())) < 2**15
    assert float((codes * steps - weight).norm() / weight.norm()) < 0.05


@pytest.mark.parametrize(
    "layer",
    [
        lambda: conv(16, 8),
        lambda: conv(64, 64, groups=64),
        lambda: nn.Linear(6, 8),
    ],
)
def test_the_largest_inputs_times_the_largest_weights_are_right(layer):
    model = layer()
    nn.init.constant_(model.weight, 0.5)
    shape = (1, getattr(model, "in_channels", 2), 6, 6)
    program = quantized(model, [(torch.rand(shape).round(),), *[(torch.ones(shape),)] * 7])
    assert error(program, model, torch.ones(shape)) < 0.02


def test_feedback_between_taps_pays_on_smooth_images():
    weight = torch.randn(9, 8, 32) * 10
    x = nn.functional.avg_pool2d(torch.randn(1, 8, 40, 40), 7, 1)
    rounded = [round_levels(weight, None, taps) for taps in (None, neighbouring_taps([3, 3], [1, 1], 0.85))]
    plain, fed = (torch.conv2d(x, (q - weight).permute(2, 1, 0).unflatten(2, (3, 3))).norm() for q in rounded)
    assert fed < 0.65 * plain


@pytest.mark.parametrize(
    ("scheme", "shape"), [("auto", (2, 20, 32)), ("static", (2, 20, 32)), ("static", (40, 32))]
)
def test_products_get_integer_kernels_and_outliers_are_smoothed(kernels, scheme, shape):
    model = Encoder()
    program = quantized(model, calls(*shape), scheme, dynamic_shapes={"x": {0: "batch"}})
    found = kernels(program)
    assert found["MatMulIntegerToFloat"] + found["DynamicQuantizeMatMul"] + found["QGemm"] == 3
    assert found["DynamicQuantizeLinear"] + found["DynamicQuantizeMatMul"] + found["QuantizeLinear"] == 2
    assert error(program, model, torch.randn(5, *shape[1:])) < 0.04
    assert program(torch.randn(0, *shape[1:]))[0].shape == (0, *shape[1:])


def test_a_huge_token_does_not_take_the_levels_of_the_others(kernels):
    model, sizes = nn.Linear(32, 32, bias=False), torch.tensor([200.0, 0.0, *[1.0] * 38])[:, None]
    program, x = quantized(model, [(x * sizes,) for (x,) in calls(1, 40, 32)]), torch.randn(1, 40, 32) * sizes
    assert kernels(program)["DynamicQuantizeMatMul"] == 1
    torch.testing.assert_close(program(x)[0][0, 1:], model(x)[0, 1:].detach(), atol=0.04, rtol=0)


def test_dynamic_needs_no_calibration_and_static_does(kernels):
    model, x = Branches().eval(), torch.randn(2, 3, 8, 8)
    program = fx2onnx.export(model, (x,), quantize=Quantization("int8", "dynamic"))
    found = kernels(program)
    assert (found["DynamicQuantizeMatMul"], found["QLinearConv"]) == (1, 0)
    assert error(program, model, x) < 0.02
    with pytest.raises(fx2onnx.InputError, match="takes its ranges from calibration"):
        fx2onnx.export(model, (x,), quantize=Quantization("int8", "static"))


def test_a_kept_layer_between_quantized_ones_is_not_quantized_by_the_runtime(kernels):
    model = nn.Sequential(conv(8, 8), conv(8, 8), conv(8, 8))
    assert kernels(quantized(model, calls(1, 8, 8, 8), keep=["1"]))["QLinearConv"] == 2


def test_the_layer_that_hurts_goes_back_to_float_activations(kernels):
    class Contrast(nn.Module):
        def __init__(self):
            super().__init__()
            self.early, self.late = conv(8, 8), nn.Sequential(conv(8, 32), nn.ReLU(), conv(32, 32))

        def forward(self, x):
            y = self.early(x + 40)  # its signal rides on an offset
            return self.late(nn.functional.instance_norm(y[..., 1:-1, 1:-1]))

    model = Contrast()
    program = quantized(model, calls(2, 8, 12, 12), max_error=0.035)
    formats = {layer.module: layer.format for layer in program.quantization.layers}
    assert formats == {"early": "int8 weights", "late.0": "int8", "late.2": "int8"}
    assert kernels(program)["QLinearConv"] == 2
    assert error(program, model, torch.randn(2, 8, 12, 12)) < 0.04 < program.quantization.narrowest_error


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.taken, self.untaken, self.mix = conv(8, 8), conv(8, 8), conv(8, 8), nn.Linear(6, 6)

    def forward(self, x, steps):
        x = self.step(x)
        for _ in range(steps):
            x = self.mix(self.step(x).relu()) + x
        return self.taken(x) if x.mean() < 5 else self.untaken(x)


def test_layers_in_loops_and_branches_and_one_that_is_called_twice(kernels):
    model = Flow()
    program = quantized(model, [(torch.randn(2, 8, 6, 6), torch.tensor(1 + n % 3)) for n in range(8)])
    found = kernels(program)
    assert (found["Loop"], found["If"], found["QLinearConv"], found["DynamicQuantizeMatMul"]) == (1, 1, 3, 1)
    formats = {layer.module: layer.format for layer in program.quantization.layers}
    assert formats == {"step": "int8", "mix": "int8", "taken": "int8", "untaken": "int8 weights"}
    assert sum(name.startswith("step.weight") for name in program.model.graph.initializers) == 1
    assert error(program, model, torch.randn(2, 8, 6, 6), torch.tensor(2)) < 0.04


def test_a_decoder_with_a_cache_gets_weights_only():
    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.key = nn.Linear(32, 32)

        def forward(self, x, keys):
            return torch.cat([keys, self.key(x)], 2)

    data = [(torch.randn(1, 2, 3, 32), torch.randn(1, 2, past, 32)) for past in (4, 5)]
    program = quantized(Step(), data, dynamic_shapes={"x": None, "keys": {2: "seen"}})
    assert program.quantization.scheme.startswith("int8 weights")
