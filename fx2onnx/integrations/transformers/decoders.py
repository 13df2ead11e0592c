"""One step of generation as a function of its cache, alike for the prompt and for later tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from fx2onnx.capture.control_flow.structured import cond
from fx2onnx.capture.environment.patches import exporting
from fx2onnx.core.errors import Problem, WarningKind
from fx2onnx.core.pytree import map_leaves
from fx2onnx.core.warning import warn
from fx2onnx.integrations.huggingface.components import Example
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE, bad_model
from fx2onnx.integrations.transformers.caches import holds_only_keys_and_values, without_sliding_windows
from fx2onnx.integrations.transformers.examples import example_for
from fx2onnx.integrations.transformers.inputs import BATCH, TOKENS, takes, token_ids
from fx2onnx.integrations.transformers.loading import Pretrained

FunctionAndExample = tuple[Callable[..., Any], Example]

_PAST_LENGTH, _NEW_LENGTH = 5, 3


def cached_decoder(
    pretrained: Pretrained, inputs_for: Callable[[Tensor, Tensor], dict[str, Any]] | None = None
) -> FunctionAndExample:
    """One step of a decoder-only model with its example. It has no cache if that holds other state.

    `inputs_for` takes the place of `decoder_inputs`, for a decoder that is given embeddings.
    """
    model, last_token_logits = pretrained.model, pretrained.last_token_logits
    inputs_for = inputs_for or partial(decoder_inputs, model)
    ids = token_ids(pretrained, 2, _PAST_LENGTH + _NEW_LENGTH)
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    first = inputs_for(ids[:, :_PAST_LENGTH], mask[:, :_PAST_LENGTH])
    cache = _cache_in(_probe(pretrained, model, **first, use_cache=True))
    keep = {"logits_to_keep": 1} if last_token_logits and takes(model.forward, "logits_to_keep") else {}

    def decode(model: PreTrainedModel, /, past_key_values: Cache | None = None, **inputs: Tensor) -> Any:
        if past_key_values is None:
            return {
                "logits": _selected_logits(model(**inputs, **keep, use_cache=False)[0], last_token_logits)
            }
        if (mask := inputs.get("attention_mask")) is not None:
            # The reshape states that the mask covers past and new tokens, so no branch has to pad it.
            batch, new = inputs["input_ids" if "input_ids" in inputs else "inputs_embeds"].shape[:2]
            inputs["attention_mask"] = mask.reshape(batch, past_key_values.get_seq_length() + new)
        logits = model(**inputs, **keep, **_as_argument(model, past_key_values), use_cache=True)[0]
        return {"logits": _selected_logits(logits, last_token_logits), "present": past_key_values}

    if cache is None or not holds_only_keys_and_values(cache):
        what = f"{type(model).__name__} keeps more than keys and values, so its graph has no cache"
        warn(Problem(what, None, "Pass all tokens at every step.", WarningKind.OMITTED))
        arguments = inputs_for(ids, mask)
        return partial(decode, model), Example(arguments, dict.fromkeys(arguments, TOKENS))

    arguments = inputs_for(ids[:, _PAST_LENGTH:], mask)
    shapes = dict.fromkeys(arguments, TOKENS) | {"past_key_values": BATCH | {2: "past_sequence_length"}}
    if "attention_mask" in arguments:
        shapes["attention_mask"] = BATCH | {1: "total_sequence_length"}
    # Runtimes expect every layer's cache to grow alike. The mask alone then keeps attention in the window.
    return partial(decode, model), Example(
        arguments | {"past_key_values": without_sliding_windows(cache)}, shapes
    )


def decoder_inputs(model: PreTrainedModel, ids: Tensor, mask: Tensor) -> dict[str, Any]:
    """The ids, mask and positions, as far as the model takes them. `mask` covers the past too."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return {name: tensor.contiguous() for name, tensor in inputs.items() if takes(model.forward, name)}


def encoder_of(pretrained: Pretrained) -> FunctionAndExample:
    """The encoder of an encoder-decoder model, with its example."""

    def encode(model: PreTrainedModel, /, **inputs: Tensor) -> dict[str, Tensor]:
        return {"last_hidden_state": model.get_encoder()(**inputs)[0]}

    return partial(encode, pretrained.model), example_for(pretrained, pretrained.model.get_encoder().forward)


def cross_attending_decoder(pretrained: Pretrained, of_encoder: Example) -> FunctionAndExample:
    """One step of an encoder-decoder model's decoder, with its example."""
    model, mask = pretrained.model, of_encoder.arguments.get("attention_mask")
    ids = token_ids(pretrained, 2, _PAST_LENGTH + _NEW_LENGTH)
    states = _probe(pretrained, model.get_encoder(), **of_encoder.arguments)[0]
    cache = _cache_in(_probe(pretrained, partial(run_decoder, model), ids[:, :_PAST_LENGTH], states, mask))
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
        _fill_cross_attention(past_key_values, run, encoder_hidden_states.shape[1])
        return {
            "logits": _selected_logits(run(past_key_values)[0], pretrained.last_token_logits),
            "present": past_key_values,
        }

    source = BATCH | {1: "encoder_sequence_length"}
    arguments = {"input_ids": ids[:, _PAST_LENGTH:].contiguous(), "encoder_hidden_states": states}
    shapes: dict[str, Any] = {
        "input_ids": BATCH | {1: "decoder_sequence_length"},
        "encoder_hidden_states": source,
    }
    if mask is not None:
        arguments["encoder_attention_mask"] = mask
        is_shortened = mask.shape[1] != states.shape[1]  # as speech is
        shapes["encoder_attention_mask"] = BATCH | {1: "encoder_input_length"} if is_shortened else source
    shapes["past_key_values"] = BATCH | {2: "past_sequence_length"}
    return partial(decode, model), Example(
        arguments | {"past_key_values": without_sliding_windows(cache)}, shapes
    )


def run_decoder(
    model: PreTrainedModel, ids: Tensor, states: Tensor, mask: Tensor | None, cache: Cache | None = None
) -> Any:
    """Runs the decoder of an encoder-decoder model on its encoder's `states`."""
    return model(
        decoder_input_ids=ids,
        encoder_outputs=BaseModelOutput(last_hidden_state=states),
        use_cache=True,
        **({} if mask is None else {"attention_mask": mask}),
        **_as_argument(model, cache),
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


def _selected_logits(logits: Tensor, last_token_only: bool) -> Tensor:
    return logits[:, -1].unsqueeze(1) if last_token_only else logits


def _as_argument(model: PreTrainedModel, cache: Cache | None) -> dict[str, Any]:
    return {"cache" if takes(model.forward, "cache") else "past_key_values": cache}


def _cache_in(result: Any) -> Cache | None:
    return next((value for value in result.values() if isinstance(value, Cache)), None)


@torch.no_grad()
def _probe(
    pretrained: Pretrained, function: nn.Module | Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Runs a part of the model. On the meta device, the result has zeros of the right shapes."""

    def converted(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
        return map_leaves(lambda _, leaf: convert(leaf) if isinstance(leaf, Tensor) else leaf, value)

    with pretrained.repository.loading("an example through the model"):
        if pretrained.checkpoint is None:
            return function(*args, **kwargs)
        args, kwargs = converted((args, kwargs), lambda tensor: tensor.to("meta"))
        with exporting():
            result = function(*args, **kwargs)
        return converted(result, partial(torch.zeros_like, device="cpu"))
