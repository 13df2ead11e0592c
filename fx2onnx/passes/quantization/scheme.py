"""What a way of quantizing provides, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import onnx_ir as ir
import torch

from fx2onnx.builder import Builder, Value
from fx2onnx.passes.quantization.layers import Layer, find_layers
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.passes.rewriter.driver import Replacement, emitting_before, replace_node

T = TypeVar("T")


class Format(NamedTuple):
    """One way to store and compute a layer."""

    name: str  # such as "int4"
    bytes: int
    error: float  # relative: of the layer's own result on the calibration data, or else of its weight
    slowdown: float = 0.0  # beside the narrowest format, as a share of the model's time


class Calibrator(Protocol):
    """Gives a scheme the float graph's activations, and keeps its memory use and its progress in hand."""

    @property
    def has_data(self) -> bool:
        """Whether there are calibration calls."""

    def activations(
        self, values: Sequence[Value], step: str, most_calls: int | None = None
    ) -> Iterator[tuple[Value, Iterable[torch.Tensor]]]:
        """Each value once, in about the graph's order, with all the tensors that it holds during the calls.

        The tensors are read from disk one at a time, and may be iterated over more than once. A value in a
        loop has one for each iteration, and one in a branch that no call takes has none. `step` labels the
        progress bar. With `most_calls`, only so many calls are run, evenly spaced.
        """

    def store(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Moves a result out of memory. Returns the function that reads it back."""

    def track(self, items: Sequence[T], step: str) -> Iterator[T]:
        """The items, with a progress bar that `step` labels."""


class Scheme(ABC):
    """A way of quantizing. An instance serves one export: it is fitted once, and applied to many builds.

    Each build has nodes and values of its own, so a scheme keeps what it learns by `Layer` or by `KEY`.
    """

    # The share by which size and time together may grow, unasked, to widen the layers that hurt most.
    spare = 0.0
    # The share of the budget within which an error is not worth that, nor the search for it.
    negligible = 0.0
    # Whether it only looks for overflow, and so is shown the held-out calls or the examples too.
    fits_on_all_calls = False

    def __init__(self, settings: Quantization) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def description(self) -> str:
        """What it did, for the report, as in "int4 weights in blocks of 32"."""

    def layers(self, g: Builder) -> list[Layer]:
        """The layers that it may quantize. They are the same in every build."""
        return find_layers(g)

    @abstractmethod
    def fit(self, g: Builder, layers: Sequence[Layer], calibrator: Calibrator) -> dict[Layer, list[Format]]:
        """Gathers statistics and rounds weights, without changing the graph.

        Returns the formats of each layer, narrowest first. Any layer may also stay as it is, and one with
        no formats does.
        """

    @abstractmethod
    def emit(self, g: Builder, layer: Layer, node: ir.Node, name: str) -> Replacement:
        """Emits one of the layer's nodes in the format of this name, from its float operands to floats.

        The search measures what this alone does to the model's outputs.
        """

    def apply(self, g: Builder, formats: Mapping[Layer, str]) -> None:
        """Gives these layers of the graph the formats of these names."""
        for stale, name in formats.items():
            layer = stale.refreshed()
            for node in layer.nodes:
                with emitting_before(g, node):
                    replace_node(g, node, self.emit(g, layer, node, name), f"quantize_{name}")
