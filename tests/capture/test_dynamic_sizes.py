"""A dimension declared dynamic stays dynamic, and sizes follow Python's rules."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import fx2onnx
from tests.capture.test_signatures import shapes
from tests.support import ANY, ROWS, check, net, operators


def two(x, parts):
    return x.sum(1) + parts[0].sum(1), parts[1] * 2


def calls_of_two():
    return [(randn(n, 3), [randn(n, 2), randn(m)]) for n, m in ((2, 4), (5, 1), (1, 3))]


BATCH = Dim("batch")


@pytest.mark.parametrize(
    "options",
    [
        {"dynamic_shapes": ({0: "batch"}, [{0: "batch"}, {-1: "m"}])},
        {"dynamic_shapes": {"x": {0: BATCH}, "parts": [{0: BATCH, 1: None}, (Dim("m", max=9),)]}},
        {"dynamic_shapes": [("batch", Dim.STATIC), ([ANY, 2], ["m"])]},
        {"dynamic_shapes": {"parts": [{0: "batch"}, {0: "m"}], "x": {0: Dim.AUTO}}},
        {"dynamic_axes": {"x": {0: "batch"}, "parts_0": [0], "parts_1": {0: "m"}, "output_1": {0: "m"}}},
    ],
)
def test_every_spelling_gives_the_users_names(options):
    graph = check(two, *calls_of_two(), **options).model.graph
    assert shapes(graph.inputs) == [["batch", "3"], ["batch", "2"], ["m"]]
    assert shapes(graph.outputs) == [["batch"], ["m"]]


def test_a_shapes_collection_and_derived_dimensions():
    calls = [(randn(n), randn(2 * n + 1)) for n in (2, 4)]
    collection = torch.export.ShapesCollection()
    collection[calls[0][0]], collection[calls[0][1]] = {0: BATCH}, {0: 2 * BATCH + 1}
    program = check(net(lambda self, x, y: x + y[1::2]), *calls, dynamic_shapes=collection)
    assert shapes(program.model.graph.inputs) == [["batch"], ["2*batch + 1"]]


def test_auto_keeps_what_the_model_allows():
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.ReLU()).eval()
    program = check(model, randn(1, 3, 8), randn(4, 3, 5), dynamic_shapes="auto")
    assert shapes(program.model.graph.inputs) == [["input_dim0", "3", "input_dim2"]]
    assert shapes(program.model.graph.outputs) == [["input_dim0", "4", "input_dim2 - 2"]]


def test_auto_specializes_a_size_that_broadcasts():
    program = check(
        lambda x, y: x + y, (randn(3, 1), randn(3, 4)), (randn(2, 1), randn(2, 5)), dynamic_shapes="auto"
    )
    assert shapes(program.model.graph.inputs) == [["x_dim0", "1"], ["x_dim0", "y_dim1"]]


@pytest.mark.parametrize("rows", [0, 1, 5])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(x.shape[0], 2, 3).transpose(0, 1).reshape(2, x.shape[0] * 3) + 1,
        lambda x: torch.cat([x, x[:3], x[-2:], x[2:-1], x[::2]]),
        lambda x: x[:1].sum(1) * x[:4].shape[0],
        lambda x: x[x.shape[0] - 3 :] * x[-x.shape[0] :].shape[0],
        lambda x: x.softmax(1) @ x.t() + torch.arange(x.shape[0]),
    ],
)
def test_any_example_size_serves_every_size(function, rows):
    check(function, *(randn(n, 6) for n in (rows, 0, 1, 2, 3, 7)), dynamic_shapes=(ROWS,))


@pytest.mark.parametrize(
    "formula",
    [
        lambda n: -(-n // 3),
        lambda n: (n - 5) // 2 + (3 - n) % 4 + n % -3,
        lambda n: (7 - 2 * n) // -3,
        lambda n: math.ceil(n / 3) + math.floor((n - 6) / 4) + round(n / 2),
        lambda n: int((n - 6) / 4) + abs(n - 4),
        lambda n: n**2 + 2**n + n**0.5,
        lambda n: max(n - 3, 1) * min(n, 4),
        lambda n: (n - 4) // 3 // 2 + (2 * n - 9) // 4,
        lambda n: math.log(n + 1) + math.exp(-n),
    ],
)
def test_size_arithmetic_follows_python(formula):
    check(lambda x: formula(x.shape[0]), *(randn(n) for n in (6, *range(1, 12))), dynamic_shapes=(ROWS,))


def test_each_size_is_computed_once():
    def function(x):
        for _ in range(5):
            x = x.reshape(x.shape[1], x.shape[0]).sin().reshape(x.shape).cos()
        return x

    found = operators(check(function, randn(2, 3), randn(4, 5), dynamic_shapes=({0: "a", 1: "b"},)))
    assert found.count("Shape") <= 2


def test_a_line_that_specializes_a_dimension_is_named():
    def forward(self, x):
        return self.proj(x)

    with pytest.raises(
        fx2onnx.CaptureError, match=r"(?s)width was declared dynamic.*at 3.*proj \(Linear\).*self.proj\(x\)"
    ):
        fx2onnx.export(net(forward, proj=nn.Linear(3, 2)), (randn(2, 3),), dynamic_shapes=({1: "width"},))


def test_sizes_taken_for_equal_are_checked_where_that_matters():
    calls = [(randn(3), randn(3)), (randn(5), randn(5))]
    program = check(lambda x, y: (x + y).sum() / y.shape[0], *calls, dynamic_shapes=(ROWS, ROWS))
    with pytest.raises(fx2onnx.InputError, match="must agree"):
        program(randn(4), randn(1))


def test_squeezing_a_dynamic_size_warns_and_fails_at_one():
    with pytest.warns(fx2onnx.ExportWarning, match="rows != 1"):
        program = check(lambda x: x.squeeze(), randn(3, 1), randn(5, 1), dynamic_shapes=({0: "rows"},))
    with pytest.raises(fx2onnx.InputError, match="rows != 1"):
        program(randn(1, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[n[0] : n[1]] * x[n[0] : n[1]].shape[0],
        lambda x, n: x[x[:, 0] > 0] + x[x[:, 0] > 0].mean(),
        lambda x, n: x.relu().nonzero().t().reshape(-1),
        lambda x, n: torch.zeros(n[0].abs(), 2) + n[1].item(),
        lambda x, n: x[n[0].clamp(-2, 1)] * torch.tensor([x.shape[0], n[1], 2]),
        lambda x, n: F.pad(x, (0, n.abs().tolist()[1])),
    ],
)
def test_sizes_known_only_at_run_time(function):
    calls = [
        (randn(rows, 3), torch.tensor(n))
        for rows, n in ((5, [1, 3]), (4, [-3, 9]), (6, [4, 2]), (2, [-9, -1]))
    ]
    check(function, *calls, dynamic_shapes=(ROWS, None))


def test_sizes_of_a_deep_network_stay_small():
    def function(x):
        for _ in range(12):
            size = x.shape[2]
            x = F.avg_pool1d(F.pad(x, (0, max((math.ceil(size / 2) - 1) * 2 + 3 - size, 0))), 3, 2).repeat(
                1, 1, 2
            )[..., 1:]
        return x

    program = check(function, randn(1, 1, 40), randn(1, 1, 33), dynamic_shapes=({2: "n"},))
    assert max(len(str(value.shape)) for node in program.model.graph for value in node.outputs) < 120


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"y": {0: "n"}}, "which is not among"),
        (({0: "n"}, None), "2 entries for 1 arguments"),
        (({2: "n"},), "does not describe the axes"),
        (({0: "n", 1: "n"},), "different sizes different names"),
        (({0: Dim("n", min=5)},), "outside the range"),
        (({0: 1.5},), "cannot describe a size"),
        ("all", 'Give "auto"'),
    ],
)
def test_a_malformed_declaration_is_refused(spec, reason):
    with pytest.raises(fx2onnx.InputError, match=reason):
        fx2onnx.export(lambda x: x, (randn(2, 3),), dynamic_shapes=spec)
