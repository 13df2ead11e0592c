"""A model on the meta device takes its weights from safetensors files."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fx2onnx

X = torch.linspace(-1, 1, 24).view(2, 3, 4)


def build():
    model = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[4].weight = model[2].weight
    return model.eval()


def exported(checkpoint, **options):
    with torch.device("meta"):
        model = build()
    return fx2onnx.export(model, (X,), weights=checkpoint, **options)


@pytest.fixture
def state():
    model = build()
    model[1].running_mean += 0.5
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def test_shards_give_the_bytes_of_the_loaded_model(state, tmp_path):
    homes = {name: f"part{index % 2}.safetensors" for index, name in enumerate(state) if name != "4.weight"}
    for shard in set(homes.values()):
        save_file({name: state[name] for name in homes if homes[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))

    (model := build()).load_state_dict(state)
    exported(tmp_path, f=tmp_path / "streamed.onnx")
    fx2onnx.export(model, (X,), tmp_path / "loaded.onnx")
    assert (tmp_path / "streamed.onnx").read_bytes() == (tmp_path / "loaded.onnx").read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.bias": None}, "0.bias"),
        ({"0.bias": torch.ones(5)}, r"is \[5\] in the checkpoint"),
        ({"0.bias": torch.ones(4, dtype=torch.int8)}, "is torch.int8"),
        ({"4.weight": torch.ones(4, 4)}, "tied in the model"),
    ],
)
def test_a_checkpoint_that_does_not_fit(state, changes, message, tmp_path):
    save_file({n: t for n, t in (state | changes).items() if t is not None}, tmp_path / "w.safetensors")
    with pytest.raises(fx2onnx.InputError, match=message):
        exported(tmp_path / "w.safetensors")


def test_a_damaged_file(state, tmp_path):
    save_file(state, path := tmp_path / "w.safetensors")
    program = exported(path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(fx2onnx.InputError, match="cut short"):
        exported(path)
    with pytest.raises(fx2onnx.SaveError, match="changed since"):
        program.save(tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()
