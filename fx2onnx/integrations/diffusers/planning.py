"""From a diffusers repository to the plan of its folder: text encoders, denoiser and autoencoder."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor

from fx2onnx.core.errors import InputError, Problem, WarningKind
from fx2onnx.core.warning import warn
from fx2onnx.integrations.diffusers.denoisers import ON_ITS_OWN, denoiser, takes_text_mask
from fx2onnx.integrations.huggingface.components import Component, Example, FolderPlan, Programs
from fx2onnx.integrations.huggingface.repository import (
    PIPELINE_INDEX,
    Repository,
    bad_model,
    update_json,
)
from fx2onnx.integrations.transformers.examples.inputs import BATCH, TOKENS, noise, takes, token_ids
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained, quiet_transformers
from fx2onnx.integrations.transformers.request import DIFFUSION, PretrainedRequest

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
_DENOISERS = ("unet", "transformer")
# The roles of a pipeline's parts. A second of one role has a number, as in text_encoder_2.
_EXPORTED = ("text_encoder", *_DENOISERS, "vae")
_COPIED = ("scheduler", "tokenizer", "feature_extractor")
_LEFT_OUT = ("safety_checker", "image_encoder")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja")
_IMAGE_AREA = (64, 96)


def plan_pipeline(repository: Repository, request: PretrainedRequest) -> FolderPlan:
    """The folder of a pipeline: a graph for each of its models, and the settings of its other parts."""
    if request.task not in (None, DIFFUSION) or request.last_token_logits:
        raise InputError(f"{repository.name} is a diffusers pipeline, which has no other task. Leave it out.")
    with repository.loading(PIPELINE_INDEX):
        index = repository.read_json(PIPELINE_INDEX)
        parts = {name: kind for name, kind in index.items() if isinstance(kind, list) and kind[-1:] != [None]}
        parts = {name: kind for name, kind in parts.items() if not name.startswith("_")}
    _check_roles(repository, parts)
    repository.fetch([f"{name}/{pattern}" for name in parts for pattern in _SMALL_FILES])
    models = {
        name: _load(repository, name, kind, request.torch_dtype)
        for name, kind in parts.items()
        if _role(name) in _EXPORTED
    }
    has_mask = any(takes_text_mask(models[name].model) for name in models if _role(name) in _DENOISERS)
    components: list[Component] = []
    for name, pretrained in models.items():
        if _role(name) == "vae":
            components += _autoencoder(pretrained)
        elif _role(name) == "text_encoder":
            components.append(
                pretrained.component(f"{name}/model.onnx", *_text_encoder(pretrained, has_mask))
            )
        else:
            components.append(pretrained.component(f"{name}/model.onnx", *denoiser(pretrained.model, index)))
    write = partial(_write_auxiliary_files, repository, list(parts))
    return FolderPlan(DIFFUSION, request.torch_dtype, components, write)


def _role(name: str) -> str:
    role, _, number = name.rpartition("_")
    return role if number.isdigit() and role != "vae" else name


def _check_roles(repository: Repository, parts: Mapping[str, Any]) -> None:
    if unknown := [name for name in parts if _role(name) not in (*_EXPORTED, *_COPIED, *_LEFT_OUT)]:
        raise bad_model(f"No graph is known for the {unknown[0]} of {repository.name}", ON_ITS_OWN)
    if not any(_role(name) in _DENOISERS for name in parts):
        raise bad_model(
            f"{repository.name} has neither a unet nor a transformer", "Give a diffusion pipeline."
        )
    for name in parts:
        if _role(name) in _LEFT_OUT:
            what = f"The pipeline's {name} is left out of the folder"
            warn(Problem(what, None, "If you need it, run it in PyTorch.", WarningKind.OMITTED))


def _load(repository: Repository, name: str, kind: list[str], dtype: torch.dtype) -> Pretrained:
    with quiet_transformers(), repository.loading(f"the {name}"):
        # Looked up in two libraries, and never imported: the index is not trusted to name code.
        library, class_name = kind
        if library not in _LIBRARIES or not hasattr(_LIBRARIES[library], class_name):
            what = f"The {name} of {repository.name} is a {library}.{class_name}, which is not known here"
            raise bad_model(what, f"Upgrade diffusers and transformers. Otherwise: {ON_ITS_OWN}")
        if dtype == torch.float16 and repository.read_json(f"{name}/config.json").get("force_upcast"):
            dtype = torch.float32  # the autoencoder says that it overflows
        model, found = repository.load_part(
            getattr(_LIBRARIES[library], class_name),
            name,
            output_loading_info=True,
            **{"torch_dtype" if library == "diffusers" else "dtype": dtype},
        )
    return Pretrained(repository, model.eval(), dtype, untrained=frozenset(found["missing_keys"]))


def _text_encoder(pretrained: Pretrained, has_mask: bool) -> tuple[Callable[..., Any], Example]:
    model = pretrained.model
    arguments = {"input_ids": token_ids(pretrained, 2, 9)}
    if has_mask or getattr(model.config, "use_attention_mask", False):
        arguments["attention_mask"] = (torch.arange(9) < torch.tensor([[9], [7]])).long()
    # Pipelines read inner layers of CLIP and of language models, but only the last of T5.
    settings = {"output_hidden_states": not type(model).__name__.endswith("EncoderModel")}
    if takes(model.forward, "use_cache"):
        settings["use_cache"] = False

    def encode(model: Any, /, **inputs: Tensor) -> dict[str, Tensor]:
        result = model(**inputs, **settings, return_dict=True)
        layers = {f"hidden_states.{i}": states for i, states in enumerate(result.get("hidden_states") or ())}
        return {name: value for name, value in result.items() if isinstance(value, Tensor)} | layers

    return partial(encode, model), Example(arguments, dict.fromkeys(arguments, TOKENS))


def _autoencoder(pretrained: Pretrained) -> Iterator[Component]:
    model: Any = pretrained.model

    def encode(model: Any, sample: Tensor) -> dict[str, Tensor]:
        (latents,) = model.encode(sample, return_dict=False)
        # A distribution is left for the caller to sample, with a generator of their own.
        return (
            {"latent_sample": latents}
            if isinstance(latents, Tensor)
            else {"latent_parameters": latents.parameters}
        )

    def decode(model: Any, latent_sample: Tensor) -> dict[str, Tensor]:
        return {"sample": model.decode(latent_sample, return_dict=False)[0]}

    images = noise(2, model.config.get("in_channels", 3), *_IMAGE_AREA).to(pretrained.dtype)
    with torch.no_grad(), pretrained.repository.loading("an image through the vae"):
        (latents,) = model.encode(images, return_dict=False)
        latents = latents if isinstance(latents, Tensor) else latents.mode().contiguous()
    for part, function, name, example, prefix in (
        ("encoder", encode, "sample", images, ""),
        ("decoder", decode, "latent_sample", latents, "latent_"),
    ):
        axes = BATCH | {2: f"{prefix}height", 3: f"{prefix}width"}
        yield pretrained.component(
            f"vae_{part}/model.onnx", partial(function, model), Example({name: example}, {name: axes})
        )


def _write_auxiliary_files(
    repository: Repository, parts: list[str], programs: Programs, folder: Path
) -> None:
    shutil.copyfile(repository.folder / PIPELINE_INDEX, folder / PIPELINE_INDEX)
    update_json(folder / PIPELINE_INDEX, {name: [None, None] for name in parts if _role(name) in _LEFT_OUT})
    for name in (PurePosixPath(path).parent.name for path in programs):
        source = "vae" if name.startswith("vae_") else name
        shutil.copyfile(repository.folder / source / "config.json", folder / name / "config.json")
    for name in parts:
        if _role(name) in _COPIED:
            repository.copy([f"{name}/{pattern}" for pattern in _SMALL_FILES], folder)
