"""Adds values from inside the model to the traced graph's outputs: modules' outputs, and operators' steps."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torch import Tag, fx

from fx2onnx.capture.provenance.call_log import CallLog
from fx2onnx.capture.provenance.elementary import Elementary, copy_steps, tensors_of
from fx2onnx.capture.provenance.operations import TracedOperation, operations_of
from fx2onnx.core.errors import InputError, Problem
from fx2onnx.core.fx_graph import ancestors_of
from fx2onnx.core.pytree import Path
from fx2onnx.core.types import TensorType

T = TypeVar("T")
_MOST_SUGGESTIONS = 6


@dataclass(frozen=True)
class Intermediate:
    """A value from inside the model that is an output of the graph."""

    name: str  # of the graph's output
    value: str  # such as "layer1.0" or "bn:rsqrt"
    node: fx.Node


class _Candidate(NamedTuple):
    node: fx.Node
    decomposed: TracedOperation | None = None  # if the node is a step of its decomposition


@dataclass(frozen=True)
class Choice:
    """One item of the `intermediates` option: "MODULE" or "MODULE:STEP"."""

    text: str
    name: str | None = None  # for the output, if the user gave one

    @property
    def is_of_steps(self) -> bool:
        """Whether this names steps of operators, and not modules' outputs."""
        return ":" in self.text

    def concerns(self, module: str) -> bool:
        """Whether the MODULE part matches this module's name."""
        return re.fullmatch(_pattern(re.split(r"[:#\[]", self.text)[0]), module) is not None

    def selects(self, value: str) -> bool:
        """Whether this names the value. A name also covers a module's later calls, and all its results."""
        return re.fullmatch(_pattern(self.text) + r"(#\d+)?(\[.*\])?", value) is not None


def choices_of(option: Sequence[str] | Mapping[str, str]) -> list[Choice]:
    """The items of the `intermediates` option."""
    if isinstance(option, Mapping):
        return [Choice(text, name) for name, text in option.items()]
    return [Choice(text) for text in option]


def call_log_for(choices: Sequence[Choice]) -> CallLog | None:
    """A call log that watches the chosen modules, or None if nothing is chosen."""
    of_outputs = [choice for choice in choices if not choice.is_of_steps]
    return CallLog(lambda module: any(c.concerns(module) for c in of_outputs)) if choices else None


def add_intermediates(call_log: CallLog, choices: Sequence[Choice]) -> list[Intermediate]:
    """Appends the chosen values to the traced graph's outputs, and returns them."""
    graph = call_log.tracer.graph
    returned = [(output.module, output.tensors) for output in call_log.module_outputs]
    candidates = {value: _Candidate(node) for value, node in name_module_outputs(returned)}
    candidates |= _steps(call_log, [choice for choice in choices if choice.is_of_steps])

    chosen: dict[str, str] = {}
    for choice in choices:
        values = [value for value in candidates if choice.selects(value)]
        if not values:
            raise _nothing_matches(choice, call_log, list(candidates))
        if choice.name is not None and choice.text in values:
            values = [choice.text]
        if choice.name is not None and len(values) > 1:
            what = f"{choice.text!r} stands for {len(values)} values, and only one can be {choice.name!r}"
            raise InputError.of(Problem(what, None, f"Choose one of {', '.join(values)}."))
        chosen |= {choice.name or value: value for value in values}

    copies: dict[TracedOperation, dict[fx.Node, fx.Node]] = {}
    found = [
        Intermediate(name, value, _in_main_graph(value, candidates[value], graph, copies))
        for name, value in chosen.items()
    ]
    output = graph.output_node()
    output.args = ((*output.args[0], *(intermediate.node for intermediate in found)),)  # type: ignore[misc]
    return found


def name_module_outputs(returned: Sequence[tuple[str, Mapping[Path, T]]]) -> Iterator[tuple[str, T]]:
    """Names what modules returned, in order: "relu", then "relu#2" for its second call; "lstm[1][0]"."""
    calls = Counter[str]()
    for module, tensors in returned:
        calls[module] += 1
        call = module if calls[module] == 1 else f"{module}#{calls[module]}"
        yield from ((call + "".join(f"[{key}]" for key in path), x) for path, x in tensors.items() if call)


def _pattern(text: str) -> str:
    """The regex for a name in which a star stands for any text within one dotted part."""
    return re.escape(text).replace(r"\*", "[^.:]*")


def _steps(call_log: CallLog, choices: Sequence[Choice]) -> dict[str, _Candidate]:
    found = {}
    elementary = Elementary(call_log.tracer)
    for operation in operations_of(call_log, elementary, lambda name: any(c.concerns(name) for c in choices)):
        decomposed = operation if operation.decomposition else None
        named = {name: _Candidate(node, decomposed) for node, name in operation.steps.items()}
        named |= {name: _Candidate(node) for node, name in operation.named_results().items()}
        for name, candidate in named.items():
            if isinstance(candidate.node.meta["type"], TensorType):
                found[f"{operation.location.module}:{name}"] = candidate
    return found


def _in_main_graph(
    value: str, candidate: _Candidate, graph: fx.Graph, copies: dict[TracedOperation, dict[fx.Node, fx.Node]]
) -> fx.Node:
    """The candidate's node in the main graph. Steps are copied in beside their operator, which stays."""
    node, operation = candidate
    whole = node if operation is None else operation.calls[0]

    def refuse(reason: str, remedy: str) -> InputError:
        return InputError.of(
            Problem(f"{value} cannot be an output: {reason}", whole.meta.get("location"), remedy)
        )

    if whole.graph is not graph:
        raise refuse("it is computed inside a branch or a loop", "Return it from the model instead.")
    if operation is None or (steps := operation.decomposition) is None:
        return node
    if any(Tag.nondeterministic_seeded in getattr(n.target, "tags", ()) for n in ancestors_of([node])):
        raise refuse("its random numbers would not be those of the operator", "Choose an earlier step.")
    if steps.assumptions:
        raise refuse(f"PyTorch has this step only where {steps.assumptions[0]}", "Make those sizes static.")
    if operation not in copies:
        with graph.inserting_before(graph.output_node()):
            copies[operation] = copy_steps(steps, tensors_of(whole), graph)
        for step in operation.steps:
            copies[operation][step].meta["location"] = operation.location
    return copies[operation][node]


def _nothing_matches(choice: Choice, call_log: CallLog, values: list[str]) -> InputError:
    modules = [name for name in call_log.module_state.modules.values() if name]
    own = [value for value in values if choice.concerns(re.split(r"[:#\[]", value)[0])]
    what = f"The intermediate {choice.text!r} is no value of the model"
    if own or not any(map(choice.concerns, modules)):
        close = difflib.get_close_matches(choice.text, own or modules, _MOST_SUGGESTIONS, cutoff=0)
        suggestion = f"The closest are {', '.join(close)}. " if close else ""
        remedy = f"{suggestion}`explain` shows every name."
    elif choice.is_of_steps:
        remedy = "That module runs no operator itself. Name the submodule that does, as `explain` shows it."
    else:
        remedy = (
            "That module is never called, or returns no tensor. Choose another, or a step as MODULE:STEP."
        )
    return InputError.of(Problem(what, None, remedy))
