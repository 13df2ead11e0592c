"""The tensors that a decoder's graph carries from one step to the next: their names, shapes and start."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from fx2onnx.core.dtypes import to_torch_dtype
from fx2onnx.core.pytree import NamedKey, Path

KEYS_AND_VALUES = "past_key_values."
PAST_LENGTH = "past_sequence_length"


@dataclass(frozen=True)
class StateSpec:
    """One carried tensor. Its first axis is the batch, and it starts as zeros, empty along a named axis."""

    name: str  # of the graph's input
    sizes: tuple[int | str, ...]  # after the batch; one that grows has a name
    dtype: torch.dtype

    @property
    def output_name(self) -> str:
        """`present.0.key` for past_key_values.0.key, `present_conv.0` for past_conv.0."""
        return "present" + self.name.removeprefix("past").removeprefix("_key_values")

    @property
    def kind(self) -> str:
        """What the like tensors of all layers have in common, such as `past_conv`."""
        return self.name.partition(".")[0]

    @property
    def growing_axes(self) -> dict[int, str]:
        """The name of each size that grows, by axis."""
        return {axis: size for axis, size in enumerate(self.sizes, 1) if isinstance(size, str)}

    @property
    def key(self) -> NamedKey:
        """The key under which the tensor gets its names in the graph."""
        key = NamedKey(self.name)
        key.input_name, key.output_name = self.name, self.output_name
        return key

    def start(self, batch: int) -> torch.Tensor:
        """The tensor before the first token."""
        sizes = [0 if isinstance(size, str) else size for size in self.sizes]
        return torch.zeros(batch, *sizes, dtype=self.dtype)


def state_of(graph: ir.Graph) -> list[StateSpec]:
    """The state that a decoder's graph takes."""
    past: Any = [value for value in graph.inputs if str(value.name).startswith("past_")]
    return [
        StateSpec(
            v.name, tuple(n if isinstance(n, int) else str(n) for n in v.shape[1:]), to_torch_dtype(v.dtype)
        )
        for v in past
    ]


def input_name(path: Path) -> str:
    """The graph input for a place in a cache, as transformers.js names those that it knows.

    `("3", "conv_states", 0)`, the first convolution state of layer 3, gives `past_conv.3`.
    """
    keys = [str(key) for key in path]
    if not keys or not keys[0].isdigit() or len(keys) < 2:
        return "past_" + ".".join(keys if keys and not keys[0].isdigit() else ["state", *keys])
    layer, attribute, *rest = keys
    if attribute in ("keys", "values"):
        return f"{KEYS_AND_VALUES}{layer}.{attribute.removesuffix('s')}"
    return ".".join([f"past_{attribute.removesuffix('_states')}", layer, *([] if rest == ["0"] else rest)])
