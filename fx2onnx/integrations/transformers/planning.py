"""From a transformers repository to the plan of its folder: choose the task, load, list the components."""

from dataclasses import replace
from functools import partial

from transformers import PreTrainedConfig

from fx2onnx.core.errors import InputError
from fx2onnx.integrations.huggingface.components import FolderPlan
from fx2onnx.integrations.huggingface.repository import Repository
from fx2onnx.integrations.transformers.auxiliary_files import write_auxiliary_files
from fx2onnx.integrations.transformers.loading import Pretrained, load_configuration, load_pretrained
from fx2onnx.integrations.transformers.request import PretrainedRequest
from fx2onnx.integrations.transformers.tasks import Task, choose_task


def plan_model(repository: Repository, request: PretrainedRequest, may_stream: bool) -> FolderPlan:
    """The folder for the task that is asked for, or else the one that the model is for."""
    config = load_configuration(repository)
    task = _task_of(repository, config, request)
    pretrained = load_pretrained(repository, task.loader(config), config, request.torch_dtype, may_stream)
    pretrained = replace(pretrained, last_token_logits=request.last_token_logits)
    verify = task.verify_generation
    return FolderPlan(
        task.name,
        pretrained.dtype,
        task.components(pretrained),
        partial(write_auxiliary_files, pretrained),
        None if verify is None else lambda programs: verify(pretrained, *programs.values()),
        is_for_javascript=True,
    )


def load_whole(request: PretrainedRequest, may_stream: bool) -> Pretrained:
    """The model as it is, for a call that the user describes."""
    config = load_configuration(repository := request.open())
    loader = _task_of(repository, config, request).loader(config)
    return load_pretrained(repository, loader, config, request.torch_dtype, may_stream)


def _task_of(repository: Repository, config: PreTrainedConfig, request: PretrainedRequest) -> Task:
    task = choose_task(request.task, config, repository.has("modules.json"))
    if request.last_token_logits and task.verify_generation is None:
        raise InputError(f"Last-token logits are for models that generate, not for {task.name}.")
    return task
