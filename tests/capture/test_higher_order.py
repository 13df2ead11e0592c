"""torch.cond and its kin, and regions that change how operators run."""

import pytest
import torch
from torch import nn, randn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as map_rows
from torch.utils.checkpoint import checkpoint

import fx2onnx
from tests.support import ROWS, check, net, operators


def calls():
    torch.manual_seed(0)
    return [randn(rows, 3) + shift for rows, shift in ((4, 2), (2, -2), (6, 2), (5, -2))]


def sizes_differ(self, x):
    return torch.cond(x.mean() > 0, lambda t: self.proj(t), lambda t: t[1:] * x.shape[0], (x,))


def on_a_size(self, x):
    return torch.cond(x.shape[0] > 3, lambda t: {"y": t + 1}, lambda t: {"y": t * 2}, (x,))


def scans_backwards(self, x):
    def step(carry, column):
        total = carry["total"] * 0.5 + column * self.proj.bias[0]
        return {"total": total}, (total.clone(), column.sum())

    return scan(step, {"total": x.new_zeros(x.shape[0])}, x, dim=1, reverse=True)


def cond_in_while_in_map(self, x):
    def shrink(row):
        def body(count, y):
            return count + 1, torch.cond(y.sum() > 0, lambda t: t * 0.5, lambda t: t * 0.25, (y,))

        return torch.while_loop(lambda count, y: y.abs().max() > 0.1, body, (torch.tensor(0), self.proj(row)))

    return map_rows(shrink, x)


def never_turns(self, x):
    return torch.while_loop(lambda y: y.abs().sum() < 0, lambda y: (y + 1,), (x,))


def counts_with_an_int(self, x):
    return torch.while_loop(lambda i, y: i < x.shape[0], lambda i, y: (i + 1, y * 1.5), (0, x))


def associates(self, x):
    mode = "pointwise" if torch.__version__ >= "2.14" else "generic"  # before, eager needs a GPU for it
    return associative_scan(
        lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (x.sigmoid(), x), 0, combine_mode=mode
    )


def associates_matrices(self, x):
    matrices = x[:, :, None].sin() * x[:, None].cos()
    return associative_scan(torch.matmul, matrices, 0, reverse=True, combine_mode="generic")


def vmapped(self, x):
    return torch.vmap(lambda row, w: (self.proj(row) @ w).softmax(0), in_dims=(0, None))(x, self.proj.weight)


def in_regions(self, x):
    with torch.no_grad():
        y = self.proj(x)
    with torch.enable_grad(), torch.inference_mode(False):
        y = y + checkpoint(self.proj, x, use_reentrant=False)
    return y


MODELS = [sizes_differ, on_a_size, cond_in_while_in_map, never_turns, counts_with_an_int]


@pytest.mark.parametrize("forward", [*MODELS, associates, associates_matrices, vmapped, in_regions])
def test_matches_eager(forward):
    with torch.compiler.set_stance("force_eager"):
        check(net(forward, proj=nn.Linear(3, 3)), *calls(), dynamic_shapes=(ROWS,), atol=1e-4)


@pytest.mark.parametrize("forward", [sizes_differ, cond_in_while_in_map, in_regions])
def test_an_exported_program_with_control_flow(forward):
    model = net(forward, proj=nn.Linear(3, 3))
    program = fx2onnx.export(torch.export.export(model, (calls()[0],), dynamic_shapes=(ROWS,)))
    for x in calls()[2:]:
        with torch.compiler.set_stance("force_eager"), torch.no_grad():
            torch.testing.assert_close(list(program(x)), torch.utils._pytree.tree_leaves(model(x)))


def test_a_scan_along_another_axis_and_backwards():
    check(net(scans_backwards, proj=nn.Linear(3, 3)), *calls()[:2], dynamic_shapes=(ROWS,))


def test_a_scan_over_no_rows():
    def function(x, y):
        return torch.ops.higher_order.scan(
            lambda c, r: [c + r, c[None] * y], [x.sum(0)], [x], additional_inputs=[]
        )

    program = fx2onnx.export(function, (randn(2, 3), randn(4, 1)), dynamic_shapes=(ROWS, ROWS))
    assert [tuple(result.shape) for result in program(randn(0, 3), randn(5, 1))] == [(3,), (0, 5, 3)]


def test_autocast_computes_in_the_lower_precision():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.proj(x)

    check(net(forward, proj=nn.Linear(3, 3)), *calls(), dynamic_shapes=(ROWS,), atol=5e-2, rtol=2e-2)


def test_a_compiled_model_is_exported_as_written():
    program = check(net(lambda self, x: self.inner(x), inner=nn.Linear(3, 2)), *calls()[:1])
    compiled = fx2onnx.export(torch.compile(nn.Linear(3, 2)).eval(), (randn(4, 3),))
    assert operators(compiled) == operators(program) == ["Gemm"]


def test_branches_of_different_rank_are_refused():
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.raises(fx2onnx.CaptureError, match="either float32"),
    ):
        fx2onnx.export(
            lambda x: torch.cond(x.sum() > 0, lambda t: t + 1, lambda t: t.sum(), (x,)), (randn(3),)
        )
