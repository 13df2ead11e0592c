"""The quick algebra of sizes agrees with Python's ints, and pointwise layouts with eager's."""

import itertools
import random

import sympy
import torch
from torch.utils._sympy import functions

from fx2onnx.capture.shapes import integers
from fx2onnx.capture.shapes.layouts import dense_type, pointwise_order
from fx2onnx.core.symbolic import size_symbol
from fx2onnx.core.types import TensorType

M, N = size_symbol("m"), sympy.Symbol("n", integer=True)
TERMS = [M, N, 2 * M, M * N, 2 * M + 4, M + 2, M - N, functions.FloorDiv(N, 3), functions.PythonMod(N, 4)]
TERMS += [functions.Max(M, 2), sympy.Integer(2), sympy.Integer(-3), sympy.Integer(0)]
POINTS = [{M: sympy.Integer(m), N: sympy.Integer(n)} for m, n in ((0, -4), (1, 1), (2, 0), (3, 5))]


def test_intervals_hold_every_value():
    for term in (*TERMS, TERMS[3] - TERMS[7], sympy.Lt(M, N), sympy.Ne(M, 9)):
        lower, upper = integers.interval_of(term, {M: (0, 3), N: (-4, 5)})
        values = (term.xreplace(point) for point in POINTS)
        assert all(lower <= (bool(v) if v.is_Boolean else int(v)) <= upper for v in values)


def test_comparisons_quotients_and_remainders_keep_their_values():
    for a, b in random.Random(0).sample(list(itertools.product(TERMS, TERMS)), 80):
        for point in POINTS:
            p, q = int(a.xreplace(point)), int(b.xreplace(point))
            assert bool(integers.comparison(sympy.Eq, a, b).xreplace(point)) == (p == q)
            assert bool(integers.comparison(sympy.Lt, a, b).xreplace(point)) == (p < q)
            if q:
                above, below = (int(side.xreplace(point)) for side in integers.cancelled(a, b))
                assert above // below == p // q
                assert int(integers.without_multiples(a, b).xreplace(point)) % q == p % q


def test_pointwise_order_is_eagers():
    orders = list(itertools.permutations(range(3)))
    whole = [torch.empty_permuted((2, 3, 4), order) for order in orders]
    operands = [
        *whole,
        whole[3][:1],
        whole[4][0],
        whole[1][:, :1].expand(2, 3, 4),
        whole[5][..., :2, :].sum(1, True),
    ]
    known = 0
    for a, b in itertools.product(operands, operands):
        types = [TensorType(x.dtype, tuple(x.shape), x.stride()) for x in (a, b)]
        if (order := pointwise_order(types)) is not None:
            result, known = a + b, known + 1
            strides = dense_type(a.dtype, result.shape, order).strides
            assert all(size == 1 or m == n for size, m, n in zip(result.shape, strides, result.stride()))
    assert known >= len(whole) * len(operands)
