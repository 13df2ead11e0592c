"""From a transformers repository to the plan of its folder: choose the task, load, list the components."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import transformers

from fx2onnx.core.errors import InputError
from fx2onnx.integrations.huggingface.adapters import Adapter
from fx2onnx.integrations.huggingface.components import FolderPlan
from fx2onnx.integrations.huggingface.extras import import_extra
from fx2onnx.integrations.huggingface.repository import (
    ADAPTER_SETTINGS,
    PIPELINE_INDEX,
    SENTENCE_MODULES,
    Repository,
    bad_model,
)
from fx2onnx.integrations.transformers.auxiliary_files import write_auxiliary_files
from fx2onnx.integrations.transformers.loading.pretrained import (
    PROCESSOR_FILES,
    Pretrained,
    load_configuration,
    load_pretrained,
)
from fx2onnx.integrations.transformers.request import PretrainedRequest
from fx2onnx.integrations.transformers.sample_files import WithFilesRead
from fx2onnx.integrations.transformers.task_choice import choose_task
from fx2onnx.integrations.transformers.tasks import FEATURES, SENTENCES, Task

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def plan_model(repository: Repository, request: PretrainedRequest, may_stream: bool) -> FolderPlan:
    """The folder for the task that is asked for, or else the one that the model is for."""
    model = _UnloadedModel(repository, request)
    task = model.task()
    if request.last_token_logits and task.verify_generation is None:
        raise InputError(f"Last-token logits are for models that generate, not for {task.name}.")
    pretrained = task.prepare(model.load(task.loader(model.config), may_stream and task.can_stream))
    verify = task.verify_generation
    return FolderPlan(
        task.name,
        pretrained.dtype,
        task.components(pretrained),
        partial(write_auxiliary_files, pretrained),
        None if verify is None else lambda programs: verify(pretrained, *programs.values()),
        is_for_javascript=True,
        calibration_calls=lambda component, settings, samples: task.calibration_calls(
            pretrained, component, settings, None if samples is None else WithFilesRead(pretrained, samples)
        ),
    )


def load_whole(request: PretrainedRequest, may_stream: bool) -> Pretrained:
    """The model as it is, for a call that the user describes. Its class need not be that of a task."""
    if (repository := request.open()).has(PIPELINE_INDEX):
        raise InputError(f"{repository.name} is a pipeline of several models. Choose one with --part alone.")
    model = _UnloadedModel(repository, request)
    try:
        loader = model.task().loader(model.config)
    except InputError:
        loader = getattr(transformers, (model.config.architectures or [""])[0], None)
        if request.task is not None or not hasattr(loader, "from_pretrained"):
            raise
    return model.load(loader, may_stream)


class _UnloadedModel:
    """A model whose configuration is read, with the adapter that is to be merged into it, if any."""

    def __init__(self, repository: Repository, request: PretrainedRequest) -> None:
        self._request, self._own, self._adapter = request, repository, None
        if repository.has(ADAPTER_SETTINGS):
            import_extra("peft")
            # Beside a whole model, transformers applies the adapter by itself.
            if not any(map(repository.has, _WEIGHTS)):
                self._adapter = Adapter(repository)
        self._base = self._adapter.base if self._adapter else repository
        self.config = load_configuration(repository if repository.has("config.json") else self._base)
        if self._adapter:
            self._adapter.configure(self.config)

    def task(self) -> Task:
        """The task that is asked for, or that the adapter was trained for, or that of the architecture."""
        name, has_pooling = self._request.task, self._has(SENTENCE_MODULES)
        choose = partial(
            choose_task,
            config=self.config,
            has_pooling=has_pooling,
            has_processor=self._has(*PROCESSOR_FILES),
        )
        if name is not None:
            return choose(name)
        if self._adapter and (trained_for := self._adapter.task):
            # peft has no word for sentences, nor for generating from images or speech.
            with suppress(InputError):
                own = choose(None)
                generates = own.verify_generation is not None and trained_for.endswith("generation")
                if generates or (own is SENTENCES and trained_for == FEATURES.name):
                    return own
            return choose(trained_for)
        task = choose(None)
        if not has_pooling and self._may_pool(task):
            what = f"The Hub cannot be reached to ask if {self._own.name} pools its tokens into sentences"
            remedy = f"Go online. Or, for the model without any pooling, give {task.name} as the task."
            raise bad_model(what, remedy)
        return task

    def load(self, loader: Any, may_stream: bool) -> Pretrained:
        """The model with its weights, by this class's `from_pretrained`."""
        request, may_stream = self._request, may_stream and not self._own.has(ADAPTER_SETTINGS)
        pretrained = load_pretrained(
            self._base, loader, self.config, request.torch_dtype, may_stream, self._adapter
        )
        return replace(pretrained, last_token_logits=request.last_token_logits)

    def _has(self, *names: str) -> bool:
        return any(repository.has(name) for repository in (self._own, self._base) for name in names)

    def _may_pool(self, task: Task) -> bool:
        """Whether a modules.json that an offline cache knows nothing of might have changed the task."""
        if task.name in ("text-generation", "image-text-to-text", "text2text-generation"):
            # Only loading a model to generate with it looks this file up.
            is_a_candidate = self._base.may_have("generation_config.json")
        else:
            reads_text = hasattr(self.config.get_text_config(), "vocab_size")
            is_a_candidate = task.name in (FEATURES.name, "fill-mask") and reads_text
        return is_a_candidate and any(r.may_have(SENTENCE_MODULES) for r in {self._own, self._base})
