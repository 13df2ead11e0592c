"""What targets get in place of Fourier transforms, Resize and sequences, against eager in ONNX Runtime."""

import math
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import fx2onnx
from fx2onnx.targets import PORTABLE, TARGETS
from tests.passes.graphs import B, N, build, f32, op_counts, run
from tests.passes.test_opsets import legalized
from tests.support import ANY, ROWS, check, operators

SEQUENCE_OPERATORS = {schema.name for schema in onnx.defs.get_all_schemas() if "Sequence" in schema.name}
LACKING = {"DFT", "STFT", "Resize.linear", "Resize.cubic", *SEQUENCE_OPERATORS}
FRUGAL = replace(PORTABLE, unsupported=frozenset(LACKING))


@pytest.fixture(autouse=True)
def frugal(monkeypatch):
    monkeypatch.setitem(TARGETS, "portable", FRUGAL)
    torch.manual_seed(0)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("length", [2048, 1200, 1031, 16000])
def test_a_long_transform_stores_no_large_matrix(length):
    def forward(x):
        return torch.fft.rfft(x, norm="ortho"), torch.fft.ifft(torch.complex(x, -2 * x).T, dim=0)

    program = check(forward, torch.randn(2, length), verify=False)
    assert program.model_proto.ByteSize() < 200 * length


@pytest.mark.exhaustive
def test_a_transform_of_any_length():
    calls = [torch.randn(2, length) for length in (9, 1, 2, 64, 1031, 50000)]
    check(lambda x: torch.fft.rfft(x, norm="ortho"), *calls, dynamic_shapes=({0: ANY, 1: ANY},), verify=False)


@pytest.mark.parametrize("has_window", [True, False])
def test_a_short_time_transform(has_window):
    def body(g, x):
        window = g.constant(np.hanning(8).astype(np.float32)) if has_window else None
        return g.STFT(x, 3, window, 8, outputs=f32(B, (N - 8) // 3 + 1, 5, 2))

    x, model = np.random.default_rng(0).normal(size=(2, 21, 1)).astype(np.float32), build(body, f32(B, N, 1))
    expanded = legalized(body, f32(B, N, 1), opset=20, target=FRUGAL)
    assert not op_counts(expanded)["STFT"] + op_counts(expanded)["DFT"]
    np.testing.assert_allclose(run(expanded, x), run(model, x), atol=1e-5)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("mode", ["bicubic", "bilinear"])
@pytest.mark.parametrize(
    "options",
    [
        {"size": (5, 13), "antialias": True},
        {"size": (1, 13)},
        {"size": (1, 13), "align_corners": True},
        {"scale_factor": (2.0, 0.75)},
    ],
)
def test_resizing(mode, options):
    calls = [torch.randn(2, 3, *sizes) for sizes in ((9, 8), (1, 31), (17, 3))]
    shapes = ({0: ANY, 2: ANY, 3: ANY},)
    program = check(
        lambda x: F.interpolate(x, mode=mode, **options), *calls, dynamic_shapes=shapes, verify=False
    )
    assert "Resize" not in operators(program)


@pytest.mark.exhaustive
def test_resizing_volumes_to_a_size_that_depends_on_data():
    def forward(x):
        return F.interpolate(x, (3, 4, (x > 0).sum().item() + 1), mode="trilinear")

    check(forward, *torch.randn(2, 1, 2, 2, 3, 2), verify=False)


def test_a_missing_pixel_spoils_only_the_samples_that_it_reaches():
    x = torch.randn(1, 1, 8, 8)
    x[..., 4, 3] = math.nan
    check(lambda x: F.interpolate(x, (16, 16), mode="bilinear"), x, verify=False)


def ragged(x):
    return torch.cat([piece.t() * 2 for piece in x.split(2)], -1)


def edited(x):
    rows = [x[0], x[0] * 2]
    for row in x:
        rows.insert(1, row + rows[-1])
        if row[0] > 0:
            rows.append(rows.pop(0))
    return torch.stack(rows, 1), len(rows), rows[-2]


def of_numbers(x):
    sums = [x.sum()]
    for row in x:
        sums.append(row.sum() + sums[-1])
    return torch.stack(sums)


def of_many_shapes(x):
    blocks = [x]
    for size in range(x.shape[0]):
        blocks.append(blocks[-1][1:, : size + 2])
    return blocks[1], blocks[-1]


def nested(x):
    parts = [x]
    for row in x:
        for size in range(x.shape[0]):
            parts.append(row.expand(size, -1))
    return torch.cat(parts)


@pytest.mark.sampled("edited-True")
@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("forward", [ragged, edited, of_numbers, of_many_shapes, nested])
def test_lists_are_held_in_tensors(forward, optimize):
    calls = torch.randn(5, 3), torch.randn(1, 3), torch.randn(4, 3)
    program = check(forward, *calls, dynamic_shapes=(ROWS,), optimize=optimize, verify=False)
    assert SEQUENCE_OPERATORS.isdisjoint(operators(program))


def test_equal_items_are_concatenated_from_a_scan_output():
    def forward(x):
        return torch.cat([x * row for row in x], 1)

    program = check(forward, torch.randn(2, 3), torch.randn(4, 3), dynamic_shapes=(ROWS,), verify=False)
    (loop,) = (node for node in program.model.graph if node.op_type == "Loop")
    assert (len(loop.inputs), len(loop.outputs)) == (2, 1)


def test_a_list_that_is_returned_is_refused_at_its_line():
    def forward(x):
        return [row * 2 for row in x]

    with pytest.raises(fx2onnx.UnsupportedError, match=r"(?s)Sequence.*row \* 2"):
        fx2onnx.export(forward, (torch.ones(2, 3),), dynamic_shapes=(ROWS,))
