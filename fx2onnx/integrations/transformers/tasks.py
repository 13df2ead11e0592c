"""What a folder's graphs can compute."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import transformers
from transformers import PreTrainedConfig

from fx2onnx.integrations.huggingface.components import Component, TokenAgreement
from fx2onnx.integrations.transformers import calibration, codecs, graphs, transducers
from fx2onnx.integrations.transformers.examples import image_inputs
from fx2onnx.integrations.transformers.examples.inputs import choices, takes
from fx2onnx.integrations.transformers.examples.media import AUDIO, IMAGE
from fx2onnx.integrations.transformers.generation import verify_decoder, verify_encoder_decoder
from fx2onnx.integrations.transformers.graphs import predicting
from fx2onnx.integrations.transformers.loading.pretrained import SOUNDS, Pretrained
from fx2onnx.integrations.transformers.multimodal import in_parts, with_encoder_and_decoder

_LOGITS = predicting("logits")


@dataclass(frozen=True)
class Task:
    """What a folder computes: the auto class that loads the model, and the graphs to make of it."""

    name: str
    auto_classes: str  # separated by spaces, if the task's models are spread over several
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
        name = self._auto_class(config)
        if remote := getattr(config, "auto_map", {}).get(name):
            return [remote.rpartition(".")[2]]
        auto_class = getattr(transformers, name, None)
        found: Any = auto_class._model_mapping.get(type(config), ()) if auto_class else ()
        kinds = found if isinstance(found, (tuple, list)) else [found]
        return [kind.__name__ for kind in kinds if self.fits(kind)]

    def loader(self, config: PreTrainedConfig) -> Any:
        """The class whose `from_pretrained` loads the model."""
        is_encoder_only = (config.architectures or [""])[0].endswith("EncoderModel")
        has_own_class = is_encoder_only and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        if has_own_class and self.auto_classes == "AutoModel":
            return transformers.AutoModelForTextEncoding
        if self.auto_classes == "AutoBackbone":  # it would take a folder for the name of a model in timm
            return getattr(transformers, self.class_names(config)[0])
        return getattr(transformers, self._auto_class(config))

    def _auto_class(self, config: PreTrainedConfig) -> str:
        """The first auto class that knows the configuration. An older release may lack some."""
        names = self.auto_classes.split()
        known = (name for name in names if hasattr(transformers, name))
        return next((n for n in known if type(config) in getattr(transformers, n)._model_mapping), names[0])


def _per_pixel(*outputs: str) -> Callable[[Pretrained], list[Component]]:
    return predicting(*outputs, example=image_inputs.images_of_any_size)


def _starts_from_an_image(model_class: Any) -> bool:
    """Whether the model encodes only an image, which its decoder then attends to."""
    forward = model_class.forward
    has_no_prompt = takes(forward, "encoder_outputs") or not takes(forward, "inputs_embeds")
    return model_class.main_input_name != "input_ids" and has_no_prompt


def _listens(model_class: Any) -> bool:
    """Whether the model is a decoder of text, which takes sounds among its tokens."""
    forward = model_class.forward
    return (
        any(takes(forward, name) for name in SOUNDS)
        and not takes(forward, "decoder_input_ids")
        and takes(forward, "inputs_embeds")
    )


def _answers_at_once(model_class: Any) -> bool:
    return not hasattr(model_class, "generate")


_SPANS = ("start_logits", "end_logits")
_MASKS = ("logits", "pred_boxes", "pred_masks", "class_queries_logits", "masks_queries_logits")
_ENCODER_DECODER = graphs.encoder_and_decoder, verify_encoder_decoder
# Graphs whose examples are what the first of them gives.
_ENCODER_FIRST: dict[str, Any] = {"calibration_calls": calibration.calls_of_the_encoder, "can_stream": False}
_IN_PARTS: dict[str, Any] = {
    "components": lambda parts: parts.components(),
    "verify_generation": lambda parts, *programs: parts.verify(*programs),
    "calibration_calls": lambda parts, *given: parts.calibration_calls(*given),
    "can_stream": False,
}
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
# AutoModelForAudioTokenization leaves out Mimi and EnCodec.
CODES = Task("audio-tokenization", "AutoModel", codecs.codec, fits=codecs.is_codec, **_ENCODER_FIRST)
VISION_LANGUAGE = Task(
    "image-text-to-text",
    "AutoModelForImageTextToText",
    fits=lambda model_class: not _starts_from_an_image(model_class),
    prepare=partial(in_parts, medium=IMAGE),
    **_IN_PARTS,
)
# A class that does several tasks is taken to be meant for the first.
TASKS = (
    Task(
        "audio-text-to-text",
        "AutoModelForSpeechSeq2Seq AutoModelForSeq2SeqLM",
        aliases=(_RECOGNITION,),
        fits=_listens,
        prepare=partial(in_parts, medium=AUDIO),
        **_IN_PARTS,
    ),
    Task(
        "speech-to-text",
        "AutoModelForSpeechSeq2Seq",
        *_ENCODER_DECODER,
        aliases=(_RECOGNITION,),
        fits=lambda model_class: not _listens(model_class),
    ),
    Task(
        "text2text-generation",
        "AutoModelForSeq2SeqLM",
        *_ENCODER_DECODER,
        aliases=("text-to-text", "translation", "summarization"),
        fits=lambda model_class: not _listens(model_class),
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
        **_ENCODER_FIRST,
    ),
    Task(
        "transducer",
        "AutoModelForRNNT AutoModelForTDT",
        transducers.transducer,
        aliases=(_RECOGNITION,),
        **_ENCODER_FIRST,
    ),
    CODES,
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
    Task("table-question-answering", "AutoModelForTableQuestionAnswering", predicting()),
    Task("table-recognition", "AutoModelForTableRecognition", predicting("last_hidden_state")),
    Task("keypoint-matching", "AutoModelForKeypointMatching", predicting(example=image_inputs.image_pairs)),
    Task(
        "text-to-spectrogram",
        "AutoModelForTextToSpectrogram",
        predicting("spectrogram"),
        fits=_answers_at_once,
    ),
    Task(
        "time-series-forecasting",
        "AutoModelForTimeSeriesPrediction",
        predicting("mean_predictions", "full_predictions"),
    ),
    Task("backbone", "AutoBackbone", _per_pixel("feature_maps")),
    FEATURES,
    SENTENCES,
)
