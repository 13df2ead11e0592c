"""A pass that is exact only on finite values checks its constants, or stays off."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fx2onnx
from tests.support import check, net, operators


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("deviation", "is_folded"), [(0.0, False), (1e-42, False), (1e-9, True)])
def test_dividing_a_layer_by_a_small_deviation(deviation, is_folded):
    model = net(
        lambda self, x: ((self.layer(x) - self.mean) / self.std).clamp(-5, 5),
        layer=nn.Linear(6, 3),
        mean=nn.Buffer(torch.randn(3)),
        std=nn.Buffer(torch.tensor([1, deviation, 2])),
    )
    assert ("Div" not in operators(check(model, torch.randn(4, 6)))) == is_folded


@pytest.mark.parametrize(
    ("weight", "variance", "size", "is_folded"),
    [(100, 1e-7, 1e-3, False), (1e-5, 6e4, 1e4, False), (1, 2, 1, True)],
    ids=["overflow", "underflow", "in range"],
)
def test_batch_norm_in_float16(weight, variance, size, is_folded):
    conv, norm = nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3, eps=1e-12)
    conv.weight.data.uniform_(weight / 2, weight)
    norm.running_var.fill_(variance)
    x = (torch.rand(2, 3, 4, 4) * size + size).half()
    program = check(nn.Sequential(conv, norm).half().eval(), x, rtol=1e-2, atol=0)
    assert ("BatchNormalization" not in operators(program)) == is_folded


def test_padding_stays_before_an_infinite_weight():
    model = net(lambda self, x: self.conv(F.pad(x, (1, 1))), conv=nn.Conv1d(1, 1, 3))
    model.conv.weight.data[0, 0, 0] = math.inf
    assert "Pad" in operators(fx2onnx.export(model, (torch.ones(1, 1, 4),)))


def hidden(fill, per_query):
    def attend(q, k, v):
        missing = (torch.arange(k.shape[2]) >= 2)[:, None]
        mask = missing.mT | (torch.arange(q.shape[2])[:, None] < torch.arange(k.shape[2]))
        scores = q @ k.masked_fill(missing, math.nan).mT
        return scores.masked_fill(mask if per_query else missing.mT, fill).softmax(-1) @ v

    return attend


def keep(k):
    return (k[:, :1, :, 0].unsqueeze(2) > 0).float()


ATTENTIONS = {
    "NaN in hidden keys": (hidden(-math.inf, False), True),
    "NaN under a finite fill": (hidden(-1e9, False), False),
    "NaN under a causal mask": (hidden(-math.inf, True), False),
    "masks that cancel": (lambda q, k, v: (q @ k.mT + -1e9 + keep(k) * 1e9).softmax(-1) @ v, False),
    "a small bias and a mask": (lambda q, k, v: (q @ k.mT + 0.5 + keep(k) * 9).softmax(-1) @ v, True),
    "no keys": (lambda q, k, v: (q @ k[:, :, 1:].mT).softmax(-1) @ v[:, :, 1:], False),
    "no queries": (lambda q, k, v: (q[:, :, 1:] @ k.mT).softmax(-1) @ v, False),
    "no keys, built in": (lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :, 1:], v[:, :, 1:]), False),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name):
    function, is_fused = ATTENTIONS[name]
    calls = [(torch.randn(2, 2, m, 4), *torch.randn(2, 2, 2, n, 4)) for m, n in ((3, 5), (4, 4), (1, 1))]
    program = check(function, *calls, dynamic_shapes=({2: "m"}, {2: "n"}, {2: "n"}), target="onnxruntime")
    assert ("Attention" in operators(program)) == is_fused


def test_attention_over_the_windows_of_a_convolution_is_fused():
    def forward(self, x):
        tokens = self.patches(x).flatten(2).mT[:, None]
        return F.scaled_dot_product_attention(tokens, tokens, tokens)

    model = net(forward, patches=nn.Conv2d(3, 4, 4, stride=4))
    calls = torch.randn(1, 3, 8, 12), torch.randn(1, 3, 4, 4)
    assert "Attention" in operators(
        check(model, *calls, dynamic_shapes=({2: "h", 3: "w"},), opset_version=23)
    )
