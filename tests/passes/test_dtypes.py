import itertools
import runpy
import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from fx2onnx import ExportWarning, UnsupportedError
from fx2onnx.builder import Builder, DType, Origin, Type
from fx2onnx.core.errors import Location
from fx2onnx.core.warning import warn
from fx2onnx.passes.legalize.dtypes import legalize_dtypes
from fx2onnx.targets import target_named
from fx2onnx.targets.kernels import parse_kernels
from tests.passes.graphs import N, build, finish, op_counts, ops, run, weight

ROOT = Path(__file__).parents[2]
INTEGERS = [DType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)]
FLOATS = [DType.FLOAT16, DType.BFLOAT16, DType.FLOAT, DType.DOUBLE]
ROWS = [[1], [1], [0]]


def scattered(a, b):
    result = a.copy()
    np.add.at(result, [1, 1, 0], b)
    return result


# Each case is the graph and its meaning, for two 3 by 3 matrices.
FOR_ANY_DTYPE = {
    "Add": (lambda g, a, b: a + b, np.add),
    "Mul": (lambda g, a, b: a * b, np.multiply),
    "Max": (lambda g, a, b: g.Max(a, b), np.maximum),
    "Less": (lambda g, a, b: a < b, np.less),
    "GreaterOrEqual": (lambda g, a, b: a >= b, np.greater_equal),
    "Equal": (lambda g, a, b: g.Equal(a, b), np.equal),
    "Where": (lambda g, a, b: g.Where([True, False, True], a, b), lambda a, b: np.where([1, 0, 1], a, b)),
    "MatMul": (lambda g, a, b: a @ b, np.matmul),
    "CumSum": (lambda g, a, b: g.CumSum(a, 1), lambda a, b: a.cumsum(1, a.dtype)),
    "ReduceMax": (lambda g, a, b: g.ReduceMax(a, [1], keepdims=0), lambda a, b: a.max(1)),
    "ArgMin": (lambda g, a, b: g.ArgMin(a, axis=1, keepdims=0), lambda a, b: a.argmin(1)),
    "TopK": (lambda g, a, b: g.TopK(a, [3], outputs=2)[0], lambda a, b: np.sort(a)[:, ::-1]),
    "Trilu": (lambda g, a, b: g.Trilu(a), lambda a, b: np.triu(a)),
    "Pad": (lambda g, a, b: g.Pad(a, [1, 1, 1, 1]), lambda a, b: np.pad(a, 1)),
    "Tile": (lambda g, a, b: g.Tile(a, [2, 1]), lambda a, b: np.tile(a, [2, 1])),
    "Expand": (lambda g, a, b: g.Expand(a, [2, 1, 1]), lambda a, b: np.stack([a, a])),
    "ScatterND": (lambda g, a, b: g.ScatterND(a, np.array(ROWS), b, reduction="add"), scattered),
}
FOR_NUMBERS = {
    "Neg": (lambda g, a, b: -a, lambda a, b: -a),
    "Relu": (lambda g, a, b: g.Relu(a), lambda a, b: np.maximum(a, a.dtype.type(0))),
}
FOR_FLOATS = {
    "Tanh": (lambda g, a, b: g.Tanh(a), lambda a, b: np.tanh(a)),
    "HardSwish": (lambda g, a, b: g.HardSwish(a), lambda a, b: a * np.clip(a / 6 + 0.5, 0, 1)),
    "Softplus": (lambda g, a, b: g.Softplus(a), lambda a, b: np.log1p(np.exp(a))),
    "IsInf": (lambda g, a, b: g.IsInf(a), lambda a, b: np.isinf(a)),
}


def matrices(dtype):
    rng = np.random.default_rng(0)
    if dtype.is_integer():
        return rng.integers(dtype.min, dtype.max, (2, 3, 3), dtype.numpy(), endpoint=True)
    data = rng.normal(size=(2, 3, 3))
    return data > 0 if dtype == DType.BOOL else data.astype(dtype.numpy())


def widened(body, *types, opset=20, native=False):
    model = build(body, *types, opset=opset)
    legalize_dtypes(g := Builder(model, target_named("portable", native)))
    for problem in g.warnings:
        warn(problem)
    return model


@pytest.mark.parametrize("opset", [18, 23])
@pytest.mark.parametrize("dtype", [DType.BOOL, *INTEGERS, *FLOATS], ids=str)
def test_every_dtype_runs_and_integers_are_exact(dtype, opset):
    cases = (
        FOR_ANY_DTYPE | (FOR_NUMBERS if dtype != DType.BOOL else {}) | (FOR_FLOATS if dtype in FLOATS else {})
    )
    # NumPy cannot hand bfloat16 to the runtime.
    outer = DType.FLOAT if dtype == DType.BFLOAT16 else dtype

    def body(g, a, b):
        results = [emit(g, g.cast(a, dtype), g.cast(b, dtype)) for emit, _ in cases.values()]
        return [g.cast(result, outer) if result.dtype == dtype else result for result in results]

    a, b = matrices(dtype).astype(outer.numpy())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if dtype == DType.DOUBLE else "error", ExportWarning)
        model = widened(body, *[Type(outer, (3, 3))] * 2, opset=opset)
    for (name, (_, meaning)), got in zip(cases.items(), run(model, a, b)):
        if dtype in FLOATS:
            tolerance = 2e-2 if dtype.bitwidth == 16 else 1e-6
            np.testing.assert_allclose(got, meaning(a, b), rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(got, meaning(a, b), err_msg=name, strict=True)
    finish(widened(body, *[Type(outer, (3, 3))] * 2, opset=opset, native=True))


def test_small_integers_wrap_between_legalized_nodes():
    model = widened(lambda g, x: g.ReduceSum(x @ x, [0], keepdims=0) / 3, Type(DType.UINT8, (N, N)))
    for size in (2, 4):
        x = np.arange(100, 100 + size * size, dtype=np.uint8).reshape(size, size)
        np.testing.assert_array_equal(run(model, x)[0], (x @ x).sum(0, np.uint8) // 3)


def test_integers_computed_as_floats_wrap():
    model = widened(lambda g, x: g.Gemm(x, x), Type(DType.INT8, (3, 3)))
    x = matrices(DType.INT8)[0]
    np.testing.assert_array_equal(run(model, x)[0], x @ x)


def test_bfloat16_is_cast_once_and_its_weights_stay_narrow():
    def body(g, x):
        return g.Sigmoid(g.Exp(x @ weight(g, "w", 2, 2, dtype=DType.BFLOAT16)))

    model = widened(body, Type(DType.BFLOAT16, (N, 2)))
    finish(model)
    assert ops(model) == ["Cast", "Cast", "MatMul", "Exp", "Sigmoid", "Cast"]
    assert model.graph.initializers["w"].const_value.dtype == DType.BFLOAT16


def test_a_comparison_sees_the_rounded_value():
    def body(g, x):
        y = g.Exp(g.cast(x, DType.BFLOAT16))
        return g.Equal(y, g.Gather(y, [0, 1, 2]))

    assert run(widened(body, Type(DType.FLOAT, (3,))), np.float32([0.3, 1.1, 2.7]))[0].all()


def test_what_is_accepted_is_left_alone():
    assert ops(widened(lambda g, x: g.Exp(x), Type(DType.FLOAT16, (N,)))) == ["Exp"]
    assert ops(widened(lambda g, x: g.Conv(x, x), Type(DType.DOUBLE, (1, 1, 3)), native=True)) == ["Conv"]


def test_narrowing_warns_once_with_the_operators_and_a_line():
    def body(g, x):
        g.origin = Origin(Location(file="net.py", line=7))
        return g.ConvTranspose(g.Conv(x, x), x)

    with pytest.warns(ExportWarning, match=r"(?s)float64 Conv .*float64 ConvTranspose .*net\.py:7") as caught:
        model = widened(body, Type(DType.DOUBLE, (1, 1, 2)))
    assert len(caught) == 1
    assert op_counts(model)["Cast"] == 2
    np.testing.assert_array_equal(run(model, np.array([[[1.0, 2.0]]]))[0], [[[5.0, 10.0]]], strict=True)


def test_dtypes_set_by_attributes():
    def body(g):
        noise = g.RandomUniform(shape=[3], dtype=DType.BFLOAT16, outputs=Type(DType.BFLOAT16, (3,)))
        two = np.array([2], DType.BFLOAT16.numpy())
        return g.cast(noise + g.ConstantOfShape([3], value=two, outputs=noise.typed), DType.FLOAT)

    (result,) = run(widened(body, opset=18))
    assert ((result >= 2) & (result <= 3)).all()


@pytest.mark.parametrize("dtype", [DType.INT16, DType.FLOAT16], ids=str)
def test_inside_a_loop(dtype):
    def body(g, x):
        return g.loop(3, [x], lambda index, carry: [g.Where([True, False], g.Relu(carry + x), x)])

    assert run(widened(body, Type(dtype, (2,))), np.array([1, 2], dtype.numpy()))[0].tolist() == [4, 2]


def test_an_operator_with_no_usable_dtype_is_refused():
    with pytest.raises(UnsupportedError, match="BitShift cannot be computed in int32"):
        widened(lambda g, x: g.BitShift(x, x, direction="RIGHT"), Type(DType.INT32, (2,)))


def test_the_installed_runtime_has_every_listed_kernel():
    script = runpy.run_path(str(ROOT / "scripts" / "list_cpu_kernels.py"))
    installed, known = (
        parse_kernels(list(script["table_lines"]())),
        set(map(DType, script["DTYPE_OF"].values())),
    )
    for op_type, versions in parse_kernels(script["TABLE"].read_text().splitlines()).items():
        for version, kernels in versions.items():
            # The listing holds only the opsets and types that the installed onnx can name.
            for kernel in kernels if version <= onnx.defs.onnx_opset_version() else ():
                for dtypes in itertools.product(*(known.intersection(types) for types in kernel.values())):
                    # Kernels for float16 come and go. Without one, the runtime casts to float32.
                    as_floats = [DType.FLOAT if dtype == DType.FLOAT16 else dtype for dtype in dtypes]
                    assert any(
                        all(dtype in other.get(name, [dtype]) for name, dtype in zip(kernel, choice))
                        for choice in (dtypes, as_floats)
                        for other in installed[op_type][version]
                    ), (op_type, version, dtypes)


def test_the_kernels_are_those_of_the_oldest_declared_runtime():
    version = target_named("portable").version
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert extras["runtime"] == [f"onnxruntime>={version}"]
    assert f"from ONNX Runtime {version}.\n" in (ROOT / "fx2onnx/targets/cpu_kernels.txt").read_text()
    assert f"| ONNX Runtime | From {version} |" in (ROOT / "docs/versions.md").read_text("utf-8")


def test_a_float64_cosine_keeps_its_precision():
    model = widened(lambda g, x: g.Cos(x), Type(DType.DOUBLE, (N,)))
    assert "Cos" not in ops(model)
    x = np.array([0, 1e-9, -0.7, np.pi / 2, np.pi, 123.456, 1e15, -1.7e308, np.nan])
    np.testing.assert_allclose(run(model, x)[0], np.cos(x), rtol=0, atol=2e-15)
    assert ops(widened(lambda g, x: g.Cos(x), Type(DType.DOUBLE, (N,)), native=True)) == ["Cos"]


def test_a_branch_reads_a_value_that_was_cast_there_and_back():
    def body(g, x):
        y = g.cast(g.cast(g.Exp(x), DType.DOUBLE), DType.FLOAT)
        return g.cond(g.ReduceSum(x) < 1.0, lambda: [-y], lambda: [y])

    assert run(widened(body, Type(DType.FLOAT, (1,))), np.zeros(1, np.float32))[0].tolist() == [-1]


def test_kernels_that_are_listed_but_fail_are_avoided():
    def body(g, x):
        gates = weight(g, "gates", 1, 3, 1, dtype=x.dtype)
        return g.LeakyRelu(g.GRU(x, gates, gates, hidden_size=1))

    with pytest.warns(ExportWarning, match="float64 GRU .*float64 LeakyRelu"):
        model = widened(body, Type(DType.DOUBLE, (2, 1, 1)))
    assert run(model, np.zeros((2, 1, 1)))[0].ravel().tolist() == [0, 0]


def test_an_opset_at_which_the_runtime_lacks_the_operator_gets_a_warning():
    with pytest.warns(ExportWarning, match=r"(?s)RandomNormalLike at opset 23.*opset_version=21"):
        widened(lambda g, x: g.RandomNormalLike(x), Type(DType.FLOAT, (2,)), opset=23)
