"""Infers an operator's result types from its arguments' types, once for each distinct call."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import Max

from fx2onnx.capture.shapes.layouts import DimOrder, dense_type, pointwise_order
from fx2onnx.capture.shapes.meta_guards import GuardSensitivity
from fx2onnx.capture.shapes.meta_registry import META_FUNCTIONS, broadcast, is_guard_free, is_pointwise
from fx2onnx.capture.shapes.shape_env import TracingShapeEnv
from fx2onnx.capture.shapes.sketches import Sketch, Sketching
from fx2onnx.core.pytree import flattened, map_nested
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, Symbolic, expr_of, from_expr, symbols_of
from fx2onnx.core.types import TensorType

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Inferred:
    """The result types of one call, its aliasing, and the conditions on sizes that they rest on."""

    result: Any  # a type, a number, None, or a tuple of those
    is_view: bool = False  # of the first argument
    is_identity: bool = False  # eager returns the first argument itself
    depends_on_data: bool = False
    requirements: tuple[Boolean, ...] = ()
    assumptions: tuple[Boolean, ...] = ()
    may_alias: bool = False  # a view of the first argument at some sizes, and a copy at others


def sizes_in(types: Any) -> set[sympy.Basic]:
    """The symbolic sizes of the tensor types in a nest."""
    tensors = (typed for typed in flattened(types) if isinstance(typed, TensorType))
    return {size.expr for typed in tensors for size in typed.shape if isinstance(size, Symbolic)}


def call_key(
    shape_env: TracingShapeEnv, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """A key that is equal for calls that behave alike.

    1, 1.0 and True differ, as do calls in branches that know different facts.
    """
    given = list(flattened((args, tuple(kwargs.values()))))
    numbers = [repr(x) for x in given if isinstance(x, (bool, float))]
    branches = shape_env.facts.maps[:-1]
    symbols = _current_symbols(shape_env, given) if branches else None
    # Even no facts differ from None, since the example's sizes may not hold in a branch.
    facts = _facts_on(shape_env, symbols, branches) if symbols else None
    return op, args, *kwargs.items(), *numbers, facts, torch.get_default_dtype()


def _symbols_in(arguments: Iterable[Any]) -> set[sympy.Symbol]:
    parts = (n for x in arguments for n in ((*x.shape, *x.strides) if isinstance(x, TensorType) else (x,)))
    return {symbol for n in parts if isinstance(n, Symbolic) for symbol in symbols_of(n.expr)}


def _current_symbols(shape_env: TracingShapeEnv, arguments: Iterable[Any]) -> set[sympy.Symbol]:
    return {s for symbol in _symbols_in(arguments) for s in symbols_of(shape_env.replace(symbol))}


def _facts_on(
    shape_env: TracingShapeEnv, symbols: set[sympy.Symbol], scopes: Iterable[Any]
) -> frozenset[Any]:
    """What these scopes know of the symbols, and of no others."""
    facts = (fact for scope in scopes for fact in scope.items() if isinstance(fact[0], sympy.Basic))
    return frozenset(fact for fact in facts if symbols_of(shape_env.replace(fact[0])) <= symbols)


class Inference:
    """Runs meta functions on fake tensors, with a cache, so that repeated layers cost a lookup each."""

    def __init__(self, shape_env: TracingShapeEnv) -> None:
        self._shape_env = shape_env
        self._mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True, static_shapes=False)
        self._mode.cache_enabled = False  # torch's cache is slower than a miss when sizes are symbolic
        self._known: dict[tuple[Any, ...], Inferred] = {}
        self._earlier: dict[Any, Inferred] = {}
        self._fakes: dict[tuple[TensorType, bool], torch.Tensor] = {}
        self._firsts: list[torch.Tensor] = []  # the fakes of the present call's first argument and its views
        self._sketching = Sketching(shape_env, self._mode, self._fake)

    def __call__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inferred:
        """Infers a call. Tensors are given as their types, and symbolic numbers as `Symbolic`."""
        key = call_key(self._shape_env, op, args, kwargs)
        inferred = self._known.get(key)
        if inferred is None:
            inferred = self._recall_or_infer(key, op, args, kwargs)
            simpler = dict(_simpler_last(c) for c in inferred.requirements if isinstance(c, sympy.Eq))
            result = map_nested(lambda typed: self._simplified(typed, simpler), inferred.result)
            inferred = replace(inferred, result=result)
            if not inferred.depends_on_data:
                self._known[key] = inferred
        for condition in inferred.requirements:
            self._shape_env.guard_handler.refine(condition)
        for condition in inferred.assumptions:
            self._shape_env.guard_handler.assume_with_check(condition)
        return inferred

    def share(self, earlier: dict[Any, Inferred]) -> None:
        """Reuses, and adds to, what other traces inferred."""
        self._earlier = earlier

    def _recall_or_infer(
        self, key: Any, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Inferred:
        shape_env = self._shape_env
        symbols = _current_symbols(shape_env, flattened((args, tuple(kwargs.values()))))
        # A symbol's name may mean something else in another trace, so all that is known of it is in the key.
        facts = _facts_on(shape_env, symbols, shape_env.facts.maps[-1:]) if symbols else None
        key = key, frozenset(map(shape_env.declaration_of, symbols)), facts, *shape_env.substitutions.items()
        if key not in self._earlier:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                inferred = self._infer(op, args, kwargs)
            used = _symbols_in(flattened(inferred.result)).union(*map(symbols_of, inferred.requirements))
            if inferred.depends_on_data or inferred.assumptions or not used <= symbols:
                return inferred
            self._earlier[key] = inferred
        return self._earlier[key]

    def _infer(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inferred:
        shape_env = self._shape_env
        unbacked_before = shape_env.unbacked_symint_counter
        sizes = sizes_in((args, tuple(kwargs.values())))
        sensitivity = GuardSensitivity(shape_env, lambda: self._run(op, args, kwargs), sizes)
        inferred, handler = sensitivity.result, sensitivity.handler
        depends_on_data = shape_env.unbacked_symint_counter != unbacked_before
        shape_env.pending_fresh_unbacked_symbols.clear()

        result, assumptions = inferred.result, list(handler.assumptions)
        if not depends_on_data and not is_guard_free(op):
            for condition, other in sensitivity.alternatives():
                # The meta function also succeeds with this guard reversed, so it is no precondition.
                handler.requirements = [c for c in handler.requirements if c != condition]
                inferred = replace(
                    inferred,
                    is_identity=inferred.is_identity and other.is_identity,
                    may_alias=inferred.may_alias or inferred.is_view != other.is_view,
                )
                if _type_key(other.result) == _type_key(result):
                    result = self._joined(result, other.result)
                else:
                    assumptions.append(condition)

        return replace(
            inferred,
            result=result,
            depends_on_data=depends_on_data,
            requirements=tuple(dict.fromkeys(handler.requirements)),
            assumptions=tuple(dict.fromkeys(assumptions)),
        )

    def _run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inferred:
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, TensorType)]
        if is_pointwise(op) and sizes_in(tensors) and (order := pointwise_order(tensors)) is not None:
            return self._run_pointwise(op, args, kwargs, tensors, order)
        self._mode.epoch += 1  # a fake stands for every tensor of its type, so it must remember no data
        self._firsts.clear()
        is_ours = op in META_FUNCTIONS
        tensor_of = self._sketching.sketch if is_ours else self._fake

        def given(arg: Any, is_first: bool = False) -> Any:
            if isinstance(arg, tuple):
                return list(map(given, arg))
            if isinstance(arg, TensorType):
                return tensor_of(arg, is_first)
            return CPU if isinstance(arg, torch.device) else self._shape_env.wrap(arg)

        with self._sketching if is_ours else self._mode, enable_python_dispatcher():
            operands = [given(arg, is_first=index == 0) for index, arg in enumerate(args)]
            result = META_FUNCTIONS.get(op, op)(*operands, **{name: given(x) for name, x in kwargs.items()})
        is_view = any(self._is_of_first(item) for item in flattened(result) if isinstance(item, torch.Tensor))
        is_identity = is_view and (result is operands[0] or result is self._fakes.get((args[0], True)))
        return Inferred(map_nested(self._type_of, result), is_view, is_identity)

    def _is_of_first(self, x: torch.Tensor) -> bool:
        """Whether a result shares storage with the operator's first argument."""
        if isinstance(x, Sketch):
            return x.is_of_first
        return any(torch._C._is_alias_of(first, x) for first in self._firsts)  # type: ignore[attr-defined]

    def _run_pointwise(
        self,
        op: OpOverload,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[TensorType],
        order: DimOrder,
    ) -> Inferred:
        """Infers a pointwise call. Torch gives only the dtype, since its stride computation is slow."""

        def shrunk(arg: Any) -> Any:
            return (
                TensorType.contiguous(arg.dtype, [1] * min(len(arg.shape), 1))
                if isinstance(arg, TensorType)
                else arg
            )

        sample = self(op, tuple(map(shrunk, args)), {name: shrunk(arg) for name, arg in kwargs.items()})
        sizes = broadcast(*([self._shape_env.wrap(size) for size in typed.shape] for typed in tensors))
        shape = [self._shape_env.unwrap(size) for size in sizes]
        if sample.is_view:  # as `positive` is
            return replace(sample, result=tensors[0])
        return replace(sample, result=map_nested(lambda x: dense_type(x.dtype, shape, order), sample.result))

    def _fake(self, arg: TensorType, is_first: bool) -> torch.Tensor:
        if (arg, is_first) not in self._fakes:
            shape, strides = ([self._shape_env.wrap(n) for n in sizes] for sizes in (arg.shape, arg.strides))
            with no_dispatch(), no_python_dispatcher():  # dispatching the call would take thrice as long
                meta = torch.empty_strided(shape, strides, dtype=arg.dtype, device="meta")
            self._fakes[arg, is_first] = FakeTensor(self._mode, meta, CPU)
        if is_first:
            self._firsts.append(self._fakes[arg, is_first])
        return self._fakes[arg, is_first]

    def _type_of(self, result: Any) -> Any:
        unwrap = self._shape_env.unwrap
        if isinstance(result, Sketch):
            typed = result.typed
            return TensorType(typed.dtype, typed.shape, tuple(map(_without_floor, typed.strides)))
        if isinstance(result, torch.Tensor):
            if result.layout != torch.strided:
                raise NotImplementedError(f"ONNX has no {result.layout} tensors; use dense ones")
            strides = tuple(_without_floor(unwrap(stride)) for stride in result.stride())
            return TensorType(result.dtype, tuple(map(unwrap, result.shape)), strides)
        return unwrap(result) if isinstance(result, SYMBOLIC_TYPES) else result

    def _joined(self, result: Any, other: Any) -> Any:
        """The result, with a new symbol for each size that has another formula under other conditions."""
        if isinstance(result, tuple):
            return tuple(map(self._joined, result, other))
        if not isinstance(result, TensorType) or result.shape == other.shape:
            return result
        new_size, hint = self._shape_env.new_size, self._shape_env.hint
        shape = [a if a == b else new_size(hint(expr_of(a))) for a, b in zip(result.shape, other.shape)]
        return TensorType.contiguous(result.dtype, shape)

    def _simplified(self, typed: Any, simpler: dict[sympy.Basic, sympy.Basic]) -> Any:
        """The type with each size in its simplest known form, and complex sizes named."""
        if not isinstance(typed, TensorType):
            return typed
        chosen = (
            from_expr(simpler.get(n.expr, n.expr)) if isinstance(n, Symbolic) else n for n in typed.shape
        )
        shape = tuple(map(self._shape_env.name_subexpression, chosen))
        if typed.is_contiguous:
            return TensorType.contiguous(typed.dtype, shape)
        changes = {old.expr: expr_of(new) for old, new in zip(typed.shape, shape) if old != new}  # type: ignore[union-attr]
        if not changes:
            return typed
        return TensorType(
            typed.dtype, shape, tuple(from_expr(expr_of(n).xreplace(changes)) for n in typed.strides)
        )


def _type_key(result: Any) -> Any:
    return map_nested(lambda t: (t.dtype, len(t.shape)) if isinstance(t, TensorType) else t, result)


@functools.lru_cache(maxsize=4096)
def _simpler_last(equality: sympy.Eq) -> tuple[sympy.Basic, sympy.Basic]:
    """The sides of an equality, with last the one that has older symbols or fewer operations."""

    def complexity(side: sympy.Basic) -> tuple[int, int]:
        serials = [
            int("".join(filter(str.isdigit, s.name))) + 10**9 * (s.name[0] == "u") for s in side.free_symbols
        ]
        return max(serials, default=-1), sympy.count_ops(side)

    simple, complicated = sorted(equality.args, key=complexity)
    return complicated, simple


@functools.lru_cache(maxsize=4096)
def _without_floor(stride: Any) -> Any:
    """The stride without torch's max(1, n), which matters only for empty tensors."""
    if not isinstance(stride, Symbolic) or not stride.expr.has(Max):
        return stride
    floors = {m: m.args[1] for m in stride.expr.atoms(Max) if len(m.args) == 2 and m.args[0] == 1}
    return from_expr(stride.expr.xreplace(floors))
