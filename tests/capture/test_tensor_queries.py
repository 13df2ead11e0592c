"""Queries of sizes, strides and addresses hold at every size, or are refused."""

import pytest
import torch

import fx2onnx
from tests.support import ROWS, check


def check_rows(function, sizes=(4, 1, 3, 7, 15)):
    torch.manual_seed(0)
    return check(function, *(torch.randn(n, 6) for n in sizes), dynamic_shapes=(ROWS,))


QUERIES = {
    "same size": lambda x: x.is_same_size(x[:4]),
    "same size by the operator": lambda x: torch.ops.aten.is_same_size(x, x[:1]),
    "contiguous": lambda x: x.T.is_contiguous(),
    "channels last": lambda x: x.view(1, -1, 2, 3).is_contiguous(memory_format=torch.channels_last),
    "address of a view": lambda x: x.data_ptr() == x.view(-1).data_ptr(),
    "address of the last row": lambda x: x.data_ptr() == x[-1].data_ptr(),
    "address of a copy": lambda x: x.data_ptr() == x.clone().data_ptr(),
    "set to": lambda x: x.is_set_to(x[:4]),
    "stride": lambda x: x.T.contiguous().stride(0) > 3,
    "bytes": lambda x: x.nbytes > 72,
}


@pytest.mark.parametrize("name", QUERIES)
def test_a_branch_on_a_query(name):
    def function(x):
        return x * 2 if QUERIES[name](x) else x * 3

    check_rows(function)


@pytest.mark.parametrize(
    "query",
    [
        lambda x: x.T.contiguous().stride(1),
        lambda x: x.T.dim_order()[0],
        lambda x: x.T.contiguous().data_ptr() == x.data_ptr(),
        lambda x: x.untyped_storage().size(),
        lambda x: torch.linalg.inv(x.T @ x).is_contiguous(),
        lambda x: torch.linalg.inv(x.T @ x).as_strided([6], [1]),
    ],
)
def test_what_only_the_run_can_tell_is_refused(query):
    with pytest.raises(fx2onnx.CaptureError, match=r"test_tensor_queries\.py"):
        check_rows(lambda x: x * query(x), [7])


def test_as_strided_may_take_back_the_strides_of_any_layout():
    def function(x):
        y = x.view(-1, 2, 3).transpose(1, 2).reshape(-1, 2)
        return y.as_strided([y.shape[0] - 1, 2, 2], [y.stride(0), *y.stride()])

    check_rows(function)


@pytest.mark.filterwarnings("ignore:Using torch.cross")
@pytest.mark.parametrize("sizes", [(4, 3, 1), (3, 4, 1)])
def test_cross_takes_the_first_axis_of_three(sizes):
    check_rows(lambda x: torch.cross(x[:, :3], x[:, 3:]), sizes)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 1).fill_diagonal_(0),
        lambda x: (x * 1).fill_diagonal_(2, wrap=True),
        lambda x: (x[:, 0, None, None] * x[:, 1, None] * x[:, 2]).fill_diagonal_(2),
    ],
)
def test_fill_diagonal(function):
    check_rows(function)
