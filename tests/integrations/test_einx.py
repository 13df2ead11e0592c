"""einx's operations keep dynamic sizes dynamic."""

import pytest
import torch

import fx2onnx
from tests.support import ANY, ROWS, check

einx = pytest.importorskip("einx")
pytestmark = pytest.mark.consumers

BOTH = {0: ANY, 1: ANY}


def batches(*sizes, count=1):
    generator = torch.Generator().manual_seed(0)
    return [tuple(torch.randn(*size, 6, generator=generator) for _ in range(count)) for size in sizes]


def test_reshapes_broadcasts_and_reductions():
    def forward(x):
        flat = einx.id("b n d -> (b n) d", x)
        return (
            einx.mean("b [n] d", einx.multiply("b n d, d -> b n d", x, torch.arange(6.0))),
            einx.id("(b n) d -> n b d", flat, b=x.shape[0]),
            einx.dot("b i [d], b j [d] -> b i j", x, x),
            einx.get_at("b [n] d, b k -> b k d", x, x[:, 0].argsort() % x.shape[1]),
        )

    check(forward, *batches((2, 2), (3, 5), (1, 1)), dynamic_shapes=(BOTH,))


def test_an_axis_that_is_split():
    def forward(x):
        return einx.max("b (n [p]) d", x, p=4)

    check(forward, *batches((2, 8), (1, 4), (3, 20)), dynamic_shapes=(BOTH,))


def test_sizes_that_must_be_equal_are_told_from_those_that_happen_to_be():
    def forward(x, y):
        return einx.add("b n d, b n d -> (n b) d", x, y)

    check(forward, *batches((2, 2), (3, 5), count=2), dynamic_shapes=(BOTH, BOTH))


def test_only_the_sizes_that_einx_needs_are_specialized():
    def forward(x):
        return einx.multiply("b n d, d -> b n d", x, torch.arange(6.0))

    check(forward, *batches((2, 3), (4, 5)), dynamic_shapes="auto")


def test_a_size_that_is_not_a_product_is_refused():
    def forward(x):
        return einx.id("(a + b) n d -> a n d, b n d", x, a=1)

    with pytest.raises(fx2onnx.ExportError, match="declared dynamic"):
        fx2onnx.export(forward, *batches((3, 2)), dynamic_shapes=(ROWS,))
