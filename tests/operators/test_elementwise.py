"""Elementwise operators at the edges that PyTorch's own samples leave out."""

import math

import pytest
import torch
import torch.nn.functional as F

import fx2onnx
from tests.support import ROWS, check, operators

NAN, INF = math.nan, math.inf
MAGNITUDES = [0.0, 1e-30, 1e-7, 1e-3, 0.1, 0.5, 1.0, 1.5, 2.5, 8.0, 30.0, 120.0, 1e30, INF]
FLOATS = torch.tensor([*MAGNITUDES, *(-x for x in MAGNITUDES), NAN])
INTEGERS = torch.tensor([1, -1, 2, -3, 7, 60, 2**24 + 1, -(2**31) - 1, 2**53 + 1, -(2**62) - 3, 2**63 - 1])


def pairs(left, right):
    return tuple(column.contiguous() for column in torch.cartesian_prod(left, right).T)


def check_edges(function, *edges, rtol=1e-5, atol=1e-37, **options):
    """Exports on tame inputs, and compares on the edges."""
    tame = tuple(torch.ones(2, dtype=edge.dtype) for edge in edges)
    return check(
        lambda *xs: function(*xs), tame, edges, dynamic_shapes="auto", rtol=rtol, atol=atol, **options
    )


UNARY = {
    "log1p": torch.log1p,
    "expm1": torch.expm1,
    "log2": torch.log2,
    "exp2": torch.exp2,
    "erfc": torch.erfc,
    "rounding": lambda x: (x.round(), x.trunc(), x.frac(), x.round(decimals=1)),
    "signs": lambda x: (x.sign(), x[:-1].signbit()),
    "tests": lambda x: (x.isnan(), x.isinf(), x.isposinf(), x.isneginf(), x.isfinite(), x.bool()),
    "powers": lambda x: (x**2, x**0.5, x**-0.5, x**0, x**-1, 2**x),
    "clamps": lambda x: (x.clamp(min=0), x.clamp(max=1), x.clamp(2, 1), x.clamp(NAN, 1), F.relu6(x)),
    "logsigmoid": F.logsigmoid,
    "softplus": lambda x: (F.softplus(x), F.softplus(x, 2, 1)),
    "shrinking": lambda x: (F.hardshrink(x), F.softshrink(x), F.threshold(x, 0.5, 7), F.leaky_relu(x)),
    "nan_to_num": lambda x: (x.nan_to_num(), x.nan_to_num(1, 2, 3)),
    "frexp": lambda x: tuple(x.frexp()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", UNARY)
def test_one_float(name, dtype):
    check_edges(UNARY[name], FLOATS.to(dtype), rtol=1e-5 if dtype == torch.float32 else 1e-12)


BINARY = {
    "floor_divide": torch.floor_divide,
    "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "extremes": lambda a, b: (a.maximum(b), a.minimum(b), a.fmax(b), a.fmin(b), a.clamp(min=b)),
    "comparisons": lambda a, b: (a != b, a <= b, a >= b, a.isclose(b), a.isclose(b, equal_nan=True)),
    "atan2": torch.atan2,
    "hypot": torch.hypot,
    "copysign": lambda a, b: 1 / a.copysign(b),
    "pow": torch.pow,
}


@pytest.mark.parametrize("name", BINARY)
def test_two_floats(name):
    check_edges(BINARY[name], *pairs(FLOATS, FLOATS))


def test_logaddexp():
    check_edges(lambda a, b: (a.logaddexp(b), a.logaddexp2(b)), *pairs(FLOATS, FLOATS), atol=1e-7)


def test_remainders_of_floats():
    moderate = FLOATS[FLOATS.abs() != 1e30]  # eager's vectorised kernel fails where the quotient overflows
    check_edges(lambda a, b: (a % b, a.fmod(b), a % 0.3, a % -2), *pairs(moderate, moderate))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8])
def test_integer_division_is_exact(dtype):
    def divide(a, b):
        return a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b), a // 7, a.gcd(b)

    values = INTEGERS.to(dtype)
    check_edges(divide, *pairs(values, values))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.uint8])
def test_integer_powers_and_shifts_wrap_around(dtype):
    counts = torch.tensor([-3, -2, 0, 1, 2, 7, 8, 15, 16, 39, 63, 64, 70]).to(dtype)
    values = torch.cat([INTEGERS, torch.zeros(1).long()]).to(dtype)
    check_edges(lambda a, n: (a**n, a**5, 3**n, a << n, a >> n, a >> 1, ~a ^ n), *pairs(values, counts))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_neighbours_and_bits(dtype):
    limits, integer = torch.finfo(dtype), getattr(torch, f"int{dtype.itemsize * 8}")
    extremes = torch.tensor([limits.max, limits.tiny, limits.tiny * limits.eps], dtype=dtype)
    values = torch.cat([FLOATS[:-1].to(dtype), extremes, -extremes])
    exactly = {"rtol": 0, "atol": 0}
    check_edges(torch.nextafter, *pairs(values, values), **exactly)
    check_edges(lambda x: (x.view(integer), x.view(torch.uint8), *x.frexp()), values, **exactly)
    check(lambda raw: raw.view(dtype), values.view(torch.uint8), values.flip(0).view(torch.uint8), **exactly)


def test_the_bits_of_nan_fail_the_run():
    program = fx2onnx.export(lambda x: x.view(torch.int32), (torch.ones(2),))
    with pytest.raises(Exception, match="bits of a NaN"):
        program(torch.tensor([1, NAN]))


def test_log2_is_exact_at_powers_of_two():
    check_edges(lambda x: x.log2().floor(), 2.0 ** torch.arange(-60, 60), rtol=0, atol=0)


def test_half_is_scaled_by_a_number_that_it_cannot_hold():
    check_edges(lambda x: (x * 1e5, x / 1e6, x * 1e-8), torch.tensor([0.0, 0.01, 6e4]).half(), rtol=1e-3)


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_overflow_of_float8(name):
    check_edges(lambda x: x.to(getattr(torch, f"float8_{name}")).float(), FLOATS)


def test_numbers_beside_bfloat16_are_rounded_as_in_eager():
    check_edges(lambda x: (x**1.7, F.threshold(x, 0.1, 2), x > 0.1), FLOATS.bfloat16(), rtol=1e-2)


def test_promotion():
    def mixed(i, f, b):
        return i / 2, i * 0.5, i + b, b + b, b * b, i < 1.5, f + i, i.clamp(0.5, 2), torch.where(b, i, 0.5)

    check_edges(
        mixed, torch.tensor([1, 3], dtype=torch.int8), torch.rand(2).half(), torch.tensor([True, False])
    )


def test_a_size_is_an_operand():
    def scale(x):
        n = x.shape[0]
        return x / n, x**n, x.clamp(max=n), x.masked_fill(x > 0, n), F.leaky_relu(x, 1 / n), x.add(x, alpha=n)

    check(scale, torch.randn(3), torch.randn(5), dynamic_shapes=(ROWS,))


@pytest.mark.parametrize("opset", [17, 20])
def test_activations(opset):
    def activate(x):
        unary = (F.gelu, F.mish, F.silu, F.hardswish, F.hardsigmoid, F.selu, F.elu, F.celu, F.glu)
        return *(f(x) for f in unary), F.gelu(x, approximate="tanh"), F.celu(x, -2.0)

    program = check(activate, torch.randn(2, 4), torch.randn(2, 4) * 4, opset_version=opset)
    assert ("Gelu" in operators(program)) == (opset >= 20)


def test_safe_softmax_of_a_masked_row():
    rows = torch.tensor([[-INF, -INF], [-INF, 1], [-INF, NAN], [NAN, -INF]])
    check(lambda x: torch.ops.aten._safe_softmax(x, -1), torch.randn(4, 2), rows)
