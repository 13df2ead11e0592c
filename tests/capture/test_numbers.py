"""Expressions on Python's numbers, exported and compared bit for bit with what Python computes."""

import itertools
import math
import random
import runpy

import numpy as np
import pytest
import torch

import fx2onnx
from fx2onnx.capture.autograph.shims.arithmetic import larger
from fx2onnx.capture.shapes.shape_env import TracingShapeEnv
from tests.support import ROWS, check, net, operators

FLOATS = [1.5, 0.0, -0.0, 1.0, -1.0, 0.1, -2.5, 2.675, 3.0, 1e-300, 1e300, math.inf, -math.inf, math.nan]
INTS = [5, 0, 1, -1, 2, -7, 12, 243, -1000]
SIZES = [4, 0, 1, 2, 3, 9, 10, 27, 90, 243]
SOURCE = """
import math
import numpy as np
from fx2onnx.capture.autograph.shims.arithmetic import larger, smaller

def forward(self, x, floats, ints):
    n, u, v, i, j = x.shape[0], floats[0].item(), floats[1].item(), ints[0].item(), ints[1].item()
    return {0}

def python(n, u, v, i, j, smaller=min, larger=max):
    return {0}
"""


def tensors(n, u, v, i, j):
    return torch.zeros(n), torch.tensor([u, v], dtype=torch.float64), torch.tensor([i, j])


def calls_of(python):
    """The arguments on which Python gives a real number, with that number."""
    rng = random.Random(0)
    for u, v in itertools.product(FLOATS, FLOATS):
        arguments = rng.choice(SIZES), u, v, rng.choice(INTS), rng.choice(INTS)
        try:
            result = python(*arguments)
        except (ArithmeticError, ValueError, TypeError):
            continue
        if not isinstance(result, complex):
            yield arguments, result.item() if hasattr(result, "item") else result


def export(source, folder):
    """The program, and the calls that Python accepts. The first is the example."""
    (path := folder / "expression.py").write_text(SOURCE.format(source))
    functions = runpy.run_path(str(path))
    if not (calls := list(calls_of(functions["python"]))):
        return None, []
    example = tensors(*calls[0][0])
    return fx2onnx.export(net(functions["forward"]), example, dynamic_shapes=(ROWS, None, None)), calls


def compare(program, calls):
    for arguments, expected in calls:
        if type(expected) is int and abs(expected) >= 2**63:
            with pytest.raises(Exception, match="needs"):
                program(*tensors(*arguments))
        else:
            assert repr(program(*tensors(*arguments))[0].item()) == repr(expected), arguments


EXPRESSIONS = """
u == math.inf; u != u; not u < v; not u >= v; u == u and v > u; u - u; u * 0; u + 0.0; 0.0 - u; u / u
u + 1e-300; u * (1 + 2**-40); 1 / u * v; u + 1e16 - 1e16; n * 0.29 * 100; n / 10 * 3; -(n * 0.0)
u % v; u // v; u % 1.0; n * 0.5 % 2; i // 0.1; divmod(u, v)[1]; math.fmod(u, v); math.copysign(u, v)
i // j; i % j; i // 2 // j; i // -3; i % -3; -n // 2; (n - 5) % (j - 20); i / j; divmod(i, j)[0]
u ** v; u ** 2; u ** 0.5; i ** 3; 2 ** n; 3 ** (n % 30); 2.0 ** -n; n ** -0.5; math.pow(u, i)
int(u); math.floor(u); math.ceil(u); math.trunc(-u); round(u); round(u, 2); round(u * 100, -1); round(i, -1)
math.log(n, 3); math.log(u); math.log(u, v); math.log2(2 ** (n % 60)); math.log10(10 ** (n % 15))
math.sqrt(u); math.exp(u); math.sin(u); math.cos(n)
math.isnan(u); math.isinf(u); math.isfinite(u); math.isclose(u, v, rel_tol=0.2); u.is_integer(); bool(u)
math.isqrt(n); math.isqrt((n + 2**30) ** 2 - 1); math.gcd(i, j, n); math.lcm(i, j); i.bit_length()
math.degrees(u); math.radians(u); math.fabs(i); abs(u); float(i); float(u > v); int(i > j)
(u > 0) + (v > 0); (i > 0) * u; -(i > 0); ~(i > 0); (i > 0) ^ (j > 0); (i > 0) == (j > 0); (n > 2) / 2
i & j; i | 3; i ^ n; ~i; i << 3; 1 << n; i >> n; i + 2**53 > 2.0**53; u if i > 0 else -0.0; i // j if j else 0
np.sqrt(u); np.log(u); np.ceil(u); np.floor(n / 2); np.rint(u); np.isnan(u); int(np.ceil(n / 3))
np.maximum(u, 1); np.minimum(2.0, u); np.maximum(i, n); np.float64(2) * u; np.int64(3) * n; np.prod([n, i])
smaller(u, v); larger(u, v); larger(0.0, u); smaller(1.0, u); larger(i, n); larger(i > 0, j > 0)
larger(n, -0.5); smaller(-1, n / 2)
"""


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("source", EXPRESSIONS.strip().replace("\n", "; ").split("; "))
@pytest.mark.sampled(40)
def test_an_expression_is_computed_as_python_does(source, tmp_path):
    program, calls = export(source, tmp_path)
    assert calls
    compare(program, calls)


FORMS = {
    float: (
        "{f} + {a}; {a} - {f}; {f} * {a}; {a} / {a}; {f} // {a}; {a} % {f}; -{f}; abs({f}); float({a}); "
        "{f} ** 2; math.sqrt({a}); round({f}, 1); math.copysign({a}, {f}); {f} if {b} else {f}"
    ),
    int: (
        "{i} + {i}; {i} - {b}; {i} * {i}; {i} // {i}; {i} % {i}; -{i}; abs({i}); int({f}); round({f}); "
        "math.ceil({f}); math.floor({f}); min({i}, {i}); max({i}, {i}); {i} & {i}; {i} >> 1; "
        "math.isqrt({i}); {i} if {b} else {i}"
    ),
    bool: (
        "{a} < {a}; {a} >= {a}; {a} == {a}; {a} != {a}; not {b}; {b} and {b}; {b} | {b}; {b} != {b}; "
        "math.isnan({f}); math.isfinite({f})"
    ),
}
LEAVES = {
    float: ["u", "v", "u", "v", "0.0", "0.1", "1.0", "-2.5", "math.inf"],
    int: ["n", "i", "j", "n", "i", "j", "1", "2", "-3", "7"],
    bool: ["u < v", "i > 0", "n == 3"],
}


def random_expression(rng, kind, depth):
    if depth == 0 or rng.random() < 0.1:
        return f"({rng.choice(LEAVES[kind])})"
    text = rng.choice(FORMS[kind].split("; "))
    for slot, kinds in {
        "{f}": [float],
        "{i}": [int],
        "{b}": [bool],
        "{a}": [float, float, int, bool],
    }.items():
        while slot in text:
            text = text.replace(slot, random_expression(rng, rng.choice(kinds), depth - 1), 1)
    return f"({text})"


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sampled(10)
def test_random_expressions_are_computed_as_python_does(seed, tmp_path):
    rng, calls = random.Random(seed), []
    while not calls:
        source = random_expression(rng, rng.choice(list(FORMS)), 3)
        program, calls = export(source, tmp_path)
    print(source)
    # A float beyond int64 makes the graph fail, even if the int that is made of it is not the result.
    compare(program, [call for call in calls if not {1e300, 1e-300} & set(call[0])])


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.from_numpy(np.arange(n)),
        lambda n: torch.from_numpy(np.arange(n, 2, -2, dtype=np.int32) * 2 + 1),
        lambda n: torch.tensor(1 - np.arange(3, n) / n),
        lambda n: torch.as_tensor(np.zeros((n, 2)).astype(np.float32) + 0.1),
        lambda n: torch.from_numpy(np.zeros(n + 1, bool)),
    ],
)
def test_an_array_of_dynamic_size_becomes_a_tensor(make):
    model = net(lambda self, x: make(x.shape[0]))
    check(model, torch.zeros(6), torch.zeros(1), torch.zeros(9), dynamic_shapes=(ROWS,))


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda n: torch.from_numpy(np.sin(np.arange(n))), "handed to NumPy"),
        (lambda n: torch.tensor(np.arange(n) == 2), "handed to NumPy"),
        (lambda n: np.sign(n - 2.5), "fixes it at 4"),
        (lambda n: math.hypot(n, 3), "fixes it at 4"),
        (lambda n: round(n / 3, 30), "30 digits"),
        (lambda n: n * 2**70, "more than 64 bits"),
    ],
)
def test_what_has_no_exact_form_is_refused_with_its_line(compute, message):
    with pytest.raises(fx2onnx.ExportError, match=rf"(?s){message}.*test_numbers\.py:\d+"):
        fx2onnx.export(net(lambda self, x: compute(x.shape[0])), (torch.zeros(4),), dynamic_shapes=(ROWS,))


def test_an_extreme_whose_type_depends_on_the_run_is_left_to_the_caller():
    def forward(self, x):
        return x * (larger(x.sum().item(), 1) is NotImplemented)

    assert fx2onnx.export(net(forward), (torch.ones(1),))(torch.ones(1))[0].item() == 1


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("1 / u", [ZeroDivisionError]),
        ("n % i", [ZeroDivisionError]),
        ("math.log(n)", [ValueError]),
        ("math.exp(u)", [OverflowError]),
        ("int(u)", [ValueError, OverflowError]),
        ("u / 2 + n // (n + 1) + int(n * 0.5) + math.sqrt(n) + math.ceil(n / 2) + math.log(n + 1)", []),
    ],
)
def test_the_hook_is_told_of_each_exception_that_python_may_raise(source, expected, tmp_path, monkeypatch):
    heard, original = [], TracingShapeEnv.raises_if

    def raises_if(shape_env, *args):
        shape_env.may_raise = lambda condition, exception: heard.append(exception)
        original(shape_env, *args)

    monkeypatch.setattr(TracingShapeEnv, "raises_if", raises_if)
    export(source, tmp_path)
    assert list(dict.fromkeys(heard)) == expected


def test_a_long_sum_keeps_its_order():
    def forward(self, x):
        total = 0.0
        for index in range(400):
            total = total * 0.5 + x[index].item()
        return total

    check(net(forward), *torch.randn(2, 400, dtype=torch.float64), rtol=0, atol=0)


def test_arithmetic_on_sizes_needs_no_checks():
    def forward(self, x):
        return x.new_zeros(int(x.shape[0] * 0.3), math.ceil(x.shape[0] / 2))

    program = check(net(forward), torch.zeros(7), torch.zeros(10), dynamic_shapes=(ROWS,))
    assert not {"Gather", "Where", "Less", "Equal"} & set(operators(program))


def test_a_rounded_quotient_of_a_size_needs_no_float64():
    def padded(x):
        n = x.shape[0]
        return (
            x.new_ones(math.ceil(n / 3)),
            x.new_ones(math.floor(n / 4)),
            x.new_ones(int(x[1:].shape[0] / 2)),
        )

    program = check(padded, *(torch.ones(n) for n in (7, 1, 6, 8, 9)), dynamic_shapes=({0: "n"},))
    assert not {"Cast", "Ceil", "Floor"} & set(operators(program))
