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
from fx2onnx.integrations.pretrained import plan_folder
from fx2onnx.integrations.transformers.request import PretrainedRequest
from fx2onnx.serialization import folder
from tests.integrations.transformers.tiny import left_padded, run_file, tiny

pytestmark = pytest.mark.usefixtures("in_a_folder")

COMMIT = "a" * 40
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


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a model in an offline cache, as some/model. Returns that model's folder of the cache."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))

    def put(model):
        model.save_pretrained((cache := tmp_path / "models--some--model") / "snapshots" / COMMIT)
        (cache / "refs").mkdir()
        (cache / "refs/main").write_text(COMMIT)
        return cache

    return put


def task_of_cached(task=None):
    return plan_folder(PretrainedRequest("some/model", task), may_stream=False).task


def test_an_offline_cache_that_may_lack_the_pooling_is_refused(cached):
    cache = cached(tiny("bert", None))
    with pytest.raises(fx2onnx.InputError, match="pools its tokens"):
        fx2onnx.export_pretrained("some/model", "out")
    assert task_of_cached("feature-extraction") == "feature-extraction"

    (cache / ".no_exist" / COMMIT).mkdir(parents=True)
    (cache / ".no_exist" / COMMIT / "modules.json").touch()
    assert task_of_cached() == "feature-extraction"


def test_offline_a_language_model_must_have_been_loaded_to_generate(cached):
    cache = cached(tiny("llama"))
    assert task_of_cached() == "text-generation"
    (cache / "snapshots" / COMMIT / "generation_config.json").unlink()  # as AutoModel leaves an embedder
    with pytest.raises(fx2onnx.InputError, match="give text-generation"):
        task_of_cached()


@pytest.mark.parametrize("has_pooling", [False, True])
def test_offline_the_cached_list_of_files_says_whether_there_is_pooling(has_pooling, cached):
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    names = ["config.json", "model.safetensors", *(["modules.json"] if has_pooling else [])]
    entries = dict.fromkeys(names, trees.TreeCacheEntry(size=1, blob_id="b" * 40))
    trees.write_tree_cache(str(cached(tiny("bert", None))), COMMIT, entries)
    if has_pooling:
        with pytest.raises(fx2onnx.InputError, match="lacks files"):
            task_of_cached()
    else:
        assert task_of_cached() == "feature-extraction"


@pytest.mark.exhaustive
@torch.no_grad()
def test_one_graph_is_streamed_too():
    (model := tiny("bert", None)).save_pretrained("source")
    assert load(SourceOptions("hf:source"), may_stream=True).checkpoint is not None
    assert not CliRunner().invoke(app, ["export", "hf:source", "-o", "m.onnx", "--no-verify"]).exit_code
    shutil.rmtree("source")
    torch.testing.assert_close(run_file("m.onnx", **CALL)["last_hidden_state"], model(**CALL)[0])
