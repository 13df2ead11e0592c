"""Real models in real runtimes. These download, so they run only with `-m hub` or `-m consumers`."""

import json

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import fx2onnx
from fx2onnx.cli import app
from tests.integrations.transformers.tiny import greedy_in_runtime, greedy_in_torch

CHAT, SENTENCES = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = ["The capital of France is", "Once upon a time, in a land far away, there"]
STEPS = 12
IN_JAVASCRIPT = """
import { env, pipeline } from "@huggingface/transformers";
const [task, folder, text, options] = process.argv.slice(2);
env.allowRemoteModels = false;
const result = await (await pipeline(task, folder))(text, JSON.parse(options));
console.log(JSON.stringify(result.tolist?.() ?? result));
"""


@pytest.fixture(scope="module", params=["portable", "onnxruntime"])
def chat(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    fx2onnx.export_pretrained(CHAT, folder, target=request.param, verify=False)
    return folder


def in_torch(prompts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    prompt = batch["input_ids"], batch["attention_mask"]
    return tokenizer, prompt, greedy_in_torch(model, *prompt, STEPS)


@pytest.mark.hub
def test_a_left_padded_batch_generates_in_plain_onnx_runtime(chat):
    _, prompt, expected = in_torch(PROMPTS)
    assert greedy_in_runtime(chat / "model.onnx", *prompt, STEPS) == expected


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        "openai/whisper-tiny",
        SENTENCES,
        "facebook/detr-resnet-50",
        "facebook/wav2vec2-base-960h",
    ],
)
def test_a_pretrained_model_exports_and_verifies(name, tmp_path):
    result = CliRunner().invoke(app, ["export", f"hf:{name}", "-o", str(tmp_path), "--json"])
    assert result.exit_code == 0, result.stderr
    assert json.loads(result.stdout).items() >= {"verified": True, "warnings": []}.items()


@pytest.mark.consumers
def test_onnxruntime_genai_generates(chat):
    import onnxruntime_genai as genai

    _, (ids, _), (expected,) = in_torch(PROMPTS[:1])
    model = genai.Model(str(chat))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=ids.shape[1] + STEPS, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(genai.Tokenizer(model).encode(PROMPTS[0]))
    while not generator.is_done():
        generator.generate_next_token()
    assert list(generator.get_sequence(0)[ids.shape[1] :]) == expected


@pytest.mark.consumers
def test_the_int4_decoder_chats_in_onnxruntime_genai(tmp_path):
    import onnxruntime_genai as genai

    result = CliRunner().invoke(app, ["export", f"hf:{CHAT}", "--quantize", "int4", "-o", str(tmp_path)])
    assert result.exit_code == 0, result.stderr
    model = genai.Model(str(tmp_path))
    tokenizer, parameters = genai.Tokenizer(model), genai.GeneratorParams(model)
    question = json.dumps([{"role": "user", "content": "What is the capital of France?"}])
    prompt = tokenizer.encode(tokenizer.apply_chat_template(question, add_generation_prompt=True))
    parameters.set_search_options(max_length=len(prompt) + STEPS, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    assert "Paris" in tokenizer.decode(generator.get_sequence(0)[len(prompt) :])


@pytest.fixture
def javascript(node):
    return lambda task, folder, text, **options: node(IN_JAVASCRIPT, task, folder, text, json.dumps(options))


@pytest.mark.consumers
def test_transformers_js_generates(chat, javascript):
    tokenizer, _, (expected,) = in_torch(PROMPTS[:1])
    (result,) = javascript("text-generation", chat, PROMPTS[0], max_new_tokens=STEPS, do_sample=False)
    assert result["generated_text"] == PROMPTS[0] + tokenizer.decode(expected)


@pytest.mark.consumers
def test_transformers_js_translates(javascript, tmp_path):
    fx2onnx.export_pretrained("google-t5/t5-small", tmp_path, verify=False)
    (result,) = javascript(
        "text2text-generation", tmp_path, "translate English to German: The house is small."
    )
    assert result["generated_text"] == "Das Haus ist klein."


@pytest.mark.consumers
@torch.no_grad()
def test_transformers_js_reads_float16_as_numbers(javascript, tmp_path):
    fx2onnx.export_pretrained(SENTENCES, tmp_path, dtype="float16", verify=False)
    batch = transformers.AutoTokenizer.from_pretrained(SENTENCES)(PROMPTS[0], return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(SENTENCES)(**batch)[0]
    np.testing.assert_allclose(javascript("feature-extraction", tmp_path, PROMPTS[0]), expected, atol=0.05)


def in_openvino(path, inputs):
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled(inputs)[0]


@pytest.mark.consumers
@torch.no_grad()
def test_openvino_runs_resnet(tmp_path):
    import timm

    path, images = tmp_path / "resnet.onnx", torch.randn(3, 3, 224, 224)
    assert not CliRunner().invoke(app, ["export", "timm:resnet18.a1_in1k", "-o", str(path)]).exit_code
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()(images)
    np.testing.assert_allclose(in_openvino(path, [images.numpy()]), expected, atol=1e-3)


@pytest.mark.consumers
@torch.no_grad()
def test_openvino_runs_bert(tmp_path):
    fx2onnx.export_pretrained(SENTENCES, tmp_path, verify=False)
    batch = transformers.AutoTokenizer.from_pretrained(SENTENCES)(PROMPTS, padding=True, return_tensors="pt")
    actual = in_openvino(tmp_path / "model.onnx", {name: ids.numpy() for name, ids in batch.items()})
    np.testing.assert_allclose(
        actual, transformers.AutoModel.from_pretrained(SENTENCES)(**batch)[0], atol=1e-3
    )
