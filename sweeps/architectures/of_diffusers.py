"""diffusers: denoisers and autoencoders."""

from typing import Any

import diffusers
import torch
from torch import Tensor, nn, rand, randn

from sweeps.architectures.subject import ANY, BATCH, BATCH_AND_AREA, BATCH_AND_LENGTH, Calling, Subject

_NARROW = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
_CODER = {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    **_NARROW,
}
_CROSS = {"cross_attention_dim": 16, "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), **_NARROW}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
_SIZES = ((2, 16, 24, 7), (3, 8, 12, 5))  # batch, height, width, tokens of the prompt


def _first_result(model: nn.Module, *inputs: Tensor) -> Any:
    return model(*inputs, return_dict=False)[0]


def autoencoder(model: nn.Module) -> Subject:
    calls = [(randn(n, 3, 2 * height, 2 * width),) for n, height, width, _ in _SIZES]
    return Subject(Calling(model, _first_result), calls, (BATCH_AND_AREA,))


def unet() -> Subject:
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    calls = [(randn(n, 3, height, width), rand(n) * 900) for n, height, width, _ in _SIZES]
    return Subject(
        Calling(diffusers.UNet2DModel(**blocks, **_NARROW), _first_result), calls, (BATCH_AND_AREA, BATCH)
    )


def prompted_unet() -> Subject:
    """The odd size takes the branch that tells each upsampler its output size."""
    model = diffusers.UNet2DConditionModel(up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), **_CROSS)
    calls = [(randn(n, 4, h, w), rand(n) * 900, randn(n, k, 16)) for n, h, w, k in (*_SIZES, (1, 9, 11, 3))]
    return Subject(Calling(model, _first_result), calls, (BATCH_AND_AREA, BATCH, BATCH_AND_LENGTH))


def controlnet() -> Subject:
    model = diffusers.ControlNetModel(conditioning_embedding_out_channels=(8, 16), **_CROSS)
    calls = [
        (randn(n, 4, h, w), rand(n) * 900, randn(n, k, 16), rand(n, 3, 2 * h, 2 * w)) for n, h, w, k in _SIZES
    ]
    return Subject(
        Calling(model, _first_result), calls, (BATCH_AND_AREA, BATCH, BATCH_AND_LENGTH, BATCH_AND_AREA)
    )


def dit() -> Subject:
    model = diffusers.DiTTransformer2DModel(sample_size=8, **_HEADS)
    calls = [(randn(n, 4, 8, 8), rand(n) * 900, torch.randint(10, (n,))) for n in (2, 3)]
    return Subject(Calling(model, _first_result), calls, (BATCH,) * 3)


def sd3() -> Subject:
    widths = {"joint_attention_dim": 12, "caption_projection_dim": 16, "pooled_projection_dim": 6}
    model = diffusers.SD3Transformer2DModel(16, in_channels=4, out_channels=4, **widths, **_HEADS)
    calls = [(randn(n, 4, h, w), randn(n, k, 12), randn(n, 6), rand(n) * 900) for n, h, w, k in _SIZES]
    return Subject(Calling(model, _first_result), calls, (BATCH_AND_AREA, BATCH_AND_LENGTH, BATCH, BATCH))


def flux() -> Subject:
    widths = {"joint_attention_dim": 12, "pooled_projection_dim": 6, "axes_dims_rope": (2, 2, 4)}
    model = diffusers.FluxTransformer2DModel(in_channels=4, num_single_layers=1, **widths, **_HEADS)
    calls = [
        (randn(n, patches, 4), randn(n, k, 12), randn(n, 6), rand(n), rand(patches, 3) * 9, rand(k, 3))
        for n, patches, _, k in _SIZES
    ]
    axes = (BATCH_AND_LENGTH, BATCH_AND_LENGTH, BATCH, BATCH, {0: ANY}, {0: ANY})
    return Subject(Calling(model, _first_result), calls, axes)


SUBJECTS = {
    "autoencoder_kl": lambda: autoencoder(diffusers.AutoencoderKL(**_CODER)),
    "autoencoder_tiny": lambda: autoencoder(diffusers.AutoencoderTiny()),
    "vq_model": lambda: autoencoder(diffusers.VQModel(**_CODER)),
    "unet": unet,
    "prompted_unet": prompted_unet,
    "controlnet": controlnet,
    "dit": dit,
    "sd3": sd3,
    "flux": flux,
}
