import numpy as np
import pytest

from fx2onnx.builder import Origin
from fx2onnx.passes import remove_dead_code
from fx2onnx.passes.rewriter.provenance import history_of
from tests.passes.graphs import B, N, bools, build, f32, op_counts, ops, optimize, optimized, run


def test_equal_work_is_done_once_and_recorded():
    def body(g, x, y):
        products = []
        for step, (a, b) in {"mul": (x, y), "mul_1": (y, x)}.items():
            g.origin = Origin(step=step)
            products.append(a * b)
        g.origin = Origin(step="cat")
        return g.concat(products, 0)

    model = optimized(body, f32(N), f32(N))
    assert ops(model) == ["Mul", "Concat"]
    assert str(history_of(model)["mul_1"]) == "same as mul"


def test_equal_outputs_stay_distinct_values():
    assert ops(optimized(lambda g, x: [g.Exp(x), g.Exp(x)], f32(N))) == ["Exp", "Identity"]


@pytest.mark.parametrize(
    "body",
    [
        lambda g, x, y: [x - y, y - x],
        lambda g, x, y: [x * 0.0, x * -0.0],
        lambda g, x, y: [g.LeakyRelu(x, alpha=0.0), g.LeakyRelu(x, alpha=-0.0)],
    ],
)
def test_near_misses_stay_apart(body):
    assert "Identity" not in ops(optimized(body, f32(N), f32(N)))


def test_a_branch_uses_what_came_before_but_not_what_the_other_made():
    def body(g, x, flag):
        before = g.Exp(x)
        (chosen,) = g.cond(flag, lambda: [g.Exp(x) + g.Sin(x)], lambda: [g.Cos(x)])
        return before + chosen + g.Sin(x)

    counts = op_counts(optimized(body, f32(N), bools()))
    assert (counts["Exp"], counts["Sin"]) == (1, 2)


@pytest.mark.parametrize(("op_type", "loops"), [("Sin", 1), ("RandomUniformLike", 2)])
def test_equal_loops_merge_unless_random(op_type, loops):
    def body(g, x):
        return g.concat(
            [g.loop(3, [x], lambda index, carry: [g.op(op_type, carry) + 1.0])[0] for _ in "ab"], 0
        )

    model = build(body, f32(N))
    optimize(model, "portable")
    assert op_counts(model)["Loop"] == loops


def test_random_and_foreign_operators_are_never_merged():
    def body(g, x):
        draws = [g.Bernoulli(x) for _ in "ab"]
        return g.concat(draws + [g.custom_op("mine", "Next", x, outputs=x.typed) for _ in "ab"], 0)

    model = build(body, f32(N))
    optimize(model, "portable")
    assert ops(model) == ["Bernoulli", "Bernoulli", "Next", "Next", "Concat"]


def test_a_check_survives():
    def body(g, x):
        g.check(N < 4, "too long")
        return g.Exp(x)

    model = build(body, f32(N))
    optimize(model, "portable")
    assert run(model, np.zeros(3, np.float32))[0].tolist() == [1, 1, 1]
    with pytest.raises(Exception, match="too long"):
        run(model, np.zeros(4, np.float32))


def test_dead_code_goes_from_bodies_too():
    def body(g, x):
        g.origin = Origin(step="cos")
        only_read_by_dead_code = g.Cos(x)
        g.origin = Origin(step="loop")
        return g.loop(2, [x], lambda index, carry: (g.Sin(only_read_by_dead_code), [carry + x])[1])

    model = build(body, f32(B))
    remove_dead_code(model)
    assert op_counts(model) == {"Loop": 1, "Add": 1, "Identity": 1}
    assert str(history_of(model)["cos"]) == "unused"
    assert run(model, np.float32([1, 2]))[0].tolist() == [3, 6]


def test_a_deep_graph_needs_no_deep_stack():
    def body(g, x):
        dead = x
        for _ in range(1500):
            x, dead = g.Neg(x), g.Exp(dead)
        return g.Sin(x)

    model = build(body, f32(N))
    optimize(model, "portable")
    assert ops(model) == ["Sin"]
