from dataclasses import replace

import onnx_ir as ir
import pytest
import torch

import fx2onnx
from fx2onnx.builder import Builder, DType, Type, empty_model
from fx2onnx.core.errors import InputError, UnsupportedError
from fx2onnx.core.onnx_schemas import schema_of
from fx2onnx.passes.fusions import FUSION_NAMES
from fx2onnx.targets import OPSETS, PORTABLE, TARGETS, target_named
from fx2onnx.targets.kernels import parse_kernels


def test_a_target_is_found_by_its_name_and_equals_it():
    assert target_named("onnxruntime") == "onnxruntime"
    assert target_named("portable") == PORTABLE != target_named("portable", native_dtypes=True)
    with pytest.raises(InputError, match=r"no target 'tpu'\. Use one of 'portable', "):
        target_named("tpu")


@pytest.mark.parametrize("target", TARGETS.values(), ids=str)
def test_a_target_names_real_fusions_and_an_opset_that_it_has(target):
    assert target.fusions <= FUSION_NAMES
    assert target.default_opset in target.opsets


def test_kernels_are_parsed_by_operator_and_version():
    table = parse_kernels(["# a comment", "Add 7 T=1", "Add 14 T=1,7", "Add 14 T=11,999"])
    assert table == {
        "Add": {7: [{"T": {DType.FLOAT}}], 14: [{"T": {DType.FLOAT, DType.INT64}}, {"T": {DType.DOUBLE}}]}
    }


def test_the_runtime_casts_float16_by_itself_but_not_bfloat16():
    conv = schema_of("Conv", 22)
    runs = {d for d in conv.allowed["T"] if PORTABLE.kernels.runs(conv, {"T": d})}
    assert runs == {DType.FLOAT, DType.FLOAT16}


def test_a_kernel_may_fail_for_some_attributes():
    def failing(mode):
        return PORTABLE.kernels.failing_dtypes(ir.node("Resize", [], {"mode": mode}))

    assert DType.UINT8 in failing("cubic")
    assert not failing("linear")


def test_an_operator_without_a_kernel_for_its_version_limits_the_opset():
    g = Builder(empty_model(23))
    x = g.Relu(g.input("x", Type(DType.FLOAT, (2,))))
    assert PORTABLE.kernels.newest_runnable_opset(g.model) == 23
    g.RandomUniformLike(x)
    assert PORTABLE.kernels.newest_runnable_opset(g.model) == 21


@pytest.mark.parametrize(
    ("op_type", "dtype", "opsets"),
    [
        *(("Gelu", dtype, range(20, 24)) for dtype in (None, DType.FLOAT, DType.FLOAT16, DType.BFLOAT16)),
        *(("Mish", dtype, range(18, 24)) for dtype in (DType.FLOAT, DType.FLOAT16, DType.BFLOAT16)),
        ("Gelu", DType.DOUBLE, ()),
        ("Mish", DType.DOUBLE, ()),
        ("RandomUniform", None, range(11, 22)),
        ("RandomNormal", DType.DOUBLE, range(11, 22)),
        ("DequantizeLinear", DType.INT8, OPSETS),
        ("DequantizeLinear", DType.UINT16, range(21, 24)),
        ("Attention", None, [23]),
        ("NoSuchOperator", None, ()),
    ],
)
def test_support_depends_on_the_opset_the_kernels_and_the_dtype(op_type, dtype, opsets):
    assert [n for n in OPSETS if Builder(empty_model(n)).supports(op_type, dtype)] == list(opsets)


def test_a_feature_needs_the_version_that_added_it():
    assert [Builder(empty_model(n)).supports("Resize", version=18) for n in (17, 18)] == [False, True]


def test_a_target_lacks_what_it_does_not_list_and_what_it_rules_out():
    target = replace(
        PORTABLE, operators=frozenset({"Add", "Resize"}), unsupported=frozenset({"Resize.cubic"})
    )
    names = ["Add", "Resize", "Resize.cubic", "Resize.linear", "Mul"]
    assert [name for name in names if target.lacks(name)] == ["Resize.cubic", "Mul"]


def test_an_operator_that_the_target_lacks_is_refused_at_its_line(monkeypatch):
    monkeypatch.setitem(TARGETS, "portable", replace(PORTABLE, operators=frozenset({"Relu"})))
    with pytest.raises(UnsupportedError, match=r"(?s)cannot run Sin.*x\.relu\(\)\.sin\(\)"):
        fx2onnx.export(lambda x: x.relu().sin(), (torch.ones(2),))


def test_a_dtype_may_be_ruled_out_for_one_operator_or_for_all():
    lacking = {"*": frozenset({DType.DOUBLE}), "Add": frozenset({DType.INT32})}
    target, dtypes = replace(PORTABLE, unsupported_dtypes=lacking), (DType.FLOAT, DType.DOUBLE, DType.INT32)
    assert [d for d in dtypes if target.supports(schema_of("Add", 20), d)] == [DType.FLOAT]
    assert [d for d in dtypes if target.supports(schema_of("Mul", 20), d)] == [DType.FLOAT, DType.INT32]
