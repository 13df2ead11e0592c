"""The passes on what the lowerings really emit."""

import pytest
import torch
from torch import nn

import fx2onnx
from tests.passes.graphs import op_counts, ops


class SpeltOutBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        mean, variance = self.running_mean.view(1, -1, 1, 1), self.running_var[None, :, None, None]
        return (x - mean) * torch.rsqrt(variance + self.eps) * self.weight[:, None, None] + self.bias.view(
            -1, 1, 1
        )


def exported(model, x, **options):
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    x = torch.randn(x).to(next(model.parameters()).dtype)
    return fx2onnx.export(model.eval(), (x,), dynamic_shapes=({0: "batch"},), verify=True, **options).model


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("layers", "x", "op_type"),
    [
        (lambda: (nn.Conv1d(2, 4, 3, bias=False), nn.BatchNorm1d(4, affine=False)), (2, 2, 5), "Conv"),
        (lambda: (nn.ZeroPad2d(1), nn.Conv2d(2, 4, 3), SpeltOutBatchNorm(4)), (2, 2, 5, 5), "Conv"),
        (lambda: (nn.ConvTranspose2d(2, 4, 3, groups=2), nn.BatchNorm2d(4)), (2, 2, 5, 5), "ConvTranspose"),
        (lambda: (nn.Linear(3, 4), nn.BatchNorm1d(4)), (2, 3), "Gemm"),
    ],
)
def test_batch_norm_disappears(layers, x, op_type, dtype):
    model = exported(nn.Sequential(*layers()).to(dtype), x)
    assert [op for op in ops(model) if op != "Cast"] == [op_type]
    assert {value.dtype.bitwidth for value in model.graph.initializers.values()} == {8 * dtype.itemsize}


def test_sizes_and_masks_are_computed_once_for_all_layers():
    class Layer(nn.Linear):
        def forward(self, x):
            rows = torch.arange(x.shape[0])
            return (rows[:, None] >= rows).float() @ super().forward(x)

    counts = op_counts(exported(nn.Sequential(*(Layer(3, 3) for _ in range(4))), (2, 3)))
    assert (counts["Shape"], counts["Range"], counts["GreaterOrEqual"], counts["MatMul"]) == (1, 1, 1, 4)
