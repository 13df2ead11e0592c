"""Sparse tensors are exported as their indices and values."""

import pytest
import torch
from torch import nn

import fx2onnx
from tests.support import ANY, ROWS, check, net

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def graphs():
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(nodes, 3, generator=generator), torch.randint(nodes, (2, edges), generator=generator))
        for nodes, edges in ((4, 9), (6, 30), (3, 1))
    ]


def test_adjacency_built_from_the_inputs():
    def aggregate(x, edges):
        adjacency = torch.sparse_coo_tensor(edges, x[edges[0], 0], (len(x), len(x)))
        rows, merged = adjacency.to_sparse_csr(), adjacency.coalesce()
        return (
            *(
                adjacency @ x,
                x.t() @ adjacency,
                torch.sparse.mm(rows, x, "amax"),
                (adjacency.t() * 2).to_dense(),
            ),
            *(merged.indices(), merged.values(), rows.crow_indices(), torch.sparse.sum(merged, 1).to_dense()),
        )

    check(aggregate, *graphs(), dynamic_shapes=(ROWS, {1: ANY}))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csc])
def test_adjacency_held_by_the_model(layout):
    adjacency = torch.arange(12.0).view(3, 4).triu().to_sparse(layout=layout)
    model = net(lambda self, x: torch.spmm(self.adjacency.to(x.device), x), adjacency=nn.Buffer(adjacency))
    x = torch.rand(4, 2)
    torch.testing.assert_close(fx2onnx.export(model, (x,))(x)[0], model(x))


@pytest.mark.parametrize("use", [lambda a: a, lambda a: a.sin().to_dense(), lambda a: (a @ a).to_dense()])
def test_other_uses_are_refused(use):
    with pytest.raises(fx2onnx.CaptureError, match="sparse tensor"):
        fx2onnx.export(lambda x: use(x.to_sparse()), (torch.rand(3, 3),))
