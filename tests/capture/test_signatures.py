"""Nested arguments and results, and what varies between examples."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn, randn

import fx2onnx
from tests.support import ANY, check, net

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Boxes:
    corners: torch.Tensor
    scale: float
    labels: torch.Tensor | None = None


def names(values):
    return [value.name for value in values]


def shapes(values):
    return [[str(dim) for dim in value.shape] for value in values]


def test_containers_are_flattened_in_order_and_named():
    def function(pair, table, boxes, unused, nothing=None):
        assert isinstance(pair, Pair) and isinstance(boxes, Boxes) and len(table) == 2
        moved = Boxes(boxes.corners * boxes.scale + table["b"][0], 1.5)
        return {"sum": pair.left + pair.right, "none": None, "moved": moved, "both": [table["a"], 3]}

    def call():
        return Pair(randn(2), randn(2)), {"b": [randn(1)], "a": randn(3)}, Boxes(randn(4), 2.0), randn(5)

    graph = check(function, call(), call()).model.graph
    assert names(graph.inputs) == [
        "pair_left",
        "pair_right",
        "table_b_0",
        "table_a",
        "boxes_corners",
        "unused",
    ]
    assert names(graph.outputs) == ["sum", "moved_corners", "moved_scale", "both_0", "both_1"]


def test_tensors_in_a_plain_object_are_inputs():
    calls = [(types.SimpleNamespace(x=randn(2), name="a"),) for _ in range(2)]
    assert names(check(lambda batch: batch.x * 2, *calls).model.graph.inputs) == ["batch_x"]


def test_an_output_may_be_an_input_a_weight_or_repeated():
    model = net(lambda self, x: {"x": x, "w": self.w, "again": x}, w=nn.Parameter(randn(2)))
    assert names(check(model, randn(2), randn(2)).model.graph.outputs) == ["x_1", "w", "again"]


def test_keywords_bind_by_name_in_any_order():
    def function(x, *rest, a, b=2, **more):
        return x + rest[0] - a * b + more["c"]

    x, r, a, c = randn(4, 2)
    program = fx2onnx.export(function, (randn(2), randn(2)), kwargs={"c": randn(2), "a": randn(2)})
    assert names(program.model.graph.inputs) == ["x", "rest_0", "c", "a"]
    torch.testing.assert_close(program(x, r, a=a, c=c, b=2)[0], function(x, r, a=a, c=c))


@pytest.mark.parametrize(
    "call", [{"scale": 3}, {"scale": 2, "mode": "b"}, {}, {"scale": 2, "mask": torch.ones(2)}]
)
def test_another_value_for_what_was_baked_in_is_an_error(call):
    program = fx2onnx.export(lambda x, scale=1, mode="a", mask=None: x * scale, (randn(2), 2))
    with pytest.raises(fx2onnx.InputError, match="baked into the graph"):
        program(randn(2), **call)


def test_given_names_come_first_and_can_be_called_by():
    program = fx2onnx.export(
        lambda a, b: (a - b, a), (randn(2), randn(2)), input_names=["first"], output_names=["gap"]
    )
    assert (names(program.model.graph.inputs), names(program.model.graph.outputs)) == (
        ["first", "b"],
        ["gap", "output_1"],
    )
    assert program(b=torch.ones(2), first=torch.zeros(2))[0].tolist() == [-1, -1]


def test_examples_show_which_sizes_and_numbers_vary():
    def function(x, y, count, gain, fixed):
        return (x[:, :count] * gain).sum(1) + y.sum(1) * fixed if isinstance(count, int) else x

    calls = [
        (randn(n, 6), randn(n, m), k, g, 3)
        for n, m, k, g in ((2, 2, 1, 1), (3, 5, 4, 0.5), (1, 1, -2, -7.25))
    ]
    graph = check(function, *calls, examples=calls[1:2]).model.graph
    assert names(graph.inputs) == ["x", "y", "count", "gain"]
    assert shapes(graph.inputs) == [["x_dim0", "6"], ["x_dim0", "y_dim1"], [], []]


def test_a_bool_that_varies_is_an_input():
    calls = [(randn(2), False), (randn(2), True)]
    check(lambda x, negate: -x if negate is True else x, *calls, examples=calls[1:])


def test_an_int_can_be_declared_dynamic():
    check(lambda x, n: x.repeat(n), (randn(2), 2), (randn(2), 5), dynamic_shapes=(None, ANY))


@pytest.mark.parametrize("order", [1, -1])
def test_a_tensor_that_is_sometimes_none_is_optional(order):
    def forward(self, x, mask=None):
        x = self.proj(x)
        return x if mask is None else x * mask[:, None] / mask.shape[0]

    calls = [(randn(2, 3), randn(2)), (randn(4, 3), None)][::order]
    program = check(
        net(forward, proj=nn.Linear(3, 2)),
        *calls,
        (randn(5, 3), randn(5)),
        (randn(1, 3),),
        examples=calls[1:],
    )
    assert "Optional" in str(program.model.graph.inputs[1].type)
    assert len([v for v in program.model.graph.initializers.values() if v.is_weight]) == 2


def sums_a_list(x, items):
    for index, item in enumerate(items):
        x = x + item.sum(0) * index
    return x, len(items), items[-1], torch.cat(items), torch.stack([item[0] for item in items])


def test_a_list_of_varying_length_is_a_sequence():
    calls = [(randn(3), [randn(k + 1, 3) for k in range(count)]) for count in (2, 3, 1, 5)]
    program = check(sums_a_list, *calls, examples=calls[1:2])
    assert "Sequence" in str(program.model.graph.inputs[1].type)


@pytest.mark.parametrize(
    ("second", "reason"),
    [((randn(2, 2), "a"), "dtype or rank"), ((randn(2), "b"), "mode differs"), ((randn(2),), "do not fit")],
)
def test_examples_that_one_graph_cannot_serve_are_refused(second, reason):
    with pytest.raises(fx2onnx.InputError, match=reason):
        fx2onnx.export(lambda x, mode: x, (randn(2), "a"), examples=[second])
