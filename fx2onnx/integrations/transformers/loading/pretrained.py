"""A pretrained model with its tokenizer or processor: in memory, or on the meta device to be streamed."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from fx2onnx.core.errors import Problem, WarningKind
from fx2onnx.core.warning import warn
from fx2onnx.integrations.huggingface.adapters import Adapter
from fx2onnx.integrations.huggingface.components import Component, Example
from fx2onnx.integrations.huggingface.repository import Repository, bad_model
from fx2onnx.integrations.huggingface.streaming import (
    deferred_state_dict,
    move_to_meta_device,
    reading_on_use,
)
from fx2onnx.serialization.checkpoint import ConvertedCheckpoint, read_checkpoint

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
SOUNDS = ("input_values", "input_features")  # the names of an input of audio


@dataclass(frozen=True)
class Pretrained:
    """A loaded model, with whatever prepares its inputs."""

    repository: Repository
    model: PreTrainedModel
    dtype: torch.dtype
    tokenizer: Any = None
    processor: Any = None  # of images or audio
    untrained: frozenset[str] = frozenset()  # the weights that the checkpoint lacks
    checkpoint: ConvertedCheckpoint | None = None  # set if the parameters are on the meta device
    adapter: Repository | None = None  # set if one is merged in; its files go before the base model's
    last_token_logits: bool = False  # whether a decoder is to give the logits of the last position only

    def holder_of(self, name: str) -> Repository:
        """The repository to read this file from."""
        return self.adapter if self.adapter and self.adapter.has(name) else self.repository

    def in_memory(self) -> "Pretrained":
        """The same with the weights loaded, for work that needs their values."""
        if self.checkpoint is None:
            return self
        with quiet_transformers(), self.repository.loading("the weights"):
            model = self.repository.load(type(self.model), dtype=self.dtype)
        return replace(self, model=model.eval(), checkpoint=None)

    def runnable(self) -> AbstractContextManager[None]:
        """A block in which the model runs on real tensors. A streamed one reads each weight as it is used."""
        return nullcontext() if self.checkpoint is None else reading_on_use(self.model, self.checkpoint)

    def component(self, path: str, function: Callable[..., Any], example: Example) -> Component:
        """A graph that is made of this model's weights."""
        return Component(path, function, example, self.checkpoint, self.untrained)


def load_configuration(repository: Repository) -> PreTrainedConfig:
    """The model's configuration. Refuses a model that needs code which is absent or not trusted."""
    name = repository.name
    if not repository.has("config.json"):
        remedy = "Give a transformers model, a PEFT adapter or a diffusers pipeline."
        raise bad_model(f"{name} has no config.json", remedy)
    with repository.loading("config.json"):
        settings = repository.read_json("config.json")
        kind, has_code = settings.get("model_type"), "auto_map" in settings
        is_known = kind in transformers.CONFIG_MAPPING
    if not is_known and has_code and not repository.is_trusted:
        what = f"{name} needs Python code of its own, which would run on this machine"
        raise bad_model(what, "Read that code, then pass --trust-remote-code or trust_remote_code=True.")
    if not is_known and not has_code and kind is not None:
        what = f"transformers {transformers.__version__} does not know {name}'s model type, {kind!r}"
        raise bad_model(what, "Upgrade it with `pip install -U transformers`.")
    with quiet_transformers(), repository.loading("the configuration"):
        return repository.load(transformers.AutoConfig)


def load_pretrained(
    repository: Repository,
    loader: Any,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    may_stream: bool,
    adapter: Adapter | None = None,
) -> Pretrained:
    """Loads the model. With `may_stream`, it stays on the meta device if its checkpoint allows."""
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # for weights that the checkpoint lacks
        untrained: frozenset[str] = frozenset()
        model, checkpoint = _streamed(repository, loader, config, dtype) if may_stream else (None, None)
        if model is None:
            # An adapter may bring a head of another size.
            changes = {"config": config, "ignore_mismatched_sizes": True} if adapter else {}
            with repository.loading("the weights"):
                model, found = repository.load(loader, dtype=dtype, output_loading_info=True, **changes)
            untrained = frozenset([*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])])
        sources = [adapter.repository, repository] if adapter else [repository]
        if adapter:
            model = adapter.merged_into(model)
            untrained = frozenset(name for name in untrained if not adapter.supplies(name))
        tokenizer, processor = _tokenizer(sources), _processor(sources, model)
    own = adapter.repository if adapter else None
    return Pretrained(repository, model.eval(), dtype, tokenizer, processor, untrained, checkpoint, own)


def _streamed(
    repository: Repository, auto_class: Any, config: PreTrainedConfig, dtype: torch.dtype
) -> tuple[Any, ConvertedCheckpoint | None]:
    """The model without its parameters, and how to compute them. Two Nones if it has to be loaded whole.

    transformers does the loading, so every rename, cast and merge of experts is its own.
    """
    is_stored_otherwise = hasattr(config, "quantization_config") or hasattr(config, "transformers_weights")
    if is_stored_otherwise or not hasattr(auto_class, "from_config"):
        return None, None
    with repository.loading("the model"), torch.device("meta"):
        empty = auto_class.from_config(config, dtype=dtype, trust_remote_code=repository.is_trusted)
    folder = repository.fetch(["model*.safetensors", "model.safetensors.index.json"])
    try:
        model, found = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=deferred_state_dict(read_checkpoint(folder)),
            dtype=dtype,
            use_kernels=False,
            output_loading_info=True,
        )
    except Exception:  # loading it whole either works, or fails in the library's own words
        return None, None
    checkpoint = None if found["missing_keys"] else move_to_meta_device(model)
    return (model, checkpoint) if checkpoint else (None, None)


def _tokenizer(repositories: list[Repository]) -> Any:
    files = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
    return _optional(repositories, files, transformers.AutoTokenizer)


def _processor(repositories: list[Repository], model: PreTrainedModel) -> Any:
    inputs = inspect.signature(model.forward).parameters
    sees = "pixel_values" in inputs or model.main_input_name == "flattened_patches"
    if model.main_input_name in SOUNDS or (inputs.keys() & SOUNDS and not sees):
        return _optional(repositories, PROCESSOR_FILES, transformers.AutoFeatureExtractor)
    if sees:
        return _optional(repositories, PROCESSOR_FILES, transformers.AutoImageProcessor)
    return None


def _optional(repositories: list[Repository], files: Sequence[str], auto_class: Any) -> Any:
    """Loads from the first repository that has one of the files."""
    if not (repository := next((r for r in repositories if any(map(r.has, files))), None)):
        return None
    try:
        return repository.load(auto_class)
    except Exception as error:
        what = f"{auto_class.__name__} cannot load {repository.name}: {type(error).__name__}: {error}"
        remedy = "Its files are copied as they are, and the graph's inputs follow from the configuration."
        warn(Problem(what, None, remedy, WarningKind.OMITTED))
        return None


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silences transformers' progress bars and loading reports, which would bury our warnings."""
    log = transformers.logging
    verbosity, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if had_bars:
            log.enable_progress_bar()
