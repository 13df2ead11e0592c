import copy
import gc
import tempfile
import weakref

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn
from torch.onnx.verification import verify_onnx_program
from torch.testing import assert_close

import fx2onnx
from fx2onnx import InputError
from tests.support import net, operators

X = torch.linspace(-1, 1, 96).view(2, 3, 4, 4)


def folding_model(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(2), nn.Linear(4, 5)
    model = nn.Sequential(*layers, nn.Tanh(), nn.GELU()).eval().requires_grad_(False)
    for tensor in model[1].state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return model


def run_file(path, **feeds):
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in feeds.items()})[0])


def test_calls_bind_by_name_or_take_the_leaves():
    model = net(lambda self, pair, scale=1, bias=None, *, z=None: (pair["a"] - pair["b"]) * scale + z)
    a, b, z = torch.rand(3, 2)
    program = fx2onnx.export(model, ({"a": a, "b": b}, 2, None), kwargs={"z": z})
    expected = ((a - b) * 2 + z,)
    assert isinstance(program, torch.onnx.ONNXProgram)
    assert_close(program(z=z, scale=2, pair={"b": b, "a": a}), expected)
    assert_close(program(a, b, 2, None, z), expected)
    assert_close(program.call_reference(a, b, 2, z), expected)
    with pytest.raises(InputError, match="scale was 2"):
        program(a, b, 3, z)


def test_calls_follow_renamed_inputs():
    program = fx2onnx.export(lambda a, b: a - b, (X, X * 2))
    program.model.graph.inputs[0].name = "first"
    assert_close(program(X, 2 * X)[0], -X)
    assert_close(program(b=X, first=3 * X)[0], 2 * X)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_the_reference_evaluator_agrees(dtype):
    x = X.to(dtype)
    assert_close(fx2onnx.export(lambda x: x * x, (x,)).call_reference(x), (x * x,))


def test_compute_values_leaves_the_model_alone():
    model = folding_model()
    program = fx2onnx.export(model, (X,))
    before = program.model_proto
    inner, given, output = program.compute_values(["relu", "input", "output"], (X,))
    assert_close((inner, given, output), (model[:3](X), X, model(X)))
    assert program.model_proto == before
    with pytest.raises(InputError, match="no value called 'nothing'"):
        program.compute_values(["nothing"], (X,))


def test_apply_weights_folds_anew_and_keeps_edits():
    model, other = folding_model(), folding_model(seed=1)
    program = fx2onnx.export(model, (X,), dynamic_shapes=({0: "n"},))
    assert "BatchNormalization" not in operators(program)
    assert_close(program(X)[0], model(X))
    program.rename_axes({"n": "batch"})
    program.model.graph.outputs[0].name = "scores"

    state = other.state_dict()
    program.apply_weights({"1.running_var": state.pop("1.running_var")})
    partly = copy.deepcopy(model)
    partly[1].running_var = other[1].running_var
    assert_close(program(X)[0], partly(X))
    program.apply_weights(state)
    assert_close(program(X)[0], other(X))
    assert (program.model.graph.outputs[0].name, str(program.model.graph.outputs[0].shape[0])) == (
        "scores",
        "batch",
    )
    assert_close(model.state_dict(), folding_model().state_dict())


def test_apply_weights_refuses_what_it_cannot_do():
    def forward(self, x):
        return x * self.weight if self.switch.item() > 0 else x

    program = fx2onnx.export(
        net(forward, weight=nn.Buffer(torch.ones(4)), switch=nn.Buffer(torch.ones(()))), (X,)
    )
    with pytest.raises(InputError, match="reads the value of switch"):
        program.apply_weights({"switch": -torch.ones(()), "weight": torch.zeros(4)})
    with pytest.raises(InputError, match=r"shape \[4\]"):
        program.apply_weights({"weight": torch.ones(5)})
    with pytest.warns(torch.onnx.errors.OnnxExporterWarning, match="no tensor called wieght"):
        program.apply_weights({"wieght": torch.ones(4)})
    assert_close(program(X)[0], X)


def test_apply_weights_reaches_tied_weights_by_either_name():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)).eval()
    model[1].weight = model[0].weight
    ids, weight = torch.tensor([[1, 4]]), torch.rand(5, 3)
    program = fx2onnx.export(model, (ids,))
    program.apply_weights({"1.weight": weight})
    assert_close(program(ids)[0], weight[ids] @ weight.T)
    with pytest.raises(InputError, match="tied"):
        program.apply_weights({"0.weight": weight, "1.weight": weight + 1})


def test_apply_weights_fills_a_model_on_the_meta_device():
    model = folding_model()
    program = fx2onnx.export(folding_model().to("meta"), (X,))
    program.apply_weights(model.state_dict())
    assert_close(program(X)[0], model(X))


@pytest.mark.parametrize("optimize", [True, False])
def test_weights_that_are_left_open_are_those_of_the_state_dict(tmp_path, optimize):
    model, other, path = folding_model(), folding_model(seed=1), tmp_path / "m.onnx"
    weights = {name: x for name, x in other.state_dict().items() if "num_batches" not in name}
    program = fx2onnx.export(model, (X,), optimize=optimize)
    before = program.model_proto

    program.save(path, keep_initializers_as_inputs=True)
    onnx.checker.check_model(path, full_check=True)
    assert {tensor.name for tensor in onnx.load(path).graph.initializer} == weights.keys()
    assert_close(run_file(path, input=X), model(X))
    assert_close(run_file(path, input=X, **weights), other(X))

    program.save(path, include_initializers=False, keep_initializers_as_inputs=True)
    assert not onnx.load(path).graph.initializer
    assert_close(run_file(path, input=X, **weights), other(X))

    program.save(path, include_initializers=False)
    proto = onnx.load(path)
    assert [value.name for value in proto.graph.input] == ["input"]
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x.numpy(), n) for n, x in weights.items())
    assert_close(run_file(proto.SerializeToString(), input=X), other(X))
    assert program.model_proto == before


def test_optimize_runs_our_passes_and_keeps_small_constants():
    model = net(lambda self, x: (self.layers(x) * 0 + 1e-8).log(), layers=folding_model())
    program = fx2onnx.export(model, (X,), optimize=False, dynamic_shapes=({0: "n"},))
    program.rename_axes({"n": "batch"})
    program.model.metadata_props["licence"] = "MIT"
    assert "BatchNormalization" in operators(program)
    program.optimize()
    assert "BatchNormalization" not in operators(program)
    assert program.model.metadata_props["licence"] == "MIT"
    assert {str(node.outputs[0].shape[0]) for node in program.model.graph} == {"batch"}
    assert_close(program(X)[0], model(X))


def test_edits_are_never_lost_to_a_rebuild():
    program = fx2onnx.export(folding_model(), (X,), optimize=False)
    next(node for node in program.model.graph if node.op_type == "Tanh").op_type = "Sin"
    with pytest.raises(InputError, match="would lose the edits"):
        program.optimize()
    other = folding_model(seed=1)
    program.apply_weights(other.state_dict())
    assert_close(program(X)[0], other[-1](other[:5](X).sin()))


@pytest.mark.parametrize("as_program", [False, True])
def test_torchs_verifier(as_program):
    model = folding_model()
    given = torch.export.export(model, (X,)) if as_program else model
    program = fx2onnx.export(given, (X,), opset_version=18, output_names=["result"])
    (output,) = verify_onnx_program(program)
    assert output.max_abs_diff < 1e-5
    inner = verify_onnx_program(program, compare_intermediates=True)
    assert {"relu", "tanh", "result"} <= {info.name for info in inner}
    assert max(info.max_abs_diff for info in inner) < 1e-5

    program.apply_weights(folding_model(seed=1).state_dict())
    assert verify_onnx_program(program)[0].max_abs_diff > 1e-2


def branching(x, *, low, high):
    if x.sum() > 0:
        return x - low, None, x * high
    return x + low, None, x / high


@pytest.mark.parametrize(
    "model", [branching, net(lambda self, x, low=None, high=None: (None, x - low, x / high))]
)
def test_torchs_verifier_takes_keywords_and_models_that_torch_cannot_export(model):
    program = fx2onnx.export(model, (X + 1,), kwargs={"high": X + 3, "low": X})
    assert [info.max_abs_diff < 1e-6 for info in verify_onnx_program(program)] == [True, True]


def test_a_session_of_ones_own():
    program, sessions = fx2onnx.export(folding_model(), (X,)), []

    def start(model):
        sessions.append(onnxruntime.InferenceSession(model))
        return sessions[-1]

    program.initialize_inference_session(start)
    assert_close(program(X)[0], folding_model()(X))
    assert sessions == [program._inference_session]
    program.release()
    assert program._inference_session is None
    assert_close(program(X)[0], folding_model()(X))
    assert "Conv" in repr(program) and isinstance(program.model, ir.Model)


def test_a_program_is_freed_at_once_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, ids = nn.Embedding(5000, 1000).eval(), torch.tensor([7])
    gc.disable()
    try:
        program = fx2onnx.export(model, (ids,))
        assert_close(program(ids)[0], model.weight[ids])
        assert not list(tmp_path.glob("fx2onnx*"))
        references = weakref.ref(program), weakref.ref(program._inference_session)
        del program
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_an_exportable_module_and_an_input_observer():
    class Scaled(torch.onnx.ExportableModule):
        def forward(self, x, scale=None):
            return x * scale

        def example_arguments(self):
            return (X,), {"scale": X}

        def dynamic_shapes(self):
            return {"x": {0: "n"}, "scale": {0: "n"}}

        def output_names(self):
            return ["scaled"]

    model, row = Scaled().eval(), X[:1]
    program = fx2onnx.export(model)
    assert program.model.graph.outputs[0].name == "scaled"
    assert_close(program(row, row)[0], row * row)

    observer = torch.onnx.InputObserver()
    with observer(model):
        model(X, scale=X)
        model(X[:, :2], scale=X[:, :2])
    program = fx2onnx.export(
        model, kwargs=observer.infer_arguments(), dynamic_shapes=observer.infer_dynamic_shapes()
    )
    assert_close(program(X[:, :1], X[:, :1])[0], X[:, :1] ** 2)
    assert all(row["SUCCESS"] for row in observer.check_discrepancies(program))
