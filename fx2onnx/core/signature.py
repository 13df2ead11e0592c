"""How a Python call maps to the graph's inputs, and the graph's outputs to its result."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from fx2onnx.core.equality import Frozen
from fx2onnx.core.errors import InputError, brief
from fx2onnx.core.pytree import NamedKey, Path, describe_path, leaves
from fx2onnx.core.tensors import as_levels, quantization_of

# For objects with state that their leaves do not carry. Each returns the arguments with that state set.
ARGUMENT_FIXUPS: list[Callable[[Mapping[str, Any]], Mapping[str, Any]]] = []


class Call(NamedTuple):
    """The arguments of one call of the model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Dimension:
    """A size that may vary."""

    name: str  # the same name is the same size
    required: bool = True  # if not, the model is free to specialize it
    declared: bool = True  # if the user gave the name, they vouch that its axes are equal
    least: int = 0
    most: int | None = None
    may_be_fixed: bool = False  # required, but specialized and not refused where the model fixes it


@dataclass
class Input:
    """A part of the call that is an input of the graph."""

    name: str
    path: Path  # the parameter's name, then the keys within it
    kind: Literal["tensor", "number", "sequence", "optional"]
    example: Any  # for an optional input a tensor; for a sequence, one of its tensors
    dimensions: dict[int, Dimension] = field(default_factory=dict)
    containers: frozenset[type] = frozenset()  # whether a sequence comes as a list or as a tuple


@dataclass(frozen=True)
class Output:
    """An output of the graph. A complex one is real there, with a last axis of 2."""

    name: str
    is_complex: bool = False


@dataclass(frozen=True)
class State:
    """A tensor of the model's that `forward` updates."""

    name: str
    initial: torch.Tensor
    output: Output
    is_input: bool


def signature_of(function: Any) -> inspect.Signature:
    """As `inspect.signature`, also for TorchScript's functions and methods, which have a schema instead."""
    if not isinstance(function, (torch.jit.ScriptFunction, torch.ScriptMethod)):
        return inspect.signature(function)
    kind, parameters = inspect.Parameter, []
    for argument in function.schema.arguments[isinstance(function, torch.ScriptMethod) :]:  # type: ignore[union-attr]
        parameters.append(
            kind(
                re.sub(r"\W|^(?=\d)", "_", argument.name),
                kind.KEYWORD_ONLY if argument.kwarg_only else kind.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else kind.empty,
                annotation=argument.type.annotation_str,
            )
        )
    return inspect.Signature(parameters)


class Parameters:
    """Names the arguments of calls to one function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            self._signature = signature_of(function)
        except (TypeError, ValueError):  # a built-in
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        kinds = {parameter.kind: name for name, parameter in self._signature.parameters.items()}
        self.star_args = kinds.get(inspect.Parameter.VAR_POSITIONAL)
        self.star_kwargs = kinds.get(inspect.Parameter.VAR_KEYWORD)
        self.names = [n for n in self._signature.parameters if n not in (self.star_args, self.star_kwargs)]
        self.defaults = {
            n: p.default for n, p in self._signature.parameters.items() if p.default is not p.empty
        }

    def bind(self, call: Call) -> dict[str, Any]:
        """The arguments by name, in the order of the call. `*args` is one tuple; `**kwargs` are spread."""
        try:
            self._signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            expected = ", ".join(self._signature.parameters)
            raise InputError(f"The arguments do not fit the model's ({brief(expected)}): {error}.") from None
        return {**self._signature.bind_partial(*call.args).arguments, **call.kwargs}

    def unbind(self, arguments: Mapping[str, Any], like: Call) -> Call:
        """The inverse of `bind`, passing by position what `like` passes by position."""
        for fix_up in ARGUMENT_FIXUPS:
            arguments = fix_up(arguments)
        positional = self._signature.bind_partial(*like.args).arguments
        args: list[Any] = []
        for name in positional:
            args += arguments[name] if name == self.star_args else [arguments[name]]
        return Call(tuple(args), {name: value for name, value in arguments.items() if name not in positional})


@dataclass
class Signature:
    """How calls of the model map to the graph, whose inputs are `inputs` and then any state."""

    parameters: Parameters
    arguments: dict[str, Any]  # of the first example
    inputs: list[Input]
    outputs: list[Output] = field(default_factory=list)
    state: list[State] = field(default_factory=list)
    intermediates: list[Output] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Frozen now, since the caller may change an argument after the export.
        self._baked = {path: (leaf, Frozen(leaf)) for path, leaf in self._leaves(self.arguments).items()}
        for entry in self.inputs:
            self._baked.pop(entry.path, None)

    @property
    def graph_outputs(self) -> list[Output]:
        """The graph's outputs in order: results, updated state, intermediates."""
        return [*self.outputs, *(state.output for state in self.state), *self.intermediates]

    def feeds(self, call: Call) -> dict[str, Any]:
        """The value of each graph input, by name. Refuses a call that differs in what was baked in."""
        state = {entry.name: entry.initial for entry in self.state if entry.is_input}
        input_names = [entry.name for entry in self.inputs]
        fits_the_graph = not call.args and set(input_names) <= call.kwargs.keys() <= {*input_names, *state}
        if fits_the_graph and not call.kwargs.keys() <= self.arguments.keys():
            return state | call.kwargs  # by the graph's names, not the parameters'
        state |= {name: call.kwargs[name] for name in state if name in call.kwargs}
        own = Call(call.args, {name: value for name, value in call.kwargs.items() if name not in state})
        given = self._leaves(self.parameters.bind(own))
        feeds = {}
        for entry in self.inputs:
            if entry.path not in given:
                raise InputError(
                    f"The call lacks {describe_path(entry.path)}, which the export had. Pass it."
                )
            value = given.pop(entry.path)
            if (grid := quantization_of(value)) not in (None, quantization_of(entry.example)):
                raise InputError(
                    f"{describe_path(entry.path)} has the scale and zero point {grid}, but the graph holds "
                    f"{quantization_of(entry.example)}. Quantize it as the example was."
                )
            feeds[entry.name] = as_levels(value)
        for path in [*self._baked, *given]:
            _require_same(path, self._baked.get(path, (None, Frozen(None))), given.get(path))
        return feeds | state

    def _leaves(self, arguments: Mapping[str, Any]) -> dict[Path, Any]:
        whole = {entry.path for entry in self.inputs}
        return dict(leaves(self.parameters.defaults | dict(arguments), is_leaf=whole.__contains__))


def _require_same(path: Path, baked: tuple[Any, Frozen], given: Any) -> None:
    original, frozen = baked
    is_whole_float = type(original) is float and type(given) is int  # as a float input takes an int
    if frozen != Frozen(float(given) if is_whole_float else given):
        was, now = ("a tensor" if isinstance(v, torch.Tensor) else brief(repr(v)) for v in (original, given))
        raise InputError(
            f"{describe_path(path)} was {was} at export and is baked into the graph, "
            f"but this call gives {'it with other content' if was == now else now}. "
            "To keep it variable, export with `examples` in which it differs."
        )


def default_name(path: Sequence[Any], *, is_input: bool = False) -> str:
    """The default name of a graph input or output."""
    if path and isinstance(key := path[-1], NamedKey):
        return key.input_name if is_input else key.output_name
    keys = list(path) if path and isinstance(path[0], str) else ["output", *path]
    return "_".join(map(str, keys))
