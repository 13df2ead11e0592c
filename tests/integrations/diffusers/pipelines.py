"""Small diffusers pipelines with random weights."""

import diffusers
import torch
import transformers

_WIDTH = 8


def _clip(kind):
    sizes = {
        "hidden_size": _WIDTH,
        "intermediate_size": 8,
        "projection_dim": _WIDTH,
        "num_attention_heads": 2,
    }
    tokens = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return kind(transformers.CLIPTextConfig(**sizes, **tokens, num_hidden_layers=1)).eval()


def _tokenizer():
    words = ["<|startoftext|>", "<|endoftext|>", *(f"{letter}</w>" for letter in "abc")]
    return transformers.CLIPTokenizer({word: n for n, word in enumerate(words)}, [], model_max_length=6)


def _vae():
    return diffusers.AutoencoderKL(
        block_out_channels=[4], norm_num_groups=2, mid_block_add_attention=False
    ).eval()


def stable_diffusion(**settings):
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(4, 8),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=_WIDTH,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        mid_block_type=None,
        **settings,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = _vae(), _clip(transformers.CLIPTextModel), _tokenizer(), unet.eval(), scheduler
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


def stable_diffusion_3():
    torch.manual_seed(0)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=4,
        num_attention_heads=2,
        caption_projection_dim=8,
        joint_attention_dim=2 * _WIDTH,
        pooled_projection_dim=2 * _WIDTH,
        pos_embed_max_size=12,
    )
    (vae := _vae()).register_to_config(shift_factor=0.1)
    texts = [
        part for _ in range(2) for part in (_clip(transformers.CLIPTextModelWithProjection), _tokenizer())
    ]
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.StableDiffusion3Pipeline(transformer.eval(), scheduler, vae, *texts, None, None)
