"""Builds the graph again as it was at any stage: as lowered, after some rewrites, or after a user's pass."""

import copy
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import onnx_ir as ir
from torch import fx

from fx2onnx import passes
from fx2onnx.builder import Origin, Value
from fx2onnx.builder.fragments import unseal_fragments
from fx2onnx.core.fx_graph import with_inner_nodes
from fx2onnx.pipeline.stages import Conversion
from fx2onnx.runtime.probe import visible_values
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Version(Generic[Key]):
    """A graph that can be run, and its values by a key that they have in other versions too."""

    subject: GraphUnderTest
    values: dict[Key, ir.Value]

    @classmethod
    def by_name(cls: type["Version[Any]"], subject: GraphUnderTest) -> "Version[Any]":
        return cls(subject, {value.name: value for value in visible_values(subject.model.graph)})


@dataclass(frozen=True)
class Rewrite:
    rule: str
    origin: Origin


class _Stop(BaseException):
    """Not an Exception, so that no pass takes it for a failure of its own."""


class Versions:
    """Exports are deterministic, so stopping after so many rewrites always gives the same graph."""

    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion

    def lowered(self) -> Version[fx.Node]:
        model, interpreter = self._conversion.interpret()
        passes.remove_dead_code(model)
        steps = with_inner_nodes(self._conversion.captured.graph.nodes)
        values = {step: value for step in steps if isinstance(value := interpreter.env.get(step), Value)}
        return self._runnable(model, {step: value for step, value in values.items() if _is_alive(value)})

    def finished(self, user_passes: int) -> tuple[Version[str], list[Rewrite]]:
        """With our passes, whose rewrites are listed, and this many of the user's."""
        rewrites: list[Rewrite] = []
        conversion = self._with_user_passes(user_passes)
        model, interpreter = conversion.interpret()
        model.meta["listener"] = lambda rule, origin: rewrites.append(Rewrite(rule, origin))
        return Version.by_name(GraphUnderTest.of(conversion.finish(model, interpreter))), rewrites

    def after(self, rewrites: int) -> Version[str]:
        """With the first so many rewrites, of which there must be as many."""
        conversion = self._with_user_passes(0)
        model, interpreter = conversion.interpret()
        to_go = iter(range(rewrites - 1))

        def stop_in_time(rule: str, origin: Origin) -> None:
            if next(to_go, None) is None:
                raise _Stop

        model.meta["listener"] = stop_in_time
        with suppress(_Stop):
            conversion.finish(model, interpreter) if rewrites else None
        del model.meta["listener"]
        passes.remove_dead_code(model)
        return self._runnable(model, {value.name or "": value for value in visible_values(model.graph)})

    def _with_user_passes(self, count: int) -> Conversion:
        conversion, options = copy.copy(self._conversion), self._conversion.options
        extensions = replace(options.extensions, passes=options.extensions.passes[:count])
        conversion.options = replace(options, extensions=extensions)
        return conversion

    def _runnable(self, model: ir.Model, values: Mapping[Key, Any]) -> Version[Key]:
        """Widening replaces values, so each is given a reader that shows what took its place."""
        readers: dict[Key, ir.Node] = {}
        for key, value in values.items():
            if (producer := value.producer()) is not None:
                readers[key] = ir.Node("", "Identity", [value], outputs=[Value(value.typed)])
                producer.append(readers[key])
        passes.legalize_dtypes(model, self._conversion.options.native_dtypes)
        unseal_fragments(model)
        heirs = {key: readers[key].inputs[0] if key in readers else value for key, value in values.items()}
        for reader in readers.values():
            assert reader.graph is not None
            reader.graph.remove(reader, safe=True)
        return Version(GraphUnderTest.of(model), heirs)  # type: ignore[arg-type]


def _is_alive(value: Value) -> bool:
    producer = value.producer()
    if producer is None:
        return True
    return producer.graph is not None and bool(value.uses() or value.is_graph_output())
