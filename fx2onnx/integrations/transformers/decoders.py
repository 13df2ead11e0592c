"""One step of generation as a function of its cache, alike for the prompt and for later tokens."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from fx2onnx.capture.environment.patches import exporting
from fx2onnx.core.errors import ExportError, InputError, Problem, WarningKind, brief
from fx2onnx.core.pytree import leaves, map_leaves
from fx2onnx.core.warning import warn
from fx2onnx.integrations.huggingface.components import Component, Example
from fx2onnx.integrations.huggingface.repository import OWN_EXAMPLE, bad_model
from fx2onnx.integrations.huggingface.streaming import on_meta_device
from fx2onnx.integrations.transformers.caches import holds_only_keys_and_values, without_sliding_windows
from fx2onnx.integrations.transformers.examples.inputs import BATCH, TOKENS, takes, token_ids
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained, quiet_transformers
from fx2onnx.integrations.transformers.state.branchless import CannotCarry
from fx2onnx.integrations.transformers.state.observation import InputsFor, checked, observe
from fx2onnx.integrations.transformers.state.specs import PAST_LENGTH
from fx2onnx.integrations.transformers.state.step import SeveralTokens, tokens_in
from fx2onnx.serialization.deferred import WeightIsWritten

TOKENS_SEEN, NEW_TOKENS = 5, 3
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

    def inputs(self, start: int, end: int = TOKENS_SEEN + NEW_TOKENS) -> dict[str, Any]:
        """The inputs for a stretch of the example, which is two texts, one of them padded."""
        ids = token_ids(self.pretrained, 2, TOKENS_SEEN + NEW_TOKENS)
        mask = torch.ones_like(ids)
        mask[1, :2] = 0
        return self.inputs_for(ids[:, start:end], mask[:, :end])

    def with_any_past(self) -> Component:
        """The graph that carries the most that it can."""
        pretrained, model = self.pretrained, self.pretrained.model
        prompt = self.inputs(0, TOKENS_SEEN) | {"use_cache": True}
        result = probe(pretrained, model, **prompt)
        if (cache := cache_in(result)) is not None and holds_only_keys_and_values(cache):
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
        model: Any = self.pretrained.model
        ids = token_ids(self.pretrained, 1, TOKENS_SEEN)
        if model.prepare_inputs_for_generation(ids)["input_ids"].shape != ids.shape:
            what = f"{type(model).__name__} generates by filling in a token that it appends to the text"
            raise bad_model(what, OWN_EXAMPLE)
        what = f"{type(model).__name__} {reason}, so its graph has no cache"
        warn(Problem(what, None, "Pass all tokens at every step.", WarningKind.OMITTED))
        return self._component(_step_without_cache, self.inputs(0))

    def with_keys_and_values(self, cache: Cache) -> Component:
        """A graph that carries a cache of plain attention layers."""
        # Runtimes expect every layer's cache to grow alike. The mask alone then applies any window.
        return self._component(
            _step_with_cache,
            self.inputs(TOKENS_SEEN),
            without_sliding_windows(cache),
            BATCH | {2: PAST_LENGTH},
        )

    def with_state(self, parameter: str, state: Any) -> Component:
        """A graph that carries whatever tensors the model is seen to carry. Raises `CannotCarry`."""
        model = self.pretrained.model
        with quiet_transformers():
            step = observe(model, parameter, state, self.inputs(0, TOKENS_SEEN), self.inputs(TOKENS_SEEN))
            ids = token_ids(self.pretrained, 3, longest_prompt(model) + TOKENS_SEEN)
            step = checked(step, model, self.inputs_for, ids)
        new = 1 if step.several_tokens is SeveralTokens.ONLY_AS_PROMPT else NEW_TOKENS
        arguments, held = self.inputs(TOKENS_SEEN, TOKENS_SEEN + new), dict(leaves(step.template))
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

        def decode(model: PreTrainedModel, /, past_key_values: Any = None, **inputs: Tensor) -> Any:
            with keeping_buffers(model):
                logits, present = step(model, past_key_values, inputs, **keep)
            outputs = {"logits": selected_logits(logits, last_token_logits)}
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
    kind: type = type(cache)
    cache.__class__ = _unused_while_empty(kind)
    logits = model(**inputs, **settings, **as_argument(model, cache), use_cache=True)[0]
    cache.__class__ = kind
    return logits, cache


@functools.cache
def _unused_while_empty(kind: type) -> type:
    """A cache class that is not initialized while it is empty. PaliGemma tells a prompt by that."""
    is_initialized = property(lambda self: self.get_seq_length() > 0)
    return type(kind.__name__, (kind,), {"is_initialized": is_initialized, "is_model_state": True})


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Puts back any buffer that the block replaces, such as a table of positions, so that it is no output."""
    tables = [(module._buffers, dict(module._buffers)) for module in model.modules() if module._buffers]
    yield
    for table, held in tables:
        table.update(held)


def longest_prompt(model: PreTrainedModel) -> int:
    """The length of a prompt to check generation on: the tokens after it outgrow a narrow sliding window."""
    window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None) or 0
    return max(7, window if window <= _WIDEST_WINDOW else 0)


def decoder_inputs(model: PreTrainedModel, ids: Tensor, mask: Tensor) -> dict[str, Any]:
    """The ids, mask and positions, as far as the model takes them. `mask` covers the past too."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return {name: tensor.contiguous() for name, tensor in inputs.items() if takes(model.forward, name)}


def selected_logits(logits: Tensor, last_token_only: bool) -> Tensor:
    """The logits of every position, or of the last."""
    return logits[:, -1].unsqueeze(1) if last_token_only else logits


def as_argument(model: PreTrainedModel, cache: Cache | None) -> dict[str, Any]:
    """The cache as a keyword argument, under the name that this release has for it."""
    return {"cache" if takes(model.forward, "cache") else "past_key_values": cache}


def cache_in(result: Any) -> Cache | None:
    """The cache among a model's results."""
    return next((value for value in result.values() if isinstance(value, Cache)), None)


@torch.no_grad()
def probe(pretrained: Pretrained, function: nn.Module | Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
