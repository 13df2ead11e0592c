"""Models quantized by torch.ao: results within a level of eager's, integer weights and integer kernels."""

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as q
from torch.ao.nn import quantized as nnq
from torch.ao.quantization import quantize_fx

import fx2onnx
from tests.support import ANY, ROWS, check, net, operators

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:::torch"),
    pytest.mark.skipif("x86" not in torch.backends.quantized.supported_engines, reason="needs FBGEMM"),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kernels(program, tmp_path):
    """The operators that ONNX Runtime runs, once it has optimized the graph."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    return {node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node}


def float_elements(program):
    weights = (value.const_value for value in program.model.graph.initializers.values())
    return max(weight.size for weight in weights if weight.dtype.is_floating_point())


def converted(*layers, shape, fused=(), engine="x86"):
    model = nn.Sequential(q.QuantStub(), *layers, q.DeQuantStub()).eval()
    model.qconfig = q.get_default_qconfig(engine)
    for module in model.modules():
        if isinstance(module, nn.ConvTranspose2d):
            module.qconfig = q.default_qconfig
    model = q.fuse_modules(model, fused) if fused else model
    model.qconfig = model.qconfig._replace(
        activation=q.MinMaxObserver.with_args(reduce_range=engine == "x86")
    )
    model = q.prepare(model)
    model(torch.randn(16, *shape))
    return q.convert(model)


def check_levels(model, shape, levels=1):
    step = model[:-1](torch.randn(1, *shape)).q_scale()
    calls = [torch.randn(n, *shape) for n in (2, 5, 1)]
    return check(model, *calls, dynamic_shapes=(ROWS,), atol=step * (levels + 0.01), rtol=0)


def residual(self, x):
    y = self.sum.add_relu(self.conv(x), x)
    return self.join.cat([self.product.mul(y, x), y[:, 1:3]], 1)


def residual_block():
    functionals = {name: nnq.FloatFunctional() for name in ("sum", "product", "join")}
    return net(residual, conv=nn.Conv2d(4, 4, 3, padding=1, groups=2), **functionals)


@pytest.mark.sampled("x86")
@pytest.mark.parametrize("engine", ["x86", "qnnpack"])
def test_a_convolutional_net_runs_on_integer_kernels(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", engine, raising=False)
    stem = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(6, 5)
    model = converted(*stem, residual_block(), *head, shape=(3, 9, 8), fused=[["1", "2", "3"]], engine=engine)
    program = check_levels(model, (3, 9, 8), levels=2)
    ran = kernels(program, tmp_path)
    assert ran >= {"QLinearConv", "QLinearAdd", "QLinearMul", "QGemm"} and not ran & {"Conv", "Gemm"}
    assert float_elements(program) <= 5 and "1.weight" in program.model.graph.initializers


def with_scalars(self, x):
    return self.f.mul_scalar(self.f.add_scalar(x, 7.3), -0.5)


LAYERS = {
    "conv1d": ((4, 6), lambda: nn.Conv1d(4, 2, 3, 2, 1)),
    "conv3d": ((2, 3, 3, 3), lambda: nn.Conv3d(2, 2, 2)),
    "transposed": ((4, 3, 3), lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1)),
    "tokens": ((3, 4), lambda: nn.Linear(4, 2)),
    "batch_norm": ((4, 3, 3), lambda: nn.BatchNorm2d(4)),
    "layer_norm": ((3, 4), lambda: nn.LayerNorm(4)),
    "group_norm": ((4, 3), lambda: nn.GroupNorm(2, 4)),
    "instance_norm": ((4, 5), lambda: nn.InstanceNorm1d(4, affine=True)),
    "avg_pool": ((2, 5, 5), lambda: nn.AvgPool2d(3, 2, 1)),
    "upsample": ((2, 3, 3), lambda: nn.Upsample(scale_factor=2)),
    "pad": ((2, 3, 3), lambda: nn.ZeroPad2d(1)),
    "mean": (
        (2, 3, 3),
        lambda: net(lambda self, x: x.transpose(1, 2).contiguous().chunk(2, 1)[0].mean([2, 3])),
    ),
    "scalars": ((4,), lambda: net(with_scalars, f=nnq.FloatFunctional())),
    "view_of_a_write": ((4,), lambda: net(lambda self, x: (x.view(-1, 2), F.relu(x, inplace=True))[0])),
    **{
        kind.__name__: ((9,), kind)
        for kind in (
            nn.ReLU6,
            nn.Hardtanh,
            nn.Sigmoid,
            nn.Tanh,
            nn.Hardswish,
            nn.Hardsigmoid,
            nn.ELU,
            nn.GELU,
        )
    },
    "leaky": ((9,), lambda: nn.LeakyReLU(0.2)),
}


@pytest.mark.sampled("conv1d", "tokens", "scalars", "view_of_a_write")
@pytest.mark.parametrize("name", LAYERS)
def test_static_layers(name):
    shape, make = LAYERS[name]
    check_levels(converted(make(), shape=shape), shape)


def test_the_bias_of_a_dead_channel_does_not_overflow():
    conv = nn.Conv2d(2, 2, 1)
    with torch.no_grad():
        conv.weight[0], conv.bias[0] = 1e-9, 40.0
    check_levels(converted(conv, shape=(2, 3, 3)), (2, 3, 3))


@pytest.mark.exhaustive
def test_fx_mode(tmp_path):
    model = net(
        lambda self, x: self.b((self.a(x).relu() + x).mean((2, 3))), a=nn.Conv2d(2, 2, 1), b=nn.Linear(2, 3)
    )
    calls = [torch.randn(n, 2, 3, 3) for n in (8, 3)]
    mapping = q.QConfigMapping().set_global(q.default_qconfig)
    prepared = quantize_fx.prepare_fx(model, mapping, calls[:1])
    prepared(calls[0])
    program = check(quantize_fx.convert_fx(prepared).eval(), *calls, dynamic_shapes=(ROWS,), atol=0.03)
    assert kernels(program, tmp_path) >= {"QLinearConv", "QLinearAdd", "QGemm"}


@pytest.mark.parametrize("qconfig", [q.default_dynamic_qconfig, q.per_channel_dynamic_qconfig])
def test_dynamic_linear(qconfig, tmp_path):
    model = q.quantize_dynamic(nn.Sequential(nn.Linear(8, 6)).eval(), {nn.Linear: qconfig})
    calls = torch.randn(2, 3, 8), torch.rand(1, 3, 8) * 9, torch.zeros(2, 3, 8), torch.randn(2, 3, 8) / 1e4
    program = check(model, *calls, dynamic_shapes=(ROWS,))
    assert "MatMulIntegerToFloat" in kernels(program, tmp_path) and float_elements(program) <= 6


RECURRENT = {
    "lstm": (torch.qint8, lambda: nn.LSTM(4, 3, bidirectional=True, batch_first=True)),
    "gru": (torch.qint8, lambda: nn.GRU(4, 3, num_layers=2)),
    "float16": (torch.float16, lambda: nn.LSTM(4, 3)),
    "cell": (torch.qint8, lambda: net(lambda self, x: self.cell(x[0]), cell=nn.LSTMCell(4, 3))),
}


@pytest.mark.sampled("lstm")
@pytest.mark.parametrize("name", RECURRENT)
def test_dynamic_recurrent_layers(name):
    dtype, make = RECURRENT[name]
    model = q.quantize_dynamic(nn.Sequential(make()).eval(), dtype=dtype).eval()
    check(model, torch.randn(2, 5, 4), torch.randn(4, 3, 4), dynamic_shapes=({0: ANY, 1: ANY},), atol=1e-4)


@pytest.mark.parametrize(
    "qconfig", [q.float_qparams_weight_only_qconfig, q.float_qparams_weight_only_qconfig_4bit]
)
def test_embeddings(qconfig):
    def forward(self, ids):
        return self.table(ids), self.bags(ids), self.bags(ids[0], torch.tensor([0, 1]))

    model = net(forward, table=nn.Embedding(9, 8), bags=nn.EmbeddingBag(9, 8, mode="sum"))
    model = q.quantize_dynamic(model, {nn.Embedding: qconfig, nn.EmbeddingBag: qconfig})
    model.table.dtype = model.bags.dtype = qconfig.weight().dtype  # which torch forgets
    program = check(model, torch.randint(9, (2, 3)), torch.randint(9, (4, 3)), dynamic_shapes=(ROWS,))
    assert float_elements(program) < 9 * 8


def test_tensors_quantized_in_forward_or_held():
    scales, zeros = torch.tensor([0.1, 0.02, 0.3]), torch.tensor([0, 3, -5])

    def forward(self, x):
        return (
            torch.quantize_per_tensor(x, 0.05, 128, torch.quint8).int_repr(),
            torch.quantize_per_tensor(x, 0.05, 0, torch.qint32).dequantize(),
            torch.quantize_per_channel(x, scales, zeros, 1, torch.qint8).dequantize(),
            torch.quantize_per_tensor_dynamic(x, torch.qint8, True).dequantize(),
            x @ self.held.t().dequantize(),
        )

    model = net(forward, held=torch.quantize_per_tensor(torch.randn(2, 3), 0.1, 2, torch.qint8))
    assert "QuantizeLinear" in operators(
        check(model, torch.randn(2, 3), torch.randn(4, 3), dynamic_shapes=(ROWS,))
    )


def test_an_operator_without_a_quantized_form_is_refused():
    with pytest.raises(fx2onnx.CaptureError, match="DeQuantStub"):
        fx2onnx.export(
            lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).std().dequantize(), torch.rand(3)
        )


def test_quantized_inputs_and_outputs_are_their_levels():
    model = converted(nn.Conv2d(2, 2, 1), shape=(2, 3, 3))
    example, other = (model[0](torch.randn(n, 2, 3, 3)) for n in (2, 3))
    program = fx2onnx.export(model[1], (example,), dynamic_shapes=(ROWS,), verify=True)
    torch.testing.assert_close(program(other)[0], model[1](other).int_repr(), atol=1, rtol=0)
    with pytest.raises(fx2onnx.InputError, match="scale and zero point"):
        program(torch.quantize_per_tensor(other.dequantize(), 0.5, 0, torch.quint8))


def test_a_branch_between_quantized_layers():
    model = converted(net(lambda self, x: self.a(x) if len(x) > 2 else x, a=nn.Linear(4, 4)), shape=(4,))
    check(model, torch.randn(2, 4), torch.randn(5, 4), dynamic_shapes=(ROWS,), atol=0.06)


@pytest.mark.parametrize(
    "make", [torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(2, 2, 3, 3))]
)
def test_torchscript(make, tmp_path):
    model = converted(nn.Conv2d(2, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(2, 3), shape=(2, 3, 3))
    program, x = fx2onnx.export(make(model.eval()), (torch.randn(2, 2, 3, 3),)), torch.randn(2, 2, 3, 3)
    torch.testing.assert_close(program(x)[0], model(x), atol=model[4].scale * 1.01, rtol=0)
    assert kernels(program, tmp_path) >= {"QLinearConv", "QGemm"}


@pytest.mark.sampled("x86")
@pytest.mark.parametrize("engine", ["x86", "qnnpack"])
def test_fake_quantized_training_stores_integer_weights(engine, tmp_path):
    model = nn.Sequential(q.QuantStub(), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    model.qconfig = q.get_default_qat_qconfig(engine)
    model = q.prepare_qat(q.fuse_modules_qat(model, [["1", "2", "3"]]))
    model(torch.randn(8, 3, 5, 5))
    model.apply(q.disable_observer).eval()
    step = float(model[1].activation_post_process.scale)
    # Small inputs, since x86's kernels may overflow on the highest levels.
    program = check(model, torch.rand(2, 3, 5, 5) / 4 - 1, atol=step * 1.01)
    assert "QLinearConv" in kernels(program, tmp_path) and float_elements(program) == 4


def in_blocks(self, x):
    return F.linear(x, ((self.levels.view(4, 2, 16).float() - self.zero.float()) * self.scale).view(4, 32))


def rounded_in_blocks(self, x):
    blocks = self.levels.view(4, 2, 16)
    scale = blocks.abs().amax(-1, keepdim=True) / 7
    return F.linear(x, ((blocks / scale).round().clamp(-8, 7) * scale).view(4, 32))


def by_channel_first(self, x):
    return F.linear(x, self.levels.float() * self.scale[:, 0])


def by_channel(self, x):
    return x @ self.levels.T.float() * self.scale[:, 0, 0]


@pytest.mark.parametrize(
    ("forward", "top", "opset", "stored"),
    [
        (in_blocks, 8, None, "INT4"),
        (in_blocks, 9, None, "INT8"),
        (in_blocks, 8, 18, "INT8"),
        (rounded_in_blocks, 0, None, "INT4"),
        (by_channel_first, 100, None, "INT8"),
        (by_channel, 100, None, "INT8"),
    ],
)
def test_weights_that_the_model_scales_itself(forward, top, opset, stored):
    """As torchao's tensor subclasses do."""
    levels = torch.randint(-8, top, (4, 32), dtype=torch.int8) if top else torch.randn(4, 32)
    zero = torch.randint(-3, 3, (4, 2, 1), dtype=torch.int8)
    model = net(forward, levels=levels, zero=zero, scale=torch.rand(4, 2, 1))
    program = check(model, torch.randn(2, 3, 32), opset_version=opset, atol=1e-4)
    assert program.model.graph.initializers["levels"].dtype.name == stored
    assert ("DequantizeLinear" in operators(program)) == (opset is None)


def test_blocks_for_onnxruntime_keep_the_input_in_float():
    levels, zero = (torch.randint(-8, 8, shape, dtype=torch.int8) for shape in ((4, 32), (4, 2, 1)))
    model = net(in_blocks, levels=levels, zero=zero, scale=torch.rand(4, 2, 1))
    assert "MatMulNBits" in operators(check(model, torch.randn(2, 3, 32), target="onnxruntime", atol=1e-4))
