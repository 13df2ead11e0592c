import inspect
import io
import threading

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.onnx import TrainingMode
from torch.onnx import export as imported_earlier
from torch.testing import assert_close

import fx2onnx
from fx2onnx import InputError, torch_onnx_backend
from tests.support import net

X = torch.linspace(-1, 1, 12).view(3, 4)


def normed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2), nn.Dropout()).eval()
    model[1].running_mean += 1
    return model.requires_grad_(False)


def exported(model, args, **arguments):
    with torch_onnx_backend():
        torch.onnx.export(model, args, stream := io.BytesIO(), **arguments)
    proto = onnx.load_from_string(stream.getvalue())
    onnx.checker.check_model(proto, full_check=True)
    assert proto.producer_name == "fx2onnx"
    return proto


def run(proto, **feeds):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in feeds.items()})[0])


def names(values):
    return [value.name for value in values]


def opset_of(**arguments):
    return torch.onnx.export(normed(), (X,), **arguments).model.opset_imports[""]


def test_the_function_is_restored_after_nesting_and_errors():
    original = torch.onnx.export
    with pytest.raises(KeyError), torch_onnx_backend(opset_version=18):
        kept = torch.onnx.export
        assert inspect.signature(kept) == inspect.signature(original)
        with torch_onnx_backend(target="onnxruntime"):
            assert opset_of() == 23
        assert (opset_of(), opset_of(opset_version=17), opset_of(opset_version=9)) == (18, 17, 18)
        raise KeyError
    assert torch.onnx.export is original


def test_threads_may_leave_in_any_order():
    original, first, second = torch.onnx.export, torch_onnx_backend(), torch_onnx_backend(opset_version=19)
    first.__enter__()
    (thread := threading.Thread(target=second.__enter__)).start()
    thread.join()
    first.__exit__(None, None, None)
    assert opset_of() == 19
    second.__exit__(None, None, None)
    assert torch.onnx.export is original


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_a_name_that_was_imported_before_the_block(tmp_path, dynamo):
    with torch_onnx_backend(opset_version=19):
        imported_earlier(normed(), (X,), tmp_path / "m.onnx", dynamo=dynamo, input_names=["x"])
    proto = onnx.load(tmp_path / "m.onnx")
    assert (proto.producer_name, proto.opset_import[0].version) == ("fx2onnx", 19)
    assert_close(run(proto, x=X), normed()(X))


@pytest.mark.parametrize("dynamo", [True, False])
def test_the_old_spelling(dynamo):
    axes = {"x": {0: "batch"}, "y": [0]}
    proto = exported(
        normed(), X, dynamo=dynamo, opset_version=17, input_names=["x"], output_names=["y"], dynamic_axes=axes
    )
    assert (proto.opset_import[0].version, names(proto.graph.output)) == (17, ["y"])
    assert proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert_close(run(proto, x=X[:1]), normed()(X[:1]))


def test_a_last_dict_holds_keywords_which_the_old_exporter_puts_in_order():
    model = net(lambda self, x, a=None, b=None: x + a - b)
    proto = exported(model, (X, {"b": X, "a": X}), dynamo=False, input_names=["x", "plus", "minus"])
    assert_close(run(proto, x=X, plus=3 * X, minus=X), 3 * X)
    proto = exported(net(lambda self, items: items["a"] * 2), ({"a": X}, {}), dynamo=False, input_names=["a"])
    assert_close(run(proto, a=X), 2 * X)


def test_the_old_exporter_names_numbers_and_weights():
    model = net(lambda self, x, scale: self.layer(x) * scale, layer=nn.Linear(4, 2))
    proto = exported(model, (X, 2.0), dynamo=False, input_names=["x", "scale", "learned_0", "learned_1"])
    assert {"learned_0", "learned_1"} <= set(names(proto.graph.initializer))
    assert_close(run(proto, x=X, scale=torch.tensor(3, dtype=torch.float64)), model(X, 3.0))


def test_stale_dynamic_axes_are_skipped_with_a_warning():
    with pytest.warns(fx2onnx.ExportWarning, match="'mask'") as caught:
        proto = exported(normed(), X, input_names=["x"], dynamic_axes={"x": [0], "mask": [0]})
    assert caught[0].filename == __file__
    assert_close(run(proto, x=X[:2]), normed()(X[:2]))


def test_weights_as_inputs():
    model = normed()
    weights = {name: x for name, x in model.state_dict().items() if "num_batches" not in name}
    proto = exported(model, X, dynamo=False, export_params=False)
    assert not proto.graph.initializer
    assert_close(run(proto, input=X, **weights), model(X))
    proto = exported(model, X, keep_initializers_as_inputs=True)
    assert names(proto.graph.input) == ["input", *names(proto.graph.initializer)]
    assert_close(run(proto, input=X), model(X))


def test_training_modes():
    model = normed().train()
    model[2].eval()
    assert_close(run(exported(model, X, dynamo=False), input=X), normed()(X))
    assert [module.training for module in model] == [True, True, False]
    preserved = exported(model, X, dynamo=False, training=TrainingMode.PRESERVE)
    assert_close(run(preserved, input=X), model(X))
    trained = exported(nn.Dropout().eval(), torch.ones(100), dynamo=False, training=TrainingMode.TRAINING)
    assert set(run(trained, input=torch.ones(100)).tolist()) == {0, 2}


@pytest.mark.parametrize("switch", [{"optimize": False}, {"do_constant_folding": False, "dynamo": False}])
def test_folding_can_be_turned_off(switch):
    assert "BatchNormalization" in [node.op_type for node in exported(normed(), X, **switch).graph.node]


@pytest.mark.parametrize(
    ("arguments", "has_external_data"),
    [({}, True), ({"external_data": False}, False), ({"dynamo": False}, False)],
)
def test_the_files_and_the_result_are_as_torch_gives_them(tmp_path, arguments, has_external_data):
    with torch_onnx_backend():
        result = torch.onnx.export(nn.Linear(4, 500).eval(), (X,), tmp_path / "m.onnx", **arguments)
    assert (tmp_path / "m.onnx.data").exists() == has_external_data
    assert isinstance(result, fx2onnx.Program) == arguments.get("dynamo", True)


def test_the_model_knows_that_it_is_being_exported():
    model = net(lambda self, x: x + 1 if torch.onnx.is_in_onnx_export() else x)
    assert_close(run(exported(model, X), x=X), X + 1)
    assert not torch.onnx.is_in_onnx_export()


def test_custom_opsets():
    model = net(lambda self, x: torch.onnx.ops.symbolic("acme::Twice", [x], dtype=x.dtype, shape=x.shape))
    proto = exported(model, X, dynamo=False, custom_opsets={"acme": 3, "unused": 2})
    assert {entry.domain: entry.version for entry in proto.opset_import} == {"": 20, "acme": 3}


def test_artifacts(tmp_path, capsys):
    wishes = dict.fromkeys(["report", "profile", "dump_exported_program", "verbose", "verify"], True)
    exported(normed(), X, artifacts_dir=tmp_path / "notes", **wishes)
    files = {path.suffix: path for path in (tmp_path / "notes").iterdir()}
    assert "Gemm" in files[".md"].read_text() and "Gemm" in capsys.readouterr().out
    assert "cumulative" in files[".txt"].read_text()
    assert_close(torch.export.load(files[".pt2"]).module()(X), normed()(X))
    with pytest.raises(fx2onnx.UnsupportedError):
        exported(net(lambda self, x: torch.linalg.eig(x)), X[:, :3], report=True, artifacts_dir=tmp_path)
    assert "linalg_eig" in next(tmp_path.glob("*_failure.md")).read_text()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("operator_export_type", torch.onnx.OperatorExportTypes.ONNX_ATEN),
        ("export_modules_as_functions", True),
        ("opset_version", 9),
        ("training", "yes"),
        ("custom_opsets", {"": 12}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, value):
    with pytest.raises(fx2onnx.ExportError, match=name):
        exported(normed(), X, dynamo=False, **{name: value})


def test_what_torch_ignores_is_ignored():
    old = {"training": TrainingMode.TRAINING, "do_constant_folding": False, "custom_opsets": {"": 12}}
    old |= {"export_modules_as_functions": True, "autograd_inlining": False}
    proto = exported(normed(), X, operator_export_type=torch.onnx.OperatorExportTypes.ONNX_ATEN, **old)
    assert proto == exported(normed(), X)
    fallback = torch.onnx.OperatorExportTypes.ONNX_ATEN_FALLBACK
    proto = exported(normed(), X, dynamo=False, external_data=True, operator_export_type=fallback)
    assert proto == exported(normed(), X, dynamo=False)
    with pytest.raises(fx2onnx.ExportError, match="external_data"):
        exported(normed(), X, external_data=True)


def test_a_list_is_one_argument_to_the_old_exporter():
    proto = exported(net(lambda self, xs: xs[0] * 2), [X], dynamo=False, input_names=["x"])
    assert_close(run(proto, x=X), 2 * X)
    assert_close(run(exported(net(lambda self, a, b: a - b), [X, X], dynamo=False), a=2 * X, b=X), X)
    proto = exported(net(lambda self, items: -items["a"]), ({"a": X},), kwargs={}, dynamo=False)
    assert_close(run(proto, items_a=X), -X)


def shapes(values):
    return [[d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim] for value in values]


@pytest.mark.parametrize("dynamo", [True, False])
def test_dynamic_axes_may_name_an_axis_that_the_model_fixes(dynamo):
    proto = exported(normed(), X, dynamo=dynamo, dynamic_axes={"input": {0: "n", 1: "features"}})
    assert shapes(proto.graph.input) == [["n", 4]]
    with pytest.warns(fx2onnx.ExportWarning, match="n was declared dynamic"):
        model = net(lambda self, x: x * len(bytes(x.shape[0])))
        proto = exported(model, X, dynamo=dynamo, dynamic_axes={"x": {0: "n"}})
    assert shapes(proto.graph.input) == [[3, 4]]


@pytest.mark.parametrize(("dynamo", "rows", "label"), [(True, 2, "n_1"), (False, 2, "n_1"), (False, 3, "n")])
def test_one_label_for_two_sizes(dynamo, rows, label):
    model = net(lambda self, a, b: (a @ b.T).flatten() * b.shape[0])
    proto = exported(model, (X, X[:rows]), dynamo=dynamo, dynamic_axes={"a": {0: "n"}, "b": {0: "n"}})
    assert shapes(proto.graph.input) == [["n", 4], [label, 4]]
    assert_close(run(proto, a=X[:1], b=X), model(X[:1], X))


def test_the_old_exporter_drops_unused_inputs_and_has_an_older_format():
    model = net(lambda self, a, b, c: a - c)
    proto = exported(model, (X, X, X), dynamo=False, input_names=["p", "q", "r"], opset_version=17)
    assert (names(proto.graph.input), proto.ir_version) == (["p", "r"], 8)
    assert names(exported(model, (X, X, X)).graph.input) == ["a", "b", "c"]


@pytest.mark.parametrize("arguments", [{}, {"dynamo": False}, {"keep_initializers_as_inputs": True}])
def test_updated_buffers_are_no_outputs(arguments):
    def forward(self, x):
        self.total += x.sum()
        return self.layers(x)

    model = net(forward, total=nn.Buffer(torch.zeros(())), layers=normed())
    proto = exported(model, X, **arguments)
    assert names(proto.graph.output) == ["output"] and "total" not in names(proto.graph.initializer)
    assert_close(run(proto, x=X), normed()(X))


@pytest.mark.parametrize("axes", [None, {"x": [0]}])
def test_shapes_as_tensors(axes):
    def forward(self, x):
        shape = torch._shape_as_tensor(x)
        return torch._reshape_from_tensor(x, shape.flip(0)) / shape[0]

    proto, later = exported(net(forward), X, dynamo=False, dynamic_axes=axes), X[: 2 if axes else 3]
    assert_close(run(proto, x=later), net(forward)(later))


@pytest.mark.parametrize("arguments", [{}, {"dynamo": False}, {"keep_initializers_as_inputs": True}])
def test_onnx_can_compose_a_file_with_branches(arguments):
    def forward(self, x):
        return self.layers(x + 5 if x.sum() > 0 else x.flip(0))

    model = net(forward, layers=normed())
    proto = onnx.compose.add_prefix(exported(model, X, **arguments), "first_")
    for x in (X + 1, X - 1):
        assert_close(run(proto, first_x=x), model(x))


def test_every_argument_of_torch_is_known():
    defaults = {n: p.default for n, p in inspect.signature(torch.onnx.export).parameters.items()}
    with torch_onnx_backend():
        program = torch.onnx.export(**defaults | {"model": normed(), "args": (X,)})
    assert_close(program(X)[0], normed()(X))


@pytest.mark.parametrize("options", [{"target": "tpu"}, {"opset": 18}, {"opset_version": 9}])
def test_bad_options_fail_on_entry(options):
    original = torch.onnx.export
    with pytest.raises(InputError), torch_onnx_backend(**options):
        pytest.fail("the block was entered")
    assert torch.onnx.export is original
