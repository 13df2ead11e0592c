import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from tests.support import ANY, check, net, operators

IMAGE = ({2: ANY, 3: ANY},)
MODES = {
    "nearest": {"mode": "nearest"},
    "nearest-exact": {"mode": "nearest-exact"},
    "bilinear": {"mode": "bilinear"},
    "bicubic": {"mode": "bicubic"},
    "aligned": {"mode": "bicubic", "align_corners": True},
    "antialiased": {"mode": "bicubic", "antialias": True},
    "area": {"mode": "area"},
}


def images(dtype=torch.float32):
    torch.manual_seed(0)
    return [(torch.rand(1, 2, *size) * 255).to(dtype) for size in [(9, 10), (2, 3), (26, 14), (5, 70)]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "amount", [{"size": (22, 6)}, {"scale_factor": (1.1, 0.7)}, {"scale_factor": 1.5}], ids=str
)
def test_interpolate_at_any_size(mode, amount):
    model = net(lambda self, x: F.interpolate(x, **amount, **MODES[mode]))
    check(model, *images(), dynamic_shapes=IMAGE, atol=1e-2)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_doubling_is_one_resize(mode):
    model = net(lambda self, x: F.interpolate(x, scale_factor=2, mode=mode))
    assert operators(check(model, *images(), dynamic_shapes=IMAGE)) == ["Resize"]


def test_a_scale_factor_computed_from_a_size():
    model = net(lambda self, x: F.interpolate(x, scale_factor=12.1 / x.shape[2], mode="bilinear"))
    check(model, *images(), dynamic_shapes=IMAGE, atol=1e-2)


def test_antialiasing_of_bytes_is_exact():
    model = net(lambda self, x: F.interpolate(x, (4, 5), mode="bicubic", antialias=True))
    check(model, *images(torch.uint8), dynamic_shapes=IMAGE, rtol=0, atol=0, opset_version=17)


def test_linear_interpolation_keeps_nan_to_its_channel():
    x = torch.ones(2, 2, 4)
    x[1, 1] = torch.nan
    check(net(lambda self, x: F.interpolate(x, 7, mode="linear")), x)


@pytest.mark.parametrize("aligned", [False, True])
def test_affine_grid_at_any_size(aligned):
    def forward(self, x, theta):
        grid = F.affine_grid(theta, x.shape, align_corners=aligned)
        return grid, F.grid_sample(x, grid, align_corners=aligned)

    calls = [(x / 255, torch.randn(1, 2, 3)) for x in images()]
    check(net(forward), *calls, dynamic_shapes=(*IMAGE, None), atol=1e-4, opset_version=17)


def test_nearest_sampling_reflects_before_it_rounds():
    model = net(lambda self, x, grid: F.grid_sample(x, grid, "nearest", "reflection", align_corners=False))
    ties = torch.cartesian_prod(*[torch.arange(-8, 8) / 2] * 2).view(1, 16, 16, 2)
    check(model, (torch.arange(16.0).view(1, 1, 4, 4), ties))


@pytest.mark.parametrize("target", ["portable", "onnxruntime"])
@pytest.mark.parametrize(("mode", "channels"), [("bilinear", 3), ("bicubic", 3), ("bicubic", 1)])
def test_images_with_channels_last_survive_the_runtimes_optimizer(mode, channels, target):
    def resized(x, like):
        return F.interpolate(x.permute(0, 3, 1, 2).relu(), size=like.shape, mode=mode).permute(0, 2, 3, 1)

    calls = [(torch.randn(n, 4, 5, channels), torch.zeros(size)) for n, size in [(2, (6, 7)), (1, (2, 3))]]
    program = check(resized, *calls, dynamic_shapes=({0: "batch"}, {0: ANY, 1: ANY}), target=target)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (actual,) = session.run(None, {"x": calls[1][0].numpy(), "like": calls[1][1].numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), resized(*calls[1]))
