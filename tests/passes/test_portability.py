"""The default file gets through the first step of ONNX Runtime's quantization guide, and stays right."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.quantization import quant_pre_process
from torch import nn

from tests.support import check

CONV, TABLE = nn.Conv2d(4, 4, 3, 2, 1).eval().requires_grad_(False), torch.linspace(-1, 1, 32)


def halving(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


MODELS = {
    "norm": lambda x: F.normalize(x) + x / x.norm(1, 2, keepdim=True),
    "any": lambda x: x * (x > 0).any(2, keepdim=True) + (x > -1).all(3, keepdim=True),
    "extreme": lambda x: sum(x.max(1)) + 1,
    "masked_attention": lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :1].mT > -1),
    "resize": lambda x: x + F.interpolate(x[..., ::2, ::2], size=x.shape[2:], mode="bilinear"),
    "derived_size": lambda x: (y := CONV(x)) + torch.arange(y.shape[3]),
    "table": lambda x: x + TABLE[: x.shape[3]],
    "while": halving,
    "size_of_one": lambda x: x * 2 if x.shape[0] == 1 else x + 1,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled("masked_attention", "derived_size")
def test_symbolic_shape_inference_follows_the_graph(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where the inference leaves a file when it fails
    torch.manual_seed(0)
    example, other = torch.randn(2, 4, 8, 10), torch.randn(1, 4, 11, 13)
    program = check(MODELS[name], example, other, dynamic_shapes=({0: "batch", 2: "height", 3: "width"},))
    program.save("model.onnx")
    quant_pre_process("model.onnx", "prepared.onnx")
    (got,) = onnxruntime.InferenceSession("prepared.onnx").run(None, {"x": other.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), MODELS[name](other), rtol=1e-4, atol=1e-5)
