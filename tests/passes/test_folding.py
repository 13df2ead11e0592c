import numpy as np
import onnx_ir as ir
import pytest

from fx2onnx.builder import DType, Type
from fx2onnx.passes.simplify.evaluation import EVALUATORS
from tests.passes.graphs import B, N, build, f32, finish, i64, ops, optimize, optimized, weight

REALS = np.float32([[-2.5, -0.0, 0.5], [1.5, 3.0, 7.25]])
WHOLE = np.int64([[-7, 7, 0], [5, -5, 9]])
TRUTHS = np.array([[True, False, True], [False, False, True]])
ON_REALS = (
    "Abs Ceil Cos Exp Floor IsNaN Log Neg Reciprocal Round Sigmoid Sin Sqrt Tanh Transpose Trilu Flatten"
)
ON_TWO = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Sub"
CALLS = [
    *((name, [REALS], {}) for name in ON_REALS.split()),
    *((name, [data, data[1]], {}) for name in ON_TWO.split() for data in (REALS, WHOLE)),
    *((name, [TRUTHS, TRUTHS[0]], {}) for name in ("And", "Or", "Xor")),
    *((f"Bitwise{name}", [WHOLE, WHOLE[0]], {}) for name in ("And", "Or", "Xor")),
    *((f"Reduce{name}", [REALS, [-1]], {"keepdims": 0}) for name in ("L1", "L2", "Max", "Min", "Sum")),
    ("BitwiseNot", [WHOLE], {}),
    ("Cast", [REALS], {"to": DType.INT32}),
    ("Cast", [WHOLE * 50], {"to": DType.UINT8}),
    ("Cast", [REALS], {"to": DType.BOOL}),
    ("Clip", [REALS, np.float32(2), np.float32(1)], {}),
    ("Clip", [REALS, None, np.float32(1)], {}),
    ("Concat", [REALS, REALS], {"axis": -1}),
    ("ConstantOfShape", [[2, 3]], {"value": np.int32([4])}),
    ("Expand", [REALS, [2, 1, 1]], {}),
    ("Gather", [REALS, [-1, 0]], {"axis": 1}),
    ("GatherElements", [REALS, np.int64([[2, -3]])], {"axis": 1}),
    ("GatherND", [REALS, np.int64([[1, -1], [0, 0]])], {}),
    ("Mod", [WHOLE, WHOLE[1]], {}),
    ("Mod", [WHOLE, WHOLE[1]], {"fmod": 1}),
    ("Not", [TRUTHS], {}),
    ("Pow", [REALS, np.int64(3)], {}),
    ("Pow", [WHOLE, np.int64(3)], {}),
    ("Range", [7, -2, -2], {}),
    ("ReduceSum", [WHOLE], {}),
    ("Reshape", [REALS, [0, -1, 1]], {}),
    ("ScatterND", [REALS, np.int64([[1, -1]]), np.float32([9])], {}),
    ("Slice", [REALS, [-9], [-99], [1], [-1]], {}),
    ("Slice", [REALS, [0, -2], [1, 2**63 - 1]], {}),
    ("Split", [REALS], {"axis": 1, "num_outputs": 2, "outputs": 2}),
    ("Split", [REALS, [1, 2]], {"axis": 1, "outputs": 2}),
    ("Squeeze", [REALS[None], [0]], {}),
    ("Tile", [REALS, [2, 1]], {}),
    ("Trilu", [REALS, 1], {"upper": 0}),
    ("Unsqueeze", [REALS, [-1, 0]], {}),
    ("Where", [TRUTHS, REALS, REALS[1]], {}),
]


def stored(model):
    return {name: value.const_value for name, value in model.graph.initializers.items() if value.is_weight}


@pytest.mark.parametrize(("op_type", "operands", "attributes"), CALLS, ids=[call[0] for call in CALLS])
def test_literals_fold_as_the_runtime_computes_them(op_type, operands, attributes):
    def body(g):
        return g.op(op_type, *(x if x is None else g.value(x) for x in operands), **attributes)

    assert set(ops(optimized(body, tolerance=1e-6))) == {"Identity"}


def test_every_evaluator_is_compared_with_the_runtime():
    assert {call[0] for call in CALLS} == EVALUATORS.keys()


@pytest.mark.parametrize(
    ("body", "op_type"),
    [
        (lambda g: g.RandomUniformLike(g.constant(REALS)), "RandomUniformLike"),
        (lambda g: g.Expand(g.constant(REALS), [5000, 1, 1]), "Expand"),
        (lambda g: g.Tile(weight(g, "w", 4), [5000]), "Tile"),
        (lambda g: g.Range(0, 5000, 1), "Range"),
        (lambda g: g.Div(g.constant(WHOLE), 0), "Div"),
        (lambda g: g.Gather(g.constant(WHOLE), [5]), "Gather"),
        (lambda g: g.ScatterND(g.constant(WHOLE), np.int64([[0]]), WHOLE[:1], reduction="add"), "ScatterND"),
        (lambda g: g.cast(weight(g, "w", 4, dtype=DType.BFLOAT16), DType.FLOAT), "Cast"),
        (lambda g: g.DequantizeLinear(weight(g, "w", 4, dtype=DType.INT8), 0.5), "DequantizeLinear"),
        (lambda g: g.QuantizeLinear(weight(g, "w", 4), 0.5), "QuantizeLinear"),
    ],
)
def test_what_must_not_fold(body, op_type):
    model = build(body)
    optimize(model, "portable")
    assert ops(model) == [op_type]


def test_a_weight_folds_without_being_read_and_keeps_its_name():
    data, reads = np.arange(200 * 4, dtype=np.float32).reshape(200, 4), []

    def body(g, x):
        tensor = ir.LazyTensor(lambda: reads.append(1) or ir.Tensor(data), DType.FLOAT, ir.Shape(data.shape))
        return x @ g.transpose(g.weight(tensor, "fc.weight") * 2.0)

    model = build(body, f32(B, N, 4))
    optimize(model, "portable")
    assert (ops(model), reads) == (["MatMul"], [])
    (folded,) = finish(model).graph.initializer
    assert (folded.name, folded.raw_data) == ("fc.weight", (data.T * 2).tobytes())


def test_a_tied_weight_is_stored_once():
    def body(g, x):
        table = weight(g, "table", 5, 4)
        return (x + g.Gather(table, [1])) @ g.transpose(table)

    model = optimized(body, f32(B, N, 4))
    assert list(stored(model)) == ["table"]


def test_a_layer_called_twice_is_folded_once():
    def body(g, x):
        w = weight(g, "w", 4, 4)
        return x @ g.transpose(w) @ g.transpose(w)

    model = optimized(body, f32(B, N, 4), tolerance=1e-5)
    assert (ops(model), list(stored(model))) == (["MatMul", "MatMul"], ["w"])


def test_a_weight_that_is_cut_into_parts_folds():
    def body(g, x):
        packed = weight(g, "packed", 8, 4)
        return [x @ g.transpose(g.slice(packed, 0, start, start + 4)) for start in (0, 4)]

    model = optimized(body, f32(B, N, 4), tolerance=1e-5)
    assert ops(model) == ["MatMul", "MatMul"]
    assert [tensor.size for tensor in stored(model).values()] == [16, 16]


def test_a_normalised_weight_folds():
    def body(g, x):
        direction = weight(g, "direction", 4, 4)
        return x @ (direction * (weight(g, "length", 4, 1) / g.ReduceL2(direction, [1])))

    assert ops(optimized(body, f32(B, N, 4), tolerance=1e-5)) == ["MatMul"]


def test_a_long_chain_on_a_weight_can_still_be_read():
    def body(g, x):
        w = weight(g, "w", 2)
        for _ in range(600):
            w = w + 1.0
        return x * w

    assert 1 < len(ops(optimized(body, f32(N, 2)))) < 600


def test_sizes():
    assert ops(optimized(lambda g, x: x * g.Shape(x, start=-1), i64(N, 4))) == ["Mul"]
    assert ops(optimized(lambda g, x: g.Shape(g.Exp(x), end=1), f32(N, 4))) == ["Shape"]
    assert "Concat" not in ops(optimized(lambda g, x: g.Shape(g.concat([x, x], 0), end=1), f32(N, 4)))
    assert ops(optimized(lambda g, x: g.Shape(g.NonZero(x)), Type(DType.BOOL, (N,)))) == ["NonZero", "Shape"]
