"""Reductions, scans and selection: NaN, large integers, ties, and lengths of 0 and 1 at run time."""

import math

import pytest
import torch

import fx2onnx
from tests.support import ANY, check, operators

NAN, INF = math.nan, math.inf
COLUMNS = ({1: ANY},)
HOLED = torch.tensor(
    [
        [NAN, 1, 2, 5, 3],
        [4, NAN, 2, NAN, 3],
        [INF, -INF, 1, 0, NAN],
        [-INF, -200, -INF, -300, -INF],
        [INF, 1, 2, INF, -INF],
        [-INF] * 5,
    ]
)


def rows(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(6, length, generator=generator) for length in lengths]


def tied(*lengths):
    return [x.round() for x in rows(*lengths)]


ANY_LENGTH = {
    "sums": lambda x: (x.sum(1), x.nansum(1), x.prod(1), x.count_nonzero(1)),
    "means": lambda x: (x.mean(1), x.mean(), x.nanmean(1)),
    "tests": lambda x: ((x > 0).any(1), (x > 0).all(1), x.any(), x.all(())),
    "norms": lambda x: [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3)],
    "logsumexp": lambda x: x.logsumexp(1),
    "running totals": lambda x: (x.cumsum(1), x.cumprod(1), x.logcumsumexp(1)),
    "running extremes": lambda x: (*x.cummax(1), *x.cummin(-1)),
    "sort": lambda x: (*x.sort(stable=True), *x.sort(descending=True, stable=True)),
    "median of all": lambda x: (x.median(), x.nanmedian()),
    "unique": lambda x: (x.unique(), *x.nan_to_num().unique(return_inverse=True, return_counts=True)),
    "runs": lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
    "isin": lambda x: (torch.isin(x, x[1]), torch.isin(x, 1, invert=True), torch.isin(INF, x)),
}
NOT_EMPTY = {
    "extremes": lambda x: (x.amax(1), x.amin(), *x.aminmax(dim=1), x.norm(INF, 1)),
    "positions": lambda x: (*x.max(1), *x.min(1, keepdim=True), x.argmax(), x.argmin(keepdim=True)),
    "top": lambda x: (x.topk(1).values, x.topk(1, largest=False).values, x.kthvalue(1).values),
    "medians": lambda x: (*x.median(1), *x.nanmedian(1, keepdim=True)),
    "quantiles": lambda x: (x.quantile(0.3, 1), x.nanquantile(x.new_tensor([0, 0.6]), 1, True)),
}


@pytest.mark.parametrize("name", ANY_LENGTH)
def test_at_any_length(name):
    check(ANY_LENGTH[name], *rows(3, 0, 1), *tied(9), HOLED, dynamic_shapes=COLUMNS)


@pytest.mark.parametrize("name", NOT_EMPTY)
def test_at_any_length_but_0(name):
    check(NOT_EMPTY[name], *rows(3, 1), *tied(8), HOLED, dynamic_shapes=COLUMNS)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("opset", [17, 20])
def test_variance_without_enough_elements(opset):
    def spread(x):
        return (
            x.var(1),
            *torch.std_mean(x, 1, False),
            *torch.std_mean(x + 100, 1, correction=0),
            x.var(1, correction=2.5),
        )

    check(spread, *rows(3, 0, 1, 2, 7), dynamic_shapes=COLUMNS, opset_version=opset)


def test_integer_totals_are_exact_and_wrap_around():
    large = torch.tensor([[2**60 + 1, 2, 3], [2**62, 2**62, 2**62 + 5]])
    calls = [torch.ones(2, 4).long(), large, large[:, :0]]
    check(
        lambda x: (x.sum(1), x.sum(), x.prod(1), x.sum(0, dtype=torch.int32)), *calls, dynamic_shapes=COLUMNS
    )


def test_half_is_averaged_in_float32():
    calls = [torch.ones(2, 3).half(), torch.full((2, 70000), 3.0).half()]
    check(lambda x: (x.mean(1), x.norm(dim=1)), *calls, dynamic_shapes=COLUMNS, rtol=1e-3)


def test_common_reductions_stay_lean():
    assert operators(check(lambda x: x.mean(1), *rows(3))) == ["ReduceMean"]
    assert operators(check(lambda x: (x > 0).sum(1), *rows(3))) == ["Greater", "Cast", "ReduceSum"]
    assert "Loop" not in operators(check(lambda x: x.cumprod(1), *rows(9)))


def test_a_zero_ends_a_running_product_that_would_overflow():
    check(lambda x: x.cumprod(0), torch.ones(4), torch.tensor([0, 1e30, 1e30, 1e30]))


def test_nothing_to_sort():
    check(lambda x: (*x[:0].sort(0), *x.topk(0)), *rows(3))


def test_mode_is_the_smallest_of_the_most_frequent():
    check(lambda x: tuple(x.mode(1)), *tied(3, 1, 4, 12), dynamic_shapes=COLUMNS)


@pytest.mark.parametrize("function", [torch.unique, torch.unique_consecutive])
def test_distinct_slices(function):
    calls = [(x[:2] > 0).float() for x in rows(3, 1, 12, 0)]
    check(
        lambda x: function(x, return_inverse=True, return_counts=True, dim=1), *calls, dynamic_shapes=COLUMNS
    )


def test_slices_with_nan_are_all_distinct():
    check(lambda x: x.unique(dim=0), torch.ones(3, 2), torch.tensor([[1, 2], [3, NAN], [3, NAN]]))


def test_searching_any_number_of_knots():
    def search(knots, x):
        return (
            torch.searchsorted(knots, x),
            torch.searchsorted(knots, x, side="right"),
            torch.bucketize(x, knots[0]),
        )

    calls = [(knots.sort().values, HOLED) for knots in tied(3, 0, 1, 8, 21)]
    check(search, *calls, dynamic_shapes=(*COLUMNS, None))


@pytest.mark.parametrize("options", [(4,), (1,), (), (3, True)])
def test_combinations_at_any_length(options):
    calls = map(torch.randn, (4, 3, 6, 0))
    check(lambda x: torch.combinations(x, *options), *calls, dynamic_shapes=({0: "n"},))


@pytest.mark.parametrize("how", ["sum", "mean", "prod", "max", "min"])
def test_segments_may_be_empty(how):
    calls = [(torch.randn(sum(sizes), 2), torch.tensor(sizes)) for sizes in ([2, 0, 3], [1, 4], [0])]
    sizes = ({0: "n"}, {0: "segments"})
    check(lambda x, lengths: torch.segment_reduce(x, how, lengths=lengths), *calls, dynamic_shapes=sizes)


def test_an_offset_beyond_the_data_fails():
    call = torch.ones(4), torch.tensor([0, 1, 4])
    program = check(lambda x, offsets: torch.segment_reduce(x, "sum", offsets=offsets), call)
    with pytest.raises(fx2onnx.InputError):
        program(torch.ones(4), torch.tensor([0, 1, 5]))


def test_a_covariance_is_as_wide_as_its_weights():
    check(lambda x, weights: torch.cov(x, aweights=weights), (torch.randn(2, 5).half(), torch.rand(5)))
