"""What eager PyTorch gives for a call, arranged like the graph's outputs."""

import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from fx2onnx.capture.environment.eager import copied, copied_call, preserving_state
from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.capture.inputs.source import Source
from fx2onnx.core.pytree import leaves
from fx2onnx.core.signature import Call, Signature, default_name
from fx2onnx.core.tensors import as_levels
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.verification.compare.replay import Replay
from fx2onnx.verification.compare.signs import AdoptingVectors
from fx2onnx.verification.compare.supervision import Overrun, Supervisor
from fx2onnx.verification.compare.symbolics import SymbolicParts
from fx2onnx.verification.compare.variation import (
    PERTURBED_RUNS,
    PerturbingLevels,
    perturbed_leaves,
    perturbing_layers,
)


class Rejection(Exception):
    """The model raises on a call, or does not end. The exception is the `__cause__`."""


@dataclass(frozen=True)
class ReferenceResult:
    """The result of one eager run."""

    outputs: list[Any]  # tensors, numbers and lists of tensors; None where eager has no such output
    names: list[str]  # of the model's results, which come first among them
    further_outputs: list[str]  # tensors that eager returns and the trace does not
    drew_random_numbers: bool
    torch_calls: int


@dataclass(frozen=True)
class ReferenceModel:
    """The PyTorch model that a graph is compared with. `conversion` is None if we cannot export it."""

    source: Source
    signature: Signature
    conversion: Conversion | None = None
    most_calls: float = math.inf  # of torch in one run, past which the model is taken not to end
    adopts_vectors: bool = False  # whether `svd` and `eigh` take the signs that they have in the graph
    symbolics: SymbolicParts = field(default_factory=SymbolicParts)

    @classmethod
    def of(cls, conversion: Conversion) -> Self:
        """The model that a conversion was traced from."""
        return cls(conversion.source, conversion.signature, conversion, symbolics=SymbolicParts(conversion))

    def run(self, call: Call) -> ReferenceResult:
        """Eager's result for a call, followed by any chosen intermediates.

        Leaves the model, the arguments and the random state as they were. Raises `Rejection`.
        """
        reference = self.run_eagerly(call)
        if self.conversion is None or not self.signature.intermediates:
            return reference
        # Eager does not show the steps inside an operator.
        traced = Replay(self.conversion).run_feeds(self.signature.feeds(call))
        return replace(reference, outputs=[*reference.outputs, *traced[len(reference.outputs) :]])

    def run_perturbed(self, call: Call) -> list[ReferenceResult]:
        """A few runs with a rounding error added to each input, and to the result of each layer."""
        generator, references = torch.Generator().manual_seed(0), []
        is_quantized = self.conversion is not None and self.conversion.captured.has_quantized_layers
        levels = PerturbingLevels(generator) if is_quantized else nullcontext()
        with perturbing_layers(self.source.model, generator), levels:
            for _ in range(PERTURBED_RUNS):
                try:
                    references.append(self.run(perturbed_leaves(call, generator)))
                except Rejection:  # the model checks its values exactly, so it rejects perturbed ones
                    break
        return references

    def run_eagerly(self, call: Call, mode: AbstractContextManager[Any] | None = None) -> ReferenceResult:
        """Eager's result without intermediates. `mode` is entered around the model's own code."""
        model, captured = self.source.model, self.conversion.captured if self.conversion else None
        updates = captured.updates if captured else []
        has_autograd = captured is not None and captured.has_autograd
        args, kwargs = copied_call(call) if has_autograd else copied(call)
        supervisor = Supervisor(self.most_calls, captured is not None and captured.loops_in_torchscript)
        vectors = self._vectors_for(call)
        with (
            self._graph_weights(),
            preserving_state(model),
            self.symbolics.replacing_dummies(),
            torch.set_grad_enabled(has_autograd),
            warnings.catch_warnings(action="ignore"),
        ):
            with vectors, mode or nullcontext(), supervisor.running():
                try:
                    result = model(*args, **kwargs)
                except (Exception, Overrun) as error:
                    raise Rejection from error
            result = copied(result)
            tensors = ModuleState(model).tensors if updates else {}
            state = copied([tensors.get(update.name) for update in updates])

        found = dict(leaves(result, is_leaf=set(captured.result_paths if captured else ()).__contains__))
        of_tensors = [path for path, leaf in found.items() if isinstance(leaf, torch.Tensor)]
        paths = captured.result_paths if captured else of_tensors
        further = [default_name(path) for path in of_tensors if path not in paths]
        outputs, names = (
            [*(as_levels(found.get(path)) for path in paths), *state],
            list(map(default_name, paths)),
        )
        return ReferenceResult(outputs, names, further, supervisor.drew_random_numbers, supervisor.calls)

    def _vectors_for(self, call: Call) -> AbstractContextManager[Any]:
        if self.conversion is None or not self.adopts_vectors:
            return nullcontext()
        return AdoptingVectors(self.conversion, self.signature.feeds(call))

    @contextmanager
    def _graph_weights(self) -> Iterator[None]:
        """Lends the model the weights that were put into the graph in place of its own."""
        weights = self.conversion.replacements if self.conversion else {}
        tensors = ModuleState(self.source.model).tensors if weights else {}
        with ExitStack() as stack:
            for name, weight in weights.items():
                if isinstance(weight, torch.Tensor) and (own := tensors.get(name)) is not None:
                    stack.callback(setattr, own, "data", own.data)
                    own.data = weight.detach().to(own.device)
            yield
