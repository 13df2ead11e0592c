"""The interpreter: types, sizes, locations and decomposition are handled here, once for all lowerings."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from fx2onnx.builder import Builder, DType, Origin, Type, Value
from fx2onnx.builder.emitter import DTYPE_OF_KIND
from fx2onnx.capture.driver import Captured
from fx2onnx.core.dtypes import onnx_dtype
from fx2onnx.core.errors import Problem, Refusal, WarningKind, brief
from fx2onnx.core.op_schemas import name_of
from fx2onnx.core.pytree import flattened
from fx2onnx.core.signature import Input
from fx2onnx.core.symbolic import Symbolic, expr_of, is_static
from fx2onnx.core.types import OptionalType, SequenceType, TensorType
from fx2onnx.interpreter.binding import call_lowering
from fx2onnx.interpreter.failures import Failure, stand_in
from fx2onnx.interpreter.weights import Replacements, weight_value
from fx2onnx.lowering import Lowering

_NO_LOWERING = (
    "It has no lowering. Move the call out of the model, add it to custom_translation_table, "
    "or see fx2onnx.extend."
)


@dataclass(frozen=True)
class Body:
    """A branch's arm or a loop's body, as its lowering gets it. Calling it emits its nodes."""

    interpreter: "Interpreter"
    graph: fx.Graph

    @property
    def input_types(self) -> list[Type]:
        return [
            self.interpreter.type_of(node.meta["type"]) for node in self.graph.find_nodes(op="placeholder")
        ]

    def __call__(self, *inputs: Value) -> list[Any]:
        return self.interpreter.run_graph(self.graph, inputs)


class Interpreter(fx.Interpreter):
    def __init__(self, captured: Captured, g: Builder, lowerings: Mapping[Any, Lowering]) -> None:
        super().__init__(nn.Module(), garbage_collect_values=False, graph=captured.graph)
        self.extra_traceback = False
        self._captured, self._g, self._lowerings = captured, g, lowerings
        self._resolved = captured.sizes.resolved
        self._types: dict[Any, Type] = {}
        self._decomposing: list[Any] = []
        self.replaced_weights: Replacements = {}
        self.custom_lowerings: Mapping[Any, Lowering] = {}
        self.warnings: list[Problem] = []

    def lower(self, inputs: Sequence[Input], state_as_inputs: bool) -> None:
        """Fills the builder's main graph."""
        g, captured = self._g, self._captured
        placeholders = captured.graph.find_nodes(op="placeholder")
        values = [g.input(e.name, self.type_of(node.meta["type"])) for e, node in zip(inputs, placeholders)]
        for update in captured.updates if state_as_inputs else ():
            self.env[update.before] = g.input(update.name, self.type_of(update.before.meta["type"]))
        self._locate_symbols(dict(zip(placeholders, values)))
        with g.active():
            g.set_outputs(self.run_graph(captured.graph, values))

    def run_graph(self, graph: fx.Graph, inputs: Sequence[Value]) -> Any:
        g = self._g
        outer = self.args_iter if hasattr(self, "args_iter") else None, g.origin, g.results
        self.args_iter: Iterator[Any] = iter(inputs)
        try:
            for node in graph.nodes:
                self.env[node] = self.run_node(node)
            return self.env[node]
        finally:
            self.args_iter, g.origin, g.results = outer  # type: ignore[assignment]

    def run_node(self, n: fx.Node) -> Any:
        if n.op == "placeholder":
            return self._settle(next(self.args_iter), n.meta["type"], fresh=())
        if n.op == "get_attr":
            return (
                self.env[n]
                if n in self.env
                else weight_value(self._g, n.meta["weight"], self.replaced_weights)
            )
        if n.op == "output":
            return self._argument(n.args[0])
        if n.target is operator.getitem:
            return self.env[n.args[0]][n.args[1]]  # type: ignore[index]
        return self._call(n)

    def type_of(self, typed: Any) -> Type:
        if isinstance(typed, SequenceType):
            dims = self._g.known_dims([*map(self._resolved, typed.shape), *[2] * typed.dtype.is_complex])
            return Type(onnx_dtype(typed.dtype), dims, "sequence")
        if isinstance(typed, OptionalType):
            return replace(self.type_of(typed.content), container="optional")
        if not isinstance(typed, TensorType):
            return Type(DTYPE_OF_KIND[typed.kind if isinstance(typed, Symbolic) else type(typed)], ())
        if typed not in self._types:
            dims = (*map(self._resolved, typed.shape), *[2] * typed.dtype.is_complex)
            self._types[typed] = Type(onnx_dtype(typed.dtype), dims)
        return self._types[typed]

    def _call(self, node: fx.Node) -> Any:
        g, typed = self._g, node.meta["type"]
        if not self._decomposing:
            g.origin = Origin(node.meta["location"], node.name)
        args = self._argument(node.args)
        kwargs = {name: self._argument(arg) for name, arg in node.kwargs.items()}
        start = len(g.emitted)
        try:
            g.results = [self.type_of(t) for t in flattened(typed) if t is not None]
            result = self._lower(node, args, kwargs)
            if isinstance(result, tuple):
                result = [
                    self._fail(node, [*flattened(args)], item)[index] if isinstance(item, Refusal) else item
                    for index, item in enumerate(result)
                ]
            return self._settle(result, typed, g.emitted[start:])
        except Exception as error:
            if self._decomposing:
                raise Refusal(f"It decomposes into {node.target}. {_reason(error)}") from error
            return self._fail(node, [*flattened(args), *kwargs.values()], error)

    def _lower(self, node: fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
        ours = self._lowerings.get(node.target) or self._lowerings.get(name_of(node.target))
        for lowering in (self.custom_lowerings.get(node.target), ours):
            if lowering is not None and (lowering.takes_complex or not _has_complex(node)):
                result = call_lowering(self._g, lowering, node, args, kwargs)
                if result is not NotImplemented:
                    return result
        try:
            decomposition = None if node.target in self._decomposing else self._captured.decompose(node)
        except Refusal:
            if not node.meta.get("refusal"):
                raise
            decomposition = None
        if decomposition is None:
            raise node.meta.get("refusal") or Refusal(_NO_LOWERING)

        for condition in decomposition.assumptions:
            self._assume(self._resolved(Symbolic(condition)), node)
        self._define_symbols()
        self._decomposing.append(node.target)
        try:
            tensors = [
                value for value in flattened([args, list(kwargs.values())]) if isinstance(value, Value)
            ]
            return self.run_graph(decomposition.graph, tensors)
        finally:
            self._decomposing.pop()

    def _assume(self, condition: bool | Symbolic, node: fx.Node) -> None:
        if condition is not True:
            location = self._g.origin.location
            self._g.check(condition, f"{location.source} needs {condition}")
            what = f"The graph holds only where {condition}, and fails at run time elsewhere."
            reason = f"PyTorch's decomposition of {node.target} depends on it."
            self.warnings.append(Problem(what, location, reason, WarningKind.RESTRICTED))

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, fx.Node):
            return self.env[arg]
        if isinstance(arg, (tuple, list)):
            return [self._argument(item) for item in arg]
        if isinstance(arg, torch.dtype):
            return onnx_dtype(arg)
        return Body(self, arg) if isinstance(arg, fx.Graph) else self._resolved(arg)

    def _settle(self, result: Any, typed: Any, fresh: Sequence[Any]) -> Any:
        """Checks a result against its traced type, and notes the symbols that it brings."""
        g = self._g
        if typed is None:
            return None
        if isinstance(typed, tuple):
            return [self._settle(*pair, fresh) for pair in zip(result, typed, strict=True)]
        wanted = self.type_of(typed)
        value = g.value(result, wanted.dtype)
        if isinstance(typed, Symbolic):
            _bind(g, self._resolved(typed), g.reshape(value, ()))
        elif isinstance(typed, TensorType):
            clashes = any(is_static(m, n) and m != n for m, n in zip(value.dims, wanted.dims))
            if value.rank != wanted.rank or clashes:
                raise TypeError(f"the result is {value.typed}, not {wanted}")
            is_new = value is not result or value.producer() in fresh
            if is_new and value.const_value is None:
                value.retype(wanted)
            g.sizes.observe(value, wanted.dims)
        return value

    def _fail(self, node: fx.Node, arguments: list[Any], error: Exception) -> Any:
        inputs = [value for value in arguments if isinstance(value, Value)]
        shown = ", ".join(str(self._shown(source.meta["type"])) for source in node.all_input_nodes)
        target = node.meta.get("within", node.target)
        name = str(target).removesuffix(".default")
        reason = (
            _reason(error) if target is node.target else f"It expands into {node.target}. {_reason(error)}"
        )
        failure = Failure(target, Problem(f"{name}({shown})", node.meta["location"], reason), error)
        typed = node.meta["type"]
        leaves = [t for t in flattened(typed) if t is not None]
        types = [self.type_of(t) if not isinstance(t, TensorType) else self._any_type(t) for t in leaves]
        values = iter(stand_in(self._g, failure, inputs, types))
        if typed is None:
            raise error
        result = _like(typed, values)
        return self._settle(result, typed, ()) if isinstance(typed, Symbolic) else result

    def _shown(self, typed: Any) -> Any:
        return (
            replace(typed, shape=tuple(map(self._resolved, typed.shape)))
            if isinstance(typed, TensorType)
            else typed
        )

    def _any_type(self, typed: TensorType) -> Type:
        try:
            return self.type_of(typed)
        except Refusal:
            return Type(DType.UNDEFINED, tuple(map(self._resolved, typed.shape)))

    def _locate_symbols(self, inputs: Mapping[fx.Node, Value]) -> None:
        g, sizes = self._g, self._captured.sizes
        named: dict[Any, Any] = {value.name: value for value in g.model.graph.inputs}
        for symbol, size in sizes.sizes.items():
            resolved = self._resolved(Symbolic(symbol))
            # An optional input cannot be asked for its size unless it is there.
            axes = [(named[name], axis) for name, axis in size.axes if named[name].typed.container is None]
            if axes and isinstance(resolved, Symbolic) and str(resolved) == size.dimension.name:
                g.sizes.input_axes[resolved.expr] = [*axes]
        self._define_symbols()

    def _define_symbols(self) -> None:
        known = self._g.sizes.definitions
        for symbol, expr in list(self._captured.definitions.items())[len(known) :]:
            known[expr_of(self._resolved(Symbolic(symbol)))] = expr_of(self._resolved(Symbolic(expr)))


def _bind(g: Builder, number: Symbolic, scalar: Value) -> None:
    g.sizes.bind(number, scalar)
    if number.kind is bool:  # torch writes it as `symbol == 1`
        g.sizes.bind(Symbolic(number.expr.lhs), g.cast(scalar, DType.INT64))


def _has_complex(node: fx.Node) -> bool:
    types = flattened([node.meta["type"], *(source.meta["type"] for source in node.all_input_nodes)])
    return any(isinstance(typed, TensorType) and typed.dtype.is_complex for typed in types)


def _reason(error: Exception) -> str:
    if isinstance(error, Refusal):
        return str(error)
    return f"Its lowering failed ({type(error).__name__}: {brief(error)[:150]}). Please report this."


def _like(typed: Any, values: Iterator[Value]) -> Any:
    return (
        [_like(item, values) for item in typed]
        if isinstance(typed, tuple)
        else None
        if typed is None
        else next(values)
    )
