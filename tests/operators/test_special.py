import math

import pytest
import torch
from torch import special

import fx2onnx
from tests.support import ROWS, check

EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 8.0, math.inf, -math.inf, math.nan]
SIZES = torch.cat([torch.logspace(-30, 30, 121), torch.linspace(0.013, 30, 301)])
REALS = torch.cat([SIZES, -SIZES, torch.tensor(EDGES)])
UNIT = torch.cat([torch.logspace(-37, 0, 200), 1 - torch.logspace(-7, 0, 100), torch.tensor(EDGES)])
MODEST = REALS[~(REALS.abs() > 80) | REALS.isinf()]
OFF_POLES = MODEST[(MODEST > 0) | (MODEST.round() != MODEST)]

# Each with its arguments, and the absolute error of eager's own float64 result where that is large.
UNARY = {
    "lgamma": (torch.lgamma, REALS, 0),
    "digamma": (torch.digamma, REALS, 0),
    "trigamma": (lambda x: torch.polygamma(1, x), OFF_POLES[OFF_POLES.abs() > 1e-6], 0),
    "polygamma": (lambda x: torch.polygamma(4, x), MODEST[MODEST.isfinite()], 0),
    "mvlgamma": (lambda x: torch.mvlgamma(x + 2, 3), SIZES, 1e-6),
    "erfinv": (torch.erfinv, torch.cat([UNIT, -UNIT]), 0),
    "ndtri": (special.ndtri, UNIT, 0),
    "erfcx": (special.erfcx, REALS, 0),
    "log_ndtr": (special.log_ndtr, REALS, 0),
    "i0": (special.i0, REALS, 0),
    "i0e": (special.i0e, REALS, 0),
    "i1": (special.i1, REALS, 0),
    "i1e": (special.i1e, REALS, 0),
    "j0": (special.bessel_j0, MODEST, 1e-6),
    "j1": (special.bessel_j1, MODEST, 1e-6),
    "y0": (special.bessel_y0, MODEST, 1e-6),
    "y1": (special.bessel_y1, MODEST, 1e-6),
    "k0": (special.modified_bessel_k0, REALS, 0),
    "scaled_k1": (special.scaled_modified_bessel_k1, REALS, 0),
    "airy": (special.airy_ai, MODEST, 1e-5),
    "spherical_j0": (special.spherical_bessel_j0, MODEST, 0),
}


def assert_rounds_like_float64(function, *arguments, atol=0):
    program = fx2onnx.export(function, tuple(torch.ones_like(x) for x in arguments))
    expected = function(*(x.double() for x in arguments)).float()
    torch.testing.assert_close(program(*arguments)[0], expected, rtol=3e-7, atol=atol + 1e-38, equal_nan=True)


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.sampled(7)
def test_accurate_over_the_whole_domain(name):
    function, x, atol = UNARY[name]
    assert_rounds_like_float64(lambda x: function(x), x, atol=atol)


@pytest.mark.parametrize("function", [torch.lgamma, special.erfcx, special.i0e, special.ndtri])
def test_float64_keeps_its_digits(function):
    x = torch.cat([SIZES, UNIT]).double()
    check(lambda x: function(x), x, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("function", [torch.igamma, torch.igammac])
def test_incomplete_gamma(function):
    a = torch.tensor([0, 1e-3, 0.5, 1, 3, 25, 400, 1e4, 9e5, 4e6, 1e20, -1, math.inf])[:, None]
    x = torch.cat(
        [a * torch.tensor([0.1, 0.9, 0.999, 1, 1.001, 1.1, 5]), a * 0, a + 1.5, a.abs() + math.inf], 1
    )
    x = x.nan_to_num(2.0, math.inf)
    assert_rounds_like_float64(lambda a, x: function(a, x), a, x, atol=1e-8)


def test_zeta():
    s = torch.tensor([0.5, 1, 1.001, 1.5, 2, 3, 7.5, 20, 60])[:, None]
    q = torch.tensor([-20.3, -3, -0.25, 0, 1e-3, 0.7, 1, 9, 30, 1e4, 1e9])
    assert_rounds_like_float64(lambda s, q: special.zeta(s, q), s, q)


@pytest.mark.parametrize(
    "name",
    [
        "chebyshev_polynomial_u",
        "shifted_chebyshev_polynomial_w",
        "hermite_polynomial_he",
        "laguerre_polynomial_l",
    ],
)
def test_polynomials_of_any_degree(name):
    x, degrees = torch.linspace(-1.5, 1.5, 13)[:, None], torch.tensor([-1, 0, 1, 2.7, 5, 12])
    check(lambda x, n: getattr(special, name)(x, n), (x, torch.ones(6)), (x, degrees), atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_binary_digits_are_exact(dtype):
    limits = torch.finfo(dtype)
    extremes = torch.tensor(
        [limits.max, limits.tiny, limits.tiny * limits.eps, 1 - limits.eps / 2], dtype=dtype
    )
    x = torch.cat([REALS.to(dtype), extremes, -extremes])

    def digits(x, y):
        return *x.frexp(), torch.ldexp(*x.frexp()), x.nextafter(y), x.nextafter(-y), x.nextafter(x * 0)

    check(digits, (x, torch.full_like(x, math.inf)), rtol=0, atol=0)


def test_common_divisors_of_large_integers():
    a, b = (
        torch.tensor([0, 0, -12, 2**60 + 2, 7540113804746346429]),
        torch.tensor([0, -5, 18, 6, 4660046610375530309]),
    )
    check(lambda a, b: (a.gcd(b), a[:4].lcm(b[:4])), (a * 0, b * 0), (a, b), dynamic_shapes=(ROWS, ROWS))


def test_products_with_logarithms_at_their_edges():
    def functions(x, y):
        return torch.xlogy(x, y), special.xlog1py(x, y), special.entr(x), x.logit(), x.logit(0.1), x.sinc()

    edges = torch.tensor([*EDGES, 1e-20, 0.3])
    check(functions, (edges[:, None], edges))
