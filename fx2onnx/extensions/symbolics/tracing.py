"""Puts what a symbolic function builds into the trace, in place of a Function or an operator."""

import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from fx2onnx.builder.fragments import Fragment
from fx2onnx.capture.environment.eager import untraced
from fx2onnx.capture.environment.signals import Abort
from fx2onnx.capture.tracer import functionalize
from fx2onnx.capture.tracer.constants import is_constant, value_of
from fx2onnx.capture.tracer.dispatch import dispatch
from fx2onnx.capture.tracer.python_data import tensor_of
from fx2onnx.capture.tracer.scalars import DTYPE_OF_KIND, number_type_of
from fx2onnx.capture.tracer.tensors import MaybeClobbered, mark_may_alias
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.errors import Problem, Refusal, brief
from fx2onnx.core.op_schemas import bind, name_of, writes
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.pytree import flattened, map_nested
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, Size, Symbolic, is_static
from fx2onnx.core.types import TensorType
from fx2onnx.extensions.symbolics.probe_run import ProbeRun, example_value, run_probe
from fx2onnx.extensions.symbolics.recording import VARIABLES, Recorded, record_function, record_operator
from fx2onnx.extensions.symbolics.sources import Application, intercepting_functions, registered_symbolics
from fx2onnx.extensions.symbolics.values import JitTensorType

_SIZED_BY_DATA = frozenset(("Compress", "NonMaxSuppression", "NonZero", "Unique"))


class Symbolics:
    """The symbolic functions of one trace. The Functions in `exempt` are traced through."""

    def __init__(self, opset: int, exempt: Collection[type]) -> None:
        self._opset, self._exempt, self._registered = opset, exempt, registered_symbolics(opset)

    def following(self, tracer: Tracer) -> AbstractContextManager[None]:
        """A context in which a Function that has a symbolic is traced as that symbolic."""
        handle = functools.partial(self._trace_function, tracer)
        return intercepting_functions(handle, self._opset, self._exempt.__contains__)

    def dispatch(self, tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The results of the operator's registered symbolic, or NotImplemented if it has none."""
        if (
            not self._registered
            or (symbolic := self._registered.get(name_of(op) or "")) is None
            or writes(op)
        ):
            return NotImplemented
        given = list(bind(op, args, kwargs).values())
        call = _Call(tracer, f"{name_of(op)}'s symbolic", op._opname, given, "Correct it, or unregister it.")
        recorded = call.record(record_operator, symbolic, given, self._opset)
        if (inferred := _types_by_meta_function(tracer, op, args, kwargs)) is not None:
            results = call.trace(recorded, call.agreed_types(recorded, inferred))
        else:
            probe_run = run_probe(tracer, lambda args, kwargs: op(*args, **kwargs), args, kwargs)
            results = call.trace(recorded, call.inferred_types(recorded, probe_run))
        if not all(recorded.is_given):  # these are exported as without the symbolic, if the model uses them
            ours = flattened(dispatch(tracer, op, args, kwargs))
            results = [own if result is None else result for result, own in zip(results, ours)]
        if op.is_view:
            mark_may_alias(*(tracer.traced(x).storage_view.storage for x in (args[0], *results)))
        returns = op._schema.returns
        if len(returns) > 1:
            return tuple(results)
        return results if isinstance(returns[0].type, torch.ListType) else results[0]

    def _trace_function(self, tracer: Tracer, application: Application) -> Any:
        function, symbolic, args, kwargs, forward = application
        given = [args, list(kwargs.values())]
        remedy = f"Correct it, or export `forward` with fx2onnx.extend.trace_through({function.__name__})."
        call = _Call(tracer, application.name, function.__name__.lower(), given, remedy)
        recorded = call.record(record_function, symbolic, args, kwargs, self._opset)
        probe_run = run_probe(tracer, application.apply_to, args, kwargs)
        results = call.trace(recorded, call.inferred_types(recorded, probe_run))
        if tracer.has_autograd and any(isinstance(x, Tensor) and x.requires_grad for x in flattened(given)):
            forward()  # for what it saves for `backward`
        for index, argument in probe_run.written.items():
            functionalize.write(tracer, argument, results[index])
            results[index] = argument
        for argument in probe_run.spoilt:  # the symbolic does not say what they hold now
            storage = tracer.traced(argument).storage_view.storage
            tracer.overwrite(storage, MaybeClobbered(tracer.locator.here()))
        is_single = recorded.is_single if probe_run.results is None else probe_run.is_single
        return results[0] if is_single else tuple(results)


class _Call:
    """One call of a symbolic function in a trace."""

    def __init__(self, tracer: Tracer, name: str, step: str, args: Any, remedy: str) -> None:
        self._tracer, self._name, self._step, self._remedy = tracer, name, step, remedy
        self._sizes: dict[Any, Symbolic] = {}  # by the names that they have in the fragment
        variables = (arg for arg in flattened(args) if isinstance(arg, VARIABLES))
        self._described = {id(arg): self._describe(arg) for arg in variables}

    def abort(self, reason: str, error: Exception | None = None) -> NoReturn:
        """Ends the trace, at the symbolic's line if it raised."""
        locator = self._tracer.locator
        location = locator.of_exception(error) if error else None
        location = location if location and location.file else locator.here()
        raise Abort(Problem(f"{self._name} cannot be run. {reason}", location, self._remedy))

    def record(self, record: Callable[..., Recorded], *arguments: Any) -> Recorded:
        """Runs the symbolic by one of the functions of `recording`."""
        try:
            with untraced():
                return record(*arguments, lambda arg: self._described[id(arg)])
        except Exception as error:
            is_ours = isinstance(error, Refusal)
            self.abort(str(error) if is_ours else f"{type(error).__name__}: {brief(error)}", error)

    def agreed_types(self, recorded: Recorded, inferred: Sequence[TensorType]) -> list[TensorType]:
        """The types that an operator's meta function gives, unless the symbolic's contradict them."""
        types = []
        for built, typed in zip(_output_types(recorded), self._given(recorded, inferred)):
            dims = typed.shape if built.dims is None else built.dims
            clashes = any(isinstance(m, int) and is_static(n) and m != n for m, n in zip(dims, typed.shape))
            if clashes or len(dims) != len(typed.shape):
                self.abort(f"It gives the shape {list(dims)}, but the operator gives {typed}.")
            types.append(TensorType.contiguous(built.element or typed.dtype, typed.shape))
        return types

    def inferred_types(self, recorded: Recorded, probe_run: ProbeRun) -> list[TensorType]:
        """The types that ONNX infers or `setType` declares. The real code gives only dtypes and ranks.

        Its sizes may be a dummy's, so a size that the symbolic leaves open is read at run time.
        """
        built_types = _output_types(recorded)
        reals = self._given(recorded, probe_run.results) if probe_run.results else [None] * len(built_types)
        nodes = recorded.model.graph.node
        is_declared = any(node.domain for node in nodes)
        is_like_the_example = not any(node.op_type in _SIZED_BY_DATA for node in nodes) and all(
            self._tracer.shape_env.hint(size.expr) is not None for size in self._sizes.values()
        )
        types = []
        for built, real in zip(built_types, reals):
            if isinstance(real, Tensor):
                built = built.completed_by(JitTensorType(real.dtype, (None,) * real.ndim))
            if built.element is None or built.dims is None:
                failure = probe_run.failure or "it returns no tensor there"
                self.abort(
                    f"Call setType on its results: running the real code does not tell them ({failure})"
                )
            hints: Sequence[int | None] = [None] * len(built.dims)
            if isinstance(real, Tensor) and real.ndim == len(built.dims) and is_like_the_example:
                hints = real.shape
            shape = [self._size(dim, hint, is_declared) for dim, hint in zip(built.dims, hints)]
            types.append(TensorType.contiguous(built.element, shape))
        return types

    def trace(self, recorded: Recorded, types: Sequence[TensorType]) -> list[Any]:
        """Adds the fragment's node. Returns its results, with None for each that the symbolic left out."""
        tracer, fragment = self._tracer, Fragment(self._name, recorded.model)
        with tracer.reentered():
            tensors = [
                x if isinstance(x, Tensor) else tensor_of(x, DTYPE_OF_KIND[number_type_of(x)])
                for x in recorded.inputs
            ]
        inputs = tuple(map(tracer.argument, tensors))
        node = tracer.node(Primitive.FRAGMENT, (fragment, inputs), {}, tuple(types), name=self._step)
        node.meta["constant"] = (
            fragment.is_standard and not fragment.is_random and all(map(is_constant, inputs))
        )
        results = iter(tracer.results(node))
        return [next(results) if is_given else None for is_given in recorded.is_given]

    def _describe(self, arg: Any) -> tuple[JitTensorType, Callable[[], Tensor] | None]:
        if isinstance(arg, SYMBOLIC_TYPES):
            return JitTensorType(DTYPE_OF_KIND[number_type_of(arg)], ()), None
        node = self._tracer.argument(arg)
        typed = node.meta["type"]
        if typed.dtype.is_complex:
            self.abort("It is given a complex tensor, which ONNX cannot hold.")
        shape = [self._tracer.shape_env.current(size) for size in typed.shape]
        self._sizes |= {f"%{size}": size for size in shape if not is_static(size)}
        dims = tuple(size if is_static(size) else f"%{size}" for size in shape)
        is_readable = is_constant(node) and not isinstance(arg, nn.Parameter)
        return JitTensorType(typed.dtype, dims), functools.partial(value_of, node) if is_readable else None

    def _given(self, recorded: Recorded, results: Sequence[Any]) -> list[Any]:
        """Those of the real code's results that the symbolic gives too."""
        if len(results) != len(recorded.is_given):
            self.abort(f"It returns {len(recorded.is_given)} value(s) in place of {len(results)}.")
        return [result for result, is_given in zip(results, recorded.is_given) if is_given]

    def _size(self, dim: int | str | None, hint: int | None, is_declared: bool) -> Size:
        """A result's size. One that rests on `setType` is not believed if the real code has another."""
        size = dim if isinstance(dim, int) else self._sizes.get(dim)
        if size is None or (is_declared and hint not in (None, example_value(self._tracer, size))):
            size = self._tracer.shape_env.new_size(hint)
            self._tracer.shape_env.presumed.add(size.expr)
        return size


def _output_types(recorded: Recorded) -> list[JitTensorType]:
    return [JitTensorType.of(output.type) for output in recorded.model.graph.output]


def _types_by_meta_function(
    tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[TensorType] | None:
    """The types of the operator's results, or None if it has no meta function or returns no tensors."""

    def type_of(arg: Any) -> Any:
        return tracer.traced(arg).storage_view.type if isinstance(arg, Tensor) else tracer.argument(arg)

    with suppress(RuntimeError):
        named = {name: map_nested(type_of, arg) for name, arg in kwargs.items()}
        types = list(flattened(tracer.infer(op, map_nested(type_of, args), named).result))
        return types if all(isinstance(typed, TensorType) for typed in types) else None
    return None
