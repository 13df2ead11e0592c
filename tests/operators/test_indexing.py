"""Reading and writing by masks and positions."""

import pytest
import torch
from torch.nn import functional as F

from tests.support import ANY, ROWS, check, operators

NAN, INF = float("nan"), float("inf")
SHAPES = ({0: ANY, 1: ANY, 2: ANY}, ROWS)


def calls():
    """Indices repeat, count from the end, and are absent."""
    torch.manual_seed(0)
    sizes = {(3, 4, 5): [0, 2, 1, 0, 1, 1], (5, 3, 6): [-1, 2, -1, -3], (3, 3, 3): [], (4, 5, 3): [1]}
    return [(torch.randn(shape), torch.tensor(i, dtype=torch.int64)) for shape, i in sizes.items()]


def written(view, update=lambda view: view.mul_(2)):
    def model(x, i):
        x = x.clone()
        update(view(x))
        return x

    return model


def assigned(index, value):
    def model(x, i):
        result = x.clone()
        result[index(x, i)] = value(x, i)
        return result

    return model


ALL = slice(None)
MODELS = {
    "adjacent": lambda x, i: x[:, i, i.int()],
    "apart": lambda x, i: x[i[:, None], :, i],
    "masks": lambda x, i: (x[x > 0], x[:, x[0] > 0], x[x[:, 0, 0] > 0, 1:], x[x > 9]),
    "equal_masks": lambda x, i: x[(mask := x > 0)] + x.exp()[mask],
    "mask_and_index": lambda x, i: x[i[:, None], x[0, :, 0] > 0],
    "nonzero": lambda x, i: (i.nonzero(), torch.where(x > 1), i.nonzero_static(size=3), x.sum().nonzero()),
    "take": lambda x, i: (x.take(i), x.take_along_dim(i[None, None], 2)),
    "one_hot": lambda x, i: (F.one_hot(i % 3, x.shape[0]), F.one_hot(F.pad(i.abs(), (1, 0)))),
    "repeats": lambda x, i: i.repeat_interleave(i.abs()),
    "accumulate": lambda x, i: (
        x.index_put((i, i), x[0, 0], accumulate=True),
        torch.ops.aten.index_put(x, (None, i), x[:, i], True),
        torch.ops.aten.index_put(x, (i[:, None], None, i), x[0, :, 0], True),
        (x > 0).index_put((i,), x[0] > 1, accumulate=True),
        x.half().index_add(1, i.abs() % 3, x[:, i].round().half(), alpha=0).float(),
    ),
    "assign_apart": assigned(lambda x, i: (i, ALL, i), lambda x, i: x[0, :, 0]),
    "assign_adjacent": assigned(lambda x, i: (ALL, i, i), lambda x, i: -x[:, i, i]),
    "assign_masked": assigned(lambda x, i: x > 0, lambda x, i: -x[x > 0]),
    "assign_masked_rows": assigned(lambda x, i: (ALL, x[0, :, 0] > 0), lambda x, i: x[1, 1]),
    "masked_scatter": lambda x, i: (x.masked_scatter(x[0] > 0, x.flip(0)), x.masked_scatter(x > 9, x[:0])),
    "index_fill": lambda x, i: x.index_fill(-1, i, 7),
    "write_slice": written(lambda x: x[1:-1, -2:, :2]),
    "write_slice_out_of_order": written(lambda x: x[2:-2, 4:9, -2:2]),
    "write_steps": written(lambda x: x[::2, 1::3]),
    "write_select": written(lambda x: x[-1, :, 1]),
    "write_diagonal": written(lambda x: x.diagonal(-1, 2, 0)),
    "write_piece": written(lambda x: x.tensor_split(3, -1)[1]),
    "write_narrow": written(lambda x: x.narrow(1, -2, 2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_at_any_size(name):
    check(MODELS[name], *calls(), dynamic_shapes=SHAPES)


@pytest.mark.parametrize("name", [name for name in MODELS if name.startswith("write")])
def test_writes_at_static_sizes(name):
    x, i = calls()[0]
    check(MODELS[name], (x, i), (x.cos(), i))


def test_a_number_through_a_mask_is_one_where():
    program = check(assigned(lambda x, i: x > 0, lambda x, i: 0.5), *calls(), dynamic_shapes=SHAPES)
    assert operators(program) == ["Greater", "Where"]


def test_no_update_is_lost_among_many_to_one_place():
    rows = torch.zeros(50_000, dtype=torch.int64)
    check(lambda x, i: x.index_put((i, i), x[0, 0] + 1, accumulate=True), (torch.zeros(2, 2, 8), rows))


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_scatter_reduce_keeps_nan_and_infinity(reduce, include_self):
    def model(x, index, src):
        return x.scatter_reduce(0, index, src, reduce, include_self=include_self)

    x, index = torch.tensor([1, 2, NAN, 4, NAN]), torch.tensor([0, 0, 1, 1, 2, 3, 3])
    src = torch.tensor([NAN, 5, 5, NAN, 1, INF, -INF, 9])
    check(model, (torch.ones(5), index.flip(0), torch.ones(8)), (x, index, src))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"include_last_offset": True}], ids=str)
def test_bags_may_be_empty(mode, options):
    torch.manual_seed(0)
    bags = [([0, 1, 2, 3], [0, 2, 4]), ([4, 1, 1, 3, 0], [0, 0, 1, 3, 3, 5]), ([2, 3, 4], [0, 1, 2])]
    tensors = [tuple(map(torch.tensor, call)) for call in bags]
    check(torch.nn.EmbeddingBag(5, 3, mode=mode, **options).eval(), *tensors, dynamic_shapes=(ROWS, ROWS))


@pytest.mark.parametrize("padding_idx", [None, -1, 2])
def test_a_bags_padding_index_may_count_from_the_end(padding_idx):
    def bags(weight, indices):
        return torch.nn.functional.embedding_bag(indices, weight, padding_idx=padding_idx)

    check(bags, (torch.randn(5, 3), torch.tensor([[4, 2, 1], [4, 4, 4]])), dynamic_shapes="auto")
