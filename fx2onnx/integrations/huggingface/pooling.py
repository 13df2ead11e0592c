"""What sentence-transformers does after the transformer, rebuilt from a model's modules.json."""

import glob
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fx2onnx.core.errors import Problem, WarningKind
from fx2onnx.core.warning import warn
from fx2onnx.integrations.huggingface.repository import SENTENCE_MODULES, Repository, bad_model

_REMEDY = "Give feature-extraction as the task, and pool the tokens yourself."


def _sum(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1)


def _total(weights: Tensor) -> Tensor:
    return weights.sum(1).clamp(min=1e-9)


def _ranks(mask: Tensor) -> Tensor:
    return mask * torch.arange(1, mask.shape[1] + 1, dtype=mask.dtype)[:, None]


def _at_largest(tokens: Tensor, scores: Tensor) -> Tensor:
    return tokens.gather(1, scores.argmax(1, keepdim=True).expand(-1, -1, tokens.shape[2])).squeeze(1)


# Pooling functions of (tokens, mask), by the mode's name and its older flag's. Results join in this order.
_MODES: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
    ("cls", "cls_token"): _at_largest,
    ("max", "max_tokens"): lambda x, mask: x.masked_fill(mask == 0, -torch.inf).amax(1),
    ("mean", "mean_tokens"): lambda x, mask: _sum(x, mask) / _total(mask),
    ("mean_sqrt_len_tokens",) * 2: lambda x, mask: _sum(x, mask) / _total(mask).sqrt(),
    ("weightedmean", "weightedmean_tokens"): lambda x, mask: _sum(x, _ranks(mask)) / _total(_ranks(mask)),
    ("lasttoken",) * 2: lambda x, mask: _at_largest(x * mask, _ranks(mask)),
}


class SentenceHead(nn.Module):
    """Pools token embeddings in one or more modes, joins the results, and applies further layers."""

    def __init__(self, modes: list[Callable[[Tensor, Tensor], Tensor]], layers: list[nn.Module]) -> None:
        super().__init__()
        self.modes, self.after_pooling = modes, nn.Sequential(*layers)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """The sentence embeddings, from tokens of [batch, length, width] and their mask."""
        # In float32, since a sum over many tokens overflows float16.
        pooled = [mode(tokens.float(), mask.unsqueeze(2).float()) for mode in self.modes]
        return self.after_pooling(torch.cat(pooled, 1).to(tokens.dtype))


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=1)


def sentence_head(repository: Repository) -> SentenceHead:
    """The head that the repository's modules.json describes, with its weights."""
    steps = _fetch_modules(repository)
    with repository.loading(SENTENCE_MODULES):
        if [kind for kind, _ in steps[:2]] != ["Transformer", "Pooling"]:
            raise bad_model(
                f"{repository.name} does not start with a Transformer and a Pooling module", _REMEDY
            )
        modes = _modes(repository.read_json(f"{steps[1][1]}/config.json"))
        return SentenceHead(modes, [_layer(repository, kind, path) for kind, path in steps[2:]])


def copy_sentence_modules(repository: Repository, folder: Path) -> None:
    """Copies the modules' folders. Without them, sentence-transformers silently pools in its default way."""
    repository.copy(
        [f"{glob.escape(path)}/*" for _, path in _fetch_modules(repository)[1:] if Path(path).name], folder
    )


def _fetch_modules(repository: Repository) -> list[tuple[str, str]]:
    """The kind and the folder of each module, once those after the transformer are downloaded."""
    with repository.loading(SENTENCE_MODULES):
        steps = [(m["type"].rpartition(".")[2], m["path"]) for m in repository.read_json(SENTENCE_MODULES)]
        for _, path in steps:
            if ".." in PurePosixPath(path).parts or PurePosixPath(path).is_absolute():
                raise bad_model(f"modules.json names {path}, which is outside {repository.name}", _REMEDY)
    repository.fetch([f"{path}/*" for _, path in steps[1:] if path])
    return steps


def _modes(settings: dict[str, Any]) -> list[Callable[[Tensor, Tensor], Tensor]]:
    if not settings.get("include_prompt", True):
        what = "The model leaves a prompt's tokens out of its pooling, and the graph pools all tokens"
        remedy = "With a prompt, pool last_hidden_state yourself."
        warn(Problem(what, None, remedy, WarningKind.OMITTED))
    by_name = {name: mode for (name, _), mode in _MODES.items()}
    names = settings.get("pooling_mode") or [
        name for name, flag in _MODES if settings.get(f"pooling_mode_{flag}", name == "mean")
    ]
    names = [names] if isinstance(names, str) else names
    if not names or not by_name.keys() >= set(names):
        raise bad_model(f"The pooling modes {names} are not supported", _REMEDY)
    return [by_name[name] for name in names]


def _layer(repository: Repository, kind: str, path: str) -> nn.Module:
    if kind == "Normalize":
        return _Normalize()
    if kind not in ("Dense", "LayerNorm"):
        raise bad_model(f"The {kind} module of {repository.name} is not supported", _REMEDY)
    settings, layer = repository.read_json(f"{path}/config.json"), nn.Sequential()
    if kind == "LayerNorm":
        layer.norm = nn.LayerNorm(settings["dimension"])
    else:
        layer.linear = nn.Linear(
            settings["in_features"], settings["out_features"], settings.get("bias", True)
        )
        # Looked up in torch.nn, and never imported: the file is not trusted to name code.
        activation = settings.get("activation_function", "torch.nn.Tanh")
        if not activation.startswith("torch.nn.") or settings.get("use_residual"):
            raise bad_model(f"The Dense module in {path} of {repository.name} is not supported", _REMEDY)
        layer.activation = getattr(nn, activation.rpartition(".")[2])()
    if repository.has(f"{path}/model.safetensors"):
        layer.load_state_dict(safetensors.torch.load_file(repository.folder / path / "model.safetensors"))
    else:
        layer.load_state_dict(
            torch.load(repository.folder / path / "pytorch_model.bin", "cpu", weights_only=True)
        )
    return layer
