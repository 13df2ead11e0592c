"""One step of generation as a function of its cache, alike for the prompt and for later tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from fx2onnx.capture.control_flow.structured import cond
from fx2onnx.capture.environment.patches import exporting
from fx2onnx.core.errors import ExportError, InputError, Problem, WarningKind, brief
from fx2onnx.core.pytree import leaves, map_leaves
from fx2onnx.core.warning import warn
from fx2onnx.integrations.huggingface.components import Component, Example
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE, bad_model
from fx2onnx.integrations.huggingface.streaming import on_meta_device
from fx2onnx.integrations.transformers.caches import holds_only_keys_and_values, without_sliding_windows
from fx2onnx.integrations.transformers.examples import example_for
from fx2onnx.integrations.transformers.inputs import BATCH, TOKENS, takes, token_ids
from fx2onnx.integrations.transformers.loading import Pretrained, quiet_transformers
from fx2onnx.integrations.transformers.state.branchless import CannotCarry
from fx2onnx.integrations.transformers.state.observation import InputsFor, checked, observe
from fx2onnx.integrations.transformers.state.specs import PAST_LENGTH
from fx2onnx.integrations.transformers.state.step import SeveralTokens, tokens_in
from fx2onnx.serialization.deferred import WeightIsWritten

FunctionAndExample = tuple[Callable[..., Any], Example]

_TOKENS_SEEN, _NEW_TOKENS = 5, 3
_WIDEST_WINDOW = 128


def cached_decoder(
    pretrained: Pretrained,
    path: str,
    inputs_for: InputsFor | None = None,
    axes: Mapping[str, Any] | None = None,
) -> Component:
    """One step of a decoder-only model. It has no cache, with a warning, if its state cannot be carried.

    `inputs_for` takes the place of `decoder_inputs`, for a decoder that is given embeddings.
    `axes` has the dynamic sizes of those of its inputs that are not a batch of tokens.
    """
    decoder = _Decoder(pretrained, path, inputs_for or partial(decoder_inputs, pretrained.model), axes or {})
    try:
        return decoder.with_any_past()
    except (InputError, _NeedsWeights):
        if pretrained.checkpoint is None:
            raise
    return cached_decoder(pretrained.in_memory(), path, inputs_for, axes)


class _NeedsWeights(Exception):
    """A streamed model fails where it might run with its weights in memory."""


@dataclass(frozen=True)
class _Decoder:
    """Makes the component for each way of carrying the past."""

    pretrained: Pretrained
    path: str
    inputs_for: InputsFor
    axes: Mapping[str, Any]

    def inputs(self, start: int, end: int = _TOKENS_SEEN + _NEW_TOKENS) -> dict[str, Any]:
        """The inputs for a stretch of the example, which is two texts, one of them padded."""
        ids = token_ids(self.pretrained, 2, _TOKENS_SEEN + _NEW_TOKENS)
        mask = torch.ones_like(ids)
        mask[1, :2] = 0
        return self.inputs_for(ids[:, start:end], mask[:, :end])

    def with_any_past(self) -> Component:
        """The graph that carries the most that it can."""
        pretrained, model = self.pretrained, self.pretrained.model
        prompt = self.inputs(0, _TOKENS_SEEN) | {"use_cache": True}
        result = _probe(pretrained, model, **prompt)
        if (cache := _cache_in(result)) is not None and holds_only_keys_and_values(cache):
            return self.with_keys_and_values(cache)
        states = {name: x for name, x in result.items() if not isinstance(x, Tensor)}
        candidates = [*states, "cache", "past_key_values"]
        if not (parameter := next((name for name in candidates if takes(model.forward, name)), None)):
            return self.without_cache("takes no state")
        try:
            with pretrained.runnable(), torch.no_grad():
                if pretrained.checkpoint is not None and parameter in states:  # this time with its values
                    states = model(**prompt)
                return self.with_state(parameter, states.get(parameter))
        except CannotCarry as reason:
            return self.without_cache(str(reason))
        except Exception as error:
            if pretrained.checkpoint is not None:
                raise _NeedsWeights from error
            return self.without_cache(f"fails on its own state ({type(error).__name__}: {brief(error)})")

    def without_cache(self, reason: str) -> Component:
        """A graph of the whole text. `reason` completes a sentence about the model."""
        what = f"{type(self.pretrained.model).__name__} {reason}, so its graph has no cache"
        warn(Problem(what, None, "Pass all tokens at every step.", WarningKind.OMITTED))
        return self._component(_step_without_cache, self.inputs(0))

    def with_keys_and_values(self, cache: Cache) -> Component:
        """A graph that carries a cache of plain attention layers."""
        # Runtimes expect every layer's cache to grow alike. The mask alone then applies any window.
        return self._component(
            _step_with_cache,
            self.inputs(_TOKENS_SEEN),
            without_sliding_windows(cache),
            BATCH | {2: PAST_LENGTH},
        )

    def with_state(self, parameter: str, state: Any) -> Component:
        """A graph that carries whatever tensors the model is seen to carry. Raises `CannotCarry`."""
        model = self.pretrained.model
        with quiet_transformers():
            step = observe(model, parameter, state, self.inputs(0, _TOKENS_SEEN), self.inputs(_TOKENS_SEEN))
            ids = token_ids(self.pretrained, 3, longest_prompt(model) + _TOKENS_SEEN)
            step = checked(step, model, self.inputs_for, ids)
        new = 1 if step.several_tokens is SeveralTokens.ONLY_AS_PROMPT else _NEW_TOKENS
        arguments, held = self.inputs(_TOKENS_SEEN, _TOKENS_SEEN + new), dict(leaves(step.template))
        past = {spec.key: held[place].contiguous() for place, spec in step.specs.items()}
        shapes = {spec.key: BATCH | spec.growing_axes for spec in step.specs.values()}

        def fallback(error: ExportError) -> Component:
            what = error.problems[0].what if error.problems else brief(error)
            return self.without_cache(f"cannot be exported with its state ({what})")

        return replace(self._component(step, arguments, past, shapes), fallback=fallback)

    def _component(
        self, step: Callable[..., Any], arguments: dict[str, Any], past: Any = None, past_axes: Any = None
    ) -> Component:
        model, last_token_logits = self.pretrained.model, self.pretrained.last_token_logits
        keep = {"logits_to_keep": 1} if last_token_logits and takes(model.forward, "logits_to_keep") else {}
        tables = [module._buffers for module in model.modules() if module._buffers]

        def decode(model: PreTrainedModel, /, past_key_values: Any = None, **inputs: Tensor) -> Any:
            buffers = [dict(table) for table in tables]
            logits, present = step(model, past_key_values, inputs, **keep)
            # A buffer that is replaced, such as a table of positions that was too short, is no output.
            for table, held in zip(tables, buffers):
                table.update(held)
            outputs = {"logits": _selected_logits(logits, last_token_logits)}
            return outputs if present is None else outputs | {"present": present}

        shapes = {name: self.axes.get(name, TOKENS) for name in arguments}
        if past is not None:
            whole = arguments.keys() & {"attention_mask", "token_type_ids"}
            shapes |= dict.fromkeys(whole, BATCH | {1: "total_sequence_length"})
            arguments["past_key_values"], shapes["past_key_values"] = past, past_axes
        return self.pretrained.component(self.path, partial(decode, model), Example(arguments, shapes))


def _step_without_cache(model: PreTrainedModel, _: None, inputs: dict[str, Tensor], **settings: Any) -> Any:
    return model(**inputs, **settings, use_cache=False)[0], None


def _step_with_cache(model: PreTrainedModel, cache: Cache, inputs: dict[str, Tensor], **settings: Any) -> Any:
    if (mask := inputs.get("attention_mask")) is not None:
        # The reshape states that the mask covers past and new tokens, so no branch has to pad it.
        batch, new = tokens_in(inputs)
        inputs["attention_mask"] = mask.reshape(batch, cache.get_seq_length() + new)
    return model(**inputs, **settings, **_as_argument(model, cache), use_cache=True)[0], cache


def longest_prompt(model: PreTrainedModel) -> int:
    """The length of a prompt to check generation on: the tokens after it outgrow a narrow sliding window."""
    window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None) or 0
    return max(7, window if window <= _WIDEST_WINDOW else 0)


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
    ids = token_ids(pretrained, 2, _TOKENS_SEEN + _NEW_TOKENS)
    states = _probe(pretrained, model.get_encoder(), **of_encoder.arguments)[0]
    cache = _cache_in(_probe(pretrained, partial(run_decoder, model), ids[:, :_TOKENS_SEEN], states, mask))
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
    arguments = {"input_ids": ids[:, _TOKENS_SEEN:].contiguous(), "encoder_hidden_states": states}
    shapes: dict[str, Any] = {
        "input_ids": BATCH | {1: "decoder_sequence_length"},
        "encoder_hidden_states": source,
    }
    if mask is not None:
        arguments["encoder_attention_mask"] = mask
        is_shortened = mask.shape[1] != states.shape[1]  # as speech is
        shapes["encoder_attention_mask"] = BATCH | {1: "encoder_input_length"} if is_shortened else source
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
    """Runs a part of the model. If it is streamed, the result may be zeros of the right shapes."""

    def converted(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
        return map_leaves(lambda _, leaf: convert(leaf) if isinstance(leaf, Tensor) else leaf, value)

    with pretrained.repository.loading("an example through the model"):
        if pretrained.checkpoint is not None:
            try:
                with on_meta_device(pretrained.model), exporting():
                    meta_args, meta_kwargs = converted((args, kwargs), lambda tensor: tensor.to("meta"))
                    result = function(*meta_args, **meta_kwargs)
                return converted(result, partial(torch.zeros_like, device="cpu"))
            except WeightIsWritten:
                raise
            except Exception:
                pass  # it needs values, as when experts are chosen in Python
        with pretrained.runnable():
            return function(*args, **kwargs)
