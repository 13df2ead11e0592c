"""Pins the messages, frames and paths of Python and torch on which a decision of capture rests."""

import os
import sysconfig

import pytest
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fx2onnx.capture.autograph.guards import _is_guard_from_cpp
from fx2onnx.capture.autograph.paths.exceptions import missing_variable, rejects_a_proxy
from fx2onnx.capture.autograph.shims.iteration import SymbolicIterable
from fx2onnx.capture.environment.locations import is_installed


def error_of(function, *args):
    with pytest.raises((TypeError, AttributeError, NameError)) as caught:
        function(*args)
    return caught.value


def unpack(value):
    _, _ = value


def test_a_rejection_names_the_proxy():
    assert rejects_a_proxy(error_of(int.bit_length, ShapeEnv().create_unbacked_symint()))
    assert rejects_a_proxy(error_of(lambda items: (1,).__add__(items), SymbolicIterable(2, abs)))
    assert not rejects_a_proxy(error_of(int.bit_length, "text"))


@pytest.mark.parametrize("use", [iter, len, unpack, lambda n: n[0], lambda n: n(), lambda n: n.shape])
def test_what_every_number_fails_at_is_no_rejection_of_a_proxy(use):
    error = error_of(use, ShapeEnv().create_unbacked_symint())
    assert "SymInt" in str(error)
    assert not rejects_a_proxy(error)


def test_a_name_error_names_its_variable():
    def read_local(is_set):
        if is_set:
            local = 1
        return local

    def read_free(is_set):
        if is_set:
            free = 1
        return (lambda: free)()

    assert missing_variable(error_of(read_local, False)) == "local"
    assert missing_variable(error_of(read_free, False)) == "free"
    assert missing_variable(error_of(eval, "absent")) == "absent"


@pytest.mark.parametrize(
    ("use", "is_from_cpp"),
    [(torch.eye, True), (int, False), (torch.ones(2, 2).softmax, False)],
    ids=["kernel", "python", "argument parser"],
)
def test_a_guard_says_which_file_raised_it(use, is_from_cpp, monkeypatch):
    shape_env, seen = ShapeEnv(), set()

    def evaluate(*args, **kwargs):
        seen.add(_is_guard_from_cpp())
        return 1

    size = shape_env.create_unbacked_symint()
    monkeypatch.setattr(shape_env, "evaluate_expr", evaluate)
    use(size)
    assert seen == {is_from_cpp}


def test_installed_packages_are_told_by_their_folder():
    assert is_installed(os.path.join(sysconfig.get_path("purelib"), "package", "model.py"))
    assert is_installed(pytest.__file__)
    assert not is_installed(os.__file__)
