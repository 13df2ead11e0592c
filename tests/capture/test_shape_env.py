"""The shape environment decides what ranges and facts prove, and hands every other guard to its handler."""

from contextlib import contextmanager
from unittest.mock import Mock, call

import pytest
import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fx2onnx.capture.environment.locations import Locator
from fx2onnx.capture.shapes.inference import Inference
from fx2onnx.capture.shapes.shape_env import GuardHandler, TracingShapeEnv
from fx2onnx.capture.tracer.decomposer import needs_static_sizes
from fx2onnx.capture.tracer.dispatch import dispatch
from fx2onnx.capture.tracer.tracer import Scope, Tracer
from fx2onnx.core.symbolic import maximum


@pytest.fixture
def env():
    shape_env = TracingShapeEnv()
    shape_env.guard_handler = Mock(GuardHandler)
    return shape_env


@contextmanager
def in_branch(env, condition):
    with Tracer(env, Inference(env), Locator({}), dispatch).inside(Scope()):
        env.note(condition.expr)
        yield


def test_only_backed_symbols_have_hints(env):
    backed, unbacked = env.new_size(5), env.new_size(None)
    assert env.hint((2 * backed + 1).expr) == 11
    assert env.hint((backed + unbacked).expr) is None
    assert env.is_sure_of((backed > 3).expr)
    assert not env.is_sure_of((unbacked > 3).expr)


@pytest.mark.parametrize(
    ("kind", "wrapper"), [(int, torch.SymInt), (float, torch.SymFloat), (bool, torch.SymBool)]
)
def test_a_number_keeps_its_type_through_torch(env, kind, wrapper):
    number = env.new_number(kind, kind(1))
    assert type(env.wrap(number)) is wrapper
    assert env.unwrap(env.wrap(number)) == number


def test_bounds_come_from_ranges_and_not_from_hints(env):
    n, k = env.new_size(5), env.new_number(int, 5)
    bounds = env.bounds((n % 4 + 1).expr)
    assert (bounds.lower, bounds.upper) == (1, 4)
    assert env.known((n % 4 < 4).expr) is True
    assert env.known((n >= 2).expr) is None
    assert env.known((k >= 0).expr) is None


def test_facts_hold_only_inside_their_branch(env):
    n = env.new_size(5)
    with in_branch(env, n > 8):
        assert env.known((n > 8).expr) is True
        assert env.known((n <= 8).expr) is False
        assert env.implied((n > 2).expr) is True
        assert env.implied((n > 9).expr) is None
        assert not env.is_sure_of((n > 9).expr)
    assert env.implied((n > 8).expr) is None


def test_a_proven_guard_does_not_reach_the_handler(env):
    n = env.wrap(env.new_size(5))
    assert n % 4 < 4
    torch._check(n + 1 > 0)
    assert not env.guard_handler.mock_calls


def test_the_handler_decides_other_guards_whatever_the_hint(env):
    size, handler = env.new_size(5), env.guard_handler
    handler.guard_bool.return_value, handler.guard_int.return_value = False, 7
    handler.expect_true.return_value = True
    n = env.wrap(size)
    assert (bool(n > 3), int(n)) == (False, 7)
    torch._check(n < 9)
    assert handler.mock_calls == [
        call.guard_bool(size.expr > 3, None),
        call.guard_int(size.expr),
        call.expect_true(size.expr < 9),
    ]


def test_the_outer_handler_is_back_after_an_error(env):
    outer, inner = env.guard_handler, Mock(GuardHandler)
    inner.guard_int.side_effect = LookupError
    with pytest.raises(LookupError), env.handling_guards(inner):
        int(env.wrap(env.new_size(5)))
    assert env.guard_handler is outer


def test_a_complex_size_is_named_once(env):
    n = env.new_size(37)
    assert env.name_subexpression(n // 2) == n // 2
    size = maximum(n // 2, n % 7) + n // 3
    name = env.name_subexpression(size)
    assert env.definitions == {name.expr: size.expr}
    assert env.name_subexpression(size) == name
    assert env.hint(name.expr) == 30
    assert env.roots(name.expr) == {n.expr}


def test_substitutions_compose(env):
    a, b = env.new_size(4), env.new_size(4)
    env.substitute(a.expr, b)
    assert env.current(a + b) == 2 * b
    env.substitute(b.expr, 4)
    assert env.current(a + b) == 8


def test_symbols_made_later_are_out_of_scope(env):
    early = env.new_size(4)
    is_in_scope = env.in_scope()
    assert is_in_scope(env.choice(sympy.Eq(early.expr, 2), early.expr, sympy.Integer(1)).expr)
    assert not is_in_scope((early + env.new_size(None)).expr)


def test_torchs_error_for_reading_a_symbolic_size_is_recognized(env):
    with FakeTensorMode(shape_env=env):
        x = torch.empty(env.wrap(env.new_size(5)))
    with pytest.raises(RuntimeError) as raised:
        x.nbytes  # noqa: B018 (C++ reads the sizes as plain ints)
    assert needs_static_sizes(raised.value)
    assert not needs_static_sizes(RuntimeError("the shapes do not broadcast"))
