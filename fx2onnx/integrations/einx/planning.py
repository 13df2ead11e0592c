"""Turns the code that einx generates for one set of sizes into code for any.

einx solves for every axis, and writes the sizes into Python source. Here it plans a few times, with primes in
place of the dynamic sizes. If the sources differ only in integers, and each of those is the same product of
the primes every time, that product of the symbols takes its place. Any other size is asked for its value.
"""

import ast
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from typing import Any, NamedTuple

import einx
import sympy
import torch
from einx._src.frontend import api
from einx._src.tracer import Tracer
from einx._src.tracer.signature.classical import Tensor

from fx2onnx.capture.environment.monitoring import suspended
from fx2onnx.capture.environment.patches import patched
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.symbolic import Symbolic

Plan = tuple[Any, str]  # a function, and its source
Values = dict[sympy.Expr, int]

_PLANNER = "construct_graph_with_cache"  # in the closure of each operation
_ROUNDS = 3  # two give the product, and the third tests it
_MOST_EQUAL_SIZES = 4


@contextmanager
def planning_symbolically() -> Iterator[None]:
    """Within this, einx's operations keep dynamic sizes symbolic."""
    with ExitStack() as stack:
        stack.enter_context(patched(api, "_to_tracer", functools.partial(_to_tracer, api._to_tracer)))
        for operation in {f for f in vars(einx).values() if getattr(f, "__closure__", None)}:
            if cell := dict(zip(operation.__code__.co_freevars, operation.__closure__)).get(_PLANNER):
                planner = functools.partial(_plan, cell.cell_contents)
                stack.enter_context(patched(cell, "cell_contents", planner))
        yield


class _Operand(Tensor):
    """einx's description of a tensor with dynamic sizes. Only reading `shape` asks for their values."""

    def __init__(self, sizes: Sequence[Any]) -> None:
        Tracer.__init__(self, origin=None)
        self.sizes = sizes

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.sizes))


def _to_tracer(original: Callable[..., Any], x: Any, backend: Any, name: str) -> Any:
    is_tensor = isinstance(x, api.TensorArg) and isinstance(x.value, torch.Tensor)
    if is_tensor and any(type(size) is torch.SymInt for size in x.value.shape):
        return _Operand(x.value.shape)
    return original(x, backend, name)


def _plan(planner: Callable[..., Plan], args: Sequence[Any], kwargs: dict[str, Any]) -> Plan:
    call = _Call(planner, args, kwargs)
    return call.plan() if call.factors else planner(args=args, kwargs=kwargs)


class _Group(NamedTuple):
    """Factors of sizes that share one probe size, which is `step` times a prime."""

    factors: tuple[sympy.Expr, ...]
    step: int = 1


class _Product(NamedTuple):
    """An integer in a plan: a coefficient, times a power of each group's size."""

    coefficient: Fraction
    powers: list[int]

    def at(self, sizes: Sequence[Any]) -> Any:
        repeated = (size for size, power in zip(sizes, self.powers) for _ in range(power))
        return math.prod(repeated, start=self.coefficient.numerator) // self.coefficient.denominator


class _Template(NamedTuple):
    """A plan, and the product that each integer in its source stands for."""

    plan: Plan
    products: list[_Product]

    def at(self, sizes: Sequence[Any]) -> Plan:
        function, source = self.plan
        if not any(any(product.powers) for product in self.products):
            return self.plan
        values = [product.at(sizes) for product in self.products]
        tree, names = _abstracted(source)
        namespace = function.__globals__ | dict(zip(names, values))
        exec(compile(tree, function.__code__.co_filename, "exec"), namespace)
        return namespace[function.__name__], source


class _Call:
    """One call of an operation, which can be planned at any sizes."""

    def __init__(self, planner: Callable[..., Plan], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._planner, self._args, self._kwargs = planner, args, kwargs
        self._sizes = [
            size
            for arg in (*args, *kwargs.values())
            for size in (arg.sizes if type(arg) is _Operand else arg.shape if type(arg) is Tensor else [arg])
        ]
        dynamic = (size for size in self._sizes if type(size) is torch.SymInt)
        self.factors = list(dict.fromkeys(factor for size in dynamic for factor in _factored(size)[1]))

    def plan(self) -> Plan:
        """A plan whose sizes are symbolic, apart from those that einx needs as they are."""
        shape_env = active_tracer().shape_env
        groups = [_Group((factor,)) for factor in self.factors]
        values: Values = {}
        if (template := self._template(groups, values)) is None:
            groups = list(self._free_groups({factor: shape_env.guess(factor) for factor in self.factors}))
            free = {factor for group in groups for factor in group.factors}
            values = {f: int(shape_env.wrap(Symbolic(f))) for f in self.factors if f not in free}
            template = self._template(groups, values) if groups else None
        if template is None:
            return self._plan_at({f: int(shape_env.wrap(Symbolic(f))) for f in self.factors})
        sizes = [[shape_env.wrap(Symbolic(factor)) for factor in group.factors] for group in groups]
        for first, *others in sizes:
            for other in others:
                torch._check(first == other)
        return template.at([first for first, *_ in sizes])

    def _free_groups(self, example: Values) -> Iterator[_Group]:
        """The least sets of factors that may change together, while the others stay as in the example."""
        steps = dict.fromkeys((1, math.prod(n for n in self._kwargs.values() if type(n) is int and n > 1)))
        left = set(self.factors)
        for count in range(1, _MOST_EQUAL_SIZES + 1):
            for factors in itertools.combinations(self.factors, count):
                if not left.issuperset(factors) or len({example[factor] for factor in factors}) > 1:
                    continue
                groups = (_Group(factors, step) for step in steps)
                group = next((group for group in groups if self._template([group], example)), None)
                if group is not None and self._must_be_equal(factors, example):
                    left -= set(factors)
                    yield group

    def _must_be_equal(self, factors: Sequence[sympy.Expr], example: Values) -> bool:
        """Whether einx rejects the call unless these are equal. One may be just a multiple of the others."""
        for count in range(1, len(factors)):
            for doubled in itertools.combinations(factors, count):
                with suppress(einx.errors.AxisSizeError):
                    self._plan_at(example | {factor: 2 * example[factor] for factor in doubled})
                    return False
        return True

    def _template(self, groups: Sequence[_Group], others: Values) -> _Template | None:
        """The plan for any sizes of the groups, or None if there is none."""
        # A probe size that happened to equal another size would let einx skip a reshape.
        taken = [n for n in (*self._sizes, *others.values()) if type(n) is int and n]
        primes = (p for p in itertools.count(5) if sympy.isprime(p) and all(n % p for n in taken))
        rounds = [[next(primes) for _ in groups] for _ in range(_ROUNDS)]
        probe_sizes = [[prime * group.step for prime, group in zip(row, groups)] for row in rounds]
        try:
            plans = [
                self._plan_at(others | {f: size for size, g in zip(row, groups) for f in g.factors})
                for row in probe_sizes
            ]
        except einx.errors.AxisSizeError:
            return None
        trees, integers = zip(*(_abstracted(source) for _, source in plans))
        if len({ast.dump(tree) for tree in trees}) > 1:
            return None
        products = []
        for values in zip(*(found.values() for found in integers)):
            ratio = sympy.Rational(*values[:2]) if all(values) else 1
            powers = [int(sympy.multiplicity(prime, ratio)) for prime in rounds[0]]
            coefficients = {
                Fraction(value) / math.prod(Fraction(size) ** power for size, power in zip(row, powers))
                for value, row in zip(values, probe_sizes)
            }
            if len(coefficients) > 1 or min(powers) < 0:
                return None
            products.append(_Product(coefficients.pop(), powers))
        return _Template(plans[0], products)

    def _plan_at(self, values: Values) -> Plan:
        def plain(arg: Any) -> Any:
            if type(arg) is _Operand:
                return Tensor(None, shape=tuple(map(plain, arg.sizes)))
            if type(arg) is not torch.SymInt:
                return arg
            coefficient, factors = _factored(arg)
            return coefficient * math.prod(values[factor] for factor in factors)

        kwargs = {name: plain(arg) for name, arg in self._kwargs.items()}
        with suspended():
            return self._planner(args=list(map(plain, self._args)), kwargs=kwargs)


def _factored(size: torch.SymInt) -> tuple[int, tuple[sympy.Expr, ...]]:
    """A size as an integer and the symbolic factors that it multiplies."""
    expr = size.node.expr
    coefficient, factors = expr.as_coeff_mul()
    return (int(coefficient), factors) if coefficient.is_Integer and coefficient > 0 else (1, (expr,))


def _abstracted(source: str) -> tuple[ast.Module, dict[str, int]]:
    """The source's tree with a name in place of each integer, and the integers by name."""
    integers: dict[str, int] = {}

    class Naming(ast.NodeTransformer):
        def visit_Constant(self, node: ast.Constant) -> ast.expr:
            if type(node.value) is not int:
                return node
            integers[name := f"_integer{len(integers)}"] = node.value
            return ast.copy_location(ast.Name(name, ast.Load()), node)

    return Naming().visit(ast.parse(source)), integers
