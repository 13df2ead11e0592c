"""Tensors that are read from a checkpoint only when an operator needs their elements."""

import pytest
import torch
from safetensors.torch import save_file

from fx2onnx.serialization.checkpoint import read_checkpoint
from fx2onnx.serialization.deferred import Deferred, ReadOnUse, WeightIsWritten

X = torch.arange(12.0).view(3, 4) / 7


@pytest.fixture
def deferred(tmp_path):
    save_file({"x": X}, tmp_path / "x.safetensors")
    return Deferred.of(read_checkpoint(tmp_path)["x"], torch.float32)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x[...].to(torch.bfloat16).float(),
        lambda x: torch.stack([x, x.flip(0)]).transpose(1, 2).contiguous(),
        lambda x: torch.cat([x, x.new_zeros(1, 4)]).chunk(2)[1],
        lambda x: torch.nn.Parameter(x.t()[1:]),
    ],
)
def test_a_conversion_is_computed_when_it_is_read(deferred, convert):
    result = convert(deferred)
    assert isinstance(result, Deferred)
    assert torch.equal(result.computed().compute(), convert(X))


def test_operands_are_taken_as_they_are_at_the_call(deferred):
    shift, doubled = torch.ones(4), deferred * 2
    shifted = doubled + shift
    shift.zero_()
    doubled.data = doubled.data * 3
    assert torch.equal(shifted.read(), X * 2 + 1)
    assert torch.equal(doubled.read(), X * 2 * 3)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.div_(2),
        lambda x: x.data[0].zero_(),
        lambda x: torch.add(X, X, out=x),
        lambda x: setattr(x, "data", X),
    ],
)
def test_a_write_that_would_be_lost_is_refused(write):
    weight = ReadOnUse(X, X.device, X.clone)
    assert torch.equal(X @ weight.t(), X @ X.t())
    with pytest.raises(WeightIsWritten):
        write(weight)
