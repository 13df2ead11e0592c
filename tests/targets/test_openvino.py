"""The OpenVINO target: its workarounds change nothing in ONNX Runtime, and make OpenVINO agree with eager."""

import math

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import fx2onnx
from fx2onnx.passes.expansions import EXPANSIONS
from fx2onnx.targets import TARGETS
from tests.passes import test_expansions as lists
from tests.support import ANY, ROWS, check, operators

nan, inf = math.nan, math.inf
RANDOM = torch.Generator().manual_seed(0)
SPECIAL = torch.tensor([nan, inf, -inf, 0, 1, -2.5, 3, 0.1])
LARGE = torch.tensor([7, -7, 0, 49, 2**24 + 1, 2**30 + 3, -(2**30) - 5, 2**31 - 1, 100_000_007, -99_999_999])
DIVISORS = torch.tensor([1, -1, 2, -3, 7, 49, 1000, 2**24 + 1, -(2**30) - 4])


def randn(*dims):
    return torch.randn(dims, generator=RANDOM)


def few_values(*dims):
    return torch.randint(0, 4, dims, generator=RANDOM).float()


def integer_division(a):
    a, b = a[:, None], DIVISORS
    return (
        a // b,
        a % b,
        a.fmod(b),
        a.div(b, rounding_mode="trunc"),
        a // 3,
        a >> 3,
        a >> torch.arange(0, 40, 5),
    )


def integer_reductions(a):
    rows = torch.stack([a, a - 1]) // 8
    return rows.sum(1), rows.int().sum(), rows.amax(0), rows.amin(), rows.max(1, keepdim=True)


def bytes_wrap(a):
    signed = a.to(torch.int8)
    return a + a, a * a, 3 - a, a // 7, signed * signed, -signed, signed // 7, signed.abs(), (a * a).float()


def whole_quotients(x):
    return (x / 41).floor(), (x / x).long(), (x / 82).round(), x // 0.1, x % 0.1, x.fmod(-2.1), x.fmod(inf)


def nearest(x):
    return F.interpolate(x[None, None], 41), F.interpolate(x[None, None], 7, mode="nearest-exact")


def not_a_number(x):
    y = x[:, None]
    extremes = torch.maximum(x, y), torch.minimum(x, y), x.clamp(min=0), x.clamp(-1, 1)
    return x > y, x >= y, x.bool(), x.sign(), x.relu(), x.exp(), F.hardsigmoid(x), F.celu(x), *extremes


def infinite_rows(x):
    rows = torch.stack([x, x * 0 - inf, x * 0 + inf, x * 0 + torch.finfo().min])
    return rows.amax(1), rows.amin(1), rows.max(1), rows[:3].logsumexp(1)


def stable_order(x):
    return x.sort(dim=0, stable=True), x.sort(dim=0, descending=True, stable=True), x.topk(2, 0).values


def selection_in_order(x):
    chosen = x[x[:, 0] > 0]
    return chosen.sort(dim=0, stable=True), x.topk(chosen.shape[0], 0).values


def no_iterations(x):
    rows, total = [x[0]], x[0]
    for index in range(x.shape[0] - 3):
        total = total + x[index]
        rows.append(total)
    return torch.stack(rows), total


def halves_until_small(x):
    steps = [x]
    while x.abs().max() > 1:
        x = x / 2
        steps.append(x)
    return torch.cat(steps)


def branches_that_grow(x):
    totals = []
    for copies in (1, 30, 3, 900):
        y = x.repeat(copies, 1).abs()
        y = y.sqrt() if x.sum() > 0 else y.tanh()
        totals.append((y * x[0]).mean())
    return torch.stack(totals)


def always_empty(x):
    none = x[:, :0]
    return none.unsqueeze(1).sin(), none.prod(1), none.long().sum(1), x.repeat(2, 0), x.exp()


def gathered_at_a_chosen_size(x):
    columns = torch.arange(x.shape[0] + (1 if x.shape[0] > 4 else 2)) % 3
    return x[torch.arange(x.shape[0])[:, None], columns].softmax(1)


def partial_index(x):
    return x.gather(1, (x[1:] > 0).long())


def boxes_at_the_threshold(boxes):
    return [torchvision.ops.nms(boxes, -boxes.sum(1), threshold) for threshold in (0.0, 0.5)]


def spectra(x):
    frames = torch.stft(x, 16, window=torch.hann_window(16), return_complex=True)
    return frames.abs(), torch.fft.irfft(torch.fft.rfft(x) * 2)


def resampled(x):
    volume = x.expand(1, 2, 3, -1, -1)
    grid = torch.linspace(-1.2, 1.2, 24).view(1, 2, 2, 2, 3)
    shrunk = F.interpolate(volume[0], (3, 2), mode="bilinear", antialias=True)
    return shrunk, F.grid_sample(volume, grid, align_corners=False), torch.linalg.det(x[:3].reshape(3, 3))


def scaled_by_channel(x):
    scales = torch.arange(1.0, 6)
    pooled = F.adaptive_avg_pool1d(x, 1).flatten(1)
    return x.sum(2) / scales, x.mean(0, keepdim=True).tanh() + scales[:, None], pooled * scales


MATRICES = randn(6, 3), randn(2, 3), randn(4, 3)
EXACT = {
    integer_division: [LARGE, -LARGE[:7]],
    integer_reductions: [LARGE, LARGE[:3]],
    bytes_wrap: [torch.tensor([100, 127, 3, 90, 128, 255], dtype=torch.uint8)],
    whole_quotients: [torch.arange(1, 200) * 41.0, torch.tensor([1, -1, 6.3, 1000.3, -123.0])],
    nearest: [torch.arange(float(size)) for size in (9, 41, 82, 123, 55, 21)],
    infinite_rows: [torch.tensor([1.0, -2, 3])],
    stable_order: [few_values(70, 2), few_values(3000, 2), torch.stack([SPECIAL, -SPECIAL], 1)],
    selection_in_order: [few_values(9, 2) + 1, -few_values(4, 2)],
    boxes_at_the_threshold: [torch.tensor([[0.0, 0, 1, 1], [5, 5, 6, 6], [0, 0, 1, 2]])],
    partial_index: MATRICES,
}
CLOSE = {
    not_a_number: [SPECIAL],
    scaled_by_channel: [randn(8, 5, 3), randn(2, 5, 3)],
    halves_until_small: [randn(2, 3) * 9, randn(2, 3) / 9, randn(3, 3) * 3],
    spectra: [randn(40), randn(53)],
    resampled: [randn(7, 3), randn(4, 3)],
    **dict.fromkeys(
        [
            no_iterations,
            branches_that_grow,
            always_empty,
            gathered_at_a_chosen_size,
            lists.ragged,
            lists.edited,
            lists.of_many_shapes,
            lists.nested,
        ],
        MATRICES,
    ),
}
CASES = pytest.mark.parametrize("forward", EXACT | CLOSE, ids=lambda forward: forward.__name__)


def exported(forward, calls, is_dynamic=True):
    tolerance = 0 if forward in EXACT else 1e-4
    options = {"target": "openvino", "verify": False, "dynamic_shapes": (ROWS,) if is_dynamic else None}
    return check(forward, *calls, rtol=tolerance, atol=tolerance, **options), tolerance


@pytest.mark.sampled("integer_division", "stable_order")
@CASES
def test_the_workarounds_change_nothing_in_onnx_runtime(forward):
    exported(forward, (EXACT | CLOSE)[forward])


@pytest.mark.consumers
@pytest.mark.parametrize("is_dynamic", [True, False])
@CASES
def test_openvino_agrees_with_eager(forward, is_dynamic):
    openvino = pytest.importorskip("openvino")
    calls = (EXACT | CLOSE)[forward]
    calls = [x for x in calls if is_dynamic or x.shape == calls[0].shape]
    program, tolerance = exported(forward, calls, is_dynamic)
    core = openvino.Core()
    model = core.read_model(program.model_proto.SerializeToString())
    run = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})
    for x in calls:
        for got, expected in zip(run(x.numpy()).to_tuple(), program(x), strict=True):
            np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, strict=True)


def test_all_that_the_target_rules_out_is_an_operator_or_a_known_feature():
    known = {expansion.name for expansion in EXPANSIONS} | TARGETS["openvino"].operators
    assert TARGETS["openvino"].unsupported <= known
    assert all(onnx.defs.has(name, 23) for name in TARGETS["openvino"].operators)


def test_a_network_gets_no_more_nodes():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU6(), nn.Flatten(), nn.Linear(8, 2), nn.ReLU()).eval()
    ours, plain = (
        operators(
            fx2onnx.export(model, (randn(2, 1, 4, 4),), dynamic_shapes=(ROWS,), target=target, verify=False)
        )
        for target in ("openvino", "portable")
    )
    assert ours == plain


@pytest.mark.parametrize(
    ("forward", "loss"),
    [
        (lambda x: (x.double() + 1e9 - 1e9).float(), "float64 Add runs in float32"),
        (lambda x: x[: int(x.shape[0] * 0.7)], "float64 Mul runs in float32"),
        (lambda x: x.long() * 2654435761 % 7, "int64 Mul runs in int32"),
        (lambda x: x.long() @ x.long(), "int64 MatMul runs in float32"),
    ],
)
def test_lost_precision_is_warned_of(forward, loss):
    with pytest.warns(fx2onnx.ExportWarning, match=rf"(?s)OpenVINO.*{loss}.*test_openvino.py"):
        fx2onnx.export(forward, (torch.ones(4),), dynamic_shapes=({0: ANY},), target="openvino", verify=False)


def test_float64_that_only_serves_a_float32_result_is_not_warned_of():
    def forward(x):
        return x * x.shape[0] ** -0.5, x.cumprod(0), torch.arange(0, x.shape[0], dtype=x.dtype) * 0.1

    check(forward, randn(4), dynamic_shapes=(ROWS,), target="openvino", verify=False)


def test_what_openvino_computes_wrongly_is_refused_at_its_line():
    def forward(x, regions):
        return torchvision.ops.roi_pool(x, regions, 2)

    with pytest.raises(fx2onnx.UnsupportedError, match=r"(?s)OpenVINO cannot run MaxRoiPool.*roi_pool"):
        fx2onnx.export(forward, (randn(1, 1, 4, 4), torch.zeros(1, 5)), target="openvino")
