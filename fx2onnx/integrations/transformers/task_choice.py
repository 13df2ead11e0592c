"""Which task is meant: the one that is named, or that a model's configuration asks for."""

from transformers import PreTrainedConfig

from fx2onnx.core.errors import InputError, Problem
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE
from fx2onnx.integrations.transformers.tasks import FEATURES, SENTENCES, TASKS, VISION_LANGUAGE, Task


def tasks_named(name: str) -> list[Task]:
    """The tasks that go by a name, which may also be that of a transformers pipeline or of optimum."""
    plain = name.removesuffix("-with-past")
    if tasks := [task for task in TASKS if plain in (task.name, *task.aliases)]:
        return tasks
    raise InputError(
        f"The task {name!r} is not supported. {OWN_EXAMPLE} Or use one of {', '.join(t.name for t in TASKS)}."
    )


def choose_task(name: str | None, config: PreTrainedConfig, has_pooling: bool, has_processor: bool) -> Task:
    """The named task, or else the one that the model's architecture is for. Raises if it cannot be done."""
    possible = [task for task in TASKS if task.class_names(config) and (has_pooling or task is not SENTENCES)]
    architecture = (config.architectures or [""])[0]
    if name is not None:
        wanted, what = tasks_named(name), f"A {config.model_type} model cannot do the task {name}"
        if SENTENCES in wanted and not has_pooling:
            what = "The model has no modules.json that says how to pool its tokens into a sentence"
    else:
        wanted = [task for task in possible if architecture in task.class_names(config)]
        if architecture.endswith("EncoderModel"):
            wanted.append(FEATURES)
        if has_processor and VISION_LANGUAGE in wanted:  # the same class may serve for text alone
            wanted = [VISION_LANGUAGE]
        # An embedding model often keeps the name of the language model that it was trained from.
        if has_pooling and not any(task.name.endswith("classification") for task in wanted):
            wanted = [SENTENCES]
        what = f"No supported task is known for {architecture or 'a model that names no architecture'}"
    if chosen := next((task for task in wanted if task in possible), None):
        return chosen
    names = ", ".join(task.name for task in possible)
    remedy = f"Give one of these as the task: {names}. Otherwise: {OWN_EXAMPLE}" if possible else OWN_EXAMPLE
    raise InputError.of(Problem(what, None, remedy))
