import onnx
import onnx_ir as ir
import onnxscript
import pytest
import torch
from onnxscript import FLOAT
from onnxscript import opset18 as op
from torch import Tensor, nn
from torch.nn import functional as F
from torch.testing import assert_close

import fx2onnx
from fx2onnx import InputError, UnsupportedError, extend
from tests.support import ROWS, check, net, operators

aten = torch.ops.aten
X = torch.linspace(-2, 2, 12).view(3, 4)


@pytest.fixture(autouse=True)
def forgetting():
    torch.manual_seed(0)
    with extend.scope():
        yield


@torch.library.custom_op("plugged::scaled_sum", mutates_args=())
def scaled_sum(x: Tensor, y: Tensor, scale: float = 2.0) -> Tensor:
    return (x + y) * scale


@torch.library.custom_op("plugged::halves", mutates_args=())
def halves(parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    return parts[0] / 2, parts[1] / 2


@torch.library.custom_op("plugged::doubled_", mutates_args=("x",))
def double_in_place(x: Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("plugged::unshaped", mutates_args=())
def unshaped(x: Tensor) -> Tensor:
    return x.flip(0) if x.sum() > 0 else x.clone()


scaled_sum.register_fake(lambda x, y, scale=2.0: torch.empty_like(x))
halves.register_fake(lambda parts: tuple(map(torch.empty_like, parts)))
SCALED_SUM = torch.ops.plugged.scaled_sum.default


def uses_scaled_sum(x):
    return scaled_sum(x, x.sin()) - scaled_sum(x, x, 0.5)


def plain_function(x, y, scale: float = 2.0):
    return op.Mul(op.Add(x, y), scale)


def with_python_operators(x, y, scale=2.0):
    assert (x.dtype, len(x.shape)) == (ir.DataType.FLOAT, 2)
    return (x + y) * scale


@onnxscript.script(onnxscript.values.Opset("plugged", 1))
def scripted(x: FLOAT, y: FLOAT, scale: float = 2.0) -> FLOAT:
    return op.Mul(op.Add(x, y), op.Constant(value_float=scale))


@onnxscript.script(onnxscript.values.Opset("plugged", 1))
def scripted_with_a_branch(x: FLOAT, y: FLOAT, scale: float = 2.0) -> FLOAT:
    if op.ReduceSum(x, keepdims=0) > 0:  # noqa: SIM108 (ONNX Script has no conditional expression)
        total = x + y
    else:
        total = y + x
    return total * scale


@pytest.mark.parametrize(
    "function", [plain_function, with_python_operators, scripted, scripted_with_a_branch]
)
@pytest.mark.parametrize("opset", [17, 23])
def test_translations(function, opset):
    options = {"custom_translation_table": {SCALED_SUM: function}, "opset_version": opset}
    program = check(uses_scaled_sum, X, X[:1] + 3, dynamic_shapes=(ROWS,), **options)
    assert not program.model.functions


def test_a_translation_with_lists_and_several_results():
    table = {halves: lambda parts: (op.Div(parts[0], 2), op.Div(parts[1], 2))}
    check(lambda x: halves([x, x[0]]), X, custom_translation_table=table)


@pytest.mark.parametrize(
    ("operator", "model"),
    [
        (aten.gelu.default, F.gelu),
        (aten.silu.default, nn.SiLU(inplace=True).eval()),
        (aten.add.Tensor, lambda x: x + 1),
    ],
)
def test_an_override_holds_for_one_call(operator, model):
    table = {operator: lambda x, *rest: op.Neg(x)}
    assert_close(fx2onnx.export(model, (X,), custom_translation_table=table)(X)[0], -X)
    check(model, X.clone())


def test_a_translation_into_another_domain():
    contrib = onnxscript.values.Opset("com.microsoft", 1)
    table = {aten.gelu.default: lambda x, approximate="none": onnxscript.values.Op(contrib, "Gelu")(x)}
    program = check(lambda x: F.gelu(x + 1) * 2, X, custom_translation_table=table)
    assert program.model.opset_imports["com.microsoft"] == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y, scale=2: 1 / 0, "ZeroDivisionError"),
        (lambda x, y, scale=2: op.Transpose(x), "gives the shape"),
        (lambda x, y, scale=2: (x, y), "must return 1"),
        (lambda x, y: x + y, "positional argument"),
    ],
)
def test_a_faulty_translation_is_blamed(function, message):
    with pytest.raises(UnsupportedError, match=message):
        fx2onnx.export(uses_scaled_sum, (X,), custom_translation_table={SCALED_SUM: function})


@pytest.mark.parametrize(
    "table", [{torch.sin: plain_function}, {SCALED_SUM: [plain_function]}, [plain_function]]
)
def test_a_faulty_table_is_refused(table):
    with pytest.raises(InputError):
        fx2onnx.export(uses_scaled_sum, (X,), custom_translation_table=table)


def test_a_lowering_holds_until_its_scope_ends():
    with extend.scope():
        extend.lowers(scaled_sum)(lambda g, x, y, scale: g.Mul(g.Add(x, y), scale))
        check(uses_scaled_sum, X, X[:2], dynamic_shapes=(ROWS,))
    with pytest.raises(UnsupportedError, match=r"plugged\.scaled_sum"):
        fx2onnx.export(uses_scaled_sum, (X,))


def test_a_lowering_into_a_custom_domain():
    @extend.lowers(torch.ops.plugged.scaled_sum)
    def lowering(g, x, y, scale):
        return g.custom_op("acme", "ScaledSum", x, y, scale=scale, version=2, outputs=g.result)

    model = fx2onnx.export(uses_scaled_sum, (X,)).model
    assert [n.attributes["scale"].value for n in model.graph if n.domain == "acme"] == [2.0, 0.5]
    assert model.opset_imports["acme"] == 2
    onnx.checker.check_model(ir.to_proto(model), full_check=True)


def test_a_lowering_may_decline_or_refuse():
    @extend.lowers(aten.softmax.int)
    def lowering(g, x, dim):
        if dim == 0:
            raise extend.Refusal("Our chip has no softmax over rows.")
        return NotImplemented

    check(lambda x: x.softmax(1), X)
    with pytest.raises(UnsupportedError, match="Our chip"):
        fx2onnx.export(lambda x: x.softmax(0), (X,))


def test_tracing_through():
    def model(x):
        y = uses_scaled_sum(x)
        double_in_place(y[0])
        return unshaped(torch.ops.plugged.halves([y, x])[0])

    for operator in (scaled_sum, torch.ops.plugged.halves, double_in_place, unshaped):
        extend.trace_through(operator)
    check(model, X + 3, X[:2] - 3, dynamic_shapes=(ROWS,))


def test_tracing_through_an_exported_program_with_another_body():
    extend.trace_through(SCALED_SUM, lambda x, y, scale=2.0: x * scale + y * scale)
    program = fx2onnx.export(torch.export.export(net(lambda self, x: uses_scaled_sum(x)), (X,)))
    assert_close(program(X)[0], uses_scaled_sum(X))


def test_passes():
    @extend.add_pass
    def sine_to_cosine(model):
        for node in model.graph:
            node.op_type = "Cos" if node.op_type == "Sin" else node.op_type

    extend.add_pass(ir.passes.common.ClearMetadataAndDocStringPass())
    program = fx2onnx.export(torch.sin, (X,))
    assert_close(program(X)[0], X.cos())
    assert not program.model.graph[0].metadata_props
    extend.add_pass(lambda model: model.nothing)
    with pytest.raises(fx2onnx.ExportError, match="The pass <lambda> failed"):
        fx2onnx.export(torch.sin, (X,))


def test_symbolic_nodes():
    def model(x):
        attributes = {
            "i": 1,
            "f": 0.5,
            "s": "a",
            "ints": [1, 2],
            "floats": [0.5],
            "strings": ["b"],
            "on": True,
        }
        y = torch.onnx.ops.symbolic(
            "acme::One",
            [x, None, x],
            attributes,
            dtype=x.dtype,
            shape=x.shape,
            version=2,
            metadata_props={"k": "v"},
        )
        return torch.onnx.ops.symbolic_multi_out(
            "acme::Two",
            [y],
            dtypes=[torch.int64, onnx.TensorProto.BOOL],
            shapes=[[x.shape[0]], []],
            version=2,
        )

    program = fx2onnx.export(model, (X,), dynamic_shapes=({0: "n"},))
    onnx.checker.check_model(program.model_proto, full_check=True)
    one, two = program.model.graph
    assert (one.op_type, two.op_type, one.inputs[1], one.metadata_props["k"]) == ("One", "Two", None, "v")
    assert [str(a.value) for a in one.attributes.values()] == [
        "1",
        "0.5",
        "a",
        "(1, 2)",
        "(0.5,)",
        "('b',)",
        "1",
    ]
    assert [(v.dtype.name, str(v.shape)) for v in two.outputs] == [("INT64", "[n]"), ("BOOL", "[]")]


def test_a_symbolic_standard_node_runs():
    def model(x):
        return torch.onnx.ops.symbolic("LeakyRelu", [x], {"alpha": 0.5}, dtype=x.dtype, shape=x.shape) + 1

    assert_close(fx2onnx.export(model, (X,))(X)[0], F.leaky_relu(X, 0.5) + 1)


@pytest.mark.parametrize("opset", [18, 23])
def test_attention_and_rotary_embedding(opset):
    def model(q, k, past, cos, sin, positions):
        q = torch.onnx.ops.rotary_embedding(q, cos, sin, positions, interleaved=True)
        flat = q.transpose(1, 2).flatten(2)
        partly = torch.onnx.ops.rotary_embedding(
            flat, cos[positions, :2], sin[positions, :2], num_heads=4, rotary_embedding_dim=4
        )
        return (
            torch.onnx.ops.attention(q, k, k, is_causal=True)[0],
            torch.onnx.ops.attention(q, k, k, past_key=past, past_value=past, scale=0.3)[:3],
            torch.onnx.ops.attention(flat, partly, flat, q_num_heads=4, kv_num_heads=4)[0],
        )

    def call(n):
        tensors = torch.randn(2, 4, n, 8), torch.randn(2, 2, n, 8), torch.randn(2, 2, 3, 8)
        return *tensors, torch.rand(9, 4), torch.rand(9, 4), torch.randint(9, (2, n))

    program = check(model, call(5), call(6), examples=[call(7)], opset_version=opset)
    assert ({"Attention", "RotaryEmbedding"} <= set(operators(program))) == (opset == 23)
