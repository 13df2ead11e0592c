"""Runs real code on made-up tensors, to learn what a symbolic function leaves open about its results.

Such code is often a dummy or a native kernel, so it is never traced, and its values mean nothing.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fx2onnx.capture.environment.eager import forked_python_generators, untraced
from fx2onnx.capture.tracer.constants import is_constant, value_of
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.errors import brief
from fx2onnx.core.pytree import flattened
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, expr_of
from fx2onnx.core.tensors import identity_of

_MOST_ELEMENTS_READ = 64


class ProbeRun(NamedTuple):
    """What a run on made-up tensors showed. `results` is None if it failed."""

    results: list[Any] | None
    is_single: bool = False
    written: Mapping[int, Tensor] = {}  # by the position of a result: the argument that is updated to it
    spoilt: Sequence[Tensor] = ()  # the arguments that are written, and not returned
    failure: str = ""


def example_value(tracer: Tracer, number: Any) -> Any:
    """A size or number as the example has it, or a typical one if the data decides."""
    return tracer.shape_env.guess(tracer.shape_env.replace(expr_of(number)))


def run_probe(
    tracer: Tracer, function: Callable[[Any, Any], Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> ProbeRun:
    """Calls `function(args, kwargs)` with a real tensor of the example's size for each traced one."""
    given = flattened([args, list(kwargs.values())])
    nodes = {id(x): (x, tracer.argument(x)) for x in given if isinstance(x, Tensor)}
    weights = (node.meta["weight"].tensor for node, _ in tracer.weights.values())
    device = next((weight.device for weight in weights if not (weight.is_meta or weight.is_cpu)), "cpu")

    def convert(arg: Any) -> Any:
        if isinstance(arg, (tuple, list)) and not hasattr(arg, "_fields"):
            return type(arg)(map(convert, arg))
        if isinstance(arg, SYMBOLIC_TYPES):
            return example_value(tracer, tracer.argument(arg))
        return made_up[id(arg)] if isinstance(arg, Tensor) else arg

    with untraced(), _seeded_generators():
        made_up = {key: _made_up_for(tracer, node).to(device) for key, (_, node) in nodes.items()}
        before = {key: tensor.clone() for key, tensor in made_up.items()}
        try:
            returned = function(convert(args), {name: convert(arg) for name, arg in kwargs.items()})
        except Exception as error:
            return ProbeRun(None, failure=f"{type(error).__name__}: {brief(error)}")
        is_single = not isinstance(returned, (tuple, list))
        results = [returned] if is_single else list(flattened(returned))
        changed = {key for key, tensor in made_up.items() if not torch.equal(tensor, before[key])}
        # Torch hands back an argument itself only if `forward` has marked it as dirty.
        written = {
            index: key
            for index, result in enumerate(results)
            for key, tensor in made_up.items()
            if result is tensor or (key in changed and _is_alias(result, tensor))
        }
    arguments = {index: nodes[key][0] for index, key in written.items()}
    return ProbeRun(results, is_single, arguments, [nodes[key][0] for key in changed - set(written.values())])


def _is_alias(result: Any, tensor: Tensor) -> bool:
    return isinstance(result, Tensor) and identity_of(result) == identity_of(tensor)


def _made_up_for(tracer: Tracer, node: Any) -> Tensor:
    """Random floats, and zeros for what may be indices. Small integer constants may be sizes, and stay."""
    typed = node.meta["type"]
    shape = [example_value(tracer, size) for size in typed.shape]
    if typed.dtype.is_floating_point:
        return torch.randn(shape).to(typed.dtype)
    if typed.dtype == torch.int64 and is_constant(node) and np.prod(shape) <= _MOST_ELEMENTS_READ:
        return value_of(node).clone()
    return torch.zeros(shape, dtype=typed.dtype)


@contextmanager
def _seeded_generators() -> Iterator[None]:
    """Seeds the generators that a dummy draws from, so that every export is the same, and restores them."""
    with forked_python_generators(), torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield
