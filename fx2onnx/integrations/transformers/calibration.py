"""Calibration calls for a pretrained model's graphs, from text, images or audio."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fx2onnx.core.errors import InputError, Problem, brief
from fx2onnx.core.pytree import Path, map_leaves
from fx2onnx.integrations.huggingface.components import Component, Example
from fx2onnx.integrations.transformers.decoders import decoder_inputs
from fx2onnx.integrations.transformers.encoder_decoders import attended, encoder_of
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained, quiet_transformers
from fx2onnx.integrations.transformers.own_text import own_samples
from fx2onnx.passes.quantization.settings import Quantization

_MOST_TOKENS, _MOST_CHARACTERS = 512, 2000  # of one call; a longer text makes several
_TOKENS_DECODED = 48
_TEXT_INPUTS = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "token_type_ids",
    "past_key_values",
    "encoder_hidden_states",
    "encoder_attention_mask",
}


def calibration_calls(
    pretrained: Pretrained, component: Component, settings: Quantization, samples: Iterable[Any] | None
) -> Iterator[dict[str, Any]] | None:
    """The component's calls. A sample is what the processor takes, or what it gives.

    Without any, text models get text of our own where they need some: in 4 bits, and encoders to be fast.
    """
    arguments = component.example.arguments
    reads_text = pretrained.model.main_input_name == "input_ids" and pretrained.tokenizer is not None
    rounds_activations = settings.precision == "int8" and settings.scheme in ("auto", "dynamic")
    needs_data = settings.precision == "int4" or (rounds_activations and not pretrained.model.can_generate())
    if samples is None and needs_data and reads_text and arguments.keys() <= _TEXT_INPUTS:
        is_decoder = pretrained.model.can_generate() and not pretrained.model.config.is_encoder_decoder
        samples = own_samples(pretrained, is_decoder=is_decoder) or None
    return None if samples is None else _calls(pretrained, component.example, samples)


def calls_of_the_encoder(
    pretrained: Pretrained, component: Component, settings: Quantization, samples: Iterable[Any] | None
) -> Iterator[dict[str, Any]] | None:
    """The same for a folder whose other graphs take what no sample holds, and so get no calls."""
    if pretrained.model.main_input_name not in component.example.arguments:
        return None
    return calibration_calls(pretrained, component, settings, samples)


def _calls(pretrained: Pretrained, example: Example, samples: Iterable[Any]) -> Iterator[dict[str, Any]]:
    is_decoder = "encoder_hidden_states" in example.arguments
    if is_decoder:  # the model has to generate, so it cannot be streamed for this
        pretrained = pretrained.in_memory()
    first = encoder_of(pretrained)[1] if is_decoder else example
    for number, sample in enumerate(samples, 1):
        for given in _processed(pretrained, first, sample, number):
            call = _completed(pretrained, first, given, number)
            yield _of_decoder(pretrained, example, call) if is_decoder else call


def _processed(pretrained: Pretrained, example: Example, sample: Any, number: int) -> list[Mapping[str, Any]]:
    if isinstance(sample, Mapping):
        return [sample]
    if isinstance(sample, tuple) and all(isinstance(part, Tensor) for part in sample):
        return [dict(zip(example.arguments, sample))]
    main = pretrained.model.main_input_name
    processor = pretrained.tokenizer if main == "input_ids" else pretrained.processor
    if processor is None:
        remedy = f"Give each call as a dict that holds {main}."
        raise _unfit(number, f"{pretrained.repository.name} has no tokenizer or processor for it", remedy)
    if (
        main != "input_ids"
        and isinstance(sample, (np.ndarray, Tensor))
        and not np.isfinite(np.asarray(sample)).all()
    ):
        raise _unfit(number, "it holds NaN or infinity", "Leave it out.")
    try:
        with quiet_transformers():
            if main == "input_ids":
                return _tokenized(pretrained, sample)
            if main == "pixel_values":
                return [processor(images=[sample], return_tensors="pt")]
            return [
                processor([np.asarray(sample)], sampling_rate=processor.sampling_rate, return_tensors="pt")
            ]
    except Exception as error:
        kind = {"input_ids": "strings", "pixel_values": "images"}.get(main, "arrays of audio samples")
        what = f"{type(processor).__name__} cannot take this {type(sample).__name__}: {brief(error)}"
        raise _unfit(number, what, f"Give a list of {kind}.") from error


def _tokenized(pretrained: Pretrained, sample: Any) -> list[Mapping[str, Any]]:
    tokenizer, config = pretrained.tokenizer, pretrained.model.config.get_text_config()
    longest = min(
        _MOST_TOKENS,
        tokenizer.model_max_length,
        getattr(config, "max_position_embeddings", 0) or _MOST_TOKENS,
    )
    if isinstance(sample, list) and sample and all(isinstance(message, Mapping) for message in sample):
        settings = {"return_tensors": "pt", "return_dict": True, "truncation": True, "max_length": longest}
        return [tokenizer.apply_chat_template(sample, **settings)]
    if isinstance(sample, str):
        pieces = textwrap.wrap(
            sample, _MOST_CHARACTERS, expand_tabs=False, replace_whitespace=False, drop_whitespace=False
        )
        texts = [(piece,) for piece in pieces if piece.strip()]
    else:
        texts = [tuple(sample)]  # a pair, as for reranking
        if len(texts[0]) not in (1, 2) or not all(isinstance(text, str) for text in texts[0]):
            raise TypeError("it is no text, pair of texts or chat")
    return [tokenizer(*text, return_tensors="pt", truncation=True, max_length=longest) for text in texts]


def _completed(
    pretrained: Pretrained, example: Example, given: Mapping[str, Any], number: int
) -> dict[str, Any]:
    """The call, with what a processor leaves out: masks, positions and an empty cache."""
    model, main = pretrained.model, pretrained.model.main_input_name
    if not isinstance(given.get(main), (Tensor, np.ndarray)) or given[main].ndim < 2:
        raise _unfit(number, f"it has no batch of {main}", 'Call the processor with return_tensors="pt".')
    call = {
        name: torch.as_tensor(given[name])
        for name in example.arguments
        if isinstance(given.get(name), (Tensor, np.ndarray))
    }
    if main == "input_ids":
        ids = call[main]
        mask = call.get("attention_mask", torch.ones_like(ids))
        call = {"token_type_ids": torch.zeros_like(ids), **decoder_inputs(model, ids, mask), **call}
    return with_empty_state(example, call, len(call[main]))


def with_empty_state(example: Example, call: Mapping[str, Any], batch: int) -> dict[str, Any]:
    """What the example takes of the call, with a cache that holds no tokens."""

    def emptied(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        axes = example.dynamic_shapes[path[0]]
        growing = axes.get(path[-1], axes)  # each tensor has an entry, or one serves them all
        return leaf.new_zeros(
            batch, *(0 if axis in growing else n for axis, n in enumerate(leaf.shape[1:], 1))
        )

    state = map_leaves(
        emptied, {name: x for name, x in example.arguments.items() if not isinstance(x, Tensor)}
    )
    return {name: call[name] for name in example.arguments if name in call} | state


def _of_decoder(pretrained: Pretrained, example: Example, of_encoder: dict[str, Any]) -> dict[str, Any]:
    """The decoder's call on what the model itself generates for this call of its encoder."""
    model = pretrained.model
    inputs = {name: x.to(pretrained.dtype) if x.is_floating_point() else x for name, x in of_encoder.items()}
    longest = getattr(model.config, "max_target_positions", None) or getattr(
        model.config, "max_position_embeddings", None
    )
    with (
        torch.no_grad(),
        quiet_transformers(),
        pretrained.repository.loading("a calibration call through the model"),
    ):
        encoded = attended(inputs, encoder_of(pretrained)[0](**inputs))
        count = min(_TOKENS_DECODED, (longest or 2 * _TOKENS_DECODED) // 2)
        made = model.generate(  # type: ignore[operator]
            **inputs, max_new_tokens=count, do_sample=False, num_beams=1, return_dict_in_generate=True
        )
    return with_empty_state(example, {"input_ids": made["sequences"], **encoded}, len(made["sequences"]))


def _unfit(number: int, what: str, remedy: str) -> InputError:
    return InputError.of(Problem(f"Calibration sample {number} cannot be used: {what}", None, remedy))
