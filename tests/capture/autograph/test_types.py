"""The proxy for a size, a tensor or a list passes the same type checks as eager's value."""

import copy
import importlib
import sys

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import fx2onnx
from tests.capture.autograph.test_branches import every_path
from tests.support import ROWS, check


def with_truths(x, *truths):
    return x.sum() + torch.tensor([float(truth) for truth in truths])


def of_sizes(x):
    size = x.shape[0]
    return with_truths(
        x, type(size) is int, type(size / 2) is float, type(size > 2) is bool, type(size) is float
    )


def asked_by_numpy(x):
    return with_truths(x, np.isscalar(x.shape[0]), np.isscalar(x))


def identity_of_a_flag(x):
    is_long = x.shape[0] > 2
    return x * 2 if is_long is True else x * 3


def identity_of_an_item(x):
    is_positive = (x.sum() > 0).item()
    return with_truths(x, is_positive is not False, is_positive is False, x is True)


def flags_as_numbers(x):
    is_long, is_positive = x.shape[0] > 2, (x.sum() > 0).item()
    return x * int(is_positive) + float(is_long), int(is_long) + int(x.shape[0])


def of_tensors(x):
    return with_truths(x, type(x) is torch.Tensor, type(x + 1) in (torch.Tensor, torch.nn.Parameter))


def of_pieces(x):
    pieces, numbers = x.unbind(0), x[:, 0].tolist()
    rows = x.tolist()
    derived = pieces[1:], pieces + pieces, list(pieces), tuple(numbers), copy.copy(pieces), rows
    found = [
        (isinstance(v, tuple), isinstance(v, list), type(v) is list) for v in (pieces, numbers, *derived)
    ]
    return with_truths(x, *(truth for truths in found for truth in truths))


def after_a_branch(x):
    if x.sum() > 0:
        pieces = x.unbind(0)
    else:
        pieces = (x * 2).unbind(0)
    return with_truths(torch.stack(pieces), isinstance(pieces, tuple), isinstance(pieces, list))


def a_tuple_is_not_extended_in_place(x):
    pieces = x.unbind(0)
    longer = pieces
    longer += (x[0],)
    return torch.stack(pieces), torch.stack(longer)


def rebuilt_by_its_type(x):
    pieces = x.unbind(0)
    return torch.stack(type(pieces)([piece * 2 for piece in pieces]))


def of_classes(x):
    class Meta(type):
        pass

    made, marked = type("Made", (), {"scale": 2}), Meta("Marked", (), {})
    truths = isinstance(made, type), isinstance(x, type), issubclass(Meta, type), type(int) is type
    return with_truths(
        x * made.scale, *truths, isinstance(marked, Meta), isinstance(made, Meta), bool(type[int])
    )


@pytest.mark.parametrize(
    "function",
    [
        *(asked_by_numpy, identity_of_a_flag, identity_of_an_item, flags_as_numbers),
        *(of_sizes, of_tensors, of_pieces, after_a_branch),
        *(a_tuple_is_not_extended_in_place, rebuilt_by_its_type, of_classes),
    ],
)
def test_type_checks_match_eager(function):
    check(function, *every_path(), dynamic_shapes=(ROWS,), atol=1e-4)
    assert not {"isinstance", "type"} & globals().keys()


@pytest.mark.parametrize("kind", [list, tuple])
def test_an_input_of_varying_length_keeps_its_type(kind):
    def forward(xs):
        return with_truths(torch.cat(xs), isinstance(xs, list), isinstance(xs, tuple))

    calls = [(kind(torch.randn(2) for _ in range(count)),) for count in (2, 3, 5)]
    check(forward, *calls, examples=calls[:2])


def test_the_type_of_what_may_be_either_follows_the_path():
    def forward(x):
        pieces = x.unbind(0)
        if x.sum() > 0:
            pieces = [piece * 2 for piece in pieces]
        return with_truths(torch.stack(pieces), isinstance(pieces, (list, tuple)), isinstance(pieces, list))

    check(forward, *every_path(), dynamic_shapes=(ROWS,))


def test_pytree_sees_the_items_of_a_varying_list():
    def forward(x):
        return torch.stack(pytree.tree_map_only(torch.Tensor, torch.sin, x.unbind(0)))

    check(forward, torch.randn(4, 6), torch.randn(4, 6), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    with pytest.raises(fx2onnx.CaptureError, match="fixes it at 4"):
        fx2onnx.export(forward, (torch.randn(4, 6),), dynamic_shapes=(ROWS,))


def test_a_helper_that_is_imported_as_a_module(tmp_path, monkeypatch):
    (tmp_path / "typed_helper.py").write_text("def doubled(n):\n    return 2 * n if type(n) is int else n\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(globals(), "helper", importlib.import_module("typed_helper"))
    check(lambda x: x * helper.doubled(x.shape[0]), *every_path(), dynamic_shapes=(ROWS,))  # noqa: F821
    assert "type" not in vars(sys.modules.pop("typed_helper"))


def test_text_made_of_a_dynamic_size_is_warned_of_if_it_is_kept():
    def forward(x):
        print(f"{x.shape[0]} rows")
        return x * {"4": 2}.get(str(x.shape[0]), 3)

    original = torch.SymInt.__repr__
    with pytest.warns(fx2onnx.ExportWarning, match="made into text") as caught:
        fx2onnx.export(forward, (torch.randn(4, 6),), dynamic_shapes=(ROWS,))
    assert [".get(str(" in str(warning.message) for warning in caught] == [True]
    assert torch.SymInt.__repr__ is original
