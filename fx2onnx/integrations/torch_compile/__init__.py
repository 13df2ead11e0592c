"""`torch.compile(model, backend="fx2onnx")`. torch finds `backend` through the package's entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fx2onnx.integrations.torch_compile.aot import compile_functionally
from fx2onnx.integrations.torch_compile.compiled import CompiledGraph
from fx2onnx.integrations.torch_compile.settings import Settings

__all__ = ["backend"]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Runs each graph in ONNX Runtime. `options` are the fields of `Settings`."""
    settings = Settings.of(mode, options or {})
    return compile_functionally(
        module, example_inputs, lambda graph, weights: CompiledGraph(graph, weights, settings)
    )
