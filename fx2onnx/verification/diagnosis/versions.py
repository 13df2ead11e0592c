"""Builds the graph again as it was at any stage: as lowered, after some rewrites, or after a user's pass."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import onnx_ir as ir
from torch import fx

from fx2onnx.builder import Builder, Origin, Value
from fx2onnx.core.fx_graph import with_inner_nodes
from fx2onnx.core.warning import WarningList
from fx2onnx.passes import LEGALIZATIONS, Pass, remove_dead_code
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.pipeline.stages import Observer, build
from fx2onnx.runtime.probe import visible_values
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Version(Generic[Key]):
    """A graph that can be run, and its values by a key that they have in other versions too."""

    tested: GraphUnderTest
    values: dict[Key, ir.Value]

    @classmethod
    def by_name(cls: type["Version[Any]"], tested: GraphUnderTest) -> "Version[Any]":
        """The version whose values are keyed by their names."""
        return cls(tested, {value.name: value for value in visible_values(tested.model.graph)})


@dataclass(frozen=True)
class Rewrite:
    """One application of a rewrite rule, and the origin of the node that it rewrote."""

    rule: str
    origin: Origin


class _Stop(BaseException):
    """Ends a pass after a rewrite. Not an Exception, so that no pass takes it for a failure of its own."""


class Versions:
    """Builds earlier versions of an export. Exports are deterministic, so each is always the same graph."""

    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion

    def lowered(self) -> Version[fx.Node]:
        """The graph as the lowerings emit it, with the value of each traced node."""
        observer = _Lowered()
        return observer.version_of(self._build(observer, user_passes=0))

    def after(self, rewrites: int) -> Version[str]:
        """The graph after the first so many rewrites, with its values by name."""
        observer = _Rewritten(rewrites)
        return observer.version_of(self._build(observer, user_passes=0))

    def finished(self, user_passes: int) -> tuple[Version[str], list[Rewrite]]:
        """The graph after our passes and this many of the user's, and the list of our rewrites."""
        log = _RewriteLog()
        return Version.by_name(GraphUnderTest.of(self._build(log, user_passes))), log.rewrites

    def _build(self, observer: Observer, user_passes: int) -> ir.Model:
        options = self._conversion.options
        extensions = replace(options.extensions, passes=options.extensions.passes[:user_passes])
        options = replace(options, extensions=extensions)
        return build(replace(self._conversion, options=options, warnings=WarningList()), observer)


class _RewriteLog(Observer):
    """Lists the rewrites of a build, in order."""

    def __init__(self) -> None:
        self.rewrites: list[Rewrite] = []

    def rewrote(self, rule: str, origin: Origin) -> None:
        self.rewrites.append(Rewrite(rule, origin))


class _Partial(Observer, Generic[Key]):
    """Lets only so many rewrites optimize the graph, and follows its values through legalization."""

    def __init__(self, rewrites: int) -> None:
        self._rewrites_left = rewrites
        self._values: dict[Key, Any] = {}
        self._consumers: dict[Key, ir.Node] = {}

    def values_in(self, model: ir.Model) -> dict[Key, Any]:
        """The values to follow, by their keys."""
        raise NotImplementedError

    def rewrote(self, rule: str, origin: Origin) -> None:
        self._rewrites_left -= 1
        if self._rewrites_left == 0:
            raise _Stop

    def run_pass(self, onnx_pass: Pass, g: Builder) -> None:
        if onnx_pass is LEGALIZATIONS[0]:
            self._rewrites_left = 0  # legalization is never cut short
            remove_dead_code(g.model)
            self._follow(self.values_in(g.model))
        if onnx_pass in LEGALIZATIONS or self._rewrites_left > 0:
            with suppress(_Stop):
                onnx_pass(g)

    def version_of(self, model: ir.Model) -> Version[Key]:
        """The built model, with whatever took the place of each value that was followed."""
        for key, consumer in self._consumers.items():
            self._values[key] = consumer.inputs[0]
            assert consumer.graph is not None
            consumer.graph.remove(consumer, safe=True)
        return Version(GraphUnderTest.of(model), self._values)

    def _follow(self, values: dict[Key, Any]) -> None:
        """Gives each value an Identity consumer, whose input shows what legalization replaces it by."""
        self._values = values
        for key, value in values.items():
            if (producer := value.producer()) is not None:
                self._consumers[key] = ir.Node("", "Identity", [value], outputs=[Value(value.typed)])
                producer.append(self._consumers[key])


class _Lowered(_Partial[fx.Node]):
    """Allows no rewrite, and follows the value of each traced node."""

    def __init__(self) -> None:
        super().__init__(rewrites=0)
        self._lowered: dict[fx.Node, Any] = {}

    def lowered(self, conversion: Conversion, model: ir.Model, values: Mapping[fx.Node, Any]) -> None:
        self._lowered = {node: values.get(node) for node in with_inner_nodes(conversion.captured.graph.nodes)}

    def values_in(self, model: ir.Model) -> dict[fx.Node, Any]:
        return {node: v for node, v in self._lowered.items() if isinstance(v, Value) and _is_alive(v)}


class _Rewritten(_Partial[str]):
    """Allows a number of rewrites, and follows values by name."""

    def values_in(self, model: ir.Model) -> dict[str, Any]:
        return {value.name or "": value for value in visible_values(model.graph)}


def _is_alive(value: Value) -> bool:
    producer = value.producer()
    if producer is None:
        return True
    return producer.graph is not None and bool(value.uses() or value.is_graph_output())
