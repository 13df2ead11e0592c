"""Vision-language models whose images vary in size, or reach the decoder in more ways than one."""

import copy
import itertools
from functools import partial

import pytest
import torch
import transformers
from transformers.image_processing_utils import select_best_resolution

import fx2onnx
from fx2onnx.integrations.pretrained import plan_folder
from fx2onnx.integrations.transformers.examples.image_inputs import picture
from fx2onnx.integrations.transformers.examples.inputs import noise, takes
from fx2onnx.integrations.transformers.generation import empty_past
from fx2onnx.integrations.transformers.media.tiling import best_resolution
from fx2onnx.integrations.transformers.request import PretrainedRequest
from tests.integrations.transformers.tiny import TILINGS, greedy_in_runtime, run_file, tiny, tiny_if_known

pytestmark = pytest.mark.usefixtures("in_a_folder")

close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-3)

_QWEN = "Qwen2VLImageProcessor", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1600}}
PROCESSORS = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl"], _QWEN),
    "llava_next": (
        "LlavaNextImageProcessor",
        {"size": {"shortest_edge": 16}, "crop_size": 16, "image_grid_pinpoints": TILINGS},
    ),
    "gemma4": ("Gemma4ImageProcessor", {"patch_size": 2, "max_soft_tokens": 70, "pooling_kernel_size": 2}),
}


def saved(kind):
    (model := tiny_if_known(kind, "ImageTextToText")).save_pretrained("source")
    name, settings = PROCESSORS[kind]
    (processor := getattr(transformers, name)(**settings)).save_pretrained("source")
    return model, processor


def compare_parts(model, processor, area, encode, embed, decode):
    """Does what a caller of the three graphs does, and compares with the model as it was saved."""
    images = processor(images=[picture(area)], return_tensors="pt")
    images = {name: tensor for name, tensor in images.items() if takes(model.get_image_features, name)}
    features = encode(**images)["image_features"]
    ids = torch.tensor([[5, 9, *[48] * len(features), 7, 3]])
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if takes(model.forward, "mm_token_type_ids"):
        call["mm_token_type_ids"] = (ids == 48).long()
    positions = torch.arange(ids.shape[1])[None]
    if "image_grid_thw" in images:
        positions = model.model.get_rope_index(**call, image_grid_thw=images["image_grid_thw"])[0]
    embeddings = embed(input_ids=ids)["inputs_embeds"]
    embeddings[ids == 48] = features
    logits = decode(**call, inputs_embeds=embeddings, position_ids=positions)["logits"]
    close(logits, model(**call, **images).logits)


@torch.no_grad()
def test_features_for_deeper_layers_travel_as_further_columns():
    model, processor = saved("qwen3_vl")
    encoder, embedder, decoder = plan_folder(PretrainedRequest("source"), may_stream=False).components
    assert decoder.example.arguments["inputs_embeds"].shape[2] == 3 * model.config.text_config.hidden_size
    assert list(encoder.example.dynamic_shapes["pixel_values"]) == [0]

    def decode(input_ids, mm_token_type_ids, **inputs):
        return decoder.function(past_key_values=transformers.DynamicCache(), **inputs)

    compare_parts(model, processor, (20, 44), encoder.function, embedder.function, decode)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", PROCESSORS)
@torch.no_grad()
def test_the_graphs_take_images_of_any_size(kind):
    model, processor = saved(kind)
    programs = fx2onnx.export_pretrained("source", "out", verify=False)
    past = {
        port.name: torch.zeros(1, port.shape[1], 0, port.shape[3])
        for port in programs["decoder_model_merged.onnx"].model.graph.inputs
        if port.name.startswith("past_")
    }
    encode, embed, decode = (partial(run_file, f"out/{name}", **past) for name in programs)
    for area in [(8, 8), (20, 44), (97, 31), (33, 32), (300, 700)]:
        compare_parts(model, processor, area, encode, embed, decode)


def test_the_choice_of_tiles_is_transformers_own():
    grids = [[336 * rows, 336 * columns] for rows, columns in itertools.product(range(1, 7), repeat=2)]
    sides = [1, 7, 16, 49, 335, 336, 672, 673, 1080, 5000]
    for offered, size in itertools.product([TILINGS, grids, grids[::-1]], itertools.product(sides, sides)):
        assert tuple(best_resolution(size, offered)) == select_best_resolution(size, offered)


@pytest.mark.exhaustive
@pytest.mark.parametrize("verify", [True, False])
def test_a_captioning_model_is_an_encoder_and_a_decoder(verify):
    (model := tiny("blip", "ImageTextToText")).save_pretrained("source")
    fx2onnx.export_pretrained("source", "out", verify=verify)
    images, starts = noise(3, 3, 16, 16), torch.ones(3, 1).long()
    states = run_file("out/encoder_model.onnx", pixel_values=images)["last_hidden_state"].numpy()
    made = greedy_in_runtime("out/decoder_model_merged.onnx", starts, starts, 6, encoder_hidden_states=states)
    assert made == model.generate(images, max_new_tokens=6, do_sample=False)[:, 1:].tolist()


def test_a_prompt_is_told_from_later_tokens_by_its_empty_cache():
    """PaliGemma lets a prompt's tokens attend to each other only if its cache is not initialized."""
    (model := tiny("paligemma", "ImageTextToText")).save_pretrained("source")
    fx2onnx.export_pretrained("source", "out", verify=False)
    ids, types = torch.tensor([[5, 9, 7, 3]]), torch.zeros(1, 4, dtype=torch.int64)
    call = {"attention_mask": types + 1, "token_type_ids": types, "position_ids": torch.arange(4)[None]}
    empty = {f"past_key_values.0.{kind}": torch.zeros(1, 2, 0, 4) for kind in ("key", "value")}
    embeddings = run_file("out/embed_tokens.onnx", input_ids=ids)
    logits = run_file("out/decoder_model_merged.onnx", **embeddings, **call, **empty)["logits"]
    close(logits, model(input_ids=ids, **call).logits)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("florence2", {}),
        ("blip-2", {}),
        ("blip-2", {"text_config": {"model_type": "t5", "vocab_size": 50, "d_model": 16, "num_layers": 1}}),
    ],
)
@torch.no_grad()
def test_models_that_encode_the_prompt_or_insist_on_an_image(kind, settings):
    (model := tiny(kind, "ImageTextToText", **copy.deepcopy(settings))).save_pretrained("source")
    transformers.CLIPImageProcessor(size=16, crop_size=16).save_pretrained("source")
    programs = fx2onnx.export_pretrained("source", "out")
    image, ids = noise(1, 3, 16, 16), torch.tensor([[48] * 5 + [5, 9]])
    call = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(7)[None]}
    call |= run_file("out/embed_tokens.onnx", input_ids=ids)
    call["inputs_embeds"][:, :5] = run_file("out/vision_encoder.onnx", pixel_values=image)["image_features"]
    whole = {"pixel_values": image, "input_ids": ids}
    if "encoder_model.onnx" in programs:
        states = run_file("out/encoder_model.onnx", **call)["last_hidden_state"]
        call = {"encoder_hidden_states": states, "encoder_attention_mask": call["attention_mask"]}
        whole["decoder_input_ids"] = torch.tensor([[2, 7, 4]])
        call |= run_file("out/embed_tokens.onnx", input_ids=whole["decoder_input_ids"])
    call |= empty_past(programs["decoder_model_merged.onnx"], 1)
    close(run_file("out/decoder_model_merged.onnx", **call)["logits"], model(**whole).logits)


@pytest.mark.exhaustive
def test_each_of_four_graphs_is_quantized():
    tiny("florence2", "ImageTextToText").save_pretrained("source")
    transformers.CLIPImageProcessor(size=16, crop_size=16).save_pretrained("source")
    samples = [picture((20, 30)), picture((40, 18)), {"input_ids": torch.tensor([[5, 9, 7]])}]
    programs = fx2onnx.export_pretrained("source", "out", quantize="int8", calibration=samples, verify=False)
    assert "held-out" in str(programs["encoder_model.onnx"].quantization)
    assert programs["decoder_model_merged.onnx"].quantization.error < 0.1
