"""The `options` of `torch.compile`."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fx2onnx.core.errors import InputError
from fx2onnx.pipeline.options import Options
from fx2onnx.runtime.session import CPU_PROVIDER, import_onnxruntime
from fx2onnx.targets import target_named


@dataclass(frozen=True)
class Settings:
    """The backend's options. They are checked on construction."""

    providers: Sequence[Any] = (CPU_PROVIDER,)  # as `onnxruntime.InferenceSession` takes them
    folder: str | os.PathLike[str] | None = None  # to keep the graphs in
    freeze: bool = False  # whether weights are constants of the graph, and not inputs
    target: str = "onnxruntime"
    opset_version: int | None = None
    custom_translation_table: Mapping[Any, Any] | None = None

    @classmethod
    def of(cls, mode: str | None, options: Mapping[str, Any]) -> Self:
        """The settings for the `mode` and `options` of `torch.compile`. Refuses unknown ones."""
        known = [field.name for field in dataclasses.fields(cls)]
        if mode not in (None, "default"):
            raise InputError(f"The fx2onnx backend has no mode {mode!r}. Leave it out.")
        if unknown := [name for name in options if name not in known]:
            raise InputError(
                f"The fx2onnx backend has no option {unknown[0]!r}. It takes {', '.join(known)}."
            )
        if isinstance(options.get("providers"), str):
            options = {**options, "providers": [options["providers"]]}
        return cls(**options)

    def __post_init__(self) -> None:
        Options(target=target_named(self.target), opset_version=self.opset_version)
        # ONNX Runtime itself would only warn, and carry on with the CPU.
        available = import_onnxruntime().get_available_providers()
        names = [provider if isinstance(provider, str) else provider[0] for provider in self.providers]
        if not names or not set(names) <= set(available):
            raise InputError(
                f"providers={names} are not all in this ONNX Runtime. Choose among {', '.join(available)}."
            )
