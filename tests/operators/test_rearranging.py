"""Views, joins, padding and creation, at sizes other than the example's, down to 0 and 1."""

import pytest
import torch
from torch.nn import functional as F

import fx2onnx
from tests.support import ANY, check, operators

BOTH = ({0: ANY, 1: ANY},)


def matrices(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in shapes]


AT_ANY_SIZE = {
    "flip": lambda x: x.flip(0, -1),
    "roll": lambda x: (x.roll((7, -2), (0, 1)), x.roll(x.shape[1] + 1)),
    "rot90": lambda x: x.rot90(),
    "repeat": lambda x: (x.repeat(2, 1, 3), x[None].repeat(x.shape[0], 1, 1), x.tile(0)),
    "repeat_interleave": lambda x: (x.repeat_interleave(2, 0), x.repeat_interleave(x.shape[0])),
    "diagonal": lambda x: (x.diagonal(), x.diagonal(2), x.diagonal(-3)),
    "diag_embed": lambda x: x.diag_embed(-1, 0, 2),
    "triangles": lambda x: (x.tril(), x.triu(x.shape[0] - 2)),
    "tensor_split": lambda x: (x.tensor_split(3, 1), x.tensor_split([3, 1, -1])),
    "split_a_multiple": lambda x: torch.cat([x, -x], 1).chunk(2, 1),
    "split_by_sizes": lambda x: x.split([x.shape[0] // 2, x.shape[0] - x.shape[0] // 2]),
    "cat_legacy_empty": lambda x: torch.cat([torch.empty(0), x.long(), x], 1),
    "block_diag": lambda x: torch.block_diag(x, x.t()),
    "constant_pad": lambda x: F.pad(x, (1, 2, 0, x.shape[1]), value=float("-inf")),
    "pad_to_a_length": lambda x: F.pad(x, (0, 4 - x.shape[1])),
    "filled": lambda x: (x.new_ones(x.shape[1]), torch.full_like(x, x.shape[0]), torch.eye(*x.shape)),
    "arange": lambda x: (torch.arange(x.shape[0], 0, -2), torch.arange(0, x.shape[1], 0.3)),
    "linspace": lambda x: (torch.linspace(-1, 1, x.shape[1]), torch.logspace(0, x.shape[1], x.shape[0], 2)),
    "integer_linspace": lambda x: torch.linspace(-2.5, 9, steps=x.shape[1], dtype=torch.int64),
    "windows": lambda x: (
        torch.hann_window(x.shape[1]),
        torch.hamming_window(x.shape[1], False, 0.6),
        torch.blackman_window(x.shape[0], periodic=False),
        torch.bartlett_window(x.shape[0]),
        torch.kaiser_window(x.shape[1], True, 5.0),
    ),
    "triangle_indices": lambda x: (torch.tril_indices(*x.shape), torch.triu_indices(*x.shape, offset=1)),
}


@pytest.mark.parametrize("name", AT_ANY_SIZE)
def test_at_any_size(name):
    check(AT_ANY_SIZE[name], *matrices((4, 5), (6, 3), (1, 1), (0, 2), (3, 0)), dynamic_shapes=BOTH)


WITH_ROOM = {
    "narrow_from_the_end": lambda x: x.narrow(1, -2, 2),
    "unfold": lambda x: (x.unfold(1, 2, 2), x.unfold(0, 3, 1)),
    "as_strided": lambda x: x.as_strided((x.shape[0], 2), (x.shape[1], 1), 1),
    "reflect": lambda x: F.pad(x[None], (-2, 2, 1, -1), "reflect"),
    "replicate": lambda x: F.pad(x[None], (-1, 5, 2, -2), "replicate"),
    "circular": lambda x: F.pad(x[None], (-1, 2, x.shape[0] // 2, 1), "circular"),
    "crop": lambda x: F.pad(x, (-1, 2, 1, -2), value=3),
    "reflect_to_a_multiple": lambda x: F.pad(x, (0, -x.shape[1] % 3), "reflect"),
    "fold": lambda x: F.fold(F.unfold(x[None], 2, padding=1), x.shape, 2, padding=1),
    "shuffles": lambda x: F.pixel_unshuffle(F.pixel_shuffle(torch.stack([x, -x, x * 2, x + 1])[None], 2), 2),
}


@pytest.mark.parametrize("name", WITH_ROOM)
def test_at_sizes_with_room(name):
    check(WITH_ROOM[name], *matrices((4, 5), (6, 3), (3, 9)), dynamic_shapes=BOTH)


@pytest.mark.parametrize("opset", [17, 23])
def test_other_opsets(opset):
    def model(x):
        return x.split(2, 1), x.unbind(), [WITH_ROOM[name](x) for name in ("circular", "fold", "crop")]

    check(model, *matrices((4, 5), (4, 5)), opset_version=opset)


def test_a_split_is_one_node():
    assert operators(
        check(lambda x: x.chunk(3, 1), *matrices((2, 8), (5, 8)), dynamic_shapes=({0: ANY},))
    ) == ["Split"]


def test_a_count_of_chunks_that_varies_is_checked():
    with pytest.warns(fx2onnx.ExportWarning, match="holds only where"):
        program = check(lambda x: x.chunk(3), *matrices((6, 2), (8, 2), (0, 2)), dynamic_shapes=({0: ANY},))
    with pytest.raises(Exception, match="needs"):
        program(torch.ones(4, 2))  # which eager cuts in two


def test_integers_keep_every_digit():
    big = 2**62 + 1
    check(
        lambda x: (F.pad(x, (1, 0), value=7), x.new_full((2,), big), torch.arange(big, big + 3)),
        torch.tensor([big]),
    )


def test_resizing_keeps_what_was_in_memory():
    def model(x):
        shrunk = x.t().clone().resize_(2, 2)
        filled = x.new_empty(0).resize_as_(x).copy_(x)
        return shrunk.clone(), shrunk.resize_(5), filled, x.clone().resize_(9)[:6]

    check(model, *matrices((2, 3), (2, 3)))


def test_strides_into_a_part_of_memory_are_refused():
    with pytest.raises(fx2onnx.ExportError, match="only a part"):
        fx2onnx.export(lambda x: x[1].as_strided_scatter(x[0], (3,), (1,), 0), (torch.ones(2, 3),))
