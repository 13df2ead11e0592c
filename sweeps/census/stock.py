"""Stock configurations, completed where a class's defaults do not describe a model that can be built."""

import copy
from typing import Any

import transformers
from transformers import PreTrainedConfig

# What published models of these types set.
_PUBLISHED: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "gemma3": {"mm_tokens_per_image": 49},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 8},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}


def stock_configuration(kind: str) -> PreTrainedConfig:
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(_PUBLISHED.get(kind, {})))
