"""A failed run-time check is an error wherever the file runs, and a passed one changes nothing."""

import numpy as np
import onnx.reference
import onnxruntime
import pytest
import torch
from torch.export import Dim

import fx2onnx
from tests.support import ROWS


def in_onnxruntime(path):
    session = onnxruntime.InferenceSession(path)
    return lambda feeds: session.run(None, feeds)[0]


def in_reference(path):
    evaluator = onnx.reference.ReferenceEvaluator(path)
    return lambda feeds: evaluator.run(None, feeds)[0]


def in_openvino(path):
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda feeds: compiled(feeds)[0]


def in_tract(path):
    import tract

    model = tract.onnx().load(path).into_model().into_runnable()
    return lambda feeds: model.run(list(feeds.values()))[0].to_numpy()


RUNTIMES = pytest.mark.parametrize(
    ("runtime", "target"),
    [
        (in_onnxruntime, "portable"),
        (in_reference, "portable"),
        *((in_onnxruntime, target) for target in ("tensorrt", "tract")),
        pytest.param(in_openvino, "portable", marks=pytest.mark.consumers),
        pytest.param(in_openvino, "openvino", marks=pytest.mark.consumers),
        pytest.param(in_tract, "tract", marks=pytest.mark.consumers),
    ],
)
RESULTS = {
    "vector": lambda y: y,
    "matrix": lambda y: y[:, None] * y,
    "scalar": lambda y: y.sum(),
    "static": lambda y: y.sum(0, keepdim=True).expand(2, 3),
    "bool": lambda y: y > 5,
}


def limited(result):
    def model(x):
        return result(x * 2 if x.shape[0] <= 4 else x * 100)

    return model


def export_limited(model, x, path=None, **options):
    return fx2onnx.export(model, (x,), path, dynamic_shapes=({0: Dim("n", max=4)},), verify=False, **options)


@RUNTIMES
@pytest.mark.parametrize("result", RESULTS)
def test_a_size_beyond_the_range_fails(result, runtime, target, tmp_path):
    model = limited(RESULTS[result])
    export_limited(model, torch.ones(3), path := str(tmp_path / "model.onnx"), target=target)
    run, x = runtime(path), torch.arange(4.0)
    np.testing.assert_array_equal(run({"x": x.numpy()}), model(x))
    with pytest.raises(Exception, match="reshape" if runtime is in_reference else "needs n <= 4"):
        run({"x": np.ones(6, np.float32)})


@RUNTIMES
def test_sizes_that_the_trace_took_for_equal_must_agree(runtime, target, tmp_path):
    def model(x, y):
        return (x + y).sum() * y.shape[0]

    shapes, path = (ROWS, ROWS), str(tmp_path / "model.onnx")
    fx2onnx.export(
        model, (torch.ones(3), torch.ones(3)), path, dynamic_shapes=shapes, target=target, verify=False
    )
    run = runtime(path)
    assert run({"x": np.ones(5, np.float32), "y": np.ones(5, np.float32)}) == 50
    # tract refuses by itself two inputs that differ in a size of one name.
    with pytest.raises(
        Exception, match={in_reference: "reshape", in_tract: "Clash"}.get(runtime, "agree on")
    ):
        run({"x": np.ones(5, np.float32), "y": np.ones(1, np.float32)})


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8, torch.int64], ids=str)
def test_a_passed_check_keeps_every_bit(dtype, opset):
    def model(x):
        return x.flip(0) if x.shape[0] <= 4 else x

    floats = dtype.is_floating_point
    x = torch.tensor([-0.0, torch.inf, 1e-7] if floats else [0, 1, torch.iinfo(dtype).max], dtype=dtype)
    (got,) = export_limited(model, x, opset_version=opset)(x)
    assert got.numpy().tobytes() == model(x).numpy().tobytes()


def test_the_smallest_output_carries_the_check():
    program = export_limited(limited(lambda y: (y, y.sum())), torch.ones(3))
    assert [output.producer().op_type for output in program.model.graph.outputs][1:] == ["Sub"]
