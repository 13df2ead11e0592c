"""The derivative of each layer, with respect to its input and its parameters, at sizes not seen in export."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import ANY, check, net


def attention(x, heads=2, **options):
    query = x.unflatten(-1, (2, 2)).transpose(1, 2)
    key = query[:, :heads].sin()
    return F.scaled_dot_product_attention(query, key, key * 2, **options)


def positions(x):
    return (x[..., 0].detach() * 9).long() % 3


# By the number of spatial axes. Every input has four channels.
IMAGES = {
    "conv1d": (1, lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2)),
    "conv2d": (2, lambda: nn.Conv2d(4, 2, (3, 2), stride=(3, 1), padding=(1, 0))),
    "conv3d": (3, lambda: nn.Conv3d(4, 4, 2, groups=4)),
    "transposed": (2, lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2)),
    "max_pool": (2, lambda: nn.MaxPool2d(3, 2, 1)),
    "max_pool1d": (1, lambda: nn.MaxPool1d(2)),
    "adaptive_max_pool": (2, lambda: nn.AdaptiveMaxPool2d((2, 3))),
    "avg_pool": (2, lambda: nn.AvgPool2d(2)),
    "avg_pool_ceil": (2, lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
    "avg_pool_no_pad": (1, lambda: nn.AvgPool1d(3, 2, 1, count_include_pad=False)),
    "adaptive_avg_pool": (2, lambda: nn.AdaptiveAvgPool2d((3, 2))),
    "global_avg_pool": (2, lambda: nn.AdaptiveAvgPool2d(1)),
    "batch_norm": (2, lambda: nn.BatchNorm2d(4)),
    "group_norm": (2, lambda: nn.GroupNorm(2, 4)),
    "instance_norm": (1, lambda: nn.InstanceNorm1d(4, affine=True)),
    "nearest": (2, lambda: nn.Upsample(scale_factor=2)),
    "nearest_exact": (1, lambda: nn.Upsample(size=5, mode="nearest-exact")),
    "bilinear": (2, lambda: nn.Upsample(scale_factor=2, mode="bilinear")),
    "linear": (1, lambda: nn.Upsample(size=5, mode="linear", align_corners=True)),
    "bicubic": (2, lambda: nn.Upsample(size=(9, 5), mode="bicubic")),
    "antialias": (2, lambda: lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True)),
    "reflect": (2, lambda: nn.ReflectionPad2d((1, 2, 2, 0))),
    "replicate": (1, lambda: nn.ReplicationPad1d((1, 2))),
    "prelu": (1, lambda: nn.PReLU(4)),
}
# On inputs of shape [batch, length, 4].
TOKENS = {
    "linear_layer": lambda: nn.Linear(4, 3),
    "layer_norm": lambda: nn.LayerNorm(4),
    "rms_norm": lambda: nn.RMSNorm(4),
    "embedding": lambda: net(lambda self, x: self.e(positions(x)) * x, e=nn.Embedding(3, 4, padding_idx=1)),
    "attention": lambda: attention,
    "causal_grouped": lambda: lambda x: attention(x, 1, is_causal=True, enable_gqa=True),
    "masked": lambda: lambda x: attention(x, attn_mask=x[:, None, None, :, 0] > 0, scale=0.3),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True),
    "index": lambda: lambda x: x[:, positions(x)[0]],
    "gather": lambda: lambda x: x.gather(2, positions(x)[..., None]),
    "slices": lambda: lambda x: torch.cat([x[:, 1:, ::2].sum(1), x[:, -1]], 1),
    "softmax": lambda: lambda x: x.softmax(1) + x.log_softmax(2) + x.max(1, keepdim=True).values,
}


def check_gradients(make, shapes, dynamic):
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.layer(x).sin().sum(), [x, *self.parameters()])

    torch.manual_seed(0)
    model = net(forward, layer=make())
    calls = [torch.randn(shape) for shape in shapes]
    check(model, *calls, dynamic_shapes=(dict.fromkeys(dynamic, ANY),), rtol=1e-3, atol=1e-4, verify=False)


@pytest.mark.sampled("conv1d", "avg_pool_no_pad", "linear")
@pytest.mark.parametrize("name", IMAGES)
def test_layers_on_images(name):
    rank, make = IMAGES[name]
    shapes = [(n, 4, *sizes[:rank]) for n, *sizes in ((2, 7, 6, 5), (3, 8, 9, 3), (1, 6, 5, 4))]
    check_gradients(make, shapes, [0, *range(2, 2 + rank)])


@pytest.mark.sampled("layer_norm")
@pytest.mark.parametrize("name", TOKENS)
def test_layers_on_tokens(name):
    check_gradients(TOKENS[name], [(2, 5, 4), (3, 7, 4), (1, 3, 4)], [0, 1])
