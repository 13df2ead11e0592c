import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import ANY, check, net, operators

LAYERS = {
    "batch": lambda: nn.BatchNorm1d(4),
    "batch without parameters": lambda: nn.BatchNorm1d(4, affine=False),
    "batch without statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "group of one": lambda: nn.GroupNorm(4, 4),
    "layer": lambda: net(lambda self, x: F.layer_norm(x, x.shape[1:])),
    "rms": lambda: net(lambda self, x: F.rms_norm(x * 1e-4, x.shape[-1:])),
    "local response": lambda: nn.LocalResponseNorm(2, alpha=0.5),
}


def randomised(layer):
    torch.manual_seed(0)
    for tensor in layer.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return layer.eval()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("opset", [17, 23])
def test_at_any_size(name, opset):
    layer = randomised(LAYERS[name]())
    calls = torch.randn(2, 4, 5), torch.randn(1, 4, 3) + 30, torch.randn(3, 4, 8)
    check(layer, *calls, dynamic_shapes=({0: ANY, 2: ANY},), opset_version=opset, atol=1e-4)


@pytest.mark.parametrize("name", ["batch", "instance", "group", "layer", "rms"])
def test_float64_keeps_its_precision(name):
    check(randomised(LAYERS[name]()).double(), torch.randn(2, 4, 5).double(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["batch", "group", "rms"])
def test_float16_input_with_float32_parameters(name):
    check(randomised(LAYERS[name]()), torch.randn(2, 4, 5).half() * 300, rtol=5e-3, atol=5e-3)


def test_rms_norm_is_one_operator_from_opset_23():
    program = check(randomised(nn.RMSNorm(5)), torch.randn(2, 5), opset_version=23)
    assert operators(program) == ["RMSNormalization"]


@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_norm_is_folded(dim):
    layer = randomised(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2), dim=dim))
    assert operators(check(layer, torch.randn(1, 2, 5))) == ["Conv"]
