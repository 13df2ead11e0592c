"""Each fusion fires on the ways in which models spell it, and leaves near misses alone."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fx2onnx
from tests.integrations.transformers.test_caches import call_after, shapes
from tests.integrations.transformers.tiny import greedy_in_runtime, greedy_in_torch, left_padded, tiny
from tests.support import check, net, operators

HEADS_FIRST = {0: "batch", 2: "length"}
WEIGHT = torch.linspace(0.5, 1.5, 8)


def fused(function, make_call, dynamic_shapes, **options):
    torch.manual_seed(0)
    calls = [make_call(2, 5), make_call(1, 1), make_call(3, 9)]
    options = options or {"opset_version": 23}
    return operators(check(function, *calls, dynamic_shapes=dynamic_shapes, **options))


def of_one_tensor(function, **options):
    return fused(function, lambda b, n: torch.randn(b, 4, n, 8), (HEADS_FIRST,), **options)


@pytest.mark.parametrize(
    ("function", "is_gelu"),
    [
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), True),
        (lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), True),
        (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), True),
        (lambda x: x * 0.5 * (1 + torch.erf(x / 1.41)), False),
        (lambda x: x * 0.5 * (1 + torch.erf(x.flip(3) / math.sqrt(2))), False),
    ],
)
def test_gelu(function, is_gelu):
    assert (of_one_tensor(function) == ["Gelu"]) == is_gelu


@pytest.mark.parametrize(
    ("function", "is_norm"),
    [
        (lambda x: WEIGHT * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)), True),
        (lambda x: x / torch.sqrt(1e-2 + (x * x).mean(3, keepdim=True)), True),
        (lambda x: F.rms_norm(x, [8], WEIGHT), True),
        (lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6), False),
        (lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6), False),
    ],
)
def test_rms_norm(function, is_norm):
    assert (of_one_tensor(function) == ["RMSNormalization"]) == is_norm


def angles(x, count):
    return torch.arange(x.shape[2])[:, None] * torch.linspace(0.1, 1, count)


def turn_halves(x):
    both = torch.cat([angles(x, x.shape[3] // 2)] * 2, -1)
    first, second = x.chunk(2, -1)
    return x * both.cos() + torch.cat([-second, first], -1) * both.sin()


def turn_neighbours(x):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], angles(x, 4).cos(), angles(x, 4).sin()
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def turn_as_complex(x):
    turns = torch.polar(torch.ones(()), angles(x, 4))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * turns).flatten(-2)


def turn_a_part(x):
    return torch.cat([turn_halves(x[..., :4]), x[..., 4:]], -1)


def turn_by_unequal_angles(x):
    first, second = x.chunk(2, -1)
    return x * angles(x, 8).cos() + torch.cat([-second, first], -1) * angles(x, 8).sin()


@pytest.mark.parametrize(
    "function", [turn_halves, turn_neighbours, turn_as_complex, turn_a_part, turn_by_unequal_angles]
)
def test_rotary_embeddings(function):
    assert ("RotaryEmbedding" in of_one_tensor(function)) == (function is not turn_by_unequal_angles)


def scores(q, k):
    return q @ k.transpose(-1, -2)


def repeated(x):
    return x[:, :2].repeat_interleave(2, dim=1)


ATTENTIONS = {
    "scaled scores": lambda q, k, v, keep: (scores(q, k) / math.sqrt(8)).softmax(-1) @ v,
    "scaled queries": lambda q, k, v, keep: scores(q * 0.3, k).softmax(-1) @ v,
    "infinite fill": lambda q, k, v, keep: scores(q, k).masked_fill(~keep, -math.inf).softmax(-1) @ v,
    "finite fill": lambda q, k, v, keep: scores(q, k).masked_fill(~keep, -1e9).softmax(-1) @ v,
    "added mask": lambda q, k, v, keep: (scores(q, k) + ~keep * torch.finfo().min).softmax(-1) @ v,
    "built in": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep),
    "grouped": lambda q, k, v, keep: F.scaled_dot_product_attention(q, repeated(k), repeated(v), keep),
}


def padded_call(batch, length):
    """The last of three rows is all padding."""
    keep = torch.arange(length) >= torch.tensor([0, 2, length])[:batch, None]
    return *torch.randn(3, batch, 4, length, 8), keep[:, None, None]


@pytest.mark.parametrize("options", [{"opset_version": 23}, {"target": "onnxruntime"}], ids=str)
@pytest.mark.parametrize("spelling", ATTENTIONS)
def test_attention_on_padded_batches(spelling, options):
    sizes = (*[HEADS_FIRST] * 3, {0: "batch", 3: "length"})
    found = fused(ATTENTIONS[spelling], padded_call, sizes, **options)
    assert ("Attention" in found) == ("Softmax" not in found) == (spelling != "finite fill")


def test_attention_whose_weights_are_returned_stays():
    def attend(x):
        weights = scores(x, x).softmax(-1)
        return weights @ x, weights

    assert "Attention" not in of_one_tensor(attend)


def test_heads_are_not_transposed_for_onnx_runtime():
    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    model, sizes = net(forward, qkv=nn.Linear(8, 24)), ({0: "batch", 1: "length"},)
    assert "Transpose" not in fused(model, lambda b, n: torch.randn(b, n, 8), sizes, target="onnxruntime")


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.sampled(1)
def test_a_decoder_appends_to_its_cache_in_attention(kind, tmp_path):
    model, path = tiny(kind), tmp_path / "m.onnx"
    call = call_after(model, 2)
    program = fx2onnx.export(model, (), path, kwargs=call, dynamic_shapes=shapes(), target="onnxruntime")

    attentions = [node for node in program.model.graph if node.op_type == "Attention"]
    assert [len(node.outputs) for node in attentions] == [3, 3]
    assert operators(program).count("RotaryEmbedding") == 4
    assert not {"Softmax", "ReduceMean"} & set(operators(program))
    prompt = left_padded(7, 2, 5)
    assert greedy_in_runtime(path, *prompt, 8) == greedy_in_torch(model, *prompt, 8)


def test_masks_and_tables_are_computed_once():
    def nodes(layers):
        model = tiny("llama", num_hidden_layers=layers)
        call = dict(zip(["input_ids", "attention_mask"], left_padded(5, 3)), use_cache=False)
        return operators(fx2onnx.export(model, kwargs=call, dynamic_shapes="auto"))

    few, many = nodes(1), nodes(3)
    for kind in ("Cos", "Sin", "Range", "Shape", "Where"):
        assert few.count(kind) == many.count(kind)
