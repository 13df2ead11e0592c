"""Random operators, by comparing many samples with eager's."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx2onnx
from tests.support import ROWS, check, operators

COUNT = 20_000
WEIGHTS = torch.tensor([0.0, 1, 2, 5, 0])

# Each takes a vector of ones.
DRAWS = {
    "rand": lambda x: torch.rand(x.shape[0]) + torch.rand_like(x),
    "rand in half": lambda x: torch.rand_like(x, dtype=torch.float16),
    "randn": lambda x: torch.randn(x.shape[0]) - torch.randn_like(x),
    "randint": lambda x: torch.randint(-2, 3, x.shape) * torch.randint_like(x, 4),
    "randint up to a size": lambda x: torch.randint(x.shape[0], x.shape),
    "low bits of a wide randint": lambda x: torch.randint(-(2**62), 2**62, x.shape) % 5,
    "random_": lambda x: x.byte().random_() + x.clone().random_(7) + x.clone().random_(-9, 5),
    "randperm": lambda x: torch.randperm(x.shape[0]) - torch.arange(x.shape[0]),
    "uniform_": lambda x: x.clone().uniform_(-1, 3),
    "normal": lambda x: torch.normal(x, 2 * x) + torch.normal(1.0, x) + torch.normal(3, 2, x.shape),
    "normal_": lambda x: x.clone().normal_(2, 3),
    "log_normal_": lambda x: x.clone().log_normal_(0.5, 1),
    "exponential_": lambda x: x.clone().exponential_(3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "bernoulli": lambda x: torch.bernoulli(x * 0.2) + x.clone().bernoulli_(0.7) + x.clone().bernoulli_(x / 2),
    "multinomial": lambda x: torch.multinomial(WEIGHTS, x.shape[0], replacement=True),
    "multinomial without replacement": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 2)[:, 1],
    "poisson": lambda x: torch.poisson(x * 4),
    "binomial": lambda x: torch.binomial(x * 9, x * 0.3),
    "gamma": lambda x: torch._standard_gamma(x * 0.6),
    "dirichlet": lambda x: torch._sample_dirichlet(x[:, None] * WEIGHTS[1:4])[:, 1],
    "gumbel_softmax": lambda x: F.gumbel_softmax(x[:, None] * WEIGHTS, hard=True).argmax(1),
    "dropout": lambda x: F.dropout(x, 0.25) + F.dropout(x.clone(), 0.5, inplace=True),
    "channel dropout": lambda x: F.dropout1d(x[:, None, None].expand(-1, 2, 3), 0.5).sum((1, 2)),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.25, training=True).round(decimals=3),
    "rrelu": lambda x: F.rrelu(-x, training=True) + F.rrelu(-x, training=True, inplace=True),
}


def distance(first, second):
    """Kolmogorov and Smirnov's: the largest gap between two empirical distribution functions."""
    first, second = first.double().sort().values, second.double().sort().values
    points = torch.cat([first, second])
    ranks = [torch.searchsorted(samples, points, right=True) for samples in (first, second)]
    return (ranks[0] - ranks[1]).abs().max() / COUNT


@pytest.mark.parametrize(("name", "opset"), [*((name, 20) for name in DRAWS), ("rand", 23), ("randn", 23)])
def test_distribution(name, opset):
    torch.manual_seed(0)
    onnxruntime.set_seed(918_273_645)  # nodes count on from it, and streams with small seeds are alike
    program = fx2onnx.export(DRAWS[name], (torch.ones(3),), dynamic_shapes=(ROWS,), opset_version=opset)
    ones = torch.ones(COUNT)
    (first,), (second,), expected = program(ones), program(ones), DRAWS[name](ones)
    assert (first.dtype, first.shape) == (expected.dtype, expected.shape)
    assert distance(first, expected) < 0.025
    assert not torch.equal(first, second)


def test_dropout_in_eval_mode_leaves_no_node():
    layers = [nn.Dropout(), nn.Dropout(inplace=True), nn.Dropout1d(), nn.AlphaDropout(), nn.ReLU()]
    assert operators(check(nn.Sequential(*layers).eval(), torch.randn(2, 3, 4))) == ["Relu"]


def test_a_generator_is_refused():
    generator = torch.Generator()
    with pytest.raises(fx2onnx.ExportError, match="Generator"):
        fx2onnx.export(lambda x: x.clone().normal_(generator=generator), (torch.ones(3),))
