"""Quantized folders: calibration from text, variant names, and the command's summary."""

import json

import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from typer.testing import CliRunner

import fx2onnx
from fx2onnx.cli import app
from fx2onnx.integrations.pretrained import plan_folder
from fx2onnx.integrations.transformers.request import PretrainedRequest
from tests.integrations.transformers.tiny import VOCABULARY, greedy_in_runtime, left_padded, tiny

WEIGHTS_IN_INT8 = fx2onnx.Quantization("int8", "weights")
TEXTS = ["a b c d e f", "g h i a a", "c c b j k l m", "z y x"]
CHAT = [{"role": "user", "content": "z y x"}]


def saved(model, folder):
    words = ["[UNK]", *map(chr, range(ord("a"), ord("a") + VOCABULARY - 1))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = tiny("llama", hidden_size=32, num_hidden_layers=1, initializer_range=0.1)
    return saved(model, tmp_path_factory.mktemp("llama"))


def test_a_decoder_is_calibrated_on_text_and_generates(llama, tmp_path):
    programs = fx2onnx.export_pretrained(
        llama,
        tmp_path,
        quantize="int4",
        calibration=iter([*TEXTS[:3], CHAT]),
        target="onnxruntime",
        verify=False,
    )
    report = programs["model.onnx"].quantization
    assert (report.metric, report.calibration_calls, report.timed) == ("KL divergence", 3, "token")
    assert 0 < report.error < 0.05
    assert report.bytes == (tmp_path / "onnx" / "model_q4.onnx").stat().st_size
    assert json.loads((tmp_path / "config.json").read_text())["transformers.js_config"]["dtype"] == "q4"
    assert len(greedy_in_runtime(tmp_path / "model.onnx", *left_padded(4, 2), 3)[0]) == 3


@pytest.fixture(scope="module")
def plan(llama):
    return plan_folder(PretrainedRequest(str(llama)), may_stream=False)


def test_a_decoder_without_calibration_samples_its_own_text(plan):
    first, again, none = (
        plan.calibration_calls(plan.components[0], fx2onnx.Quantization(precision), None)
        for precision in ("int4", "int4", "int8")
    )
    texts = [call["input_ids"].tolist() for call in first]
    assert texts == [call["input_ids"].tolist() for call in again] and none is None
    assert len(texts) == 36 and max(len(text[0]) for text in texts) == 64


@pytest.mark.exhaustive
def test_the_command_shows_what_it_did(llama, tmp_path):
    flags = ["--quantize", "int8", "--scheme", "weights", "--keep", "*.mlp"]
    result = CliRunner().invoke(app, ["export", f"hf:{llama}", "-o", str(tmp_path), *flags])
    assert result.exit_code == 0, result.stderr
    for text in ("int8 weights", "3 in float", "within the budget", "modeling_llama.py", "the float graph"):
        assert text in result.stdout
    assert (tmp_path / "onnx" / "model_quantized.onnx").exists()
    result = CliRunner().invoke(app, ["export", f"hf:{llama}", "-o", str(tmp_path), "--max-error", "0.1"])
    assert result.exit_code == 1 and "Add --quantize" in result.stderr


@pytest.mark.exhaustive
def test_both_graphs_of_an_encoder_decoder_are_calibrated(tmp_path):
    source = saved(tiny("t5", "Seq2SeqLM", num_layers=1), tmp_path / "t5")
    programs = fx2onnx.export_pretrained(
        source, tmp_path / "out", quantize=WEIGHTS_IN_INT8, calibration=iter(TEXTS[:2]), verify=False
    )
    assert [program.quantization.calibration_calls for program in programs.values()] == [1, 1]
    assert all(0 < program.quantization.error < 0.05 for program in programs.values())


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (["a", 3], "sample 2 .* cannot take this int"),
        ([{"x": torch.ones(1)}], "no batch"),
    ],
)
def test_bad_samples(plan, samples, message):
    with pytest.raises(fx2onnx.InputError, match=message):
        list(plan.calibration_calls(plan.components[0], WEIGHTS_IN_INT8, samples))


def test_a_file_of_text_calibrates_a_folder_and_one_graph(llama, tmp_path):
    (texts := tmp_path / "texts.txt").write_text("\n".join(TEXTS[:1] * 4))
    programs = fx2onnx.export_pretrained(
        llama, tmp_path / "out", quantize="int8", calibration=texts, verify=False
    )
    assert programs["model.onnx"].quantization.calibration_calls == 3
    assert programs["model.onnx"].quantization.scheme.startswith("int8 weights")
    flags = ["--quantize", "int8", "--calibration", str(texts), "--no-verify"]
    result = CliRunner().invoke(app, ["export", f"hf:{llama}", "-o", str(tmp_path / "one.onnx"), *flags])
    assert "calibrated on 3 calls" in result.stdout


def test_a_folder_of_images_goes_through_the_processor(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained(source := tmp_path / "resnet")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(source)
    (photos := tmp_path / "photos").mkdir()
    for n in range(3):
        Image.radial_gradient("L").crop((0, 0, 100 + 50 * n, 200)).save(photos / f"{n}.jpg")
    flags = ["--quantize", "int8", "--calibration", str(photos), "--no-verify"]
    result = CliRunner().invoke(app, ["export", f"hf:{source}", "-o", str(tmp_path / "out"), *flags])
    assert "static and dynamic int8, calibrated on 2 calls" in result.stdout
