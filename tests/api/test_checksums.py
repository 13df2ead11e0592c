import io
import os

import pytest
import torch
from torch import nn

import fx2onnx
from fx2onnx.api.checksums import checksum_of


@pytest.fixture
def exported():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(2, 4)
    return model, x, model(x).detach(), fx2onnx.export(model, (x,))


@pytest.mark.parametrize(
    "write",
    [
        lambda model: model[0].weight.detach().add_(1),
        lambda model: model[0].bias.data.zero_(),
        lambda model: model[1].running_var.numpy().fill(2),
    ],
)
def test_a_program_refuses_weights_that_have_changed(exported, write, tmp_path):
    model, x, _, program = exported
    write(model)
    for use in (
        lambda: program.save(tmp_path / "m.onnx"),
        lambda: program(x),
        lambda: program.call_reference(x),
        lambda: program.model_proto,
        program.verify,
    ):
        with pytest.raises(fx2onnx.ExportError, match="changed since the export"):
            use()
    assert not os.listdir(tmp_path)
    program.apply_weights(model.state_dict())
    torch.testing.assert_close(program(x)[0], model(x))


def test_a_write_during_a_save_leaves_no_file(exported, tmp_path):
    model, _, _, program = exported
    with pytest.raises(fx2onnx.SaveError, match="changed since the export"):
        program.save(tmp_path / "m.onnx", progress=lambda *_: model[0].weight.data.add_(1))
    assert not os.listdir(tmp_path)


def test_converting_the_model_leaves_the_program_as_it_was(exported):
    model, x, expected, program = exported
    model.half()
    torch.testing.assert_close(program(x)[0], expected)
    with pytest.raises(fx2onnx.ExportError, match="changed since the export"):
        program.save(io.BytesIO(), keep_initializers_as_inputs=True)


def test_state_keeps_its_value_at_export():
    total, x = nn.Module(), torch.ones(2)
    total.register_buffer("sum", torch.zeros(2))
    total.eval()

    def accumulate(x):
        return total.sum.add_(x) * 2

    program = fx2onnx.export(accumulate, (x,), state_as_inputs=True)
    accumulate(x)
    assert program(x)[0].tolist() == [2, 2]
    program.verify()
    assert total.sum.tolist() == [1, 1]


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[1:, 3:], lambda w: w.view(-1)[1:]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_one_changed_element_or_two_swapped_rows_change_the_checksum(view, dtype):
    weight = torch.randn(300, 301, dtype=dtype)
    checksums = {checksum_of(view(weight))}
    for index in (5, 150, 299):
        weight[index, -1] += 1
        checksums.add(checksum_of(view(weight)))
    weight[[7, 9]] = weight[[9, 7]]
    assert len(checksums | {checksum_of(view(weight))}) == 5


@pytest.mark.parametrize("name", ["a\0b", "\ud800", "x" * 300, "loop"])
def test_an_impossible_name_is_a_save_error(exported, name, tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    with pytest.raises(fx2onnx.SaveError):
        exported[-1].save(str(tmp_path / name))
    assert os.listdir(tmp_path) == ["loop"]


def test_a_closed_file_is_a_save_error(exported):
    (stream := io.BytesIO()).close()
    with pytest.raises(fx2onnx.SaveError, match="closed"):
        exported[-1].save(stream)
