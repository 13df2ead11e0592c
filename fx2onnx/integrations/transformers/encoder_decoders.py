"""An encoder-decoder model as two functions: its encoder, and one step of its decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from fx2onnx.capture.control_flow.structured import cond
from fx2onnx.integrations.huggingface.components import Example
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE, bad_model
from fx2onnx.integrations.transformers.caches import holds_only_keys_and_values, without_sliding_windows
from fx2onnx.integrations.transformers.decoders import (
    NEW_TOKENS,
    TOKENS_SEEN,
    as_argument,
    cache_in,
    keeping_buffers,
    probe,
    selected_logits,
)
from fx2onnx.integrations.transformers.examples.choosing import example_for
from fx2onnx.integrations.transformers.examples.inputs import BATCH, takes, token_ids
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained
from fx2onnx.integrations.transformers.state.specs import PAST_LENGTH

FunctionAndExample = tuple[Callable[..., Any], Example]

_MASK = "encoder_attention_mask"


@dataclass
class _EncoderOutput(BaseModelOutput):
    """Has the fields that models read of their encoder's result."""

    is_model_state = True
    attention_mask: Tensor | None = None
    router_logits: None = None


def encoder_of(pretrained: Pretrained) -> FunctionAndExample:
    """The encoder of an encoder-decoder model, with its example."""
    model = pretrained.model
    if not takes(model.forward, "encoder_outputs"):
        what = f"{type(model).__name__} has no encoder that its decoder attends to"
        raise bad_model(what, OWN_EXAMPLE)

    def encode(model: PreTrainedModel, /, **inputs: Tensor) -> dict[str, Tensor]:
        with keeping_buffers(model):
            result = model.get_encoder()(**inputs)
        # An encoder of speech may shorten its mask along with its states.
        mask = getattr(result, "attention_mask", None)
        return {"last_hidden_state": result[0]} | ({} if mask is None else {_MASK: mask})

    return partial(encode, model), example_for(pretrained, model.get_encoder().forward)


def attended(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What the decoder takes of the encoder's inputs and outputs: the states, and any mask."""
    mask = outputs.get(_MASK, inputs.get("attention_mask"))
    return {"encoder_hidden_states": outputs["last_hidden_state"]} | ({} if mask is None else {_MASK: mask})


def cross_attending_decoder(pretrained: Pretrained, encoder: FunctionAndExample) -> FunctionAndExample:
    """One step of an encoder-decoder model's decoder, with its example."""
    model, (encode, (given, _)) = pretrained.model, encoder
    ids = token_ids(pretrained, 2, TOKENS_SEEN + NEW_TOKENS)
    encoded = attended(given, probe(pretrained, encode, **given))
    states, mask = encoded["encoder_hidden_states"], encoded.get(_MASK)
    cache = cache_in(probe(pretrained, partial(run_decoder, model), ids[:, :TOKENS_SEEN], states, mask))
    if not isinstance(cache, EncoderDecoderCache) or not holds_only_keys_and_values(cache):
        what = f"{type(model).__name__} keeps more than keys and values between tokens"
        raise bad_model(what, OWN_EXAMPLE)

    def decode(
        model: PreTrainedModel,
        input_ids: Tensor,
        encoder_hidden_states: Tensor,
        past_key_values: EncoderDecoderCache,
        encoder_attention_mask: Tensor | None = None,
    ) -> dict[str, Any]:
        run = partial(run_decoder, model, input_ids, encoder_hidden_states, encoder_attention_mask)
        with keeping_buffers(model):
            _fill_cross_attention(past_key_values, run, encoder_hidden_states.shape[1])
            logits = run(past_key_values)[0]
        return {"logits": selected_logits(logits, pretrained.last_token_logits), "present": past_key_values}

    source = BATCH | {1: "encoder_sequence_length"}
    arguments = {"input_ids": ids[:, TOKENS_SEEN:].contiguous(), **encoded}
    shapes: dict[str, Any] = {
        "input_ids": BATCH | {1: "decoder_sequence_length"},
        "encoder_hidden_states": source,
    }
    if mask is not None:
        is_shortened = mask.shape[1] != states.shape[1]  # as speech is
        shapes[_MASK] = BATCH | {1: "encoder_input_length"} if is_shortened else source
    shapes["past_key_values"] = BATCH | {2: PAST_LENGTH}
    return partial(decode, model), Example(
        arguments | {"past_key_values": without_sliding_windows(cache)}, shapes
    )


def run_decoder(
    model: PreTrainedModel, ids: Tensor, states: Tensor, mask: Tensor | None, cache: Cache | None = None
) -> Any:
    """Runs the decoder of an encoder-decoder model on its encoder's `states`."""
    return model(
        decoder_input_ids=ids,
        encoder_outputs=_EncoderOutput(last_hidden_state=states, attention_mask=mask),
        use_cache=True,
        **({} if mask is None else {"attention_mask": mask}),
        **as_argument(model, cache),
    )


def _fill_cross_attention(cache: EncoderDecoderCache, run: Callable[[Cache], Any], length: int) -> None:
    """Computes the cross-attention keys and values if the cache lacks them, as on the first step."""

    def layers_of(cache: EncoderDecoderCache) -> list[Any]:
        return cache.cross_attention_cache.layers

    def tensors_of(cache: EncoderDecoderCache) -> list[Tensor]:
        return [t for layer in layers_of(cache) for t in (layer.keys, layer.values)]

    def computed() -> list[Tensor]:
        # Only the projections of this run are used, so nothing else of it stays in the graph.
        run(fresh := EncoderDecoderCache(DynamicCache(), DynamicCache()))
        return tensors_of(fresh)

    def given() -> list[Tensor]:
        return [t.reshape(*t.shape[:2], length, t.shape[3]) for t in tensors_of(cache)]

    is_empty = tensors_of(cache)[0].shape[2] == 0
    if isinstance(is_empty, bool):
        tensors = computed() if is_empty else given()
    else:
        tensors = cond(is_empty, computed, given)
    for layer, keys, values in zip(layers_of(cache), tensors[::2], tensors[1::2]):
        layer.keys, layer.values = keys, values
