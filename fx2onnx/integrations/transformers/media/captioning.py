"""A captioning model whose `forward` always runs both its parts, such as BLIP, as encoder and decoder."""

import functools
import inspect
from typing import Any

from torch import Tensor, nn


class _EncoderDecoder:
    """Mixed into a model: it has the interface by which transformers' encoder-decoder models generate."""

    get_decoder: Any

    def get_encoder(self, modality: str | None = None) -> nn.Module:
        return super().get_encoder(modality or "image")  # type: ignore[misc]

    def forward(
        self, decoder_input_ids: Tensor, encoder_outputs: Any, use_cache: bool, past_key_values: Any = None
    ) -> Any:
        decoder = self.get_decoder()
        name = "cache" if "cache" in inspect.signature(decoder.forward).parameters else "past_key_values"
        return decoder(
            input_ids=decoder_input_ids,
            encoder_hidden_states=encoder_outputs[0],
            use_cache=use_cache,
            **{name: past_key_values},
        )


@functools.cache
def as_encoder_decoder(kind: type) -> type:
    """A subclass whose `forward` is one step of the decoder. Its weights keep their names."""
    return type(kind.__name__, (_EncoderDecoder, kind), {})
