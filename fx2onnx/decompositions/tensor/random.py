"""Random operators, in terms of uniform and normal samples. A generator is passed on, to be refused there."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fx2onnx.capture.control_flow.structured import Iteration, loop
from fx2onnx.capture.shapes.meta_registry import register_meta
from fx2onnx.capture.tracer.registry import register_decomposition

aten, prims = torch.ops.aten, torch.ops.prims


@register_meta(aten.rand.generator, aten.randn.generator, aten.randint.generator, aten.randint.low_generator)
def _drawn(*arguments: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    """Replaces torch's meta functions, which take static sizes only. Bounds, if any, precede the sizes."""
    return torch.empty(arguments[-1], dtype=dtype or (torch.int64 if len(arguments) > 1 else None))


def _samples(draw: Callable[..., Tensor], like: Tensor, generator: Any = None) -> Tensor:
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return draw(like.shape, dtype=dtype, generator=generator)


def _uniform(like: Tensor, generator: Any = None) -> Tensor:
    return _samples(torch.rand, like, generator)


def _exponential(like: Tensor, generator: Any = None) -> Tensor:
    """Exponential samples of rate 1. They are never 0, since callers divide by them."""
    samples = _uniform(like, generator)
    return -torch.log(samples.clamp(min=torch.finfo(samples.dtype).tiny))


@register_decomposition(aten.uniform.default)
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Any = None) -> Tensor:
    return primitive_uniform(x.shape, low=low, high=high, dtype=x.dtype, generator=generator)


@register_decomposition(aten.normal_functional.default)
def normal_like(x: Tensor, mean: Any = 0.0, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    return (_samples(torch.randn, x, generator) * std + mean).to(x.dtype)


@register_decomposition(aten.normal)
def normal(mean: Any, std: Any = 1.0, size: Any = None, *, generator: Any = None, **options: Any) -> Tensor:
    if size is not None:
        return torch.randn(size, generator=generator, dtype=options.get("dtype")) * std + mean
    like = mean if isinstance(mean, Tensor) else std
    return normal_like((mean + std).to(like.dtype), mean, std, generator=generator)


@register_decomposition(prims.uniform.default)
def primitive_uniform(
    shape: Any, *, low: float, high: float, dtype: Any, generator: Any = None, **_: Any
) -> Tensor:
    return torch.rand(shape, dtype=dtype, generator=generator) * (high - low) + low


@register_decomposition(prims.normal.default)
def primitive_normal(
    shape: Any, *, mean: float, std: float, dtype: Any, generator: Any = None, **_: Any
) -> Tensor:
    return normal(mean, std, shape, dtype=dtype, generator=generator)


@register_decomposition(aten.log_normal.default)
def log_normal(x: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Any = None) -> Tensor:
    return normal_like(x, mean, std, generator=generator).exp()


@register_decomposition(aten.exponential.default)
def exponential(x: Tensor, rate: float = 1.0, *, generator: Any = None) -> Tensor:
    return (_exponential(x, generator) / rate).to(x.dtype)


@register_decomposition(aten.cauchy.default)
def cauchy(x: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Any = None) -> Tensor:
    return (torch.tan((_uniform(x, generator) - 0.5) * math.pi) * sigma + median).to(x.dtype)


@register_decomposition(aten.geometric.default)
def geometric(x: Tensor, p: float, *, generator: Any = None) -> Tensor:
    return (_exponential(x, generator) / -math.log1p(-p)).ceil().to(x.dtype)


@register_decomposition(aten.bernoulli)
def bernoulli(x: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    return (_uniform(x, generator) < (x if p is None else p)).to(x.dtype)


@register_decomposition(aten.random)
def random(x: Tensor, *bounds: int | None, generator: Any = None) -> Tensor:
    """The bounds are none, `to`, or `from, to`. Without `to`, any integer that the dtype holds may come."""
    *_, low, high = (0, *bounds) if bounds else (0, None)
    if high is None and x.is_floating_point():
        high = round(2 / torch.finfo(x.dtype).eps) + 1
    elif high is None:
        high = 2 if x.dtype == torch.bool else min(torch.iinfo(x.dtype).max + 1, 2**63 - 1)
    return aten.randint.low_generator(low, high, x.shape, generator=generator).to(x.dtype)


@register_decomposition(aten.multinomial.default)
def multinomial(weights: Tensor, count: Any, replacement: bool = False, *, generator: Any = None) -> Tensor:
    if not replacement:  # a race of exponential clocks
        return (weights / _exponential(weights, generator)).topk(count).indices
    totals = weights.double().cumsum(-1)
    draws = torch.rand((*weights.shape[:-1], count), dtype=torch.float64, generator=generator)
    return torch.searchsorted(totals, draws * totals[..., -1:], right=True)


def _arrivals(limit: Tensor, wait: Callable[[], Tensor]) -> Tensor:
    """How many events come by `limit`, each after a `wait`. The loop runs as often as the largest count."""

    def iteration(_: Any, time: Tensor, count: Tensor) -> Iteration:
        time = time + wait()
        is_in_time = time <= limit
        return Iteration([time, count + is_in_time], keep_going=(is_in_time & limit.isfinite()).any())

    return loop(None, [torch.zeros_like(limit), torch.zeros_like(limit)], iteration)[0][1]


@register_decomposition(aten.poisson.default)
def poisson(rate: Tensor, generator: Any = None) -> Tensor:
    limit = rate.double()
    return _arrivals(limit, lambda: _exponential(limit, generator)).to(rate.dtype)


@register_decomposition(aten.binomial.default)
def binomial(count: Tensor, p: Tensor, generator: Any = None) -> Tensor:
    """The trials from one success to the next are geometric."""
    limit, rate = torch.broadcast_tensors(count.double(), torch.log1p(-p.double()).abs())
    return _arrivals(limit, lambda: (_exponential(limit, generator) / rate).floor() + 1).to(count.dtype)


@register_decomposition(aten._standard_gamma.default)
def standard_gamma(concentration: Tensor, generator: Any = None) -> Tensor:
    """Marsaglia and Tsang's rejection method for concentration + 1, scaled down by a power of a uniform."""
    alpha = concentration.double()
    centre = alpha + 2 / 3

    def iteration(_: Any, kept: Tensor, is_done: Tensor) -> Iteration:
        z = _samples(torch.randn, alpha, generator)
        cube = (1 + z / (9 * centre).sqrt()) ** 3
        is_accepted = -_exponential(alpha, generator) < z * z / 2 + centre * (1 - cube + cube.log())
        now_done = is_done | is_accepted
        return Iteration([torch.where(is_done, kept, centre * cube), now_done], keep_going=~now_done.all())

    (boosted, _), _ = loop(None, [alpha, ~((alpha > 0) & alpha.isfinite())], iteration)
    samples = (boosted * _uniform(alpha, generator) ** (1 / alpha)).to(concentration.dtype)
    return samples.clamp(min=torch.finfo(samples.dtype).tiny)


@register_decomposition(aten._sample_dirichlet.default)
def dirichlet(concentration: Tensor, generator: Any = None) -> Tensor:
    gammas, limits = standard_gamma(concentration.double(), generator), torch.finfo(concentration.dtype)
    shares = (gammas / gammas.sum(-1, keepdim=True)).to(concentration.dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2)


@register_decomposition(aten.native_dropout.default)
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    is_kept = _uniform(x) >= p
    return x * is_kept * (1 / (1 - p) if p < 1 else 0), is_kept


@register_decomposition(aten.dropout.default)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return native_dropout(x, p, train)[0] if train and p else x


@register_decomposition(
    aten.feature_dropout.default, aten.alpha_dropout.default, aten.feature_alpha_dropout.default
)
def other_dropout(x: Tensor, p: float, train: bool) -> Any:
    return NotImplemented if train and p else x


@register_decomposition(aten.rrelu_with_noise_functional.default)
def rrelu_with_slopes(
    x: Tensor,
    slopes: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    if not training:
        return F.leaky_relu(x, (lower + upper) / 2), slopes.clone()
    slopes = torch.where(x > 0, 1, uniform(x, lower, upper, generator=generator))
    return x * slopes, slopes


@register_decomposition(aten.rrelu.default)
def rrelu(x: Tensor, *options: Any) -> Tensor:
    return rrelu_with_slopes(x, x, *options)[0]
