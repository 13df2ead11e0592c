import pytest
import torch

import fx2onnx
from tests.support import ANY, ROWS, check, net

ops = pytest.importorskip("torchvision.ops")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def boxes(count):
    corners = torch.rand(count, 2) * 12 - 2
    return torch.cat([corners, corners + torch.rand(count, 2) * 9], 1)


def regions(count):
    return torch.cat([torch.randint(0, 2, (count, 1)), boxes(count)], 1)


@pytest.mark.parametrize("threshold", [0.0, 0.3])
def test_nms_with_ties_and_inside_out_boxes(threshold):
    calls = [(boxes(n), torch.randint(-2, 3, (n,)).float()) for n in (9, 40, 0, 1)]
    calls[1][0][::3] = calls[1][0][::3].roll(2, 1)
    check(net(lambda self, b, s: ops.nms(b, s, threshold)), *calls, dynamic_shapes=(ROWS, ROWS))


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, r: ops.roi_align(x, r, (2, 3), 0.5),
        lambda x, r: ops.roi_align(x, r, (2, 3), 0.7, sampling_ratio=2, aligned=True),
        lambda x, r: ops.roi_align(x, r, 2, aligned=True),
        lambda x, r: ops.roi_pool(x, r, (2, 3), 0.5),
        lambda x, r: ops.ps_roi_align(x, r, (2, 3), 0.5),
        lambda x, r: ops.ps_roi_pool(x, r, (2, 3), 0.5),
    ],
)
def test_region_pooling(pool):
    calls = [(torch.randn(2, 12, side, 7), regions(n)) for side, n in [(6, 4), (9, 30), (5, 0)]]
    calls[1][1][0, 3:] = calls[1][1][0, 1:3]
    check(net(lambda self, x, r: pool(x, r)), *calls, dynamic_shapes=({2: ANY}, ROWS))


def test_a_result_meant_for_backward_is_refused_only_when_used():
    model = net(lambda self, x, r: torch.ops.torchvision.roi_pool(x, r, 1.0, 2, 2))
    with pytest.raises(fx2onnx.ExportError, match="Use the first"):
        fx2onnx.export(model, (torch.randn(2, 1, 5, 5), regions(2)))


@pytest.mark.parametrize("masked", [False, True])
def test_deformable_convolution(masked):
    def forward(self, x):
        field = self.field(x)
        return self.conv(x, field[:, :36] * 3, field[:, 36:] if masked else None)

    field = torch.nn.Conv2d(4, 54, 3, (2, 1), 1)
    model = net(forward, field=field, conv=ops.DeformConv2d(4, 6, 3, (2, 1), 1, groups=2))
    check(model, torch.randn(2, 4, 6, 5), torch.randn(1, 4, 9, 7), dynamic_shapes=({0: ANY, 2: ANY, 3: ANY},))


@pytest.mark.parametrize("target", ["portable", "onnxruntime"])
def test_only_the_default_target_does_without_deform_conv(target):
    inputs = torch.randn(1, 2, 3, 3), torch.randn(1, 2, 3, 3), torch.randn(2, 2, 1, 1)
    graph = fx2onnx.export(ops.deform_conv2d, inputs, target=target).model.graph
    assert any(node.op_type == "DeformConv" for node in graph) == (target != "portable")


def test_deformable_convolution_in_float64():
    layer = ops.DeformConv2d(4, 6, 2, groups=2).double().eval()
    check(layer, (torch.randn(2, 4, 4, 5).double(), torch.randn(2, 8, 3, 4).double()), rtol=1e-12, atol=1e-12)


def test_the_default_opset_is_one_that_the_runtime_runs():
    def pooled(x):
        return ops.roi_align(x, [torch.tensor([[0.0, 1, 4, 5]])], 2)

    assert check(pooled, torch.randn(1, 2, 6, 6), target="onnxruntime").model.opset_imports[""] == 21
