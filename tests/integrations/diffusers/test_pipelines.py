"""From a saved diffusers pipeline to a folder with a graph for each of its models."""

import json

import pytest
import torch
from torch import randn

import fx2onnx
from fx2onnx.integrations.diffusers.denoisers import denoiser
from tests.integrations.diffusers.pipelines import stable_diffusion, stable_diffusion_3
from tests.integrations.transformers.tiny import run_file

pytestmark = pytest.mark.usefixtures("in_a_folder")

TEXT_AND_TIME = {"addition_time_embed_dim": 2, "projection_class_embeddings_input_dim": 17}  # as in SDXL


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_unet_pipeline(tmp_path):
    (pipeline := stable_diffusion()).save_pretrained("source")
    programs = fx2onnx.export_pretrained("source", "out", verify=False)
    assert not any(node.op_type == "If" for program in programs.values() for node in program.model.graph)
    for name in (
        "scheduler/scheduler_config.json",
        "tokenizer/tokenizer_config.json",
        "vae_decoder/config.json",
    ):
        assert (tmp_path / "out" / name).exists()

    ids, time = torch.randint(2, 50, (3, 5)), torch.tensor(321.5)
    text = pipeline.text_encoder(ids, output_hidden_states=True)
    encoded = run_file("out/text_encoder/model.onnx", input_ids=ids)
    close([encoded["last_hidden_state"], encoded["hidden_states.1"]], [text[0], text.hidden_states[1]])
    for latents in (randn(3, 4, 6, 10), randn(3, 4, 7, 5)):
        call = {"sample": latents, "timestep": time, "encoder_hidden_states": text[0]}
        close(run_file("out/unet/model.onnx", **call)["out_sample"], pipeline.unet(**call).sample)
    images = pipeline.vae.decode(latents).sample
    close(run_file("out/vae_decoder/model.onnx", latent_sample=latents)["sample"], images)
    parameters = run_file("out/vae_encoder/model.onnx", sample=images)["latent_parameters"]
    close(parameters, pipeline.vae.encode(images).latent_dist.parameters)


@torch.no_grad()
def test_a_unet_takes_odd_sizes_without_a_branch():
    model = stable_diffusion(addition_embed_type="text_time", **TEXT_AND_TIME).unet
    function, (arguments, shapes) = denoiser(model, {})
    program = fx2onnx.export(function, kwargs=arguments, dynamic_shapes=shapes, verify=False)
    assert not any(node.op_type == "If" for node in program.model.graph)
    call = {
        "sample": randn(3, 4, 7, 6),
        "timestep": torch.tensor(3.0),
        "encoder_hidden_states": randn(3, 2, 8),
    }
    added = {"text_embeds": randn(3, 5), "time_ids": randn(3, 6)}
    close(program(**call, **added)[0], model(**call, added_cond_kwargs=added).sample)


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_transformer_takes_any_size():
    model = stable_diffusion_3().transformer
    function, (arguments, shapes) = denoiser(model, {})
    program = fx2onnx.export(function, kwargs=arguments, dynamic_shapes=shapes, verify=False)
    call = {"hidden_states": randn(3, 4, 6, 10), "timestep": torch.rand(3) * 1000}
    call |= {"pooled_projections": randn(3, 16), "encoder_hidden_states": randn(3, 5, 16)}
    close(program(**call)[0], model(**call).sample)


@pytest.mark.parametrize(
    ("part", "kind", "message"),
    [
        ("controlnet", ["diffusers", "ControlNetModel"], "No graph is known"),
        ("unet", ["own", "Net"], "not known here"),
    ],
)
def test_a_part_that_is_not_understood_is_refused(part, kind, message, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/model_index.json").write_text(json.dumps({part: kind}))
    with pytest.raises(fx2onnx.InputError, match=message):
        fx2onnx.export_pretrained("source", "out")
    assert not (tmp_path / "out").exists()
