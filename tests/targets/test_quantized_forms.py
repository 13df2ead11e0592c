"""`quantize=` writes the form that each target has kernels for."""

import onnx
import pytest
import torch

import fx2onnx
from fx2onnx import Quantization
from fx2onnx.builder import DType
from fx2onnx.core.errors import InputError
from fx2onnx.passes.quantization.rounding import round_matrix
from fx2onnx.targets import TARGETS
from tests.support import operators
from tests.targets.quantized_models import Residual, Tied, quantized, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:The WebGPU provider")

MOST_ERROR = {"int4": 0.25, "int8": 0.05, "float16": 0.005}


def nodes(program, op_type):
    return [node for node in program.model.graph if node.op_type == op_type]


def sources(node):
    return [value.producer() and value.producer().op_type for value in node.inputs]


def for_tensorrt(kind, precision, scheme="auto"):
    """Exports, and holds each node to what the parser takes."""
    program, call, wanted = quantized(kind, "tensorrt", precision, scheme)
    onnx.checker.check_model(program.model_proto, full_check=True)
    assert relative_error(program(*call)[0], wanted) < MOST_ERROR[precision]
    assert set(operators(program)) <= TARGETS["tensorrt"].operators
    for node in program.model.graph:
        if not node.op_type.endswith("izeLinear"):
            assert {x.dtype for x in node.inputs if x} <= {DType.FLOAT, DType.INT64}, node
            continue
        x, scale, *zero = node.inputs
        assert (scale.const_value.numpy() > 0).all()
        assert all(z.dtype == DType.INT8 and not z.const_value.numpy().any() for z in zero)
        if block := node.attributes.get_int("block_size"):
            assert (x.dtype, block, len(x.shape)) == (DType.INT4, 64, 2)
            assert x.shape[node.attributes.get_int("axis")] % block == 0
        elif node.op_type == "DequantizeLinear":
            assert x.dtype == DType.INT8
    return program


def test_tensorrt_gets_a_symmetric_pair_before_each_convolution_and_on_the_skip():
    program = for_tensorrt(Residual, "int8")
    stem, *others = nodes(program, "Conv")
    assert sources(stem) == [None, "DequantizeLinear", None]
    assert [sources(node) for node in others] == [["DequantizeLinear", "DequantizeLinear", None]] * 3
    assert sorted(sources(nodes(program, "Add")[0])) == ["Conv", "DequantizeLinear"]
    assert not [node for node in nodes(program, "QuantizeLinear") if sources(node)[0] == "Conv"]


def test_tensorrt_gets_whole_blocks_of_int4_and_int8_where_none_fit():
    formats = {layer.weight: layer.format for layer in for_tensorrt(Tied, "int4").quantization.layers}
    assert {name for name in formats if formats[name] == "int8"} == {"table.weight", "layers.3.weight"}
    assert set(formats.values()) == {"int4", "int8"}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "precision", "scheme"),
    [(Residual, "int4", "auto"), (Tied, "int8", "auto"), (Tied, "int8", "weights")],
)
def test_other_forms_for_tensorrt(kind, precision, scheme):
    for_tensorrt(kind, precision, scheme)


def test_rounding_around_zero_uses_all_16_levels():
    matrix = torch.randn(16, 128, generator=torch.Generator().manual_seed(0))
    rounded = round_matrix(matrix, 4, 64, is_symmetric=True)
    assert (rounded.zeros.unique().tolist(), rounded.codes.unique().tolist()) == ([8], [*range(16)])
    assert relative_error((rounded.codes - 8.0) * rounded.scales.repeat_interleave(64, 1), matrix) < 0.11


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("tract", "int4", r"(?s)tract has no 4-bit weights.*Use int8"),
        (
            "openvino",
            Quantization("int8", block_size=64),
            "OpenVINO has no kernel for int8 weights in blocks",
        ),
        ("tensorrt", Quantization("int4", block_size=32), r"(?s)blocks of 32.*Use 64 or 128"),
        ("tensorrt", Quantization("int8", "dynamic"), r"(?s)dynamic scheme.*'static' or 'weights'"),
    ],
)
def test_a_form_that_the_target_lacks_is_refused(target, settings, message):
    with pytest.raises(InputError, match=message):
        fx2onnx.export(torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),), target=target, quantize=settings)


@pytest.mark.consumers
@pytest.mark.parametrize(
    ("kind", "precision", "scheme", "kernels"),
    [
        (Residual, "int8", "auto", {"Convolution u8 i8": 3, "FullyConnected u8 i8": 1}),
        (Residual, "int4", "auto", {"FullyConnected f32 u4": 1}),
        (Tied, "int8", "auto", {"FullyConnected u8 i8": 5}),
        (Tied, "int8", "weights", {"FullyConnected f32 i8": 6}),
        (Tied, "int8", "dynamic", {}),
        (Tied, "int4", "auto", {"FullyConnected f32 u4": 4, "FullyConnected f32 i8": 2}),
        (Tied, "float16", "auto", {}),
    ],
)
def test_openvino_computes_from_the_integers(kind, precision, scheme, kernels, tmp_path):
    openvino = pytest.importorskip("openvino")
    _, (x,), wanted = quantized(kind, "openvino", precision, scheme, tmp_path / "model.onnx")
    compiled = openvino.Core().compile_model(
        tmp_path / "model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    assert relative_error(compiled([x.numpy()])[0], wanted) < MOST_ERROR[precision]
    found = [
        " ".join(
            [
                op.get_rt_info()["layerType"].astype(str),
                *(x.get_element_type().get_type_name() for x in op.inputs()[:2]),
            ]
        )
        for op in compiled.get_runtime_model().get_ordered_ops()
    ]
    assert {name: found.count(name) for name in kernels} == kernels, found


@pytest.mark.consumers
@pytest.mark.parametrize("kind", [Residual, Tied])
@pytest.mark.parametrize(
    ("precision", "scheme"), [("int8", "auto"), ("int8", "static"), ("int8", "dynamic"), ("float16", "auto")]
)
def test_tract_runs_each_form_and_gets_float_activations_unasked(kind, precision, scheme, tmp_path):
    tract = pytest.importorskip("tract")
    program, (x,), wanted = quantized(kind, "tract", precision, scheme, tmp_path / "model.onnx")
    (got,) = tract.onnx().load(tmp_path / "model.onnx").into_model().into_runnable().run([x.numpy()])
    assert relative_error(got.to_numpy(), wanted) < MOST_ERROR[precision]
    assert any(name.endswith("QuantizeLinear") for name in operators(program)) == (scheme != "auto")
