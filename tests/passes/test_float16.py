"""quantize="float16": what is narrowed, and what has to stay in float32."""

import io
from collections import Counter

import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

import fx2onnx

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def halved(model, *args, **options):
    program = fx2onnx.export(model.eval(), args, quantize="float16", **options)
    program.save(stream := io.BytesIO())
    onnx.checker.check_model(stream.getvalue(), full_check=True)
    return program


def dtypes_of(program, op_type):
    return [node.outputs[0].dtype for node in program.model.graph.all_nodes() if node.op_type == op_type]


@torch.no_grad()
def assert_close(program, model, *args):
    """The reference evaluator really computes in float16, which ONNX Runtime on a CPU often does not."""
    wanted = model(*args)
    for got in program(*args)[0], program.call_reference(*args)[0]:
        assert got.dtype == torch.float32
        assert float((got - wanted).norm() / wanted.norm()) < 0.005


def test_there_is_one_cast_at_each_end():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.Flatten(2)
    model, x = nn.Sequential(*layers, nn.LayerNorm(36), nn.Linear(36, 200)), torch.randn(2, 3, 8, 8)
    program = halved(model, x)
    assert dtypes_of(program, "Cast") == [HALF, FLOAT]
    assert program.quantization.bytes < 0.6 * program.quantization.float_bytes
    assert_close(program, model, x)


@pytest.mark.parametrize("gain", [3e4, 1e-7])
def test_layers_that_overflow_or_underflow_stay_in_float32(gain):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4)))
    with torch.no_grad():
        model[1].weight *= gain
        model[2].weight /= gain
    program = halved(model, x := 30 * torch.randn(4, 16))
    formats = {layer.module: layer.format for layer in program.quantization.layers}
    assert formats == {"0": "float16", "1": "float", "2": "float", "3": "float16"}
    assert_close(program, model, x)


def test_an_overflow_in_any_calibration_call_counts():
    class Squared(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 8)

        def forward(self, x):
            y = self.linear(x)
            return y * y.flip(0)

    model, small, large = Squared(), torch.randn(4, 8), 1000 * torch.randn(4, 8)
    for data in [(small,), (large,)], [(large,), (small,)]:
        program = halved(model, small, calibration=data)
        assert (dtypes_of(program, "Gemm"), dtypes_of(program, "Mul")) == ([HALF], [FLOAT])
        assert_close(program, model, large)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.project = nn.Embedding(20, 16), nn.Linear(16, 16)
        self.head = nn.Linear(16, 20, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("frequencies", torch.logspace(0, -3, 16)[None])

    def forward(self, ids, mask):
        angles = (torch.arange(ids.shape[1]) + 5000).float()[:, None] @ self.frequencies
        x = self.table(ids)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-12)
        q = (self.project(x) * angles.cos())[:, None]
        bias = (1 - mask[:, None, None].float()) * torch.finfo(torch.float32).min
        return self.head(
            nn.functional.scaled_dot_product_attention(q, q, q, bias.expand(-1, 1, 6, 6))[:, 0]
        ).relu()[..., None]


@pytest.mark.parametrize("target", ["portable", "onnxruntime"])
def test_masks_positions_and_norms_stay_exact_and_a_tied_table_is_stored_once(target):
    model, ids, mask = Block(), torch.randint(20, (2, 6)), torch.ones(2, 6, dtype=torch.int64)
    program = halved(model, ids, mask, target=target)
    assert FLOAT not in dtypes_of(program, "Attention") + dtypes_of(program, "Gather")
    assert Counter(x.const_value.size for x in program.model.graph.initializers.values())[320] == 1
    mask[0, 3:] = 0
    assert_close(program, model, ids, mask)
    assert program.call_reference(ids, 0 * mask)[0].isfinite().all()


def test_layers_in_a_loop_and_a_recurrent_layer():
    class Looping(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.linear = nn.LSTM(8, 8), nn.Linear(8, 8)

        def forward(self, x, steps):
            x = self.lstm(x)[0]
            for _ in range(steps):
                x = self.linear(x).tanh()
            return x

    model, x = Looping(), torch.randn(3, 2, 8)
    program = halved(model, x, torch.tensor(2))
    assert (dtypes_of(program, "LSTM"), dtypes_of(program, "MatMul")) == ([HALF], [HALF])
    with torch.no_grad():
        torch.testing.assert_close(program(x, torch.tensor(3))[0], model(x, 3), atol=2e-3, rtol=0)
