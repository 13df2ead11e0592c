"""What the readers of a folder need of its files."""

import json
import shutil

import onnx
import pytest
import torch
import transformers
from huggingface_hub import constants
from typer.testing import CliRunner

import fx2onnx
from fx2onnx.cli import app
from fx2onnx.cli.loading.options import SourceOptions
from fx2onnx.cli.loading.prepared import load
from fx2onnx.serialization import folder
from tests.integrations.transformers.tiny import left_padded, run_file, tiny

pytestmark = pytest.mark.usefixtures("in_a_folder")

IDS, MASK = left_padded(5, 3)
CALL = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": IDS * 0}


def settings_for_javascript(tmp_path):
    return json.loads((tmp_path / "out/config.json").read_text())["transformers.js_config"]


@torch.no_grad()
def test_large_weights_are_split_and_stored_once_without_links(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_LARGEST_FILE", 20_000)
    (model := tiny("bert", None)).save_pretrained("source")
    fx2onnx.export_pretrained("source", "out", verify=False)
    data_files = list(tmp_path.rglob("*.onnx_data*"))
    assert settings_for_javascript(tmp_path)["use_external_data_format"] == {"model.onnx": len(data_files)}
    assert [file.stat().st_size for file in data_files if file.stat().st_size > 20_000] == [512 * 16 * 4]
    for path in ("out/model.onnx", "out/onnx/model.onnx"):
        onnx.checker.check_model(onnx.load(path))
        torch.testing.assert_close(run_file(path, **CALL)["last_hidden_state"], model(**CALL)[0])

    monkeypatch.setattr(folder, "_LARGEST_FILE", 2**30)
    fx2onnx.export_pretrained("source", "out", verify=False)
    assert not list(tmp_path.rglob("*.onnx_data*"))


@torch.no_grad()
def test_javascript_gets_float32_around_float16_weights(tmp_path):
    (model := tiny("vit", "ImageClassification")).save_pretrained("source")
    fx2onnx.export_pretrained("source", "out", dtype="float16", verify=False)
    assert settings_for_javascript(tmp_path)["dtype"] == "fp16"
    onnx.checker.check_model("out/onnx/model_fp16.onnx", full_check=True)
    images = torch.randn(3, 3, 16, 16)
    wide = run_file("out/onnx/model_fp16.onnx", pixel_values=images)["logits"]
    narrow = run_file("out/model.onnx", pixel_values=images.half())["logits"]
    assert (wide.dtype, narrow.dtype) == (torch.float32, torch.float16)
    torch.testing.assert_close(wide, model(images).logits, atol=2e-3, rtol=0)


@pytest.mark.exhaustive
def test_the_tokenizers_class_is_named(tmp_path):
    tiny("bert", None).save_pretrained("source")
    (tmp_path / "source/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\n")
    (tmp_path / "source/tokenizer_config.json").write_text('{"model_max_length": 9}')
    fx2onnx.export_pretrained("source", "out", verify=False)
    settings = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert settings == {"model_max_length": 9, "tokenizer_class": transformers.BertTokenizer.__name__}


def test_an_offline_cache_that_may_lack_the_pooling_is_told_of(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cache, commit = tmp_path / "models--some--encoder", "a" * 40
    tiny("bert", None).save_pretrained(cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)
    with pytest.raises(fx2onnx.ExportWarning, match="pools its tokens"):
        fx2onnx.export_pretrained("some/encoder", "out", verify=False)

    (cache / ".no_exist" / commit).mkdir(parents=True)
    (cache / ".no_exist" / commit / "modules.json").touch()
    assert list(fx2onnx.export_pretrained("some/encoder", "out", verify=False)) == ["model.onnx"]


@pytest.mark.exhaustive
@torch.no_grad()
def test_one_graph_is_streamed_too():
    (model := tiny("bert", None)).save_pretrained("source")
    assert load(SourceOptions("hf:source"), may_stream=True).checkpoint is not None
    assert not CliRunner().invoke(app, ["export", "hf:source", "-o", "m.onnx", "--no-verify"]).exit_code
    shutil.rmtree("source")
    torch.testing.assert_close(run_file("m.onnx", **CALL)["last_hidden_state"], model(**CALL)[0])
