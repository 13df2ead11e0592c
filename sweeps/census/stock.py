"""Stock configurations, completed where the defaults describe no model that runs, or none that shrinks."""

import copy
import functools
import tomllib
from pathlib import Path

import transformers
from transformers import PreTrainedConfig

_CHANGES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def stock_configuration(kind: str) -> PreTrainedConfig:
    """The defaults, with the changes that stock.toml has for the type and for the types of its parts."""
    config = transformers.AutoConfig.for_model(kind)
    _complete(config)
    return config


def _complete(config: PreTrainedConfig) -> None:
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            _complete(part)
    for path, value in copy.deepcopy(_CHANGES.get(config.model_type, {})).items():
        *parts, name = path.split(".")
        owner = functools.reduce(getattr, parts, config)
        if name in owner.sub_configs:
            value = stock_configuration(value)
        setattr(owner, name, value)
