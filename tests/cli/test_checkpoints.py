"""Checkpoints as training saves them, and saved models that are named like checkpoints."""

import argparse
import collections
import datetime
import enum
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fx2onnx
from fx2onnx import ExportWarning, InputError
from fx2onnx.cli.loading.options import SourceOptions
from fx2onnx.cli.loading.prepared import load

STATE = {"body.weight": torch.arange(6.0).view(2, 3), "body.bias": torch.tensor([7.0, 8.0])}
AVERAGED = {name: tensor + 1 for name, tensor in STATE.items()}
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


class AttributeDict(dict):
    pass


class Stage(enum.Enum):
    FIT = 1


class Settings:
    def __setstate__(self, state):
        Path("ran").touch()


class Touches:
    def __reduce__(self):
        return open, ("ran", "w")


def loaded(source, **options):
    return load(SourceOptions(source, input_specs=["float32[batch=2,3]"], **options))


def weights_from(checkpoint, **options):
    torch.save(checkpoint, "w.ckpt")
    return dict(loaded("nets.py:Net", weights=Path("w.ckpt"), **options).model.state_dict())


def prefixed(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


def test_metadata_of_any_class_is_passed_over_and_none_of_its_code_is_run():
    settings = Settings()
    settings.rate = 0.1
    metadata = {
        "args": argparse.Namespace(output=Path("runs"), settings=settings),
        "arrays": [np.eye(2), np.array(["a"]), np.array([None]), np.int32(1), np.random.default_rng(0)],
        "history": collections.defaultdict(list, loss=[1.0]),
        "recent": collections.deque([1, 2], maxlen=3),
        "hyper_parameters": AttributeDict(when=datetime.date(2020, 1, 1), epochs=range(3)),
        "best": {Stage.FIT: 0.5},
        "loss": nn.CrossEntropyLoss(torch.ones(2)),
    }
    torch.testing.assert_close(weights_from({"state_dict": STATE, **metadata}), STATE)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "checkpoint",
    [
        STATE | {"epoch": 3},
        {"model": {"depth": 3}, "weights": STATE},
        {"generator": STATE, "discriminator": {"weight": torch.ones(1)}},
        {"model": collections.defaultdict(list, STATE), "ema": None},
    ],
)
def test_the_state_dict_is_found_without_a_warning_if_nothing_else_fits(checkpoint):
    torch.testing.assert_close(weights_from(checkpoint), STATE)


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ({"model": STATE, "model_ema": AVERAGED}, "Took model from w.ckpt, and left out model_ema"),
        (
            {"state_dict": prefixed("model.") | prefixed("model_ema.", AVERAGED)},
            r"Took model\.\* .* model_ema",
        ),
    ],
)
def test_a_choice_is_told_and_can_be_changed(checkpoint, message):
    with pytest.warns(ExportWarning, match=message):
        torch.testing.assert_close(weights_from(checkpoint), STATE)
    torch.testing.assert_close(weights_from(checkpoint, weights_key="model_ema"), AVERAGED)
    with pytest.raises(InputError, match="Did you mean model_ema"):
        weights_from(checkpoint, weights_key="modelema")


def test_a_model_is_taken_from_beside_its_loss():
    with pytest.warns(ExportWarning, match=r"left out criterion\.weight"):
        state = weights_from({"state_dict": prefixed("model.") | {"criterion.weight": torch.ones(2)}})
    torch.testing.assert_close(state, STATE)


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (prefixed("teacher.") | prefixed("student."), r"teacher\.\*, student\.\*"),
        ({"model": STATE, "hook": Touches()}, "could run code"),
        (STATE | {"body.bias": np.ones(2)}, "--allow-pickle"),
        ({"model": nn.Linear(3, 2)}, "pickled torch.nn.modules.linear.Linear"),
    ],
)
def test_what_cannot_be_decided_or_built_is_refused(checkpoint, message):
    with pytest.raises(InputError, match=message):
        weights_from(checkpoint)
    assert not Path("ran").exists()


def test_text_and_objects_in_an_npz_are_passed_over():
    notes = {"classes": np.array(["cat", "dog"]), "config": np.array({"a": 1})}
    np.savez("w.npz", **STATE, **notes)
    np.savez("x.npz", x=np.ones((5, 3), np.float32), **notes)
    with pytest.warns(ExportWarning, match="Left out classes, config of x.npz"):
        prepared = loaded("nets.py:Net", weights=Path("w.npz"), input_files=[Path("x.npz")])
    torch.testing.assert_close(dict(prepared.model.state_dict()), STATE)
    assert prepared.calls[0].args[0].shape == (5, 3)


@pytest.mark.parametrize(
    "save",
    [
        lambda model, path: torch.jit.script(model).save(path),
        lambda model, path: (
            torch.export.save(torch.export.export(model, (torch.ones(2, 3),)), "m.pt2")
            or Path("m.pt2").rename(path)
        ),
    ],
)
def test_a_saved_model_is_told_by_its_content(save):
    model, x = nn.Linear(3, 2), torch.ones(2, 3)
    save(model, "m.pt")
    torch.testing.assert_close(fx2onnx.export(loaded("m.pt").model, (x,))(x)[0], model(x))
    with pytest.raises(InputError, match="Give it as SOURCE"):
        loaded("nets.py:Net", weights=Path("m.pt"))


def test_a_part_of_a_torchscript_archive_can_be_named():
    model, x = nn.Sequential(nn.Linear(3, 2), nn.ReLU()), torch.ones(2, 3)
    torch.jit.script(model).save("m.jit")
    for source in ("m.jit:0", "m.jit:0.forward"):
        torch.testing.assert_close(fx2onnx.export(loaded(source).model, (x,))(x)[0], model[0](x))
    with pytest.raises(InputError, match="has no encode"):
        loaded("m.jit:encode")


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: {"model": model, "epoch": 1}])
def test_a_pickled_model_is_loaded_only_if_allowed(wrap):
    model = nn.Sequential(collections.OrderedDict(body=nn.Linear(3, 2)))
    torch.save(wrap(model), "m.pt")
    with pytest.raises(InputError, match=r"(?s)pickled torch.*Sequential.*--allow-pickle"):
        loaded("m.pt")
    for prepared in (
        loaded("m.pt", allow_pickle=True),
        loaded("nets.py:Net", weights=Path("m.pt"), allow_pickle=True),
    ):
        torch.testing.assert_close(prepared.model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "save", [safetensors.torch.save_file, torch.save, lambda state, path: torch.save({"model": state}, path)]
)
def test_weights_are_no_source(save):
    save(STATE, "w.pt")
    with pytest.raises(InputError, match=r"--weights w\.pt"):
        loaded("w.pt")
