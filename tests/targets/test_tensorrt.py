"""Files for TensorRT: held to its table, and compared with eager in ONNX Runtime."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx2onnx
from fx2onnx.builder import DType
from fx2onnx.core.errors import UnsupportedError
from fx2onnx.passes.expansions import EXPANSIONS
from fx2onnx.targets import TARGETS
from tests.support import ANY, ROWS, check, net, operators

TENSORRT = TARGETS["tensorrt"]
COMPUTED_IN = {DType.FLOAT, DType.FLOAT16, DType.BFLOAT16, DType.INT32, DType.INT64, DType.BOOL}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def held(model, *calls, **options):
    """Exports and compares, and holds the operators and the dtypes inside the graph to the table."""
    program = check(model, *calls, target="tensorrt", **options)
    assert set(operators(program)) <= TENSORRT.operators
    for node in program.model.graph.all_nodes():
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype not in COMPUTED_IN:
                is_quantized = node.op_type.endswith("izeLinear") and value.dtype in (DType.INT8, DType.INT4)
                assert is_quantized or (node.op_type == "Cast" and value.is_graph_input()), node
                assert index == 0 or not value.const_value.numpy().any(), node
    return program


def test_each_limit_is_one_that_legalization_knows():
    assert TENSORRT.unsupported <= {expansion.name for expansion in EXPANSIONS}


@pytest.mark.sampled("dtype0")
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8])
def test_bitwise_operators_are_arithmetic(dtype):
    def forward(a, b, count):
        return a & b, a | b, a ^ b, ~a, a & 15, a & 6, a << count, a >> count, a << 3, a >> 2

    limits = torch.iinfo(dtype)
    a = torch.cat([torch.randint(limits.min, limits.max, (7,)), torch.tensor([limits.min, limits.max, 0])])
    counts = torch.tensor([0, 1, 5, limits.bits - 2, limits.bits - 1, limits.bits, 100])
    held(forward, (a.to(dtype), a.to(dtype)[:, None], counts.to(dtype)[:, None]), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
@pytest.mark.sampled(1)
def test_narrow_integers_wrap_around_as_in_eager(dtype):
    def forward(self, x):
        narrow = (x * 1000).long().to(dtype)
        if x.sum() > 0:
            narrow = narrow * 77 + self.table
        return narrow.float(), (narrow > 3).to(dtype).long()

    model = net(forward, table=nn.Buffer(torch.randint(-128, 256, (100,)).to(dtype)))
    held(model, torch.rand(100), -torch.rand(100), rtol=0, atol=0)


def test_an_image_stays_uint8_at_the_edges():
    program = held(lambda x: (x.float() / 2).to(torch.uint8), torch.arange(256, dtype=torch.uint8))
    assert operators(program)[0] == "Cast"


def test_float64_is_computed_in_float32_with_a_warning():
    with pytest.warns(fx2onnx.ExportWarning, match="TensorRT lacks a dtype: float64 Sin runs in float32"):
        program = held(lambda x: x.double().sin().float(), torch.rand(5))
    assert operators(program) == ["Sin"]
    with pytest.warns(fx2onnx.ExportWarning, match="is float64, so TensorRT makes it float32"):
        held(lambda x: x.float() * 2, torch.rand(5).double())


@pytest.mark.exhaustive
def test_layers_beyond_the_table():
    def forward(x):
        return (
            *F.max_pool2d(x, 2, return_indices=True),
            *(F.max_pool2d(x, 2, dilation=2), F.max_pool1d(x[:, 0], 3, 2, 1), F.avg_pool1d(x[:, 0], 2)),
            *(F.interpolate(x, (3, 4), mode="bilinear", antialias=True), torch.fft.rfft(x).abs()),
            F.interpolate(x, scale_factor=2.0, mode="bicubic"),
            *(torch.linalg.det(x[..., :3, :3]), torch.linalg.det(x[..., :2, :2]), x.nonzero()),
            *((x * 9).long().clamp(-2, 3), (x > 0).cumsum(-1), (x > 0) == (x > 1)),
        )

    calls = torch.randn(2, 3, 6, 8), torch.randn(1, 3, 7, 8)
    program = held(forward, *calls, dynamic_shapes=({0: ANY, 2: ANY},), atol=1e-4)
    for node in program.model.graph.all_nodes():
        if node.op_type.endswith("Pool"):
            assert (len(node.outputs), len(node.inputs[0].shape)) == (1, 4)
            assert set(node.attributes.get_ints("dilations", [1])) == {1}
        elif node.op_type == "Resize":
            assert not node.attributes.get_int("antialias")


def test_attention_is_spelt_out_at_opset_23():
    def forward(x):
        return F.scaled_dot_product_attention(x, x, F.rms_norm(x, [4]), is_causal=True)

    assert "RMSNormalization" in operators(held(forward, torch.randn(1, 2, 3, 4), opset_version=23))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("zero", "low", "high"), [(0, -128, 127), (5, -128, 127), (100, 0, 255)])
def test_only_a_symmetric_grid_keeps_its_operators(zero, low, high):
    def forward(self, x):
        x, weight = (
            torch.fake_quantize_per_tensor_affine(y, 2**-5, zero, low, high) for y in (x, self.weight)
        )
        return x @ weight

    program = held(net(forward, weight=nn.Parameter(torch.randn(16, 16))), torch.randn(3, 16) * 3)
    assert ("QuantizeLinear" in operators(program)) == (zero == 0)
    weights = [value for value in program.model.graph.initializers.values() if value.const_value.size == 256]
    assert [value.dtype for value in weights] == [DType.INT8]


@pytest.mark.exhaustive
def test_an_integer_product_is_exact():
    a, b = (torch.randint(100, 128, shape, dtype=torch.int8) for shape in [(17, 2000), (2000, 8)])
    held(torch._int_mm, (a, b), rtol=0, atol=0)


def recurrence(x):
    state, steps = x[0] * 0, []
    for row in range(x.shape[0]):
        state = state / 2 + x[row]
        steps.append(state)
    return torch.stack(steps)


def halving(x):
    while x.max() > 1:
        x = x / 2
    return x


@pytest.mark.sampled(1)
@pytest.mark.parametrize("forward", [recurrence, halving])
def test_loops_of_one_shape(forward):
    assert "Loop" in operators(held(forward, torch.rand(3, 2) * 9, torch.rand(5, 2), dynamic_shapes=(ROWS,)))


def growing(x):
    while x.sum() < 100:
        x = torch.cat([x, x])
    return x


def stacking(x):
    steps = []
    while x.max() > 1:
        steps.append(x := x / 2)
    return torch.stack(steps)


def listing(x):
    return [row * 2 for row in x]


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (growing, r"Loop \(carries that change size\).*while x\.sum"),
        (stacking, r"Loop \(stacking until a condition\).*while x\.max"),
        (listing, r"Output 0 is a list whose length varies.*row \* 2"),
        (lambda x: x.repeat(1, 2000).sort()[0], r"TopK \(3840 or more\).*\.sort\(\)"),
        (lambda x: x.unique(dim=0), r"cannot run Unique.*x\.unique"),
        (lambda x: x.short(), r"Output 0 is int16, which TensorRT lacks.*x\.short"),
        (lambda x: x.to(torch.float8_e5m2).float(), r"has no float8e5m2.*x\.to"),
    ],
)
@pytest.mark.sampled(2)
def test_what_cannot_be_rewritten_is_refused_at_its_line(forward, message):
    with pytest.raises(UnsupportedError, match=f"(?s){message}"):
        fx2onnx.export(forward, (torch.rand(3, 2) * 9,), dynamic_shapes=(ROWS,), target="tensorrt")
