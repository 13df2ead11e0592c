"""What can be compared in a graph that symbolic functions built a part of.

The `forward` beside a symbolic is often a dummy, and its operator may be a plugin of another runtime.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import onnx
import onnx_ir as ir
import torch

from fx2onnx.builder.fragments import Fragment
from fx2onnx.capture.environment.eager import untraced
from fx2onnx.core.dtypes import onnx_dtype
from fx2onnx.core.fx_graph import with_inner_nodes
from fx2onnx.core.onnx_graph import sources_of
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.pytree import flattened
from fx2onnx.extensions.symbolics.recording import record_function
from fx2onnx.extensions.symbolics.sources import Application, intercepting_functions
from fx2onnx.extensions.symbolics.values import JitTensorType
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.runtime.session import Session
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.compare.tolerances import tolerance_of

_DOMAINS_OF_THE_RUNTIME = ("", "ai.onnx.ml", "com.microsoft")
_LOOSENESS = 10


class SymbolicParts:
    """The fragments of one export, and a note of each thing that could not be compared because of them."""

    def __init__(self, conversion: Conversion | None = None) -> None:
        nodes = with_inner_nodes(conversion.captured.graph.nodes) if conversion else ()
        self.fragments: list[Fragment] = [n.args[0] for n in nodes if n.target is Primitive.FRAGMENT]  # type: ignore[misc]
        self.uncompared: dict[str, None] = {}
        self._conversion = conversion

    def runnable_part(self, tested: GraphUnderTest) -> GraphUnderTest:
        """The graph without the outputs that need a plugin. If all do, the graph as it is."""
        if all(fragment.is_standard for fragment in self.fragments):
            return tested
        plugins = {index: _plugins_before(value) for index, value in tested.outputs.items()}
        if all(plugins.values()) or not any(plugins.values()):
            return tested
        for index, names in plugins.items():
            if names:
                self.uncompared[f"{tested.outputs[index].name}, which needs {', '.join(names)}"] = None
        model = tested.model.clone()
        graph = model.graph
        values = {value.name: value for value in (*graph.inputs, *graph.outputs)}
        outputs = {index: values[old.name] for index, old in tested.outputs.items() if not plugins[index]}
        graph.outputs.clear()
        graph.outputs.extend(outputs.values())
        needed = sources_of(graph.outputs)
        graph.remove([node for node in graph if needed.isdisjoint(node.outputs)])
        return GraphUnderTest(model, {name: values[old.name] for name, old in tested.inputs.items()}, outputs)

    def replacing_dummies(self) -> AbstractContextManager[None]:
        """A context in which a Function gives its symbolic's results wherever `forward` gives others."""
        if self._conversion is None or not self.fragments:
            return nullcontext()
        options = self._conversion.options
        return intercepting_functions(
            lambda application: self._apply(application, options.opset),
            options.opset,
            options.extensions.forwards.__contains__,
        )

    def _apply(self, application: Application, opset: int) -> Any:
        _, symbolic, args, kwargs, forward = application
        try:
            with untraced():
                recorded = record_function(symbolic, args, kwargs, opset, _describe)
                built = run_fragment(recorded.model, recorded.inputs)
        except Exception:  # as for a plugin. Then `forward` is all that there is to compare with.
            return forward()
        is_single = recorded.is_single
        try:
            real = forward()
        except Exception:
            self.uncompared[f"{application.name}, since its forward fails"] = None
        else:
            is_single = isinstance(real, torch.Tensor)
            note = f"{application.name}, since its forward computes something else"
            given = [x for x, is_given in zip(flattened(real), recorded.is_given) if is_given]
            if note not in self.uncompared and _are_close(built, given):
                return real
            self.uncompared[note] = None
        device = next((x.device for x in recorded.inputs), "cpu")
        outputs = (tensor.to(device) for tensor in built)
        results = tuple(next(outputs) if is_given else None for is_given in recorded.is_given)
        return results[0] if is_single else results


def run_fragment(model: onnx.ModelProto, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The results of a fragment in ONNX Runtime."""
    with closing(Session(ir.serde.deserialize_model(model))) as session:
        return session.run({entry.name: x.detach().cpu() for entry, x in zip(model.graph.input, tensors)})


def _describe(tensor: torch.Tensor) -> tuple[JitTensorType, Any]:
    is_readable = not isinstance(tensor, torch.nn.Parameter)
    return JitTensorType(tensor.dtype, tuple(tensor.shape)), tensor.detach if is_readable else None


def _are_close(built: list[torch.Tensor], real: list[Any]) -> bool:
    if len(built) != len(real) or not all(isinstance(x, torch.Tensor) for x in real):
        return False
    with untraced():
        return all(_is_close(a, b.detach().cpu()) for a, b in zip(built, real))


def _is_close(built: torch.Tensor, real: torch.Tensor) -> bool:
    """Whether the difference is too small for a dummy's. Verification then judges it like any other."""
    if (built.dtype, built.shape) != (real.dtype, real.shape):
        return False
    tolerance = _LOOSENESS * tolerance_of(onnx_dtype(real.dtype))
    scale = real.double().nan_to_num(0, 0, 0).abs().max().item() if real.numel() else 0
    return torch.allclose(built.double(), real.double(), 0, tolerance * max(scale, 1), equal_nan=True)


def _plugins_before(value: ir.Value) -> list[str]:
    nodes = filter(None, (source.producer() for source in sources_of([value])))
    return sorted({f"{n.domain}::{n.op_type}" for n in nodes if n.domain not in _DOMAINS_OF_THE_RUNTIME})
