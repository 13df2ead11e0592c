import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import ANY, ROWS, check


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy_with_ignored_targets(reduction):
    weight = torch.rand(4)

    def losses(logits, target):
        return (
            F.cross_entropy(logits, target, reduction=reduction),
            F.cross_entropy(logits, target, weight, reduction=reduction, label_smoothing=0.2),
            F.cross_entropy(logits, logits.softmax(1), weight, reduction=reduction, label_smoothing=0.2),
        )

    masked = torch.tensor([[-math.inf, 0, 1, 2], [0, 1, -math.inf, 2]])
    targets = [torch.tensor(row, dtype=torch.long) for row in ([0, 3, 1], [2, -100, 0, 1], [-100], [])]
    calls = [(torch.randn(len(target), 4), target) for target in targets]
    check(losses, *calls, (masked, torch.tensor([-100, 1])), dynamic_shapes=(ROWS, ROWS))


def test_binary_losses_at_certainty():
    def losses(x, target):
        return (
            F.binary_cross_entropy(x.sigmoid(), target, reduction="none"),
            F.binary_cross_entropy_with_logits(x, target, reduction="none"),
            F.kl_div(x, target, reduction="none"),
        )

    check(losses, (torch.tensor([-200.0, -200, 200, 200, 0]), torch.tensor([0.0, 1, 0, 1, 0.3])))


def test_ctc_follows_the_lengths_of_each_run():
    def loss(scores, targets, durations, lengths):
        return F.ctc_loss(scores.log_softmax(-1), targets, durations, lengths, reduction="none")

    def call(steps, targets, durations, lengths):
        return torch.randn(steps, 2, 4), *map(torch.tensor, (targets, durations, lengths))

    impossible_and_empty = call(4, [[1, 1, 1], [3, 0, 0]], [4, 2], [3, 0])
    calls = call(6, [[1, 2, 2], [3, 1, 0]], [6, 5], [3, 2]), impossible_and_empty
    check(loss, *calls, dynamic_shapes=(ROWS, None, None, None))


def test_distances_between_any_number_of_points():
    def distances(x):
        return torch.cdist(x, x + 1e-3), torch.cdist(x, x, math.inf), F.pdist(x, 1)

    check(distances, *(torch.randn(n, 3) + 10 for n in (4, 9, 1)), dynamic_shapes=(ROWS,))


def test_histograms_at_the_edges_of_bins():
    def counts(x):
        return x.histc(4), x.histc(5, 0, 5), *x.histogram(4), x.long().abs().bincount(minlength=3)

    check(counts, torch.randn(9), torch.arange(-1.0, 8), torch.ones(3), torch.ones(0), dynamic_shapes=(ROWS,))


def test_sampled_calculus():
    def measures(y):
        x = torch.arange(y.shape[1]) ** 1.5
        slopes = torch.gradient(y, spacing=(x,), dim=1, edge_order=2)
        return *slopes, torch.trapezoid(y, x), torch.cumulative_trapezoid(y), y.diff(2), y.cov(), y.corrcoef()

    check(measures, *(torch.randn(2, n) for n in (5, 3, 9)), dynamic_shapes=({1: ANY},))
