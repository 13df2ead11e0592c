"""Forms of transformers' cache layers and helpers for which one trace holds at any length."""

import copy
import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from fx2onnx.capture.environment.patches import exclusive, patched
from fx2onnx.core.pytree import Path

_KNOWN_UPDATES = (DynamicLayer.update, DynamicSlidingWindowLayer.update)


class CannotCarry(Exception):
    """The model's state cannot be a graph's. The message completes a sentence about the model."""


class _WholePast:
    """Mixed into an attention layer: it keeps every token, so that the mask alone applies any window."""

    is_model_state = True  # see `reachability.kind_of_class`
    keys: Tensor
    compressed_states: dict[str, Tensor]
    update = DynamicLayer.update

    @property
    def cumulative_length(self) -> int:
        return self.keys.shape[-2]

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.cumulative_length + query_length, 0

    def update_compressed_states(
        self, states: Tensor, counts: Tensor, length: int, group_size: int, name: str, *rest: Any
    ) -> Any:
        # With room for every group made beforehand, the layer has no need to ask whether there is.
        held, groups = self.compressed_states[name], (counts.shape[1] + group_size - 2) // group_size
        self.compressed_states[name] = nn.functional.pad(held, (0, 0, 0, groups - held.shape[1]))
        return super().update_compressed_states(states, counts, length, group_size, name, *rest)  # type: ignore[misc]


@functools.cache
def _keeping_whole_past(kind: type) -> type:
    return type(kind.__name__, (_WholePast, kind), {})


def with_whole_past(state: Any) -> Any:
    """A shallow copy in which attention layers keep every token, with zeros for those already dropped."""
    if not isinstance(state, Cache) or not hasattr(state, "layers"):
        return state
    duplicate = copy.copy(state)
    duplicate.layers = [_whole_layer(layer) for layer in state.layers]
    return duplicate


def _whole_layer(layer: Any) -> Any:
    if getattr(layer, "keys", None) is None:
        return layer
    if type(layer).update not in _KNOWN_UPDATES:
        raise CannotCarry(f"keeps its keys and values in a {type(layer).__name__}")
    kind: type = type(layer)
    whole: Any = object.__new__(_keeping_whole_past(kind))
    vars(whole).update({name: value for name, value in vars(layer).items() if name != "cumulative_length"})
    dropped = layer.get_seq_length() - layer.keys.shape[-2]
    whole.keys, whole.values = (nn.functional.pad(t, (0, 0, dropped, 0)) for t in (layer.keys, layer.values))
    return whole


def slowly_growing_axis(path: Path) -> int | None:
    """The axis that gains an entry for each group of tokens, which may be too seldom to be seen."""
    return 1 if "compressed_states" in path else None


def recur_token_by_token(cache: Any, length: int) -> None:
    """Has the layers take their next `length` tokens one at a time, each from the state before it.

    A selective scan starts from zeros whatever the cache holds. But asked for the state after each token,
    as in speculative decoding, a layer steps through them and updates the cache's tensor in place.
    """

    def update_recurrent_state(state: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(state, Tensor):  # and not the list of states to roll back to
            type(cache).update_recurrent_state(cache, state, *args, **kwargs)

    cache.get_recurrent_states_to_keep = lambda *_, **__: length
    cache.update_recurrent_state = update_recurrent_state


class Replacement(NamedTuple):
    """A global of a modeling file, and what takes its place during a step."""

    module: ModuleType
    name: str
    value: Any


def replacements_for(model: nn.Module) -> list[Replacement]:
    """The helpers of the model's files that would double its graph, or unroll a recurrence."""
    found = []
    for name in sorted({type(part).__module__ for part in model.modules()} & sys.modules.keys()):
        module = sys.modules[name]
        if hasattr(module, "create_recurrent_attention_mask"):
            found.append(Replacement(module, "create_recurrent_attention_mask", _recurrent_mask))
        # For exporters that lack solve_triangular, the delta rule spells it out row by row. Ours is a Loop.
        if hasattr(module, "is_torchdynamo_exporting") and "solve_triangular" in inspect.getsource(module):
            found.append(Replacement(module, "is_torchdynamo_exporting", lambda: False))
    return found


@contextmanager
def replacing(replacements: list[Replacement]) -> Iterator[None]:
    """Puts the replacements in place for the length of the block."""
    with exclusive(), ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patched(*replacement))
        yield


def _recurrent_mask(
    config: Any, inputs_embeds: Tensor, attention_mask: Tensor | None, *_: Any, **__: Any
) -> Tensor | None:
    """As transformers', but a tensor for one token too. Its None would double the model in an If."""
    if attention_mask is None or attention_mask.ndim != 2:
        return None
    return of_new_tokens(attention_mask, inputs_embeds.shape[1])


def of_new_tokens(mask: Tensor, count: int) -> Tensor:
    """The last `count` columns of a mask."""
    return mask.narrow(1, mask.shape[1] - count, count)
