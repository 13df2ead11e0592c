"""Tasks with inputs of several kinds, and models that are several graphs, at other sizes than exported."""

import itertools
import json

import pytest
import torch
import transformers
from typer.testing import CliRunner

import fx2onnx
from fx2onnx.cli import app
from tests.integrations.transformers.tiny import run_file, tiny, tiny_if_known

pytestmark = pytest.mark.usefixtures("in_a_folder")


def ids(*shape):
    return torch.randint(3, 45, shape, generator=torch.Generator().manual_seed(0))


def pixels(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def words(*shape):
    return {
        "input_ids": ids(*shape),
        "attention_mask": torch.ones(shape).long(),
        "token_type_ids": ids(*shape) % 2,
    }


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "head", "call", "output"),
    [
        pytest.param("bert", "MultipleChoice", words(3, 5, 4), "logits", marks=pytest.mark.exhaustive),
        pytest.param(
            "layoutlm",
            "DocumentQuestionAnswering",
            words(3, 4) | {"bbox": ids(3, 4, 4).sort().values},
            "end_logits",
            marks=pytest.mark.exhaustive,
        ),
        ("segformer", "SemanticSegmentation", {"pixel_values": pixels(3, 3, 24, 40)}, "logits"),
        pytest.param(
            "videomae",
            "VideoClassification",
            {"pixel_values": pixels(3, 4, 3, 16, 16)},
            "logits",
            marks=pytest.mark.exhaustive,
        ),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("bert", "NextSentencePrediction", words(3, 4), "logits"),
                (
                    "tapas",
                    "TableQuestionAnswering",
                    words(3, 12) | {"token_type_ids": ids(3, 12, 7) % 2},
                    "logits_aggregation",
                ),
                *(
                    (
                        "timesfm",
                        "TimeSeriesPrediction",
                        {"past_values": pixels(3, n), "freq": ids(3) % 3},
                        "full_predictions",
                    )
                    for n in (7, 23)  # shorter and longer than its context
                ),
                ("wav2vec2", "AudioFrameClassification", {"input_values": pixels(3, 900)}, "logits"),
                (
                    "vitpose",
                    "PoseEstimation",
                    {"pixel_values": pixels(3, 3, 32, 24), "dataset_index": torch.tensor([2, 0, 1])},
                    "heatmaps",
                ),
                ("sapiens2", "NormalEstimation", {"pixel_values": pixels(3, 3, 24, 40)}, "normals"),
                ("sapiens2", "PointmapEstimation", {"pixel_values": pixels(3, 3, 24, 40)}, "pointmaps"),
                (
                    "pp_ocrv6_tiny_rec",
                    "TextRecognition",
                    {"pixel_values": pixels(3, 3, 48, 96)},
                    "last_hidden_state",
                ),
            ]
        ),
        (
            "clip",
            None,
            {
                "input_ids": ids(5, 6),
                "attention_mask": ids(5, 6) * 0 + 1,
                "pixel_values": pixels(1, 3, 16, 16),
            },
            "logits_per_image",
        ),
    ],
)
@torch.no_grad()
def test_the_example_follows_from_the_signature(kind, head, call, output):
    (model := tiny_if_known(kind, head)).save_pretrained("source")
    fx2onnx.export_pretrained("source", "out", verify=False)
    close(run_file("out/model.onnx", **call)[output], model(**call)[output])


@torch.no_grad()
def test_a_backbone_gives_each_of_its_feature_maps():
    config = tiny("resnet", None, out_indices=[1, 2]).config
    (model := transformers.ResNetBackbone(config).eval()).save_pretrained("source")
    fx2onnx.export_pretrained("source", "out", verify=False)
    images = pixels(3, 3, 24, 40)
    close(tuple(run_file("out/model.onnx", pixel_values=images).values()), model(images).feature_maps)


@pytest.mark.exhaustive
def test_a_model_of_no_known_task_takes_the_users_example():
    tiny("bert", "PreTraining").save_pretrained("source")
    refused = CliRunner().invoke(app, ["export", "hf:source", "-o", "out"])
    assert "--input" in refused.stderr
    arguments = ["--input", "input_ids=int64[batch=2,5]", "-o", "m.onnx", "--no-verify"]
    assert not CliRunner().invoke(app, ["export", "hf:source", *arguments]).exit_code
    assert run_file("m.onnx", input_ids=ids(3, 5))["seq_relationship_logits"].shape == (3, 2)


@torch.no_grad()
def test_a_vision_language_model_is_three_graphs():
    (model := tiny("idefics3", "ImageTextToText")).save_pretrained("source")
    programs = fx2onnx.export_pretrained("source", "out", verify=False)
    assert not any(
        "Sequence" in node.op_type for node in programs["vision_encoder.onnx"].model.graph.all_nodes()
    )

    images = {
        "pixel_values": pixels(2, 2, 3, 16, 16),
        "pixel_attention_mask": torch.ones(2, 2, 16, 16).bool(),
    }
    images["pixel_values"][1, 1], images["pixel_attention_mask"][0, 1, :, 8:] = (
        0,
        False,
    )  # both kinds of padding
    prompt = ids(2, 11)
    prompt[0, 1:9] = prompt[1, 2:6] = model.config.image_token_id
    embeddings = run_file("out/embed_tokens.onnx", input_ids=prompt)["inputs_embeds"]
    embeddings[prompt == model.config.image_token_id] = run_file("out/vision_encoder.onnx", **images)[
        "image_features"
    ]
    logits = run_file(
        "out/decoder_model_merged.onnx",
        inputs_embeds=embeddings,
        attention_mask=torch.ones_like(prompt),
        position_ids=torch.arange(11).repeat(2, 1),
        **{f"past_key_values.0.{kind}": torch.zeros(2, 2, 0, 4) for kind in ("key", "value")},
    )["logits"]
    close(logits, model(input_ids=prompt, **images).logits)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "task"), [("llava", "image-text-to-text"), ("vision-encoder-decoder", "image-to-text")]
)
def test_generation_from_an_image_is_verified(kind, task, tmp_path):
    tiny(kind, "ImageTextToText").save_pretrained("source")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("source")
    result = CliRunner().invoke(app, ["export", "hf:source", "-o", "out", "--json"])
    assert result.exit_code == 0, result.stderr
    summary = json.loads(result.stdout)
    assert (summary["task"], summary["warnings"]) == (task, [])
    assert summary["tokens_checked"] >= 8
    assert (tmp_path / "out/preprocessor_config.json").exists()


@pytest.mark.exhaustive
def test_each_graph_of_a_vision_language_model_is_calibrated(tmp_path):
    wide = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    parts = {
        "text_config": wide | {"vocab_size": 50, "max_position_embeddings": 32},
        "vision_config": wide | {"image_size": 16, "patch_size": 8},
    }
    tiny("llava", "ImageTextToText", **parts).save_pretrained("source")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("source")
    photos = [(50 * pixels(20 + n, 24, 3).abs()).byte().numpy() for n in range(2)]
    samples = [*photos, {"input_ids": ids(1, 6)}]
    programs = fx2onnx.export_pretrained("source", "out", quantize="int8", calibration=samples, verify=False)
    for name in ("vision_encoder", "decoder_model_merged"):
        assert programs[f"{name}.onnx"].quantization.error < 0.1
        assert (tmp_path / f"out/onnx/{name}_quantized.onnx").exists()

    # With no samples, 4 bits are fitted on text of our own.
    transformers.BertTokenizer(
        {word: n for n, word in enumerate(["[UNK]", "the", "a", "of"])}
    ).save_pretrained("source")
    programs = fx2onnx.export_pretrained("source", "out", quantize="int4", verify=False)
    assert "held-out" in str(programs["decoder_model_merged.onnx"].quantization)


def test_a_decoder_that_sees_more_than_embeddings_is_refused(monkeypatch, tmp_path):
    tiny("llava", "ImageTextToText").save_pretrained("source")
    forward = transformers.LlavaModel.forward

    def peeking(self, pixel_values=None, **inputs):
        result = forward(self, pixel_values=pixel_values, **inputs)
        result.last_hidden_state += 0 if pixel_values is None else pixel_values.max()
        return result

    monkeypatch.setattr(transformers.LlavaModel, "forward", peeking)
    with pytest.raises(fx2onnx.InputError, match="more than embeddings"):
        fx2onnx.export_pretrained("source", "out", verify=False)
    assert not (tmp_path / "out").exists()


@pytest.mark.exhaustive
@torch.no_grad()
def test_an_encoder_that_shortens_its_mask_hands_it_to_the_decoder():
    (model := tiny("moonshine", "SpeechSeq2Seq")).save_pretrained("source")
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained("source")
    fx2onnx.export_pretrained("source", "out", verify=False)
    mask = (torch.arange(6000) < torch.tensor([[6000], [3000]])).long()
    sounds, ids = (
        {"input_values": torch.randn(2, 6000), "attention_mask": mask},
        torch.tensor([[1, 5], [1, 7]]),
    )
    states, short = run_file("out/encoder_model.onnx", **sounds).values()
    names = itertools.product(range(2), ("encoder", "decoder"), ("key", "value"))
    empty = {f"past_key_values.{n}.{part}.{kind}": torch.zeros(2, 2, 0, 8) for n, part, kind in names}
    call = {"input_ids": ids, "encoder_hidden_states": states, "encoder_attention_mask": short}
    logits = run_file("out/decoder_model_merged.onnx", **call, **empty)["logits"]
    torch.testing.assert_close(logits, model(**sounds, decoder_input_ids=ids).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_mask_decoder_gets_the_intermediate_embeddings_that_it_reads():
    (model := tiny("sam_hq", "MaskGeneration")).save_pretrained("source")
    fx2onnx.export_pretrained("source", "out", verify=False)
    image = {"pixel_values": pixels(1, 3, 16, 16)}
    points = {"input_points": torch.tensor([[[[3.0, 9]]]]), "input_labels": torch.tensor([[[1]]])}
    embeddings = run_file("out/vision_encoder.onnx", **image)
    assert list(embeddings) == ["image_embeddings", "intermediate_embeddings"]
    masks = run_file("out/prompt_encoder_mask_decoder.onnx", **embeddings, **points)["pred_masks"]
    torch.testing.assert_close(masks, model(**image, **points).pred_masks, atol=1e-6, rtol=1e-3)
