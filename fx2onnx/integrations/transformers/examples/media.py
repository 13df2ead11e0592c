"""What a language model may take among its tokens: images or sounds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fx2onnx.integrations.huggingface.components import Example
from fx2onnx.integrations.huggingface.repository import bad_model
from fx2onnx.integrations.transformers.examples import audio_features, image_features
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained
from fx2onnx.integrations.transformers.media.features import ObservedFeatures, features_method

Inputs = dict[str, Tensor]  # of the medium's encoder


@dataclass(frozen=True)
class Medium:
    """One such kind of input, and how to make its encoder's inputs."""

    name: str  # as in `get_image_features` and `image_token_id`
    path: str  # of its encoder in the folder
    examples: Callable[[Pretrained], Iterator[Example]]  # for the model to choose from
    other: Callable[[Pretrained], Inputs | None]  # of another size than the example's, if any can be made
    of_sample: Callable[[Pretrained, Any], Inputs]
    among: Callable[[Pretrained, Mapping[str, Tensor]], Inputs]  # a processor's tensors

    def token(self, model: Any) -> Any:
        """The token whose places the features take, or None if the model does not work so."""
        has_encoder = features_method(model, self.name) is not None
        return getattr(model.config, f"{self.name}_token_id", None) if has_encoder else None

    def observed_example(self, pretrained: Pretrained) -> tuple[Example, ObservedFeatures]:
        """The encoder's example, and what the model makes of it."""
        model, failure = pretrained.model, None
        for example in self.examples(pretrained):
            try:
                return example, ObservedFeatures(model, self.name, example.arguments)
            except Exception as error:
                failure = error
        what = f"{type(model).__name__} rejects the example {self.name}: {type(failure).__name__}: {failure}"
        remedy = "Save the model's own processor beside it, with its save_pretrained."
        raise bad_model(what, remedy) from failure


IMAGE = Medium(
    "image",
    "vision_encoder.onnx",
    image_features.examples,
    image_features.other_image,
    image_features.of_sample,
    image_features.image_inputs,
)
AUDIO = Medium(
    "audio",
    "audio_encoder.onnx",
    audio_features.examples,
    audio_features.other_sound,
    audio_features.of_sample,
    audio_features.sound_inputs,
)
