"""Flattens transformers' caches and outputs into tensors named as runtimes expect. Registers on import."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache
from transformers.utils import ModelOutput

from fx2onnx.core.errors import InputError, Problem
from fx2onnx.core.pytree import PYTREE_REGISTRY, Container, NamedKey, flatten_one_level, leaves
from fx2onnx.core.signature import ARGUMENT_FIXUPS

_LENGTH_AXIS = 2


class _FullLayer(DynamicLayer):
    """A `DynamicLayer` with no branch on being empty, so that one trace holds for a past of any length."""

    is_model_state = True  # see `reachability.kind_of_class`

    def get_seq_length(self) -> int:
        return self.keys.shape[_LENGTH_AXIS]  # type: ignore[union-attr]


class _SlidingWindowLayer(DynamicSlidingWindowLayer):
    """A sliding-window layer with no branch on being full. It holds any number of last tokens."""

    is_model_state = True

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        held = self.keys.shape[_LENGTH_AXIS]  # type: ignore[union-attr]
        return held + query_length, self.cumulative_length - held


_BRANCHLESS: dict[type, Any] = {DynamicLayer: _FullLayer, DynamicSlidingWindowLayer: _SlidingWindowLayer}
_PLAIN = (*_BRANCHLESS, *_BRANCHLESS.values())


class _Slot(NamedTuple):
    """Where an item is kept: an attribute of a layer or of the cache, or a place in the list of layers."""

    holder: Any
    place: str | int
    length_suffix: str = ""  # set where the length differs from that of the cache's other tensors

    def get(self) -> Any:
        return self.holder[self.place] if isinstance(self.place, int) else getattr(self.holder, self.place)

    def set(self, item: Any) -> None:
        (self.holder if isinstance(self.place, int) else vars(self.holder))[self.place] = item


def _flatten_cache(cache: Cache) -> Container:
    slots = dict(_slots(cache))

    def rebuild(items: Sequence[Any]) -> Cache:
        duplicate = _copy(cache)
        for (_, slot), item in zip(_slots(duplicate), items):
            slot.set(item)
        return duplicate

    items = {key: slot.get() for key, slot in slots.items()}
    is_plain = all(isinstance(key, NamedKey) for key in slots)
    return Container(items, rebuild, (lambda spec: _spread(spec, [*slots.values()])) if is_plain else None)


def _flatten_output(output: ModelOutput) -> Container:
    """The fields that are set, by name. Early releases of transformers 5 register no names with pytree."""
    fields = dict(output.items())
    return Container(fields, lambda items: type(output)(**dict(zip(fields, items))))


def holds_only_keys_and_values(cache: Cache) -> bool:
    """Whether the cache has tensors, and all are the keys and values of plain layers."""
    keys = [key for key, _ in _slots(cache)]
    return bool(keys) and all(isinstance(key, NamedKey) for key in keys)


def without_sliding_windows(cache: Cache) -> Cache:
    """A copy of the cache that keeps every token in every layer, with zeros for those dropped."""
    duplicate = _copy(cache)
    for part in _parts(duplicate).values():
        for index, layer in enumerate(_layers(part)):
            if isinstance(layer, DynamicSlidingWindowLayer):
                part.layers[index] = whole = DynamicLayer()
                if _is_filled(layer):
                    held: Any = layer.keys, layer.values
                    dropped = (0, 0, layer.cumulative_length - held[0].shape[_LENGTH_AXIS], 0)
                    whole.update(*(torch.nn.functional.pad(t, dropped) for t in held))
    return duplicate


def _parts(cache: Cache) -> dict[str, Cache]:
    if isinstance(cache, EncoderDecoderCache):
        return {"decoder.": cache.self_attention_cache, "encoder.": cache.cross_attention_cache}
    return {"": cache}


def _copy(cache: Cache) -> Any:
    duplicate = copy.copy(cache)
    if isinstance(duplicate, EncoderDecoderCache):
        duplicate.self_attention_cache, duplicate.cross_attention_cache = map(_copy, _parts(cache).values())
        duplicate.is_updated = dict(duplicate.is_updated)
    else:
        duplicate.layers = [copy.copy(layer) for layer in _layers(cache)]
    return duplicate


def _layers(cache: Cache) -> list[Any]:
    return getattr(cache, "layers", [])  # a model's own kind of cache may have none


def _slots(cache: Cache) -> Iterator[tuple[Any, _Slot]]:
    """The key and slot of each item in the cache: layer by layer, key before value."""
    parts = _parts(cache)
    for index in range(max(len(_layers(part)) for part in parts.values())):
        for role, part in parts.items():
            if index >= len(_layers(part)):
                continue
            layer = part.layers[index]
            if type(layer) not in _PLAIN:
                if _holds_tensors(layer):
                    yield f"{role}{index}", _Slot(part.layers, index)
            elif _is_filled(layer) and (role != "encoder." or cache.is_updated.get(index)):  # type: ignore[attr-defined]
                is_shorter = layer.is_sliding and not all(part.is_sliding)  # type: ignore[union-attr]
                suffix = "_of_encoder" if role == "encoder." else "_in_window" if is_shorter else ""
                for attribute, kind in (("keys", "key"), ("values", "value")):
                    key = NamedKey(f"{index}.{role}{kind}")
                    key.input_name, key.output_name = f"past_key_values.{key}", f"present.{key}"
                    yield key, _Slot(layer, attribute, suffix)
    for name, value in vars(cache).items():
        if name != "layers" and not isinstance(value, Cache) and _holds_tensors(value):
            yield name, _Slot(cache, name)


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for _, leaf in leaves(value))


def _is_filled(layer: Any) -> bool:
    """Whether the layer's tensors have their shape, even if they hold no tokens."""
    return layer.keys is not None and layer.keys.ndim > _LENGTH_AXIS


def _spread(spec: Any, slots: list[_Slot]) -> Any:
    """One entry of `dynamic_shapes` for each tensor, from one for all, or from one each in any nesting."""
    entries = list(_entries(spec))
    if len(entries) == 1:
        entries *= len(slots)
    if len(entries) != len(slots):
        return spec
    shared = [_length_in(entry) for entry, slot in zip(entries, slots) if not slot.length_suffix]
    for index, (entry, slot) in enumerate(zip(entries, slots)):
        length = _length_in(entry)
        name = length if isinstance(length, str) else getattr(length, "__name__", None)
        # Sizes of one name must be equal, and these lengths diverge as generation goes on.
        if entry and slot.length_suffix and name and length in shared:
            others = {axis: size for axis, size in entry.items() if axis % 4 != _LENGTH_AXIS}
            entries[index] = others | {_LENGTH_AXIS: name + slot.length_suffix}
    return entries


def _length_in(entry: Any) -> Any:
    return entry and entry.get(_LENGTH_AXIS, entry.get(_LENGTH_AXIS - 4))


def _entries(spec: Any) -> Iterator[Mapping[int, Any] | None]:
    if spec is None:
        yield None
    elif (container := flatten_one_level(spec)) is not None:
        parts = container.items
        if any(isinstance(part, (Mapping, tuple, list)) for part in parts.values()):
            yield from (entry for part in parts.values() for entry in _entries(part))
        elif all(isinstance(axis, int) for axis in parts):
            yield parts


def _fix_up_caches(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Makes the state that a cache keeps besides its tensors follow from the sizes of the call."""
    caches = {name: _copy(value) for name, value in arguments.items() if isinstance(value, Cache)}
    for cache in caches.values():
        own = _layers(next(iter(_parts(cache).values())))
        for layer in (layer for part in _parts(cache).values() for layer in _layers(part)):
            if type(layer) in _BRANCHLESS and _is_filled(layer) and not getattr(layer, "record_past", False):
                layer.__class__ = _BRANCHLESS[type(layer)]
        for layer in own:
            if isinstance(layer, _SlidingWindowLayer):
                layer.cumulative_length = _tokens_seen(own, arguments, isinstance(cache, EncoderDecoderCache))
    return {**arguments, **caches}


def _tokens_seen(layers: list[Any], arguments: Mapping[str, Any], has_encoder: bool) -> int:
    if full := next((layer for layer in layers if isinstance(layer, _FullLayer)), None):
        return full.get_seq_length()
    prefix = "decoder_" if has_encoder else ""
    mask, ids, embeddings = (
        arguments.get(prefix + n) for n in ("attention_mask", "input_ids", "inputs_embeds")
    )
    tokens = embeddings if ids is None else ids
    if tokens is None or not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        what = "The tensors of a sliding-window cache do not say how many tokens came before them"
        remedy = f"Pass {prefix}input_ids and a 2-D {prefix}attention_mask over past and new tokens."
        raise InputError.of(Problem(what, None, remedy))
    return mask.shape[1] - tokens.shape[1]


PYTREE_REGISTRY[Cache] = _flatten_cache
PYTREE_REGISTRY[ModelOutput] = _flatten_output
ARGUMENT_FIXUPS.append(_fix_up_caches)
