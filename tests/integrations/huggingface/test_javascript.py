"""Small models of each kind in transformers.js, which is given their tensors."""

import json

import pytest
import torch
import transformers

import fx2onnx
from fx2onnx.serialization import folder
from tests.integrations.transformers.tiny import tiny

pytestmark = [pytest.mark.consumers, pytest.mark.usefixtures("in_a_folder")]

SCRIPT = """
import * as library from "@huggingface/transformers";
const [loader, folder, call, output] = process.argv.slice(2);
library.env.allowRemoteModels = false;
const inputs = {};
for (const [name, [type, data, shape]] of Object.entries(JSON.parse(call)))
    inputs[name] = new library.Tensor(type, type == "int64" ? data.map(BigInt) : data.map(Number), shape);
const model = await library[loader].from_pretrained(folder);
const settings = { max_new_tokens: 6, do_sample: false, eos_token_id: -1 };
const result = output ? (await model(inputs))[output] : await model.generate({ ...inputs, ...settings });
console.log(JSON.stringify(result.tolist(), (_, item) => (typeof item == "bigint" ? Number(item) : item)));
"""
PIXELS = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([[5, 9, 48, 48, 48, 48, 7]])
TEXT = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
TILES = {"pixel_values": PIXELS[None], "pixel_attention_mask": torch.ones(1, 1, 16, 16).bool()}


@pytest.fixture
def in_javascript(node, tmp_path):
    def run(model, loader, call, output="", **options):
        model.save_pretrained("source")
        fx2onnx.export_pretrained("source", "out", verify=False, **options)
        tensors = {
            name: [str(t.dtype).removeprefix("torch."), t.flatten().tolist(), t.shape]
            for name, t in call.items()
        }
        return torch.tensor(node(SCRIPT, loader, tmp_path / "out", json.dumps(tensors), output))

    return run


@pytest.mark.parametrize(
    ("kind", "head", "call", "output"),
    [
        ("clip", None, TEXT | {"pixel_values": PIXELS}, "logits_per_image"),
        ("segformer", "SemanticSegmentation", {"pixel_values": PIXELS}, "logits"),
    ],
)
@torch.no_grad()
def test_one_call(kind, head, call, output, in_javascript):
    actual = in_javascript(
        model := tiny(kind, head), f"AutoModelFor{head}" if head else "AutoModel", call, output
    )
    torch.testing.assert_close(actual, model(**call)[output], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "head", "loader", "call", "dtype"),
    [
        ("idefics3", "ImageTextToText", "AutoModelForImageTextToText", TEXT | TILES, "float32"),
        (
            "vision-encoder-decoder",
            "ImageTextToText",
            "AutoModelForVision2Seq",
            {"pixel_values": PIXELS},
            "float32",
        ),
        ("llama", "CausalLM", "AutoModelForCausalLM", TEXT, "float16"),
    ],
)
def test_generation_with_split_weights(kind, head, loader, call, dtype, in_javascript, monkeypatch):
    monkeypatch.setattr(folder, "_LARGEST_FILE", 16_000)
    model = tiny(kind, head)
    model.generation_config.decoder_start_token_id = 1
    expected = model.generate(**call, max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert in_javascript(model, loader, call, dtype=dtype).tolist() == expected.tolist()


def test_features_for_deeper_layers_reach_the_decoder(in_javascript):
    processor = transformers.Qwen2VLImageProcessor(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600}
    )
    processor.save_pretrained("source")
    model, ids = tiny("qwen3_vl", "ImageTextToText"), torch.tensor([[5, 46, 48, 48, 48, 48, 45, 7]])
    images = processor(images=PIXELS.sigmoid(), do_rescale=False, return_tensors="pt")
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **images}
    settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    expected = model.generate(**call, mm_token_type_ids=(ids == 48).long(), **settings)
    assert in_javascript(model, "AutoModelForImageTextToText", call).tolist() == expected.tolist()


def test_an_encoder_of_image_and_prompt(in_javascript):
    transformers.CLIPImageProcessor(size=16, crop_size=16).save_pretrained("source")
    model, words = tiny("florence2", "ImageTextToText"), torch.tensor([[5, 9, 7]])
    model.generation_config.decoder_start_token_id = 1
    ids = torch.cat([torch.full((1, 5), 48), words], 1)  # transformers.js puts the image first by itself
    settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    expected = model.generate(input_ids=ids, pixel_values=PIXELS, **settings)
    call = {"input_ids": words, "attention_mask": torch.ones_like(words), "pixel_values": PIXELS}
    assert in_javascript(model, "Florence2ForConditionalGeneration", call).tolist() == expected.tolist()
