"""Calls the model with proxies for its inputs, and flattens what it returns."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fx2onnx.capture.autograph.paths.branches import Block, run_branch
from fx2onnx.capture.autograph.paths.fallbacks import Site
from fx2onnx.capture.autograph.paths.forking import region
from fx2onnx.capture.autograph.paths.paths import Escalate, active_paths
from fx2onnx.capture.control_flow.join import JOINABLE
from fx2onnx.capture.control_flow.lists import JoinError, TracedList
from fx2onnx.capture.control_flow.record_lists import TracedRecords
from fx2onnx.capture.control_flow.structured import Conditional, tree_cond
from fx2onnx.capture.shapes.input_sizes import InputSizes
from fx2onnx.capture.tracer.quantized import LEVEL_DTYPES, Grid, Quantized
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.pytree import Path, flatten_one_level, leaves, map_leaves
from fx2onnx.core.signature import Input, Signature
from fx2onnx.core.tensors import as_levels
from fx2onnx.core.types import OptionalType, SequenceType, TensorType

_WHOLE_MODEL = Site("", (), "model")


def input_proxies(tracer: Tracer, sizes: InputSizes, signature: Signature) -> dict[Path, Any]:
    """The proxy that the model is given for each input of the graph, by path."""
    return {entry.path: _input_proxy(tracer, sizes, entry) for entry in signature.inputs}


def call_traced(
    tracer: Tracer,
    signature: Signature,
    given: dict[Path, Any],
    run: Callable[[dict[str, Any]], Any],
    roots: Sequence[Any],
) -> dict[Path, Any]:
    """The leaves of the result of `run(arguments)`, by path. `roots` lead to all the model's state."""
    switches = [e for e in signature.inputs if e.kind == "optional" or isinstance(e.example, bool)]

    def call_with(chosen: dict[Path, Any]) -> dict[Path, Any]:
        return region(_WHOLE_MODEL, lambda: call_once(given | chosen), roots, _join_results)

    def call_once(values: dict[Path, Any]) -> dict[Path, Any]:
        result = run(map_leaves(values.get, signature.arguments, is_leaf=values.__contains__))
        if _holds_records(result):
            tracer.abort(
                "The model returns a varying number of tuples or dicts, which ONNX cannot hold.",
                "Return one list or one stacked tensor for each of their fields.",
            )
        return _flatten(result)

    try:
        return _for_each_setting(tracer, switches, given, {}, call_with)
    except JoinError as join_error:
        names = " and ".join(entry.name for entry in switches)
        if not names:
            tracer.abort(f"ONNX cannot hold {join_error}.", "Keep tensors of one dtype and rank in it.")
        tracer.abort(f"The result is {join_error}, depending on {names}.", "Export one graph for each case.")


def _input_proxy(tracer: Tracer, sizes: InputSizes, entry: Input) -> Any:
    example = entry.example
    if entry.kind == "number":
        number = tracer.shape_env.new_number(type(example), example)
        sizes.numbers |= dict.fromkeys(number.expr.free_symbols, entry.name)
        return tracer.results(tracer.placeholder("input", number))
    if entry.kind == "sequence":
        shape = tuple(None if axis in entry.dimensions else size for axis, size in enumerate(example.shape))
        node = tracer.placeholder("input", SequenceType(example.dtype, shape))
        return TracedList(tracer, node, entry.containers)
    dtype = LEVEL_DTYPES.get(example.dtype, example.dtype)
    typed = TensorType.contiguous(dtype, sizes.shape_of(entry.name, example, entry.dimensions))
    if entry.kind == "optional":
        return tracer.placeholder("input", OptionalType(typed))
    proxy = tracer.results(tracer.placeholder("input", typed))
    if example.dtype in LEVEL_DTYPES:
        return Quantized(proxy, Grid.of(example))
    return proxy.requires_grad_() if tracer.has_autograd and example.requires_grad else proxy


def _for_each_setting(
    tracer: Tracer,
    switches: Sequence[Input],
    given: dict[Path, Any],
    chosen: dict[Path, Any],
    call: Callable[[dict[Path, Any]], dict[Path, Any]],
) -> dict[Path, Any]:
    """Traces the model for each value of each optional or bool input, and joins the results with If.

    `is None` and `is True` cannot be intercepted.
    """
    if not switches:
        return call(chosen)
    entry = switches[0]
    switch = test = given[entry.path]
    if entry.kind == "optional":
        test = tracer.results(
            tracer.primitive(Primitive.IS_PRESENT, (switch,), tracer.shape_env.new_number(bool))
        )

    def call_for(is_on: bool) -> dict[Path, Any]:
        value: Any = is_on
        if entry.kind == "optional":
            content = switch.meta["type"].content
            value = tracer.results(tracer.primitive(Primitive.CONTENT, (switch,), content)) if is_on else None
        return _for_each_setting(tracer, switches[1:], given, chosen | {entry.path: value}, call)

    return tree_cond(test, lambda: call_for(True), lambda: call_for(False))


def _join_results(
    conditional: Conditional, branches: tuple[Block, Block], escalate: Escalate
) -> dict[Path, Any]:
    """Joins two paths' results by their leaves alone, since no Python runs after the model returns."""
    paths = active_paths.get()
    first, second = (
        run_branch(paths, _WHOLE_MODEL, conditional, *side) for side in zip((True, False), branches)
    )
    if list(first) != list(second):
        raise JoinError("structured differently")
    return dict(zip(first, conditional.merge(list(zip(first.values(), second.values())))))


def _holds_records(value: Any) -> bool:
    container = flatten_one_level(value)
    return isinstance(value, TracedRecords) or any(
        map(_holds_records, container.items.values() if container else ())
    )


def _flatten(result: Any) -> dict[Path, Any]:
    """The result's tensors, numbers and varying lists, by path. None, strings and the like are dropped."""
    found = {}
    for path, leaf in leaves(result):
        if isinstance(leaf, (np.ndarray, np.generic, complex)):
            leaf = torch.tensor(leaf)
        if isinstance(leaf, Quantized) and leaf.grid.axis is None and not leaf.grid.is_fixed:
            leaf.levels.tracer.abort(
                "The model returns a quantized tensor whose scale is chosen at run time.", "Dequantize it."
            )
        if isinstance(leaf, (Tensor, *JOINABLE)):
            found[path] = as_levels(leaf)
    return found
