"""Promotes values that are a number on some paths and a wider type on others, like a sum that starts at 0.

An int is joined with a float as a float, and a number with a 0-d tensor as a tensor. Arithmetic on the result
gives the same either way. Any use that might not starts the trace again, with such paths kept apart.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.autograph.paths.fallbacks import Sites
from fx2onnx.capture.autograph.paths.handlers import Handlers
from fx2onnx.capture.environment.patches import patched
from fx2onnx.capture.environment.signals import Restart
from fx2onnx.capture.tracer.scalars import NUMBER_TYPES, number_type_of
from fx2onnx.capture.tracer.tensors import MaybeClobbered, Traced
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core import opaque
from fx2onnx.core.op_schemas import writes
from fx2onnx.core.pytree import flattened

_HOLDING = {int: (torch.int64, torch.float32, torch.float64), float: (torch.float32, torch.float64)}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_DIVISIONS = ("div", "reciprocal")
_ARITHMETIC = (
    *_COMPARISONS,
    *_DIVISIONS,
    "add",
    "sub",
    "rsub",
    "mul",
    "neg",
    "abs",
    "remainder",
    "floor_divide",
)
_READING = ("item", "_local_scalar_dense", "is_nonzero")
_AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class Promotions:
    """The promoted values of one trace, each with the narrowest type that it has in eager."""

    def __init__(self, tracer: Tracer, sites: Sites, handlers: Handlers) -> None:
        self._tracer, self._sites, self._handlers = tracer, sites, handlers
        self._tensors: dict[int, tuple[Tensor, type]] = {}
        self._symbols: set[sympy.Basic] = set()

    def can_join(self, a: Any, b: Any) -> bool:
        """Whether one of the two is a number that the other's type holds."""
        if self._sites.keeps_types_apart:
            return False
        for number, other in ((a, b), (b, a)):
            if type(number) not in NUMBER_TYPES or (kind := number_type_of(number)) is bool:
                continue
            if type(other) is Traced and not other.ndim:
                return other.dtype in _HOLDING[kind]
            if kind is int and type(other) in NUMBER_TYPES and number_type_of(other) is float:
                return True
        return False

    def narrowest(self, *values: Any) -> type | None:
        """The narrowest number type that the join of these values has in eager. None if not promoted."""
        is_tensor = any(isinstance(value, Tensor) for value in values)
        kinds: set[type | None] = {number_type_of(value) for value in values if type(value) in NUMBER_TYPES}
        kinds = kinds if is_tensor or len(kinds) > 1 else set()
        kinds |= set(map(self._kind_of, values))
        return next((kind for kind in (bool, int, float) if kind in kinds), None)

    def note(self, joined: Any, *sources: Any) -> None:
        """Registers the join of `sources`, if it is a promotion."""
        if (kind := self.narrowest(*sources)) is None:
            return
        if isinstance(joined, Tensor):
            self._tensors[id(joined)] = joined, kind
        elif kind is int and number_type_of(joined) is float and self._kind_of(joined) is None:
            if (
                type(joined) is not torch.SymFloat or not joined.node.expr.is_Symbol
            ):  # the join of 1 and 1.0 is a constant
                self._keep_apart()
            self._symbols.add(joined.node.expr)

    def observe(self, value: Any) -> None:
        """Restarts with the paths kept apart if the value is promoted, since its type is about to matter."""
        if (self._tensors or self._symbols) and self._kind_of(value) is not None:
            self._keep_apart()

    def follow(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Checks an operator that the model called, and notes its result if that may be a number too."""
        if not (self._tensors or self._symbols):
            return
        given = list(flattened((args, tuple(kwargs.values()))))
        kinds = {id(arg): kind for arg in given if (kind := self._kind_of(arg)) is not None}
        if kinds and op._opname not in _READING:
            self._follow_arithmetic(op, given, kinds, result)
        elif kinds and type(result) is torch.SymFloat:
            self.note(result, *given)

    def _follow_arithmetic(
        self, op: OpOverload, given: list[Any], kinds: dict[int, type], result: Any
    ) -> None:
        name, tensors = op._opname.removesuffix("_"), [arg for arg in given if isinstance(arg, Tensor)]
        if self._handlers.would_catch(None):  # numbers and tensors raise on different inputs
            self._keep_apart()
        if real := [x for x in tensors if id(x) not in kinds]:
            # Other operators than pointwise ones take a tensor or a number in each place, and not either.
            promoted = [x for x in given if torch.Tag.pointwise in op.tags or not isinstance(x, Tensor)]
            if not all(_promote_alike(real, x, kinds[id(x)]()) for x in promoted if id(x) in kinds):
                self._keep_apart()
        elif not tensors or (bool in kinds.values() and name != "ne"):
            self._keep_apart()
        elif name in _ARITHMETIC or (name == "pow" and result.is_floating_point()):
            is_float = name in _DIVISIONS or all(kind is float for kind in kinds.values())
            self._tensors[id(result)] = result, bool if name in _COMPARISONS else float if is_float else int
        elif name.startswith(("__", "bitwise", "pow")) or writes(op):
            self._keep_apart()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Intercepts, within the block, the uses of a promoted value that are not operators."""
        with ExitStack() as stack:
            stack.enter_context(patched(self._tracer, "on_stored", self.observe))
            stack.enter_context(
                patched(torch, "is_tensor", functools.partial(self._is_tensor, torch.is_tensor))
            )
            for name in _AUGMENTED:
                stack.enter_context(patched(Traced, f"__i{name}__", self._augmented(name)))
            yield

    def _is_tensor(self, original: Callable[[Any], bool], obj: Any) -> bool:
        if type(obj) is Traced:
            self.observe(obj)
        return original(obj)

    def _augmented(self, name: str) -> Callable[[Any, Any], Any]:
        """A method for `+=` or its kin, after which other names of a promoted target cannot be read.

        In eager they would see the change if the target is a tensor, and not if it is a number.
        """
        in_place, plain = getattr(Tensor, f"__i{name}__"), getattr(operator, name)

        def method(target: Any, other: Any) -> Any:
            if id(target) not in self._tensors:
                return in_place(target, other)
            result, storage = plain(target, other), target.storage_view.storage
            if (result.dtype, result.ndim) != (target.dtype, 0):
                self._keep_apart()
            for shared in (storage, *storage.may_alias):
                self._tracer.overwrite(shared, MaybeClobbered(self._tracer.locator.here()))
            return result

        return method

    def _kind_of(self, value: Any) -> type | None:
        if type(value) is torch.SymFloat:
            return int if self._symbols and self._may_be_int(value.node.expr) else None
        return self._tensors[id(value)][1] if id(value) in self._tensors else None

    def _may_be_int(self, expr: sympy.Basic) -> bool:
        if expr.is_Symbol:
            definition = self._tracer.shape_env.definitions.get(expr)
            return expr in self._symbols or (definition is not None and self._may_be_int(definition))
        is_open = opaque.kind_of_expr(expr) is float and not isinstance(expr, opaque.FloatDiv)
        return is_open and any(map(self._may_be_int, expr.args))

    def _keep_apart(self) -> NoReturn:
        self._sites.keeps_types_apart = True
        line = self._tracer.locator.here().source
        raise Restart(f"the type of a promoted number matters at {line}")


def _promote_alike(tensors: list[Tensor], wide: Any, number: Any) -> bool:
    """Whether an operator on these tensors has one dtype, whichever of the two is its other operand."""
    with torch._C._DisableTorchDispatch():
        other = wide if isinstance(wide, Tensor) else 0.0
        operands = [x for x in tensors if x.dtype != torch.bool] or tensors  # and not a mask
        return all(torch.result_type(x, other) == torch.result_type(x, number) for x in operands)
