import pytest
import torch

import fx2onnx
from fx2onnx.builder import DType
from fx2onnx.core.errors import Refusal, UnsupportedError
from fx2onnx.interpreter import Interpreter
from fx2onnx.lowering import LOWERINGS, Lowering, Promote
from fx2onnx.pipeline import stages
from tests.support import check, operators

aten = torch.ops.aten
X, Y = torch.arange(6.0).reshape(2, 3), torch.linspace(-2, 2, 6).reshape(2, 3)


def test_nodes_are_dispatched_through_the_methods_of_fx(monkeypatch):
    calls, graphs = [], []

    def logged(name):
        def method(self, target, args, kwargs):
            calls.append((name, self.node.op))
            graphs.append(self.graph)
            return getattr(Interpreter, name)(self, target, args, kwargs)

        return method

    names = ("placeholder", "get_attr", "call_function", "output")
    monkeypatch.setattr(stages, "Interpreter", type("Logged", (Interpreter,), {n: logged(n) for n in names}))
    check(torch.nn.Linear(3, 2).eval(), X, Y)
    assert set(calls) == {(name, name) for name in names}
    assert all(word in str(graphs[0]) for word in ("placeholder", "get_attr", "aten.", "return"))


def test_arguments_are_bound_by_the_schema_with_defaults_filled_in(monkeypatch):
    seen = []

    def add(g, x, other, *, alpha):
        seen.append((other, alpha))
        return x + other * alpha

    monkeypatch.setitem(LOWERINGS, aten.add.Tensor, Lowering(add))
    check(lambda x: torch.add(x + 2, other=3, alpha=4), X, Y)
    assert seen == [(2, 1), (3, 4)]


@pytest.mark.parametrize(
    ("promote", "expected"),
    [(Promote.RESULT, DType.FLOAT16), (Promote.COMMON, DType.FLOAT16), (Promote.PRECISE, DType.FLOAT)],
)
def test_operands_are_promoted_and_the_result_is_cast_to_its_traced_dtype(monkeypatch, promote, expected):
    seen = []

    def mul(g, x, other):
        seen.extend((x.dtype, other.dtype))
        return x * other

    monkeypatch.setitem(LOWERINGS, aten.mul.Tensor, Lowering(mul, promote))
    check(lambda x, n: x * n, (X.half(), Y.long()), (Y.half(), X.long()), rtol=1e-3)
    assert seen == [expected, expected]


def test_an_argument_that_the_lowering_does_not_take_must_be_at_its_default(monkeypatch):
    monkeypatch.setitem(LOWERINGS, aten.add.Tensor, Lowering(lambda g, x, other: x + other))
    check(lambda x: torch.add(x, x, alpha=1), X, Y)
    with pytest.raises(UnsupportedError, match="alpha=2 is not supported"):
        fx2onnx.export(lambda x: torch.add(x, x, alpha=2), (X,))


def test_a_lowering_that_declines_is_replaced_by_the_decomposition(monkeypatch):
    monkeypatch.setitem(LOWERINGS, aten.leaky_relu.default, Lowering(lambda g, x, slope: NotImplemented))
    assert "LeakyRelu" not in operators(check(torch.nn.functional.leaky_relu, X, Y))


def test_a_result_of_the_wrong_shape_is_refused(monkeypatch):
    monkeypatch.setitem(LOWERINGS, aten.sin.default, Lowering(lambda g, x: g.transpose(x)))
    with pytest.raises(UnsupportedError, match=r"the result is float\[3, 2\], not float\[2, 3\]"):
        fx2onnx.export(torch.sin, (X,))


def test_placeholders_report_all_failures_at_once_and_only_if_used(monkeypatch):
    def refuse(g, x):
        raise Refusal("It is switched off.")

    for op in (aten.sin.default, aten.cos.default):
        monkeypatch.setitem(LOWERINGS, op, Lowering(refuse))
    check(lambda x: (x.sin(), -x)[1], X, Y)
    with pytest.raises(UnsupportedError, match="2 operators") as caught:
        fx2onnx.export(lambda x: x.sin().cos().sin(), (X,))
    assert "used 2 times" in str(caught.value)
