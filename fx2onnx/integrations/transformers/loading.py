"""A pretrained model with its tokenizer or processor: in memory, or on the meta device to be streamed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.core.errors import InputError, Problem, WarningKind
from fx2onnx.core.warning import warn
from fx2onnx.integrations.huggingface.repository import Repository
from fx2onnx.integrations.transformers.buffers import computed_buffers
from fx2onnx.integrations.transformers.request import PretrainedRequest
from fx2onnx.integrations.transformers.tasks import Task, choose_task
from fx2onnx.serialization.checkpoint import read_checkpoint, streamed_weights


@dataclass(frozen=True)
class Pretrained:
    """A loaded model, with its task and whatever prepares its inputs."""

    repository: Repository
    task: Task
    model: PreTrainedModel
    dtype: torch.dtype
    tokenizer: Any  # None if the model has none
    processor: Any  # of images or audio, likewise
    untrained: frozenset[str]  # the weights that the checkpoint lacks
    checkpoint: Path | None  # set if the model is on the meta device


def load_pretrained(request: PretrainedRequest, *, may_stream: bool = False) -> Pretrained:
    """Loads the model. With `may_stream`, it stays on the meta device if its checkpoint allows."""
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # for weights that the checkpoint lacks
        repository = Repository(request.model, request.revision, request.trust_remote_code)
        with repository.loading("the configuration"):
            config = repository.load(transformers.AutoConfig)
        task = choose_task(request.task, config, repository.has("modules.json"))
        if request.last_token_logits and task.graphs == "single":
            raise InputError(f"Last-token logits are for models that generate, not for {task.name}.")
        auto_class = _auto_class(task, config)

        untrained: frozenset[str] = frozenset()
        model = _on_meta_device(repository, auto_class, config, request) if may_stream else None
        checkpoint = None if model is None else repository.folder
        if model is None:
            with repository.loading("the weights"):
                model, found = repository.load(
                    auto_class, dtype=request.torch_dtype, output_loading_info=True
                )
            untrained = frozenset(found["missing_keys"])
        tokenizer, processor = _tokenizer(repository), _processor(repository, model)
    return Pretrained(
        repository, task, model.eval(), request.torch_dtype, tokenizer, processor, untrained, checkpoint
    )


def _auto_class(task: Task, config: PreTrainedConfig) -> Any:
    is_encoder_only = (config.architectures or [""])[0].endswith("EncoderModel")
    has_own_class = is_encoder_only and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    if has_own_class and task.auto_class == "AutoModel":
        return transformers.AutoModelForTextEncoding
    return getattr(transformers, task.auto_class)


def _on_meta_device(
    repository: Repository, auto_class: Any, config: PreTrainedConfig, request: PretrainedRequest
) -> PreTrainedModel | None:
    """The model without weights, or None if its raw checkpoint is not what `from_pretrained` loads."""
    if hasattr(config, "quantization_config"):
        return None
    with repository.loading("the model"), torch.device("meta"):
        model = auto_class.from_config(
            config, dtype=request.torch_dtype, trust_remote_code=request.trust_remote_code
        )
    is_converted = any(getattr(rule, "operations", None) for rule in get_model_conversion_mapping(model))
    is_mixed = model._keep_in_fp32_modules or model._keep_in_fp32_modules_strict
    if is_converted or (is_mixed and request.torch_dtype != torch.float32):
        return None
    state = ModuleState(model)
    folder = repository.fetch(["model*.safetensors", "model.safetensors.index.json"])
    with suppress(InputError):
        given = streamed_weights(state.tensors, read_checkpoint(folder)) | computed_buffers(state.modules)
        if given.keys() >= state.tensors.keys():
            return model
    return None


def _tokenizer(repository: Repository) -> Any:
    if not any(map(repository.has, ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json"))):
        return None
    return _optional(repository, transformers.AutoTokenizer)


def _processor(repository: Repository, model: PreTrainedModel) -> Any:
    if model.main_input_name == "input_ids":
        return None
    if not any(map(repository.has, ("preprocessor_config.json", "processor_config.json"))):
        return None
    takes_images = model.main_input_name == "pixel_values"
    return _optional(
        repository, transformers.AutoImageProcessor if takes_images else transformers.AutoFeatureExtractor
    )


def _optional(repository: Repository, auto_class: Any) -> Any:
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
