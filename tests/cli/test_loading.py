import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from fx2onnx import ExportWarning, InputError
from fx2onnx.cli.loading.options import SourceOptions
from fx2onnx.cli.loading.prepared import load

X = "x=float32[batch=2,3]"
STATE = {"body.weight": torch.arange(6.0).view(2, 3), "body.bias": torch.tensor([7.0, 8.0])}
pytestmark = pytest.mark.filterwarnings("ignore::fx2onnx.ExportWarning")  # of random weights


def loaded(source="nets.py:Net", *specs, files=(), **options):
    specs = list(specs) or ([] if files else [X])
    return load(SourceOptions(source, input_specs=specs, input_files=list(map(Path, files)), **options))


def prefixed(prefix):
    return {prefix + name: tensor for name, tensor in STATE.items()}


@pytest.mark.parametrize(
    ("source", "arguments", "classes"),
    [("nets.py:built", [], 2), ("nets.py:Net", ["5"], 5), ("nets:make", ["classes=4"], 4)],
)
def test_a_name_may_be_an_instance_a_class_or_a_factory(source, arguments, classes):
    prepared = loaded(source, arguments=arguments)
    assert prepared.model(*prepared.calls[0].args).shape == (2, classes)
    assert not prepared.model.training


def test_a_file_inside_a_package_may_import_its_siblings(project):
    (project / "lab").mkdir()
    for name, code in {
        "__init__": "",
        "sizes": "OUT = 6",
        "random": "import torch\nfrom .sizes import OUT\nnet = torch.nn.Linear(3, OUT)",
    }.items():
        (project / "lab" / f"{name}.py").write_text(code)
    assert loaded("lab/random.py:net", "float32[3]").model.out_features == 6


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *{"word": "word", "'3'": "3", "a/b=c": "a/b=c", "false": False, "None": None, "1e-3": 0.001}.items(),
        *{"(1, 2)": (1, 2), "[1,2]": [1, 2], "-1": -1, "torch.half": torch.float16}.items(),
    ],
)
def test_arguments_are_literals(text, value):
    assert loaded(arguments=[f"label={text}"]).model.label == value


def test_the_same_options_give_the_same_model_and_inputs():
    first, second = loaded(), loaded()
    assert torch.equal(first.model(*first.calls[0].args), second.model(*second.calls[0].args))


def test_train_and_dtype_reach_the_model_and_its_floating_inputs():
    prepared = loaded("nets.py:Net", X, "shift=int64[]", train=True, dtype="float16")
    assert prepared.model.training
    assert prepared.model.body.weight.dtype == torch.float16
    assert [arg.dtype for arg in prepared.calls[0].args] == [torch.float16, torch.int64]


def test_inputs_bind_by_name_in_any_order_and_share_named_sizes():
    prepared = loaded("nets.py:Net", "shift = Float32[ n=4, 1 ]", "x=torch.float32[n,3]")
    assert [arg.shape for arg in prepared.calls[0].args] == [(4, 3), (4, 1)]
    assert prepared.dynamic_shapes == ({0: "n"}, {0: "n"})


def test_an_input_after_a_gap_is_a_keyword():
    prepared = loaded("nets.py:Net", X, "scale=0.5")
    assert prepared.calls[0].kwargs == {"scale": 0.5}
    assert prepared.dynamic_shapes == {"x": {0: "batch"}, "scale": None}


def test_star_args_take_inputs_in_order_and_a_mask_hides_something():
    mask, other = loaded("nets.py:Tied", "mask=int64[1,3]", "float32[3]").calls[0].args
    assert (mask.tolist(), other.shape) == ([[1, 1, 0]], (3,))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("named.npz", lambda path, x: np.savez(path, x=x)),
        ("unnamed.npz", np.savez_compressed),
        ("fortran.npy", lambda path, x: np.save(path, np.asfortranarray(x))),
        ("big_endian.npy", lambda path, x: np.save(path, x.astype(">f4"))),
        ("x.safetensors", lambda path, x: safetensors.torch.save_file({"x": torch.tensor(x)}, path)),
        ("tensor.pt", lambda path, x: torch.save(torch.tensor(x), path)),
        ("tuple.pt", lambda path, x: torch.save((torch.tensor(x),), path)),
    ],
)
def test_input_files_give_their_values(name, write):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    write(name, x)
    torch.testing.assert_close(loaded(files=[name]).calls[0].args, (torch.tensor(x),))


def test_several_files_are_several_calls_with_numbers_where_forward_takes_numbers():
    for rows in (2, 5):
        np.savez(f"{rows}.npz", scale=rows / 2, x=np.ones((rows, 3), np.float32))
    calls = loaded(files=["2.npz", "5.npz"]).calls
    assert [(len(call.args[0]), call.kwargs["scale"]) for call in calls] == [(2, 1.0), (5, 2.5)]
    assert type(calls[0].kwargs["scale"]) is float


def test_a_spec_declares_the_dynamic_sizes_of_a_file():
    np.savez("x.npz", x=np.ones((5, 3), np.float32))
    prepared = loaded("nets.py:Net", X, files=["x.npz"])
    assert (prepared.calls[0].args[0].sum(), prepared.dynamic_shapes) == (15, ({0: "batch"},))
    with pytest.raises(InputError, match=r"is float32\[5,3\], but --input declares float32\[5,4\]"):
        loaded("nets.py:Net", "x=float32[5,4]", files=["x.npz"])


@pytest.mark.parametrize(
    "write",
    [
        safetensors.torch.save_file,
        torch.save,
        pytest.param(
            lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
            marks=pytest.mark.skipif(torch.__version__ >= "2.15", reason="torch reads it only by running it"),
        ),
        lambda _, path: torch.save({"state_dict": prefixed("module."), "epoch": 3}, path),
        lambda _, path: torch.save({"state_dict": prefixed("model._orig_mod.")}, path),
        lambda state, path: torch.save({"generator": state, "optimizer": {"state": {}}}, path),
        lambda state, path: torch.save({"model": state, "a": argparse.Namespace(), "b": np.float64(1)}, path),
    ],
)
def test_weights_are_found_however_they_were_saved(write):
    write(STATE, "weights.bin")
    torch.testing.assert_close(dict(loaded(weights=Path("weights.bin")).model.state_dict()), STATE)


def test_a_tied_weight_needs_only_one_of_its_names():
    safetensors.torch.save_file({"first.weight": torch.eye(3)}, "tied.safetensors")
    model = loaded("nets.py:Tied", weights=Path("tied.safetensors")).model
    assert torch.equal(model.second.weight, torch.eye(3))


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"body.weight": STATE["body.weight"]}, "missing from the file: body.bias"),
        (STATE | {"extra": torch.ones(1)}, "not in the model: extra"),
        (STATE | {"body.bias": torch.ones(9)}, r"body.bias is \[9\] in the file but \[2\] in the model"),
        ({"teacher": STATE, "student": STATE}, "several state dicts: teacher, student"),
        ([1, 2], "holds a list"),
        (nn.ReLU(), "pickled torch.nn.modules.activation.ReLU"),
        ({"state_dict": STATE, "hook": MakesFolder()}, "could run code"),
    ],
)
def test_weights_that_do_not_fit_are_refused(content, message):
    torch.save(content, "weights.pt")
    with pytest.raises(InputError, match=message):
        loaded(weights=Path("weights.pt"))
    assert not Path("ran").exists()


@pytest.mark.parametrize("write", [torch.save, safetensors.torch.save_file])
@pytest.mark.parametrize("kept", [0, 3, 100])
def test_a_truncated_weights_file_is_refused(write, kept):
    write(STATE, "weights")
    os.truncate("weights", kept)
    with pytest.raises(InputError, match="It must be whole"):
        loaded(weights=Path("weights"))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("x=2,3", "NAME=DTYPE"),
        ("x=float32[2,3", "NAME=DTYPE"),
        ("x=flaot32[2,3]", "Did you mean float32"),
        ("x=float32[-1,3]", "NAME=NUMBER"),
        ("x=float32[2,,3]", "malformed size"),
        ("x=float32[batch,3]", "batch=2"),
        ("x=float32[n=2,n=3]", "two sizes"),
        ("x=float32[99999999999,99999999999]", "smaller sizes"),
        ("image=float32[2,3]", "Choose from x, shift, scale"),
        ("shift=float32[2]", "needs an example for x"),
    ],
)
def test_a_bad_input_spec_gets_a_remedy(spec, message):
    with pytest.raises(InputError, match=message):
        loaded("nets.py:Net", spec)


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("absent.py:Net", [], "does not exist"),
        ("absent.pt2", [], "does not exist"),
        ("absent.module:Net", [], "No module named 'absent'"),
        ("nets.py", [], "nets.py:MyModel"),
        ("nets.py:net", [], "Did you mean Net"),
        ("nets.py:number", [], "not a torch.nn.Module"),
        ("nets.py:make", [], r"--arg, one each: make\(classes\)"),
        ("nets.py:broken", [], r"ZeroDivisionError.*\n.*nets.py:\d+: return Net\(1 // 0\)"),
        ("nets.py:built", ["1"], "Drop --arg"),
        ("nets.py:Net", ["[1,"], "not a Python literal"),
        ("resnet18", [], "timm:NAME"),
        ("absent.pth", [], "does not exist"),
        ("timm:resnet81", [], "Did you mean resnet"),
        ("timm:resnet18.a1_in2k", [], "Did you mean resnet18.a1_in1k"),
        ("torchvision:resnet18.v9", [], "IMAGENET1K_V1"),
    ],
)
def test_a_bad_source_gets_a_remedy(source, arguments, message):
    with pytest.raises(InputError, match=message):
        loaded(source, arguments=arguments)


@pytest.mark.parametrize("code", ["def (", "import sys; sys.exit(0)"])
def test_a_file_that_cannot_be_imported_is_an_error(project, code):
    (project / "script.py").write_text(code)
    with pytest.raises(InputError, match=r"Cannot import script\.py"):
        loaded("script.py:Net")


@pytest.mark.parametrize(
    ("source", "arguments", "shape"),
    [
        ("timm:test_resnet", ["pretrained=False", "in_chans=1"], (2, 1, 160, 160)),
        ("torchvision:squeezenet1_1", ["weights=None"], (2, 3, 224, 224)),
    ],
)
def test_library_models_know_their_input_and_admit_random_weights(source, arguments, shape):
    with pytest.warns(ExportWarning, match="weights are random"):
        prepared = load(SourceOptions(source, arguments))
    assert (prepared.calls[0].args[0].shape, prepared.dynamic_shapes) == (shape, ({0: "batch"},))


def test_a_pt2_file_knows_its_input_and_takes_other_weights_and_inputs():
    x = torch.ones(2, 3)
    torch.export.save(torch.export.export(loaded().model, (x,), {"shift": x[0, :2].clone()}), "net.pt2")
    torch.save(STATE, "weights.pt")
    prepared = load(SourceOptions("net.pt2", weights=Path("weights.pt")))
    call = prepared.calls[0]
    assert prepared.model.module()(*call.args, **call.kwargs).tolist() == [[11, 21], [11, 21]]
    assert list(loaded("net.pt2", "x=float32[2,3]", "shift=float32[2]").calls[0].kwargs) == ["shift"]
    with pytest.raises(InputError, match="built in"):
        loaded("net.pt2", "x=float32[2,3]", "shift=float32[2]", train=True)


def test_a_pt2_file_that_is_something_else_is_refused(project):
    (project / "text.pt2").write_text("not an archive")
    torch.save(STATE, "state.pt2")
    for name in ("text.pt2", "state.pt2"):
        with pytest.raises(InputError, match=r"torch\.export\.save"):
            loaded(name)
