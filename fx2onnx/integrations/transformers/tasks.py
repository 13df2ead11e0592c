"""What a folder's graphs can compute, and which of it a model's configuration asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from transformers import PreTrainedConfig

from fx2onnx.core.errors import InputError, Problem
from fx2onnx.integrations.huggingface.components import Component, TokenAgreement
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE
from fx2onnx.integrations.transformers import calibration, graphs
from fx2onnx.integrations.transformers.examples import image_inputs
from fx2onnx.integrations.transformers.examples.inputs import choices, takes
from fx2onnx.integrations.transformers.generation import verify_decoder, verify_encoder_decoder
from fx2onnx.integrations.transformers.graphs import predicting
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained
from fx2onnx.integrations.transformers.vision_language import (
    in_parts,
    with_encoder_and_decoder,
)

_LOGITS = predicting("logits")


@dataclass(frozen=True)
class Task:
    """What a folder computes: the auto class that loads the model, and the graphs to make of it."""

    name: str
    auto_class: str
    components: Callable[[Any], list[Component]] = _LOGITS
    # For a task that generates. Takes the model, then the program of each component.
    verify_generation: Callable[..., TokenAgreement] | None = None
    aliases: tuple[str, ...] = ()
    fits: Callable[[Any], bool] = lambda model_class: True  # where an auto class mixes kinds of model
    calibration_calls: Callable[..., Any] = calibration.calibration_calls
    can_stream: bool = True  # not if making the components runs the model on real values
    # Makes the loaded model into what the task's other functions take.
    prepare: Callable[[Pretrained], Pretrained] = lambda pretrained: pretrained

    def class_names(self, config: PreTrainedConfig) -> list[str]:
        """The classes that do this task for the configuration, be they in transformers or with the model."""
        if remote := getattr(config, "auto_map", {}).get(self.auto_class):
            return [remote.rpartition(".")[2]]
        auto_class = getattr(transformers, self.auto_class, None)  # an older release may lack it
        found: Any = auto_class._model_mapping.get(type(config), ()) if auto_class else ()
        kinds = found if isinstance(found, (tuple, list)) else [found]
        return [kind.__name__ for kind in kinds if self.fits(kind)]

    def loader(self, config: PreTrainedConfig) -> Any:
        """The class whose `from_pretrained` loads the model."""
        is_encoder_only = (config.architectures or [""])[0].endswith("EncoderModel")
        has_own_class = is_encoder_only and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        if has_own_class and self.auto_class == "AutoModel":
            return transformers.AutoModelForTextEncoding
        return getattr(transformers, self.auto_class)


def _per_pixel(*outputs: str) -> Callable[[Pretrained], list[Component]]:
    return predicting(*outputs, example=image_inputs.images_of_any_size)


def _starts_from_an_image(model_class: Any) -> bool:
    """Whether the model encodes only an image, which its decoder then attends to."""
    forward = model_class.forward
    has_no_prompt = takes(forward, "encoder_outputs") or not takes(forward, "inputs_embeds")
    return model_class.main_input_name != "input_ids" and has_no_prompt


def _answers_at_once(model_class: Any) -> bool:
    return not hasattr(model_class, "generate")


_SPANS = ("start_logits", "end_logits")
_MASKS = ("logits", "pred_boxes", "pred_masks", "class_queries_logits", "masks_queries_logits")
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
VISION_LANGUAGE = Task(
    "image-text-to-text",
    "AutoModelForImageTextToText",
    lambda parts: parts.components(),
    lambda parts, *programs: parts.verify(*programs),
    fits=lambda model_class: not _starts_from_an_image(model_class),
    calibration_calls=lambda parts, *given: parts.calibration_calls(*given),
    can_stream=False,
    prepare=in_parts,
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
    Task(
        "image-to-text",
        "AutoModelForImageTextToText",
        *_ENCODER_DECODER,
        fits=_starts_from_an_image,
        prepare=with_encoder_and_decoder,
    ),
    VISION_LANGUAGE,
    Task("ctc", "AutoModelForCTC", aliases=(_RECOGNITION,)),
    Task("text-classification", "AutoModelForSequenceClassification", aliases=("zero-shot-classification",)),
    Task("token-classification", "AutoModelForTokenClassification"),
    Task("question-answering", "AutoModelForQuestionAnswering", predicting(*_SPANS)),
    Task("fill-mask", "AutoModelForMaskedLM"),
    Task("audio-classification", "AutoModelForAudioClassification"),
    Task("image-classification", "AutoModelForImageClassification"),
    Task("object-detection", "AutoModelForObjectDetection", predicting("logits", "pred_boxes")),
    Task("multiple-choice", "AutoModelForMultipleChoice", predicting("logits", example=choices)),
    Task("next-sentence-prediction", "AutoModelForNextSentencePrediction"),
    Task("audio-frame-classification", "AutoModelForAudioFrameClassification"),
    Task("audio-xvector", "AutoModelForAudioXVector", predicting("logits", "embeddings")),
    Task(
        "text-to-audio",
        "AutoModelForTextToWaveform",
        predicting(),
        aliases=("text-to-speech",),
        fits=_answers_at_once,
    ),
    Task(
        "video-classification",
        "AutoModelForVideoClassification",
        predicting("logits", example=image_inputs.videos),
    ),
    Task(
        "semantic-segmentation",
        "AutoModelForSemanticSegmentation",
        _per_pixel("logits"),
        aliases=("image-segmentation",),
    ),
    Task(
        "universal-segmentation",
        "AutoModelForUniversalSegmentation",
        predicting(*_MASKS, example=image_inputs.images_to_segment),
        aliases=("image-segmentation",),
    ),
    Task(
        "instance-segmentation",
        "AutoModelForInstanceSegmentation",
        _per_pixel(*_MASKS),
        aliases=("image-segmentation",),
    ),
    Task(
        "mask-generation",
        "AutoModelForMaskGeneration",
        graphs.image_encoder_and_mask_decoder,
        can_stream=False,
    ),
    Task("depth-estimation", "AutoModelForDepthEstimation", _per_pixel()),
    Task("normal-estimation", "AutoModelForNormalEstimation", _per_pixel()),
    Task("pointmap-estimation", "AutoModelForPointmapEstimation", _per_pixel()),
    Task("image-to-image", "AutoModelForImageToImage", _per_pixel()),
    Task("image-matting", "AutoModelForImageMatting", _per_pixel()),
    Task("keypoint-detection", "AutoModelForKeypointDetection", _per_pixel()),
    Task("pose-estimation", "AutoModelForPoseEstimation", predicting(example=image_inputs.images_of_persons)),
    Task("text-recognition", "AutoModelForTextRecognition", predicting(example=image_inputs.lines_of_text)),
    Task(
        "masked-image-modeling",
        "AutoModelForMaskedImageModeling",
        predicting("reconstruction", example=image_inputs.masked_images),
        aliases=("masked-im",),
    ),
    Task(
        "zero-shot-image-classification", "AutoModelForZeroShotImageClassification", graphs.text_image_pairs
    ),
    Task(
        "zero-shot-object-detection",
        "AutoModelForZeroShotObjectDetection",
        predicting(
            "logits", "pred_boxes", "text_embeds", "image_embeds", example=image_inputs.queries_and_images
        ),
    ),
    Task(
        "visual-question-answering",
        "AutoModelForVisualQuestionAnswering",
        predicting("logits", example=image_inputs.images_with_text),
        fits=_answers_at_once,
    ),
    Task("document-question-answering", "AutoModelForDocumentQuestionAnswering", predicting(*_SPANS)),
    FEATURES,
    SENTENCES,
)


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
