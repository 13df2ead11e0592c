"""Plain Python loops become Loop, and match eager for any number of iterations."""

import itertools

import pytest
import torch
from torch import nn

import fx2onnx
from fx2onnx.capture.autograph.recurrences import rolling_up_recurrences
from tests.capture.autograph.test_branches import every_path
from tests.support import ROWS, check, net, operators


def recurrence(x):
    state, states = x.new_zeros(6), []
    for t in range(x.shape[0]):
        state = torch.tanh(state * 0.5 + x[t])
        states.append(state)
    return torch.stack(states), state


def over_rows(x):
    total = x.new_zeros(6)
    for index, (row, other) in enumerate(zip(x, x.flip(0)), start=1):
        total += row * other * index
    return total


def backwards_with_a_step(x):
    total = x.new_zeros(6)
    for t in reversed(range(1, len(x), 2)):
        total = total * 0.5 + x[t]
    for t in range(len(x) - 1, -1, -1):
        total = total * 0.9 - x[t]
    return total


def halves(x):
    steps = 0
    while x.abs().amax() > 0.3:
        x = x / 2
        steps += 1
    return x, steps


def breaks_and_continues(x):
    total = x.new_zeros(6)
    for t in range(x.shape[0]):
        if t % 3 == 1:
            continue
        if total.sum() > 10:
            break
        total = total + x[t]
    else:
        total = -total
    return total


def while_true(x):
    while True:
        x = x * 0.5
        if x.abs().max() < 0.1:
            break
    return x


def counts_for_ever(x):
    for step in itertools.count(1):
        x = x * 0.5
        if x.abs().max() < 0.1 * step:
            break
    return x, step


def converges_within_a_budget(x):
    for _ in range(1000):
        x = x * 0.8
        if x.abs().max() < 0.05:
            break
    return x


def writes_rows(x):
    out = torch.zeros_like(x)
    for t in range(x.shape[0]):
        out[t] = x[: t + 1].sum(0)
    return out


def grows(x):
    tokens = x[:1, 0]
    while tokens.shape[0] < 9 and tokens.sum() < 12:
        tokens = torch.cat([tokens, tokens[-1:] + 1])
    return tokens


def concatenates_uneven_parts(x):
    parts = [x[0]]
    for t in range(x.shape[0]):
        if x[t, 0] > 0:
            parts.append(x[t, : t + 1])
    return torch.cat(parts), parts[-1]


def nested(x):
    rows = []
    for i in range(x.shape[0]):
        for j in range(i + 1):
            rows.append(x[i] * x[j])
    return torch.stack(rows)


def returns_from_a_loop(x):
    for t in range(x.shape[0]):
        if x[: t + 1].sum() > 10:
            return x[t], t
    return x[0] * 0, -1


def comprehensions(x):
    scaled = torch.stack([row * t for t, row in enumerate(x)])
    return (
        scaled,
        sum((x[t] * 2 for t in range(len(x))), torch.zeros(x.shape[1:])),
        torch.cat([row for row in x.unbind(0) if row[0] > -99]),
    )


def in_chunks(x):
    return torch.cat([chunk - chunk.mean(0) for chunk in x.split(3)])


def uses_the_last_turn(x):
    for t in range(x.shape[0]):
        last = x[t] * 2
    return last


def sums_scalars(x):
    total, plain = 0, 0
    for row in x:
        total = total + row.sum()
        plain += row[0].item()
    return total, plain


def carries_a_tuple(x):
    state = x[0], x[0] * 2
    for row in x:
        state = state[1], state[0] + row
    return state


FUNCTIONS = [
    *(
        recurrence,
        over_rows,
        backwards_with_a_step,
        halves,
        breaks_and_continues,
        while_true,
        counts_for_ever,
    ),
    *(converges_within_a_budget, writes_rows, grows, concatenates_uneven_parts, nested, returns_from_a_loop),
    *(comprehensions, in_chunks, uses_the_last_turn, sums_scalars, carries_a_tuple),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_any_number_of_iterations_matches_eager(function):
    found = operators(check(function, *every_path(), dynamic_shapes=(ROWS,), atol=1e-4))
    assert "Loop" in found
    assert len(found) < 150


@pytest.mark.parametrize("function", [over_rows, backwards_with_a_step, writes_rows])
def test_no_iterations_at_all(function):
    check(function, torch.randn(3, 6), torch.randn(0, 6), dynamic_shapes=(ROWS,))


def test_state_that_starts_as_none_needs_one_iteration():
    def forward(self, x):
        state = None
        for row in x:
            state = self.cell(row[None], state)
        return state

    with pytest.warns(fx2onnx.ExportWarning, match="rows > 0"):
        check(net(forward, cell=nn.LSTMCell(6, 3)), *every_path(), dynamic_shapes=({0: "rows"},))


def test_break_in_a_loop_over_layers():
    def forward(self, x):
        for depth, layer in enumerate(self.layers):  # noqa: B007
            x = x + layer(x).abs() * 0.3
            if x.mean() > 2:
                break
        return x, depth

    model = net(forward, layers=nn.ModuleList(nn.Linear(6, 6) for _ in range(8)))
    assert operators(check(model, *every_path(), dynamic_shapes=(ROWS,), atol=1e-4)).count("If") == 7


def test_routing_to_the_experts_that_were_hit():
    def forward(self, x):
        chosen, out = x.argmax(1) % 3, torch.zeros_like(x)
        for expert in chosen.unique():
            rows = (chosen == expert).nonzero()[:, 0]
            out.index_add_(0, rows, self.experts[expert](x[rows]))
        return out

    model = net(forward, experts=nn.ModuleList(nn.Linear(6, 6) for _ in range(3)))
    check(model, *every_path(), dynamic_shapes=(ROWS,), atol=1e-4)


def test_a_list_known_to_the_caller_is_refused():
    def fill(rows, x):
        for row in x:
            rows.append(row * 2)

    def function(x):
        rows = []
        fill(rows, x)
        return x * len(rows)

    with pytest.raises(fx2onnx.CaptureError, match="another name"):
        fx2onnx.export(function, (torch.ones(2, 6),), dynamic_shapes=(ROWS,))


def test_a_carry_that_gains_a_dimension_is_refused():
    def function(x):
        while x.sum() < 100:
            x = torch.stack([x, x])
        return x

    with pytest.raises(fx2onnx.CaptureError, match="`x` is either"):
        fx2onnx.export(function, (torch.ones(2, 6),))


def test_a_loop_that_cannot_be_traced_is_unrolled_if_its_size_may_be_specialized():
    def function(x):
        names = [str(t) for t in range(x.shape[0])]
        return x * len("".join(names))

    program = check(function, torch.ones(3, 2), torch.ones(3, 5), dynamic_shapes="auto")
    assert program.model.graph.inputs[0].shape[0] == 3


def carry_becomes_an_outer_tensor(x):
    total, first = x[0] * 2, x[0] * 1
    for row in x:
        total += row
        total = first
    return total


def carries_become_one_tensor(x):
    total, other = x[0] * 2, x[0] * 3
    for row in x:
        total += row
        total = other = other + 1
    return total


@pytest.mark.parametrize("function", [carry_becomes_an_outer_tensor, carries_become_one_tensor])
def test_a_write_to_a_carry_that_is_an_alias_in_later_iterations_is_refused(function):
    with pytest.raises(fx2onnx.CaptureError, match="share memory in some runs only"):
        fx2onnx.export(function, (torch.ones(3, 6),), dynamic_shapes=(ROWS,), verify=False)


def test_a_difference_within_a_container_has_one_subject():
    def function(x):
        state = {"names": []}
        while x.sum() > 0:
            x, state = x - 1, {"names": [*state["names"], "step"]}
        return x

    with pytest.raises(fx2onnx.CaptureError, match="in `state`, an item of a dict is either a list"):
        fx2onnx.export(function, (torch.ones(3),), verify=False)


def substitution(x):
    a = x.new_ones(len(x), 20, 20).tril(-1) * x.mean(1)[:, None, None] / 8
    for i in range(1, 20):
        a[..., i, :i] = a[..., i, :i] + (a[..., i, :i, None] * a[..., :i, :i]).sum(-2)
    return a


def test_a_long_recurrence_of_a_fixed_length_is_rolled_up_on_request():
    def model(x):
        with rolling_up_recurrences():
            return substitution(x)

    program = fx2onnx.export(model, (torch.randn(2, 6),), dynamic_shapes=({0: "n"},), verify=False)
    assert [node.op_type for node in program.model.graph].count("Loop") == 1
    torch.testing.assert_close(program(x := torch.linspace(-1, 1, 18).view(3, 6))[0], substitution(x))


def test_a_loop_whose_branch_says_that_it_runs_once_is_no_loop():
    def model(x):
        total = x.new_zeros(6)
        if len(x) == 1:
            for t in range(len(x)):
                total = total + x[t]
        return total

    program = fx2onnx.export(model, (torch.ones(2, 6),), dynamic_shapes=({0: "n"},), verify=False)
    assert "Loop" not in {node.op_type for node in program.model.graph.all_nodes()}
    assert [program(torch.ones(rows, 6))[0].sum() for rows in (0, 1, 3)] == [0, 6, 0]


def test_the_last_rows_keep_their_number_where_it_is_known_to_be_positive():
    def model(x):
        torch._check(len(x) >= 1)
        return torch.cat([x, x])[-x.shape[0] :]

    program = fx2onnx.export(model, (torch.ones(2, 6),), dynamic_shapes=({0: "n"},), verify=False)
    assert str(program.model.graph.outputs[0].shape[0]) == "n"
    assert torch.equal(program(x := torch.arange(18.0).view(3, 6))[0], x)
