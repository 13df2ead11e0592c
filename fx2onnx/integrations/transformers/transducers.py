"""A transducer (RNN-T or TDT) as three graphs: the encoder, the prediction network and the joiner."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fx2onnx.integrations.huggingface.components import Component, Example
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE, bad_model
from fx2onnx.integrations.transformers.examples.choosing import example_for
from fx2onnx.integrations.transformers.examples.inputs import BATCH, takes
from fx2onnx.integrations.transformers.examples.prompts import are_alike
from fx2onnx.integrations.transformers.graphs import ENCODER
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained

_PREDICTOR, _JOINER = "decoder_model.onnx", "joint_model.onnx"


@dataclass
class _State:
    """A cache that takes every step. The model's own skips blanks, which the caller does by not calling."""

    hidden_state: Tensor
    cell_state: Tensor
    cache: Any = None
    is_initialized: bool = False

    def lazy_initialization(self, embeddings: Tensor) -> None:
        """Keeps the state that was given."""

    def update(self, output: Tensor, hidden_state: Tensor, cell_state: Tensor, mask: None) -> None:
        self.cache, self.hidden_state, self.cell_state = output, hidden_state, cell_state


@torch.no_grad()
def transducer(pretrained: Pretrained) -> list[Component]:
    """The three components. Refuses a model that they would not add up to."""
    model: Any = pretrained.model
    sounds, shapes = example_for(pretrained, model.get_audio_features)
    if takes(model.get_audio_features, "prompt_ids"):  # the language of each sound
        sounds["prompt_ids"], shapes["prompt_ids"] = torch.tensor([0, 1]), BATCH
    ids = torch.tensor([[model.config.blank_token_id, 1], [2, 3]])
    with pretrained.repository.loading("an example through the model"):
        whole = model(**sounds, decoder_input_ids=ids).logits[:, 0, -1]
        lstm, frame = model.decoder.lstm, _encode(model, **sounds)["encoder_hidden_states"][:, 0]
        state = [frame.new_zeros(lstm.num_layers, len(ids), lstm.hidden_size)] * 2
        for token in ids.split(1, 1):
            step = {"input_ids": token, "past_hidden": state[0], "past_cell": state[1]}
            predicted, *state = _predict(model, **step).values()
        pair = {"encoder_hidden_states": frame, "decoder_hidden_states": predicted}
        is_faithful = are_alike(_join(model, **pair)["logits"], whole)
    if not is_faithful:
        raise bad_model(f"{type(model).__name__} does more than join its encoder and decoder", OWN_EXAMPLE)
    axes = {name: BATCH if name == "input_ids" else {1: BATCH[0]} for name in step}
    return [
        pretrained.component(ENCODER, partial(_encode, model), Example(sounds, shapes)),
        pretrained.component(_PREDICTOR, partial(_predict, model), Example(step, axes)),
        pretrained.component(_JOINER, partial(_join, model), Example(pair, dict.fromkeys(pair, BATCH))),
    ]


def _encode(model: Any, /, **sounds: Tensor) -> dict[str, Tensor]:
    result = model.get_audio_features(**sounds, output_attention_mask=True)
    outputs = {"encoder_hidden_states": result.pooler_output}
    if (mask := getattr(result, "attention_mask", None)) is not None:
        outputs["encoder_attention_mask"] = mask.long()
    return outputs


def _predict(model: Any, input_ids: Tensor, past_hidden: Tensor, past_cell: Tensor) -> dict[str, Tensor]:
    state = _State(past_hidden, past_cell)
    return {
        "decoder_hidden_states": model.decoder(input_ids, cache=state)[:, 0],
        "present_hidden": state.hidden_state,
        "present_cell": state.cell_state,
    }


def _join(model: Any, /, **states: Tensor) -> dict[str, Tensor]:
    return {"logits": model.joint(**states)}
