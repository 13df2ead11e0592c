import numpy as np
import pytest

from fx2onnx.builder import DType, Type
from tests.passes.graphs import SIZES, B, N, bools, build, f32, i64, op_counts, ops, optimize, optimized, run

# Loops below run N times.
TRIPS = (*SIZES, {"B": 2, "N": 0})
MANY = SIZES * 3


def only(model, op_type):
    (node,) = (node for node in model.graph.all_nodes() if node.op_type == op_type)
    return node


def body_ops(model):
    return [op for op in ops(only(model, "Loop").attributes["body"].value) if op != "Identity"]


def test_a_known_condition_is_inlined_at_any_depth():
    def body(g, x):
        def outer():
            return g.cond(g.constant(2) < 1, lambda: [g.Sin(x), x], lambda: [g.Exp(x), x])

        a, b = g.cond(True, outer, lambda: [x, g.Cos(x)])
        return a + b

    assert ops(optimized(body, f32(N))) == ["Exp", "Add"]


def test_if_drops_unused_and_forwards_equal_outputs():
    def body(g, x, flag):
        a, _, c = g.cond(~flag, lambda: [g.Sin(x), g.Exp(x), x], lambda: [g.Cos(x), -x, x])
        return a + c

    model = optimized(body, f32(N), bools(), sizes=MANY)
    assert op_counts(model) == {"If": 1, "Sin": 1, "Cos": 1, "Add": 1}


def test_an_if_with_nothing_to_choose_goes():
    assert ops(optimized(lambda g, x, flag: -g.cond(flag, lambda: [x], lambda: [x])[0], f32(N), bools())) == [
        "Neg"
    ]


@pytest.mark.parametrize("known", [True, False])
def test_a_check_outlives_the_output_that_carries_it(known):
    def body(g, x, flag):
        def guarded():
            g.check(N < 4, "too long")
            return [g.Sin(x), g.Exp(x)]

        return g.cond(True if known else flag, guarded, lambda: [x, -x])[1]

    model = build(body, f32(N), bools())
    optimize(model, "portable")
    with pytest.raises(Exception, match="too long"):
        run(model, np.zeros(4, np.float32), np.array(True))


def test_loop_keeps_only_what_its_results_need():
    def body(g, x, _):
        def step(index, total, helper, unused, constant):
            return [total + helper * constant, g.Sin(helper), g.Cos(unused), constant, g.Exp(total), -total]

        total, _, _, constant, _, stack = g.loop(N, [x] * 4, step)
        return [total + constant, stack]

    model = optimized(body, f32(4), f32(N), sizes=TRIPS)
    assert body_ops(model) == ["Mul", "Add", "Sin", "Neg"]
    assert len(only(model, "Loop").outputs) == 3


def test_a_carry_that_decides_when_to_stop_stays():
    def body(g, x):
        def step(index, count, y):
            return [count < 2, count + 1, y * 2.0]

        return g.loop(None, [g.constant(0), x], step, condition=True)[1]

    assert body_ops(optimized(body, f32(N))) == ["Less", "Add", "Mul"]


def test_swapped_and_overwritten_carries_are_not_constant():
    def body(g, x, y, _):
        return g.loop(N, [x, y, x], lambda index, a, b, c: [b, a, y])

    assert len(only(optimized(body, f32(B), f32(B), f32(N), sizes=TRIPS), "Loop").outputs) == 3


def test_invariant_work_leaves_nested_loops():
    def body(g, x, _):
        def outer(index, a):
            return g.loop(N, [a], lambda index, b: [b + g.Exp(x * 0.5) * g.Sin(a)])

        return g.loop(N, [x], outer)

    model = optimized(body, f32(B), f32(N), sizes=TRIPS)
    assert ops(model)[-3:] == ["Mul", "Exp", "Loop"]
    assert ops(model.graph[-1].attributes["body"].value)[:3] == ["Sin", "Mul", "Loop"]


@pytest.mark.parametrize(("count", "inside"), [(N, ["Gather", "Add"]), (2, ["Add"])])
def test_work_that_can_fail_leaves_only_a_loop_that_certainly_runs(count, inside):
    def body(g, x, table):
        return g.loop(count, [x], lambda index, carry: [carry + g.Gather(table, 0)])

    assert body_ops(optimized(body, f32(B), f32(N), sizes=TRIPS if count is N else SIZES)) == inside


def test_division_and_random_draws_stay_inside():
    def body(g, x, y, _):
        return g.loop(N, [x, y], lambda index, a, b: [a + 6 / x, b + g.RandomUniformLike(y)])

    model = build(body, i64(B), f32(B), f32(N))
    optimize(model, "portable")
    assert body_ops(model) == ["Div", "Add", "RandomUniformLike", "Add"]


def appending(g, x, head, item):
    typed = Type(DType.FLOAT, (g.new_size(),), "sequence")
    start = g.SequenceEmpty(outputs=typed)
    for known in head:
        start = g.SequenceInsert(start, known, outputs=typed)

    def step(index, y, items):
        return [g.Sin(y), g.SequenceInsert(items, item(index, y), outputs=typed)]

    return g.loop(N, [x, start], step)[1]


@pytest.mark.parametrize(("head", "axis"), [(0, 0), (0, 1), (2, 0), (1, -1)])
def test_an_appended_list_becomes_a_scan_output(head, axis):
    def body(g, x, _):
        items = appending(g, x, [x] * head, lambda index, y: y)
        dims = (B, N + head) if axis else (N + head, B)
        return g.ConcatFromSequence(items, axis=axis, new_axis=1, outputs=f32(*dims))

    model = optimized(body, f32(B), f32(N), sizes=TRIPS if head else SIZES)
    assert not [op_type for op_type in op_counts(model) if "Sequence" in op_type]


def test_a_list_of_growing_items_stays_a_list():
    def body(g, x, _):
        items = appending(g, x, [], lambda index, y: g.slice(y, 0, 0, index + 1))
        return g.ConcatFromSequence(items, axis=0, outputs=f32(g.new_size()))

    assert "SequenceInsert" in body_ops(optimized(body, f32(B), f32(N)))


def test_the_reshape_that_mends_an_empty_stack_stays():
    def body(g, x, _):
        _, stack = g.loop(N, [x], lambda index, y: [g.Sin(y), y])
        return g.unsqueeze(g.Reshape(stack, [N, B], allowzero=1), 0)

    assert "Reshape" in ops(optimized(body, f32(B), f32(N), sizes=TRIPS))


def test_a_list_whose_item_size_only_the_run_can_tell():
    def body(g, mask, _):
        x = g.cast(g.Squeeze(g.NonZero(mask), [0]), DType.FLOAT)
        items = appending(g, x, [x], lambda index, y: y)
        return g.ConcatFromSequence(items, axis=0, new_axis=1, outputs=f32(N + 1, *x.dims))

    model = optimized(body, bools(8), f32(N), sizes=TRIPS)
    assert "SequenceInsert" not in op_counts(model)
