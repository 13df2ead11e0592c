"""A write reaches the tensors that it reaches in eager, at every size, or the export is refused."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fx2onnx
from fx2onnx.capture.shapes import layouts
from fx2onnx.core.symbolic import Symbolic, size_symbol
from fx2onnx.core.types import TensorType
from tests.support import ROWS, check, net, operators


def calls():
    """Means of both signs, at the sizes where views and copies change places."""
    torch.manual_seed(0)
    return [torch.randn(n, 6) + shift for n in (5, 1, 2, 4) for shift in (2, -2)]


def check_rows(function):
    return check(function, *calls(), dynamic_shapes=(ROWS,))


VIEWS_OR_COPIES = {
    "einsum that permutes": lambda y: torch.einsum("ij->ji", y),
    "einsum with dots": lambda y: torch.einsum("...j", y),
    "einsum of a diagonal": lambda y: torch.einsum("nii->in", y[:, :4].unflatten(1, (2, 2))),
    "einsum that sums": lambda y: torch.einsum("ij->i", y),
    "product of one vector": lambda y: torch.cartesian_prod(y[0]),
    "chain of one matrix": lambda y: torch.ops.aten.chain_matmul([y]),
    "dropout in eval": lambda y: F.dropout(y, 0.5, False),
    "no padding": lambda y: F.pad(y, (0, 0)),
    "reshaped slice": lambda y: y[:, :4].reshape(-1, 2),
    "flattened transpose": lambda y: y.T.flatten(),
    "ravelled transpose": lambda y: y.T.ravel(),
    "contiguous slice": lambda y: y.T.contiguous()[:, :4].contiguous(),
    "contiguous expansion": lambda y: y[:1].expand_as(y).contiguous(),
    "channels last": lambda y: y.view(1, -1, 2, 3).contiguous(memory_format=torch.channels_last),
    "copy of a copy": lambda y: y.T.contiguous().T.contiguous(),
}


@pytest.mark.parametrize("name", VIEWS_OR_COPIES)
def test_writes_go_both_ways_where_eager_shares(name):
    def function(x):
        y = x * 1
        z = VIEWS_OR_COPIES[name](y)
        z.mul_(2)
        y.add_(1)
        return y, z

    check_rows(function)


def test_the_condition_for_a_view_is_atens():
    shape_env = [size_symbol(name) for name in "abc"]
    a, b, c = map(Symbolic, shape_env)
    for order in ((0, 2, 1), (1, 0, 2), (2, 1, 0), (1, 2, 0)):
        typed = layouts.permuted(TensorType.contiguous(torch.float32, (a, b, c)), order)
        m, n, k = typed.shape
        conditions = [layouts.viewable_when(typed, shape) for shape in ((m * n, k), (m, n * k), (k, m * n))]
        for sizes in torch.cartesian_prod(*[torch.arange(1, 4)] * 3).tolist():
            x, values = torch.empty(sizes).permute(order), dict(zip(shape_env, sizes))
            results = x.flatten(0, 1), x.flatten(1), x.reshape(x.shape[2], -1)
            assert [bool(c.subs(values)) for c in conditions] == [
                y.data_ptr() == x.data_ptr() for y in results
            ]
            assert bool(layouts.contiguous_when(typed).subs(values)) == x.is_contiguous()


def after_a_branch(x):
    y = x.T * 2 if x.mean() > 0 else x.T * 3
    flat = y.contiguous()
    y.zero_()
    return flat


def after_a_loop(x):
    y = x.T * 1
    for _ in range(x.shape[0]):
        y = y * 2
    flat = y.contiguous()
    y.zero_()
    return flat


def written_in_a_branch(x):
    y = x * 1
    z = y.T.reshape(-1)
    if x.mean() > 0:
        z += 1
    return y, z


def copied_in_one_branch_and_written_in_the_other(x):
    y = x * 1
    if x.mean() > 0:
        z = y.T.contiguous()
    else:
        y += 1
        z = y.T * 1
    return y, z


def copied_and_written_in_a_loop(x):
    y = x * 1
    for _ in range(x.shape[0] + 1):
        y.T.contiguous().add_(1)
    return y


def unknown_layout_not_read_again(x):
    y = x.T * 2 if x.mean() > 0 else (x.T * 3).contiguous()
    return y.flatten().relu_()


@pytest.mark.parametrize(
    "function",
    [
        after_a_branch,
        after_a_loop,
        written_in_a_branch,
        copied_in_one_branch_and_written_in_the_other,
        copied_and_written_in_a_loop,
        unknown_layout_not_read_again,
    ],
)
def test_layouts_and_links_through_control_flow(function):
    check_rows(function)


def test_a_source_that_is_not_read_again_costs_no_nodes():
    in_place = check_rows(lambda x: (x * 2).T.flatten().relu_())
    assert operators(in_place) == operators(check_rows(lambda x: (x * 2).T.flatten().relu()))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.T * 2 if x.mean() > 0 else (x.T * 3).contiguous(),
        lambda x: torch.linalg.inv(x.T @ x + torch.eye(6)),
        lambda x: F.scaled_dot_product_attention(*[x.view(1, -1, 2, 3).transpose(1, 2)] * 3),
    ],
)
def test_a_write_that_depends_on_an_unknown_layout_is_refused(make):
    def function(x):
        y = make(x)
        y.flatten().zero_()
        return y

    with pytest.raises(fx2onnx.CaptureError, match="share memory in some runs only"):
        check_rows(function)


def test_an_out_argument_of_another_shape_is_resized():
    def function(x):
        out = torch.zeros(2, 6)
        torch.add(x[0], 1, out=out)
        return out

    with pytest.warns(UserWarning, match="was resized"):
        check_rows(function)


def array_sees_the_tensor(x):
    array = np.zeros((2, 6), np.float32)
    whole = torch.from_numpy(array)
    torch.from_numpy(array[0]).add_(2)
    return x + whole.sum(0) + float(array.sum())


def tensor_sees_the_array(x):
    array = np.zeros(6, np.float32)
    tensor = torch.as_tensor(array)
    before = x + tensor
    array[1] = 5
    return before + tensor[1]


def array_is_out_of_reach(x):
    return torch.from_numpy(np.ones(6, np.float32)).add_(x[0])


def array_is_copied(x):
    array = np.zeros(6, np.float32)
    return torch.tensor(array).add_(x[0]) + float(array.sum())


@pytest.mark.parametrize(
    "function", [array_sees_the_tensor, tensor_sees_the_array, array_is_out_of_reach, array_is_copied]
)
def test_storage_shared_with_numpy(function):
    check_rows(function)


def data_written_to_an_array(x):
    array = np.zeros(6, np.float32)
    torch.from_numpy(array).add_(x[0])
    return x + float(array.sum())


def written_after_numpy(x):
    tensor = torch.zeros(6)
    array = tensor.numpy()
    tensor += 1
    return x + float(array.sum())


@pytest.mark.parametrize("function", [data_written_to_an_array, written_after_numpy])
def test_a_write_that_cannot_reach_an_array_is_refused(function):
    with pytest.raises(fx2onnx.CaptureError, match="NumPy array"):
        check_rows(function)


def test_state_in_an_array_is_refused_and_the_traces_write_undone():
    def forward(self, x):
        return x + torch.from_numpy(self.count).add_(1) if torch.compiler.is_exporting() else x

    model = net(forward, count=np.zeros(6, np.float32))
    convert = torch.from_numpy
    with pytest.raises(fx2onnx.CaptureError, match="outlives the call"):
        fx2onnx.export(model, (torch.ones(6),))
    assert not model.count.any()
    assert torch.from_numpy is convert


def test_a_weight_that_is_given_an_inputs_storage_is_not_taken_for_a_copy():
    def forward(self, x):
        y = x * 2
        self.total.data = y
        y += 1
        return self.total * 1

    with pytest.raises(fx2onnx.CaptureError, match="share memory"):
        fx2onnx.export(net(forward, total=nn.Buffer(torch.zeros(6))), (torch.ones(6),))
