"""From the graph that Dynamo gives a backend to aten graphs that neither mutate nor differentiate."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext

# Takes a graph, and the positions of the inputs that are parameters and buffers.
Compiler: TypeAlias = Callable[[fx.GraphModule, Sequence[int]], Callable[..., Any]]


def compile_functionally(
    module: fx.GraphModule, example_inputs: Sequence[Any], compiler: Compiler
) -> Callable[..., Any]:
    """Compiles Dynamo's graph through AOTAutograd.

    AOTAutograd writes updates back to their tensors, and links the results to a backward graph.
    `compiler` gets the forward graph. The backward one, if gradients are needed, runs in PyTorch.
    """

    def forward(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        metadata = TracingContext.get().fw_metadata
        weights = metadata.static_input_indices if metadata is not None else []
        return make_boxed_func(compiler(graph, weights))

    def backward(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return make_boxed_func(graph.forward)

    return aot_autograd(fw_compiler=forward, bw_compiler=backward)(module, example_inputs)


def version_of(tensor: torch.Tensor) -> tuple[int, int]:
    """A key that changes when the tensor is replaced or written to, except through `.data` or NumPy."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def size_name(size: int | torch.SymInt) -> str | None:
    """The size's symbolic expression as text, or None if it is static. Equal sizes share a name."""
    if isinstance(size, int) or not size.node.expr.free_symbols:
        return None
    return str(size.node.expr)


def size_hint(size: int | torch.SymInt) -> int:
    """The size's value when the graph was traced. A data-dependent size is taken to be large."""
    if isinstance(size, int):
        return size
    node: Any = size.node
    known = node.expr.xreplace(node.shape_env.backed_var_to_val)
    return int(
        known.xreplace(dict.fromkeys(known.free_symbols, 1024)) if hasattr(known, "xreplace") else known
    )
