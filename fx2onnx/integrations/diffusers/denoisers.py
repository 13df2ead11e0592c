"""One step of a UNet or a diffusion transformer, with an example from its signature and configuration."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fx2onnx.core.signature import Dimension
from fx2onnx.integrations.huggingface.components import Example
from fx2onnx.integrations.huggingface.repository import bad_model
from fx2onnx.integrations.transformers.examples.inputs import BATCH, TOKENS, noise, takes

ON_ITS_OWN = "Pass that model and example inputs to fx2onnx.export."

_TEXT_LENGTH, _PATCHES = 7, 12
_SIDE = 16  # of a latent, where the model takes any
# Parameters that a plain pipeline leaves out. A model with others that have no example is refused.
_UNUSED = ("controlnet", "_kwargs", "residual", "return_dict", "skip_layers", "attention_mask")
_UNCONDITIONED = ("class_labels", "timestep_cond", "guidance")  # unless the configuration asks for them
_IN_ADDED_CONDITIONS = ("text_embeds", "time_ids", "resolution", "aspect_ratio")
_PLAIN_BLOCKS = {"DownBlock2D", "CrossAttnDownBlock2D", "UpBlock2D", "CrossAttnUpBlock2D"}

_Inputs = Iterator[tuple[str, Tensor, dict[int, Any]]]  # names, examples and dynamic axes


def denoiser(model: Any, pipeline_settings: Mapping[str, Any]) -> tuple[Callable[..., Any], Example]:
    """The model's call as a function of tensors, with its example."""
    is_unet = takes(model.forward, "sample")
    inputs = [*(_unet_inputs(model, pipeline_settings) if is_unet else _transformer_inputs(model))]
    inputs += _conditions(model)
    arguments = {name: example for name, example, _ in inputs}
    for name in inspect.signature(model.forward).parameters:
        if name not in (*arguments, *_UNCONDITIONED) and not any(word in name for word in _UNUSED):
            raise bad_model(
                f"No example can be made for {name}, an input of {type(model).__name__}", ON_ITS_OWN
            )
    blocks = {*model.config.get("down_block_types", ()), *model.config.get("up_block_types", ())}
    has_two_paths = hasattr(model, "num_upsamplers") and blocks <= _PLAIN_BLOCKS

    def denoise(model: nn.Module, /, **inputs: Any) -> dict[str, Tensor]:
        if added := {name: inputs.pop(name) for name in _IN_ADDED_CONDITIONS if name in inputs}:
            inputs["added_cond_kwargs"] = added
        with _upsampling_to_size(model) if has_two_paths else nullcontext():
            return {"out_sample" if is_unet else "out_hidden_states": model(**inputs, return_dict=False)[0]}

    return partial(denoise, model), Example(arguments, {name: axes for name, _, axes in inputs})


def takes_text_mask(model: Any) -> bool:
    """Whether the model's pipeline masks the padding of a prompt. Those of UNets do not."""
    return takes(model.forward, "encoder_attention_mask") and not takes(model.forward, "sample")


def _unet_inputs(model: Any, pipeline_settings: Mapping[str, Any]) -> _Inputs:
    config, dtype = model.config, model.dtype
    step = 2 ** len(config.get("block_out_channels", ()))
    yield "sample", noise(2, config.in_channels, step, 2 * step).to(dtype), BATCH | {2: "height", 3: "width"}
    yield "timestep", torch.tensor(500.0), {}
    if config.get("time_cond_proj_dim"):
        yield "timestep_cond", noise(2, config.time_cond_proj_dim).to(dtype), BATCH
    if config.get("addition_embed_type") == "text_time":
        # Sizes and a crop, or a size, a crop and a score. The embeddings of these follow the text's.
        count = 5 if pipeline_settings.get("requires_aesthetics_score") else 6
        width = config.projection_class_embeddings_input_dim - count * config.addition_time_embed_dim
        yield "text_embeds", noise(2, width).to(dtype), BATCH
        yield "time_ids", torch.arange(2 * count).view(2, count).to(dtype), BATCH


def _transformer_inputs(model: Any) -> _Inputs:
    config, dtype = model.config, model.dtype
    if takes(model.forward, "img_ids"):  # the pipeline packs the latents into a sequence
        axes = len(config.axes_dims_rope)
        yield "hidden_states", noise(2, _PATCHES, config.in_channels).to(dtype), BATCH | {1: "num_patches"}
        yield "img_ids", (torch.arange(_PATCHES * axes) % 5).view(-1, axes).to(dtype), {0: "num_patches"}
        yield "txt_ids", torch.zeros(_TEXT_LENGTH, axes, dtype=dtype), {0: TOKENS[1]}
    elif "sample_size" in config:
        # One that crops a table of positions takes any size. Another may take only its own.
        crops = bool(config.get("pos_embed_max_size"))
        side = min(_SIDE, config.sample_size) if crops else config.sample_size
        area = {2: Dimension("height", required=crops), 3: Dimension("width", required=crops)}
        yield "hidden_states", noise(2, config.in_channels, side, side).to(dtype), BATCH | area
    yield "timestep", torch.tensor([0.3, 0.8]), BATCH
    if config.get("pooled_projection_dim"):
        yield "pooled_projections", noise(2, config.pooled_projection_dim).to(dtype), BATCH
    if config.get("guidance_embeds"):
        yield "guidance", torch.tensor([3.5, 1.0]), BATCH
    if getattr(model, "use_additional_conditions", False):
        yield "resolution", torch.tensor([[64.0, 96.0]] * 2, dtype=dtype), BATCH
        yield "aspect_ratio", torch.full((2, 1), 2 / 3, dtype=dtype), BATCH


def _conditions(model: Any) -> _Inputs:
    config = model.config
    keys = ("encoder_hid_dim", "joint_attention_dim", "caption_channels", "cross_attention_dim")
    width = next(filter(None, map(config.get, keys)), None)
    if takes(model.forward, "encoder_hidden_states") and isinstance(width, int):
        yield "encoder_hidden_states", noise(2, _TEXT_LENGTH, width).to(model.dtype), TOKENS
        if takes_text_mask(model):
            yield (
                "encoder_attention_mask",
                (torch.arange(_TEXT_LENGTH) < torch.tensor([[7], [4]])).long(),
                TOKENS,
            )
    if takes(model.forward, "class_labels") and (
        config.get("num_class_embeds") or config.get("num_embeds_ada_norm")
    ):
        yield "class_labels", torch.tensor([0, 1]), BATCH


@contextmanager
def _upsampling_to_size(unet: Any) -> Iterator[None]:
    """Has the UNet always tell its upsamplers the size to reach, within the context.

    By itself it does so only for latents of odd sizes, and doubles otherwise. The results are the same,
    but the choice would put the whole network into an If, twice.
    """
    sizes = []

    def note(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        sizes.append(kwargs["hidden_states"].shape[2:])

    def tell(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"upsample_size": sizes.pop()}

    with ExitStack() as undo:
        undo.callback(setattr, unet, "num_upsamplers", unet.num_upsamplers)
        unet.num_upsamplers = 0
        for down, up in zip(unet.down_blocks[:-1], unet.up_blocks[:-1]):
            undo.enter_context(down.register_forward_pre_hook(note, with_kwargs=True))
            undo.enter_context(up.register_forward_pre_hook(tell, with_kwargs=True))
        yield
