import pytest
import torch
import torch.nn.functional as F

from tests.support import ANY, check, net, operators

IMAGE = ({0: ANY, 2: ANY, 3: ANY},)
POOLS = {
    "max, ceil": lambda x: F.max_pool2d(x, (3, 2), (2, 3), 1, ceil_mode=True, return_indices=True),
    "max, dilated past the kernel": lambda x: F.max_pool2d(
        x, 2, 3, 1, 2, ceil_mode=True, return_indices=True
    ),
    "max, unbatched": lambda x: F.max_pool2d(x[0], 2, return_indices=True),
    "average, ceil": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average, ceil without padding": lambda x: F.avg_pool2d(x, 3, 2, 1, True, count_include_pad=False),
    "average, divisor": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=2),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (3, 7)),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, (3, None), return_indices=True),
    "dynamic kernel": lambda x: F.avg_pool2d(x, (x.shape[2] // 2, x.shape[3]), ceil_mode=True),
    "dynamic square kernel": lambda x: F.max_pool2d(x, x.shape[2] // 2, stride=1, padding=1),
    "dynamic norm": lambda x: F.lp_pool2d(x, 2, x.shape[2:]),
    "area": lambda x: F.interpolate(x[0], scale_factor=0.6, mode="area"),
    "dynamic count": lambda x: F.adaptive_max_pool1d(x[0], x.shape[3] // 3),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
}


def images(dtype=torch.float32):
    """Few distinct values, so that maxima tie."""
    torch.manual_seed(0)
    shapes = [(2, 2, 8, 6), (1, 2, 7, 9), (3, 2, 4, 5), (2, 2, 9, 4)]
    return [torch.randint(-4, 4, shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize("name", POOLS)
def test_at_any_size(name):
    check(net(lambda self, x: POOLS[name](x)), *images(), dynamic_shapes=IMAGE)


@pytest.mark.parametrize("name", ["max, ceil", "average, ceil", "average, divisor"])
def test_large_integers_stay_exact(name):
    calls = [x + 2**55 for x in images(torch.int64)]
    check(net(lambda self, x: POOLS[name](x)), *calls, dynamic_shapes=IMAGE, rtol=0, atol=0, opset_version=17)


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        (lambda x: F.avg_pool2d(x, x.shape[2:]), "GlobalAveragePool"),
        (lambda x: F.adaptive_avg_pool2d(x, 1), "GlobalAveragePool"),
        (lambda x: F.max_pool2d(x, kernel_size=x.shape[2:]), "ReduceMax"),
        (lambda x: F.adaptive_max_pool2d(x, 1), "ReduceMax"),
        (lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True), "MaxPool"),
    ],
)
def test_common_pools_are_one_operator(pool, expected):
    assert operators(check(net(lambda self, x: pool(x)), *images(), dynamic_shapes=IMAGE)) == [expected]


@pytest.mark.parametrize("shape", [(2, 3, 9, 12), (3, 9, 12), (2, 3, 9, 12, 7)])
def test_fractional_max_pool(shape):
    rank = max(len(shape) - 2, 2)
    pool = getattr(F, f"fractional_max_pool{rank}d")
    model = net(lambda self, x, u: pool(x, 2, (5, 4, 1)[:rank], return_indices=True, _random_samples=u))
    torch.manual_seed(0)
    calls = [(torch.randn(*shape[:-1], n), torch.rand(2, 3, rank)) for n in (7, 11)]
    check(model, *calls, dynamic_shapes=({len(shape) - 1: ANY}, None))


def test_adaptive_average_keeps_infinity_to_its_window():
    x = images()[0]
    x[0, 0, 3, 1] = torch.inf
    check(net(lambda self, x: F.adaptive_avg_pool2d(x, (3, 4))), x)
