import pytest
import torch
import torch.ao.quantization as quantization
import torch.ao.quantization.fx._decomposed  # defines the quantized_decomposed operators

import fx2onnx
from tests.support import ROWS, check, net, operators

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")

decomposed = torch.ops.quantized_decomposed
SCALES, ZEROS = torch.tensor([0.25, 0.5, 0.125]), torch.tensor([0, 3, 7], dtype=torch.int32)
# Multiples of 1/16, so that many fall halfway between two levels.
CALLS = torch.zeros(2, 3), torch.arange(-1500, 1500).view(-1, 3) / 16


@pytest.mark.parametrize(
    ("low", "high", "opset", "is_native"),
    [
        (0, 255, 17, True),
        (-128, 127, 20, True),
        (0, 15, 20, True),
        (-300, 300, 20, False),
        (-300, 300, 21, True),
    ],
)
def test_fake_quantize(low, high, opset, is_native):
    def forward(self, x):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.25, 3, low, high),
            torch.fake_quantize_per_tensor_affine(x, SCALES[1:2], ZEROS[1:2], low, high),
            torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 1, low, high),
            torch._fake_quantize_learnable_per_channel_affine(x, SCALES, ZEROS + 0.3, 1, low, high),
        )

    program = check(net(forward), *CALLS, dynamic_shapes=(ROWS,), opset_version=opset)
    assert ("QuantizeLinear" in operators(program)) == is_native


def test_zero_points_that_are_not_whole():
    model = net(lambda self, x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS + 0.25, 1, 0, 255))
    check(model, *CALLS, dynamic_shapes=(ROWS,))


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [(torch.int8, -127, 127), (torch.uint8, 0, 255), (torch.int32, -(2**20), 2**20)]
)
def test_decomposed_quantization(dtype, low, high):
    def forward(self, x):
        whole = decomposed.quantize_per_tensor(x, 0.25, 3, low, high, dtype)
        each = decomposed.quantize_per_channel(x, SCALES, ZEROS, 1, low, high, dtype)
        return (
            *(whole, decomposed.dequantize_per_tensor(whole, 0.25, 3, low, high, dtype)),
            *(each, decomposed.dequantize_per_channel(each, SCALES, None, 1, low, high, dtype)),
        )

    check(net(forward), *CALLS, dynamic_shapes=(ROWS,))


@pytest.mark.parametrize(
    "make",
    [
        quantization.FakeQuantize,
        quantization.default_fused_act_fake_quant,
        quantization.default_fused_per_channel_wt_fake_quant,
    ],
)
def test_calibrated_modules(make):
    torch.manual_seed(0)
    module = make()
    module(torch.randn(3, 20))
    module.disable_observer()
    program = check(module.eval(), torch.randn(3, 20), torch.randn(3, 20) * 2)
    assert operators(program) == ["QuantizeLinear", "DequantizeLinear"]


def test_a_fused_module_that_still_observes_is_refused():
    with pytest.raises(fx2onnx.ExportError, match="disable_observer"):
        fx2onnx.export(quantization.default_fused_act_fake_quant().eval(), (torch.ones(3),))
