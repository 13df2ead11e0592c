"""Files for browsers, compared with eager in ONNX Runtime. `test_browser.py` runs some in Chromium."""

import math
from dataclasses import replace

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx2onnx
from fx2onnx.builder import DType
from fx2onnx.core.errors import UnsupportedError
from fx2onnx.targets import TARGETS
from tests.support import check, net, operators

WEB = TARGETS["web"]
EDGES = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.5, 2, -90, 90])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def dtypes_inside(program):
    return {value.dtype for node in program.model.graph.all_nodes() for value in node.inputs if value}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("optimize", [True, False])
def test_functions_that_webgpu_lacks_are_spelt_out(optimize):
    def forward(self, x, y):
        tests = x.isnan(), x.isinf(), x.isposinf(), x.isneginf(), x.isfinite()
        extremes = torch.maximum(x, y), torch.minimum(x, y), torch.minimum(torch.tensor(1.0), x)
        activations = F.selu(x), F.celu(x), F.prelu(x, self.slope), F.softplus(x), F.mish(y[1:].tanh())
        return *tests, *extremes, *activations, x[3:].sign(), (y * x[3:]).log_softmax(1), (x + y).tril()

    model = net(forward, slope=nn.Parameter(torch.tensor([0.2])))
    program = check(model, (EDGES, EDGES[:, None]), target="web", optimize=optimize)
    assert WEB.avoided.isdisjoint(operators(program))
    assert not {"Max", "Min", "Sign"} & set(operators(program))


def test_opset_23_gets_none_of_its_fused_operators():
    def forward(x):
        return F.scaled_dot_product_attention(x, x, F.rms_norm(x, [4]), is_causal=True)

    assert WEB.avoided.isdisjoint(
        operators(check(forward, torch.randn(1, 2, 3, 4), target="web", opset_version=23))
    )


def test_what_only_webassembly_runs_is_exported():
    assert {"TopK", "NonZero"} <= set(
        operators(check(lambda x: (x.sort()[0], x[x > 0]), EDGES[3:], target="web"))
    )


def test_bfloat16_is_computed_in_float32_with_a_warning():
    model = net(lambda self, x: self.linear(x.bfloat16()).float(), linear=nn.Linear(16, 16).bfloat16())
    with pytest.warns(fx2onnx.ExportWarning, match="onnxruntime-web has no bfloat16, so float32 is used"):
        program = check(model, torch.randn(2, 16), target="web", atol=0.02)
    assert dtypes_inside(program) == {DType.FLOAT}


def test_native_dtypes_keep_float64():
    program = check(torch.sin, torch.rand(3).double(), target="web", native_dtypes=True, rtol=1e-12, atol=0)
    assert dtypes_inside(program) == {DType.DOUBLE}


def test_unsigned_grids_become_signed():
    def forward(self, x):
        x, weight = (torch.fake_quantize_per_tensor_affine(y, 2**-5, 100, 0, 255) for y in (x, self.weight))
        return x @ weight

    model = net(forward, weight=nn.Parameter(torch.randn(16, 16)))
    with pytest.warns(fx2onnx.ExportWarning, match='(?s)default build.*import "onnxruntime-web/webgpu"'):
        program = check(model, torch.randn(3, 16), target="web")
    assert dtypes_inside(program) == {DType.FLOAT, DType.INT8}
    assert operators(program).count("DequantizeLinear") == 2


def test_inputs_that_javascript_cannot_give_are_refused():
    with pytest.raises(UnsupportedError, match="The input x is bfloat16, which onnxruntime-web lacks"):
        fx2onnx.export(lambda x: x.float(), (torch.ones(2).bfloat16(),), target="web")
    x = torch.ones(2)
    with pytest.raises(UnsupportedError, match=r"(?s)The input y is a tensor that may be None.*one without"):
        fx2onnx.export(lambda x, y: x if y is None else x + y, (x, x), examples=[(x, None)], target="web")


def test_no_file_is_larger_than_a_browser_reads(tmp_path, monkeypatch):
    def export(layers, largest):
        monkeypatch.setitem(TARGETS, "web", replace(WEB, largest_file=largest))
        model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(layers))).eval()
        fx2onnx.export(model, (x,), tmp_path / "model.onnx", target="web")
        result = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x.numpy()})[0]
        torch.testing.assert_close(torch.from_numpy(result), model(x))
        assert all(file.stat().st_size <= largest for file in tmp_path.iterdir())
        return sorted(file.name.removeprefix("model.onnx") for file in tmp_path.iterdir())

    x = torch.randn(1, 32)
    assert export(5, 9000) == ["", ".data", ".data_1", ".data_2"]
    assert export(3, 9000) == ["", ".data", ".data_1"]
    assert export(1, 9000) == [""]
    with pytest.raises(UnsupportedError, match=r"0\.weight takes .* reads no file of more than"):
        export(1, 4000)
