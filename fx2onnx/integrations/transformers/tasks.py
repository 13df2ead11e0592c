"""What a folder's graphs can compute, and which of it a model's configuration asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from transformers import PreTrainedConfig

from fx2onnx.core.errors import InputError, Problem
from fx2onnx.integrations.huggingface.components import Component, TokenAgreement
from fx2onnx.integrations.transformers import graphs
from fx2onnx.integrations.transformers.generation import verify_decoder, verify_encoder_decoder
from fx2onnx.integrations.transformers.graphs import predicting
from fx2onnx.integrations.transformers.loading import Pretrained

_LOGITS = predicting("logits")


@dataclass(frozen=True)
class Task:
    """What a folder computes: the auto class that loads the model, and the graphs to make of it."""

    name: str
    auto_class: str
    components: Callable[[Pretrained], list[Component]] = _LOGITS
    # For a task that generates. Takes the model, then the program of each component.
    verify_generation: Callable[..., TokenAgreement] | None = None
    aliases: tuple[str, ...] = ()

    def class_names(self, config: PreTrainedConfig) -> list[str]:
        """The classes that do this task for the configuration, be they in transformers or with the model."""
        if remote := getattr(config, "auto_map", {}).get(self.auto_class):
            return [remote.rpartition(".")[2]]
        found: Any = getattr(transformers, self.auto_class)._model_mapping.get(type(config), ())
        return [kind.__name__ for kind in (found if isinstance(found, (tuple, list)) else [found])]

    def loader(self, config: PreTrainedConfig) -> Any:
        """The class whose `from_pretrained` loads the model."""
        is_encoder_only = (config.architectures or [""])[0].endswith("EncoderModel")
        has_own_class = is_encoder_only and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        if has_own_class and self.auto_class == "AutoModel":
            return transformers.AutoModelForTextEncoding
        return getattr(transformers, self.auto_class)


_ENCODER_DECODER = graphs.encoder_and_decoder, verify_encoder_decoder
_RECOGNITION = "automatic-speech-recognition"
FEATURES = Task(
    "feature-extraction",
    "AutoModel",
    graphs.features,
    aliases=("image-feature-extraction",),
)
SENTENCES = Task(
    "sentence-embeddings", "AutoModel", graphs.sentence_embeddings, aliases=("sentence-similarity",)
)
# A class that does several tasks is taken to be meant for the first.
TASKS = (
    Task("speech-to-text", "AutoModelForSpeechSeq2Seq", *_ENCODER_DECODER, aliases=(_RECOGNITION,)),
    Task(
        "text2text-generation",
        "AutoModelForSeq2SeqLM",
        *_ENCODER_DECODER,
        aliases=("text-to-text", "translation", "summarization"),
    ),
    Task("text-generation", "AutoModelForCausalLM", graphs.decoder, verify_decoder),
    Task("ctc", "AutoModelForCTC", aliases=(_RECOGNITION,)),
    Task("text-classification", "AutoModelForSequenceClassification", aliases=("zero-shot-classification",)),
    Task("token-classification", "AutoModelForTokenClassification"),
    Task("question-answering", "AutoModelForQuestionAnswering", predicting("start_logits", "end_logits")),
    Task("fill-mask", "AutoModelForMaskedLM"),
    Task("audio-classification", "AutoModelForAudioClassification"),
    Task("image-classification", "AutoModelForImageClassification"),
    Task("object-detection", "AutoModelForObjectDetection", predicting("logits", "pred_boxes")),
    FEATURES,
    SENTENCES,
)


def tasks_named(name: str) -> list[Task]:
    """The tasks that go by a name, which may also be that of a transformers pipeline or of optimum."""
    plain = name.removesuffix("-with-past")
    if tasks := [task for task in TASKS if plain in (task.name, *task.aliases)]:
        return tasks
    raise InputError(f"The task {name!r} is not supported. Use one of {', '.join(t.name for t in TASKS)}.")


def choose_task(name: str | None, config: PreTrainedConfig, has_pooling: bool) -> Task:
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
        # An embedding model often keeps the name of the language model that it was trained from.
        if has_pooling and not any(task.name.endswith("classification") for task in wanted):
            wanted = [SENTENCES]
        what = f"No supported task is known for {architecture or 'a model that names no architecture'}"
    if chosen := next((task for task in wanted if task in possible), None):
        return chosen
    remedy = (
        f"Give one of these as the task: {', '.join(task.name for task in possible)}."
        if possible
        else "Pass the model and example inputs to fx2onnx.export."
    )
    raise InputError.of(Problem(what, None, remedy))
