"""From a folder of `save_pretrained` to a folder of graphs."""

import json

import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub import constants
from typer.testing import CliRunner

import fx2onnx
from fx2onnx import extend
from fx2onnx.cli import app
from tests.integrations.transformers.tiny import greedy_in_runtime, greedy_in_torch, left_padded, tiny

PAIR = ["encoder_model.onnx", "decoder_model_merged.onnx"]

pytestmark = pytest.mark.usefixtures("in_a_folder")


def saved(*kind, **settings):
    (model := tiny(*kind, **settings)).save_pretrained("source")
    return model


def command(*arguments):
    return CliRunner().invoke(app, ["export", *arguments, "-o", "out"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("kind", "head", "task", "outputs"),
    [
        ("gpt2", "CausalLM", "text-generation", ["logits", "present.0.key"]),
        ("t5", "Seq2SeqLM", "text2text-generation", ["logits", "present.0.decoder.key"]),
        ("whisper", "SpeechSeq2Seq", "speech-to-text", ["logits", "present.0.decoder.key"]),
        ("wav2vec2", "CTC", "ctc", ["logits"]),
        ("bert", None, "feature-extraction", ["last_hidden_state", "pooler_output"]),
        ("bert", "SequenceClassification", "text-classification", ["logits"]),
        ("bert", "TokenClassification", "token-classification", ["logits"]),
        ("bert", "QuestionAnswering", "question-answering", ["start_logits", "end_logits"]),
        ("vit", "ImageClassification", "image-classification", ["logits"]),
        ("yolos", "ObjectDetection", "object-detection", ["logits", "pred_boxes"]),
    ],
)
@pytest.mark.sampled(3)
def test_the_task_follows_from_the_configuration(kind, head, task, outputs, tmp_path):
    saved(kind, head)
    result = command("hf:source", "--json")
    assert result.exit_code == 0, result.stderr
    summary = json.loads(result.stdout)
    assert (summary["task"], summary["verified"]) == (task, True)
    assert [port["name"] for port in summary["graphs"][-1]["outputs"]][:2] == outputs
    assert bool(summary["tokens_checked"]) == ("present" in outputs[-1])
    assert (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize("verify", [True, False], ids=["in memory", "streamed"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.sampled(1)
def test_a_decoder_generates_in_plain_onnx_runtime(kind, verify):
    model, prompt = saved(kind), left_padded(7, 2, 5)
    fx2onnx.export_pretrained("source", "out", verify=verify, last_token_logits=verify)
    assert greedy_in_runtime("out/model.onnx", *prompt, 8) == greedy_in_torch(model, *prompt, 8)
    assert (onnxruntime.InferenceSession("out/model.onnx").get_outputs()[0].shape[1] == 1) == verify


@pytest.mark.exhaustive
def test_cross_attention_is_projected_on_the_first_step_only():
    saved("bart", "Seq2SeqLM")
    graph = fx2onnx.export_pretrained("source", "out")[PAIR[1]].model.graph
    readers = [
        n for name, w in graph.initializers.items() if "encoder_attn.k_proj" in name for n in w.consumers()
    ]
    assert readers
    assert all(node.graph is not graph for node in readers)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.sampled(1)
def test_weights_stay_narrow(dtype):
    saved("llama", initializer_range=0.05)
    fx2onnx.export_pretrained("source", "out", dtype=dtype)
    weights = [t for t in onnx.load("out/model.onnx").graph.initializer if "proj" in t.name]
    assert {t.data_type for t in weights} == {getattr(onnx.TensorProto, dtype.upper())}


def test_sentences_are_pooled_as_the_model_says(tmp_path):
    model, (ids, mask) = saved("bert", "MaskedLM").bert, left_padded(6, 3)
    steps = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in steps]
    (tmp_path / "source/modules.json").write_text(json.dumps(modules))
    (tmp_path / "source/1_Pooling").mkdir()
    (tmp_path / "source/1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')

    program = fx2onnx.export_pretrained("source", "out")["model.onnx"]
    assert all((tmp_path / "out" / name).exists() for name in ("modules.json", "1_Pooling/config.json"))
    _, embedding = program(input_ids=ids, attention_mask=mask, token_type_ids=ids * 0)
    total = (model(ids, mask)[0] * mask[..., None]).sum(1)
    torch.testing.assert_close(embedding, torch.nn.functional.normalize(total), atol=1e-5, rtol=1e-4)


def test_a_failure_leaves_the_folder_and_a_success_keeps_other_files(tmp_path, monkeypatch):
    saved("t5", "Seq2SeqLM")
    fx2onnx.export_pretrained("source", "out", verify=False)
    (tmp_path / "out/notes.txt").write_text("mine")
    saved("bert", None)
    before = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shutil.copyfile", interrupt)
        patch.setattr("pathlib.Path.write_text", interrupt)
        fx2onnx.export_pretrained("source", "out", verify=False)
    assert contents(tmp_path) == before

    fx2onnx.export_pretrained("source", "out", verify=False)
    assert [path.name for path in (tmp_path / "out").glob("*.onnx")] == ["model.onnx"]
    assert (tmp_path / "out/notes.txt").read_text() == "mine"


def interrupt(*args, **kwargs):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hf:./absent"], "is not a folder"),
        (["hf:nobody/nothing"], "cannot be reached"),
        (["hf:source", "--task", "juggling"], "is not supported"),
        (["hf:source", "--task", "ctc"], "cannot do the task"),
        (["hf:source", "--last-token-logits"], "for models that generate"),
        (["hf:source", "--train"], "does not apply"),
        (["hf:custom"], "--trust-remote-code"),
    ],
)
def test_bad_input(arguments, message, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    saved("bert", None)
    (tmp_path / "custom").mkdir()
    (tmp_path / "custom/config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    )
    (tmp_path / "custom/own.py").write_text("open('ran', 'w')")
    result = command(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["custom", "source"]


def swap_names(model):
    _, key, value, *_ = model.graph.outputs
    key.name, value.name = value.name, key.name


def test_a_fault_that_only_generation_shows_is_caught():
    saved("llama")
    with extend.scope(), pytest.raises(fx2onnx.VerificationError, match="does not generate"):
        extend.add_pass(swap_names)
        fx2onnx.export_pretrained("source", "out")


@pytest.mark.parametrize(("kind", "part"), [(["llama"], []), (["t5", "Seq2SeqLM"], ["--part", "decoder"])])
@pytest.mark.exhaustive
def test_tokens_are_checked_when_one_file_is_exported_or_verified(kind, part):
    saved(*kind)
    for arguments in (["export", "hf:source", "-o", "m.onnx"], ["verify", "m.onnx", "hf:source"]):
        result = CliRunner().invoke(app, [*arguments, *part, "--json"])
        assert json.loads(result.stdout)["tokens_checked"] == 16


@pytest.mark.exhaustive
def test_a_fault_that_only_generation_shows_is_caught_in_one_file():
    saved("llama")
    with extend.scope():
        extend.add_pass(swap_names)
        result = CliRunner().invoke(app, ["export", "hf:source", "-o", "m.onnx"])
    assert result.exit_code == 1
    assert "does not generate" in result.stderr
