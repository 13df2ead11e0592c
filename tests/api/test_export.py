"""What every export promises, whatever the model."""

import io
import os
import random

import onnx
import pytest
import torch
from torch import nn, randn

import fx2onnx
from tests.support import ROWS, check, net, operators


def small_network():
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(2),
        nn.Linear(9, 5),
        nn.GELU(),
        nn.LayerNorm(5),
    )
    return net(lambda self, x: self.body(x).softmax(-1), body=nn.Sequential(*layers))


def saved(program):
    buffer = io.BytesIO()
    program.save(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("opset", range(11, 24))
@pytest.mark.parametrize("optimize", [True, False])
def test_every_opset_is_emitted_directly(opset, optimize):
    options = {"dynamic_shapes": (ROWS,), "opset_version": opset, "optimize": optimize}
    program = check(small_network(), randn(1, 3, 5, 5), randn(4, 3, 5, 5), **options)
    assert dict(program.model.opset_imports) == {"": opset}
    assert program.model.ir_version == {11: 6, 12: 7, 13: 7, 14: 7, 19: 9, 20: 9, 21: 10, 22: 10, 23: 11}.get(
        opset, 8
    )
    assert ("BatchNormalization" in operators(program)) != optimize


def test_the_same_model_gives_the_same_bytes_with_no_local_paths():
    first, second = (
        saved(fx2onnx.export(small_network(), (randn(2, 3, 5, 5),), dynamic_shapes="auto")) for _ in "12"
    )
    assert first == second
    assert os.path.dirname(__file__).encode() not in first


def test_every_value_is_typed_and_every_node_located():
    program = fx2onnx.export(small_network(), (randn(2, 3, 5, 5),), dynamic_shapes=({0: "batch"},))
    graph = onnx.load_from_string(saved(program)).graph
    declared = {value.name: value.type.tensor_type.shape.dim for value in [*graph.value_info, *graph.output]}
    assert all(declared[name][0].dim_param == "batch" for node in graph.node for name in node.output)
    metadata = {entry.key: entry.value for entry in graph.node[0].metadata_props}
    assert metadata["fx2onnx.module"] == "body.0"
    assert metadata["fx2onnx.source"].startswith("test_export.py:")


def test_weights_keep_their_names_and_tied_ones_are_stored_once():
    model = net(
        lambda self, ids: self.head(self.mix(self.embed(ids))),
        embed=nn.Embedding(50, 40),
        mix=nn.Linear(40, 40),
    )
    model.head = nn.Linear(40, 50, bias=False).eval()
    model.head.weight = model.embed.weight
    program = check(model, torch.tensor([[1, 2]]), torch.tensor([[7, 3]]))
    assert set(program.model.graph.initializers) == {"embed.weight", "mix.weight", "mix.bias"}


def test_a_function_names_weights_after_its_variables():
    proj = nn.Linear(2, 2).eval()
    assert set(check(lambda x: proj(x), randn(3, 2)).model.graph.initializers) == {"proj.weight", "proj.bias"}


@pytest.mark.parametrize("form", ["traced", "exported", "decomposed"])
def test_graphs_traced_earlier(form):
    model, example = small_network(), randn(2, 3, 5, 5)
    if form == "traced":
        program = fx2onnx.export(torch.fx.symbolic_trace(model).eval(), (example,), dynamic_shapes=(ROWS,))
    else:
        exported = torch.export.export(model, (example,), dynamic_shapes=(ROWS,))
        program = fx2onnx.export(exported.run_decompositions() if form == "decomposed" else exported)
        assert program.model.graph[0].metadata_props["fx2onnx.module"] == "body.0"
    assert "body.0.weight" in program.model.graph.initializers
    for x in (randn(1, 3, 5, 5), randn(5, 3, 5, 5)):
        torch.testing.assert_close(program(x)[0], model(x))


def test_an_exported_program_keeps_the_range_that_it_was_traced_for():
    model = net(lambda self, x: x + 1 if x.shape[0] > 4 else x)
    program = fx2onnx.export(
        torch.export.export(model, (randn(6),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    )
    assert program(torch.zeros(5))[0].tolist() == [1] * 5
    with pytest.raises(fx2onnx.InputError, match="needs"):
        program(torch.zeros(3))


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float16,
        torch.bfloat16,
        torch.float64,
        torch.int8,
        torch.uint8,
        torch.int16,
        torch.int32,
        torch.int64,
    ],
)
def test_every_dtype_runs_on_the_cpu_provider(dtype):
    def function(x):
        y = torch.where(x > 3, x * x + 1, x.flip(0)).clamp(1, 90)
        return y, y.sum(0), y.amax(1), y.t().reshape(-1)[1:]

    check(function, *(torch.randint(0, 9, (rows, 3)).to(dtype) for rows in (2, 4)), dynamic_shapes=(ROWS,))


def test_bfloat16_weights_stay_bfloat16():
    program = check(nn.Linear(64, 64).bfloat16().eval(), randn(2, 3, 64).bfloat16(), atol=3e-2, rtol=2e-2)
    assert {value.dtype.name for value in program.model.graph.initializers.values()} == {"BFLOAT16"}


def test_complex_tensors_are_pairs_of_reals():
    calls = [randn(rows, dtype=torch.complex64) for rows in (2, 5)]
    program = check(lambda z: z * z.conj().flip(0) + 1j, *calls, dynamic_shapes=({0: "n"},))
    assert str(program.model.graph.inputs[0].shape) == str(program.model.graph.outputs[0].shape) == "[n,2]"


@torch.library.custom_op("fx2onnx_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x * 2


opaque.register_fake(torch.empty_like)


def test_every_unsupported_operator_is_reported_at_once(tmp_path):
    def forward(self, x):
        torch.linalg.eigvals(x)  # unused, and so no problem
        return self.head(opaque(opaque(x)))

    model = net(forward, head=net(lambda self, x: torch.linalg.eig(x)[1]))
    with pytest.raises(fx2onnx.UnsupportedError) as caught:
        fx2onnx.export(model, (randn(2, 3, 3),), tmp_path / "model.onnx", dynamic_shapes=({0: "batch"},))
    text = str(caught.value)
    assert text.startswith("2 operators in Net cannot be exported at opset 20")
    assert "opaque(float32[batch, 3, 3]), used 2 times" in text
    assert "in head (Net), test_export.py:" in text
    assert not list(tmp_path.iterdir())


def test_an_example_that_the_model_rejects():
    with pytest.raises(fx2onnx.InputError, match=r"(?s)rejects the example.*cannot be multiplied.*Linear"):
        fx2onnx.export(nn.Linear(3, 2).eval(), (randn(2, 4),))


def test_forces_as_the_gradient_of_an_energy():
    energy = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1), nn.Softplus())

    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return -torch.autograd.grad(self.energy(x).square().sum(), x)[0], torch.func.grad(
                lambda y: y.sin().sum()
            )(x)

    check(net(forward, energy=energy), randn(2, 3), randn(5, 3), dynamic_shapes=(ROWS,))


def test_pythons_own_random_numbers_warn():
    with pytest.warns(fx2onnx.ExportWarning, match="repeats this one draw"):
        fx2onnx.export(lambda x: x * random.random(), (randn(2),))


def test_numpy_in_the_model_is_named():
    with pytest.raises(fx2onnx.CaptureError, match=r"(?s)NumPy.*x.numpy\(\)"):
        fx2onnx.export(lambda x: torch.from_numpy(x.numpy().cumprod()), (randn(2),))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"opset_version": 10}, "Use 11 to 23"),
        ({"target": "gpu"}, "no target 'gpu'"),
        ({"input_names": "x"}, "list of names"),
        ({"input_names": ["a", "b"]}, "2 input_names for 1"),
        ({"output_names": ["x"]}, "An input is called 'x'"),
        ({"dynamic_axes": {"z": [0]}}, "no input or output"),
    ],
)
def test_bad_options(options, reason):
    with pytest.raises(fx2onnx.InputError, match=reason):
        fx2onnx.export(lambda x: x + 1, (randn(2),), **options)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_nothing_is_left_in_torch_after_a_failure(error):
    def function(x):
        if torch.onnx.is_in_onnx_export():
            raise error
        return x

    with pytest.raises((fx2onnx.CaptureError, KeyboardInterrupt)):
        fx2onnx.export(function, (randn(2),))
    assert not torch.onnx.is_in_onnx_export() and not torch.compiler.is_compiling()
    assert not nn.modules.module._global_forward_hooks
    assert type(torch.ones(1) + 1) is torch.Tensor and torch.is_grad_enabled()
