"""`Symbolic` follows Python's arithmetic, and never gives away a value that is known only at run time."""

import math
import operator
import random

import pytest
import sympy

from fx2onnx.core.symbolic import (
    NeedsStaticSize,
    Symbolic,
    ceil_div,
    certainly,
    equal,
    expr_of,
    from_expr,
    maximum,
    minimum,
    size_symbol,
)

N, M = Symbolic(size_symbol("n")), Symbolic(size_symbol("m"))
K, X = Symbolic(sympy.Symbol("k", integer=True)), Symbolic(sympy.Symbol("x", real=True))
DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge)


def value_at(number, values):
    return from_expr(sympy.sympify(expr_of(number).xreplace({s.expr: expr_of(v) for s, v in values.items()})))


def random_number(rng, values, depth):
    """The same random computation twice: on symbols, and on their values."""
    if depth == 0:
        leaf = rng.choice([*values, *values, -3, 1, 2, 7, 0.1])
        return leaf, values.get(leaf, leaf)
    (a, plain_a), (b, plain_b) = (random_number(rng, values, rng.randrange(depth)) for _ in range(2))
    operation = rng.choice([operator.add, operator.sub, operator.mul, *DIVISIONS])
    if operation in DIVISIONS and plain_b == 0:
        return -a, -plain_a
    return operation(a, b), operation(plain_a, plain_b)


@pytest.mark.parametrize("seed", range(4))
def test_random_arithmetic_is_pythons(seed):
    rng = random.Random(seed)
    for _ in range(50):
        values = {N: rng.randrange(9), M: rng.randrange(40), K: rng.randint(-9, 9), X: rng.uniform(-4, 4)}
        (a, plain_a), (b, plain_b) = (random_number(rng, values, 3) for _ in range(2))
        compare = rng.choice(COMPARISONS)
        for number, expected in (
            (a, plain_a),
            (math.floor(a), math.floor(plain_a)),
            (math.ceil(b), math.ceil(plain_b)),
            (compare(a, b), compare(plain_a, plain_b)),
            (equal(a, b), plain_a == plain_b),
        ):
            actual = value_at(number, values)
            assert (type(actual), actual) == (type(expected), expected), f"{number} at {values}"


def test_the_helpers_for_sizes():
    for n in range(7):
        values = {N: n, M: 3}
        results = [value_at(size, values) for size in (ceil_div(N, M), minimum(N, M), maximum(N, M))]
        assert results == [math.ceil(n / 3), min(n, 3), max(n, 3)]


def test_a_result_that_is_constant_is_a_plain_number():
    assert type(N + 2 - N) is int
    assert certainly(N >= 0)
    assert not certainly(N >= 1)


def test_floats_are_not_simplified_as_reals():
    assert math.isnan(value_at(X - X, {X: math.inf}))
    assert value_at(X + 1e16 - 1e16, {X: 0.5}) == 0.0


def test_equality_means_certainly_equal():
    assert N + M == M + N
    assert N != M
    assert value_at(equal(N, M), {N: 2, M: 2}) is True


@pytest.mark.parametrize("read", [int, bool, range, lambda n: bool(n < 5)])
def test_a_value_cannot_be_read(read):
    with pytest.raises(NeedsStaticSize):
        read(N)
