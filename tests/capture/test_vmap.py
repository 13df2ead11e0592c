"""What the batching rules of `torch.vmap` emit."""

import pytest
import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

from tests.support import ANY, ROWS, check


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
def test_scalars_with_python_numbers(dtype):
    def forward(x):
        n = x.shape[0]

        def of_scalar(t):
            arithmetic = 0.1 * t, t + 2, 1 - t, 3 / t, t // 2, t % 1.5, t**2, 2 ** t.abs(), t * True, t * 1j
            chosen = torch.where(t > 0, t.sin(), 0.1 * t), torch.where(t <= 1, 1, t), t.clamp(0, 1)
            return *arithmetic, *chosen, t == 1, t * n, t + n / 2, torch.add(t, 1, alpha=2)

        return torch.vmap(of_scalar)(x)

    calls = [torch.tensor(values, dtype=dtype) for values in ([1, -3, 4], [2, 5, -1, 7, 1], [6])]
    check(forward, *calls, dynamic_shapes=(ROWS,))


def test_nested_over_scalars():
    forward = torch.vmap(torch.vmap(lambda a, b: 0.5 * a - b / 3, (0, None)), (None, 0))
    calls = [(torch.arange(float(m)), torch.arange(n)) for m, n in ((2, 3), (4, 1))]
    check(lambda a, b: forward(a, b), *calls, dynamic_shapes=(ROWS, ROWS))


def test_joins_keep_the_batch_dynamic():
    def joins(row):
        shared = torch.ones(2, dtype=torch.int64)
        pairs = torch.vmap(lambda t: torch.stack([t, row[0], shared[0]], -1))(row)
        return torch.cat([row, shared, row * 2]), torch.stack([row, -row], dim=-1), pairs

    def forward(x):
        return torch.vmap(joins)(x), torch.vmap(joins, in_dims=1)(x)

    check(forward, torch.rand(3, 4), torch.rand(5, 2), dynamic_shapes=({0: ANY, 1: ANY},))


def test_gradients_flow_through_a_join():
    def total(x):
        return torch.vmap(lambda t: torch.stack([t * t, 3 * t]))(x).sum()

    check(lambda x: torch.func.grad(total)(x), torch.rand(3), torch.rand(3))


def test_a_table_indexed_by_mapped_scalars():
    """As transformers builds the masks of vision-language models."""

    def forward(x):
        with TransformGetItemToIndex():
            return torch.vmap(lambda i: x[i, i % 2])(torch.arange(x.shape[0]))

    check(forward, torch.arange(6.0).view(3, 2), torch.arange(10.0).view(5, 2), dynamic_shapes=(ROWS,))
