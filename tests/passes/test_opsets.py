"""Old opsets: each expansion and each adapter against eager, and what cannot be expressed."""

import itertools
import math
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
import torchvision
from onnxscript import opset18 as op
from torch import nn

import fx2onnx
from fx2onnx.builder import Builder, DType, Type
from fx2onnx.builder.adapters import EMITTED_AT_ANY_OPSET
from fx2onnx.passes import LEGALIZATIONS
from fx2onnx.passes.expansions import EXPANSIONS
from fx2onnx.targets import PORTABLE
from tests.passes.graphs import B, N, build, check_graph, f32, op_counts, run
from tests.support import ANY, ROWS, check, net, operators

BOTH = {0: ANY, 1: ANY}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def legalized(body, *types, opset, target=PORTABLE):
    with (g := Builder(build(body, *types, opset=opset), target)).active():
        for onnx_pass in LEGALIZATIONS:
            onnx_pass(g)
    check_graph(g.model.graph)
    return g.model


def test_the_table_agrees_with_the_standard():
    whole = {e.op_type: e.since for e in EXPANSIONS if not e.feature}
    assert all(
        onnx.defs.has(name, since) and not onnx.defs.has(name, since - 1) for name, since in whole.items()
    )
    later = [e for e in EXPANSIONS if e.since > 1]
    assert all(onnx.defs.get_schema(e.op_type, e.since).since_version == e.since for e in later)
    assert EMITTED_AT_ANY_OPSET.items() <= whole.items()


@pytest.mark.parametrize(("opset", "optimize"), [(11, True), (12, False), (14, True)])
def test_layers(opset, optimize):
    def forward(self, x):
        image = x.reshape(x.shape[0], 1, -1, 4)
        return (
            *(x.softmax(0), x.log_softmax(1), x.softmax(-1), x.sum(1), *x.split([1, x.shape[1] - 1], 1)),
            *(F.hardswish(x), F.celu(x, 0.5), self.norm(x), F.layer_norm(x, x.shape[1:]), *x.unbind(2)),
            *(
                x.triu(1),
                x.tril(x.shape[0] - 3),
                (x > 0).tril(),
                F.pad(x > 0, (1, 1)),
                x.double().clamp(-0.1, 0.3),
            ),
            *(F.interpolate(image, scale_factor=2.0), F.interpolate(image, (5, 7), mode="bilinear")),
            self.recurrent(x)[0],
        )

    model = net(forward, norm=nn.LayerNorm(4), recurrent=nn.LSTM(4, 2))
    nn.init.normal_(model.norm.weight), nn.init.normal_(model.norm.bias)
    calls = torch.randn(2, 3, 4), torch.randn(1, 6, 4) * 3
    check(model, *calls, dynamic_shapes=(BOTH,), opset_version=opset, optimize=optimize)


def test_comparisons_keep_nan_and_integers_stay_exact():
    def forward(x, n):
        m = n.flip(0)
        extremes = torch.maximum(n, m), torch.minimum(n, m), n.clamp(-(2**62) - 1, 2**60 + 1), n.relu()
        return x >= 1, x <= 1, ~(n < m), n <= m, *extremes, n.to(torch.int8) * 100

    call = torch.tensor([math.nan, 1, 0, math.inf]), torch.tensor([2**62 + 1, -(2**62) - 3, 5, 2**62 + 2])
    check(forward, call, rtol=0, atol=0, opset_version=11)


@pytest.mark.parametrize(("dtype", "opset"), [(torch.int64, 11), (torch.int8, 17), (torch.uint8, 13)])
def test_bitwise_operators(dtype, opset):
    def forward(a, b):
        return a & b, a | b, a ^ b, ~a, a & 15, a & 6, a | 1

    limits = torch.iinfo(dtype)
    a = torch.cat([torch.randint(limits.min, limits.max, (9,)), torch.tensor([limits.min, limits.max, 0])])
    check(forward, (a.to(dtype), a.to(dtype)[:, None]), rtol=0, atol=0, opset_version=opset)


def test_a_reshape_to_an_empty_size_copies_no_size():
    def forward(x):
        rows, columns = (x[:, 0] > 0).nonzero()[:, 0], (x[0] > 0).nonzero()[:, 0]
        block = x[rows][:, columns]
        return block.reshape(len(columns), 1, len(rows)), x[rows].reshape(x.shape[1], rows.shape[0])

    calls = [torch.ones(3, 4) for _ in range(4)]
    calls[1][:, 0], calls[2][0], calls[3][:] = -1, -1, -1
    check(forward, *calls, dynamic_shapes=(BOTH,), opset_version=13)


def test_a_reshape_of_an_empty_input_is_right_or_fails():
    model = legalized(lambda g, x: g.reshape(x, [N, 1, B, 2]), f32(B, N, 2), opset=13)
    assert run(model, np.zeros((0, 3, 2), np.float32))[0].shape == (3, 1, 0, 2)
    with pytest.raises(Exception, match="Reshape"):
        run(model, np.zeros((0, 0, 2), np.float32))


def test_a_run_time_check_survives():
    def forward(x):
        assert x.shape[0] < 4
        return x * 2, x.sum()

    program = check(forward, torch.randn(2, 3), torch.randn(3, 3), dynamic_shapes=(ROWS,), opset_version=11)
    with pytest.raises(fx2onnx.ExportError):
        program(torch.randn(5, 3))


@pytest.mark.parametrize(("opset", "shapes"), [(11, (ROWS, ROWS, ROWS)), (15, None), (17, None)])
def test_scattering_with_a_reduction(opset, shapes):
    def forward(x, index, src):
        reduced = [x.scatter_reduce(0, index, src, kind) for kind in ("sum", "prod", "amax", "amin")]
        added = x.index_put((index[:, 0] - len(x),), src, accumulate=True)
        return *reduced, added, (x * 9).long().t().scatter_add(1, index.t(), index.t() + 2**60)

    def call(rows, count):
        src = torch.randn(count, 2)
        src[:1, 0], src[1:2, 1] = math.nan, math.inf
        return torch.randn(rows, 2), torch.randint(rows, (count, 2)), src

    calls = [call(3, 5), *([call(2, 19), call(4, 1), call(3, 0)] if shapes else [call(3, 5)])]
    check(forward, *calls, dynamic_shapes=shapes, opset_version=opset)


@pytest.mark.parametrize(("rank", "opset"), [(2, 11), (3, 19)])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_sampling_at_a_grid(rank, opset, padding):
    def forward(x, grid):
        modes = itertools.product(["bilinear", "nearest", "bicubic"][: 5 - rank], (False, True))
        return [F.grid_sample(x, grid, mode, padding, aligned) for mode, aligned in modes]

    sizes = [(2, 3, 4, 2), (1, 1, 5, 3)] if rank == 2 else [(2, 3, 4, 2)]
    calls = [(torch.randn(n, 2, *image[:rank]), torch.randn(n, *[3] * rank, rank) * 2) for n, *image in sizes]
    shapes = ({0: "n", 2: "h", 3: "w"}, {0: "n"}) if rank == 2 else None
    program = check(forward, *calls, dynamic_shapes=shapes, opset_version=opset, atol=1e-4)
    assert "GridSample" not in operators(program)


def test_deformable_convolution():
    layer = torchvision.ops.DeformConv2d(
        4, 6, (2, 3), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2
    )
    calls = [(torch.randn(n, 4, 5, 4), torch.randn(n, 24, 3, 4) * 2, torch.rand(n, 12, 3, 4)) for n in (2, 1)]
    check(layer.eval(), *calls, dynamic_shapes=(ROWS,) * 3, opset_version=11)


@pytest.mark.parametrize("shapes", [None, ({1: ANY},)], ids=["static", "dynamic"])
def test_fourier_transforms(shapes):
    def forward(x):
        return (
            torch.fft.rfft(x),
            torch.fft.ifft(torch.fft.fft(x, dim=0) * 2j),
            torch.fft.irfft(torch.fft.rfft(x)),
        )

    calls = torch.randn(4, 8), torch.randn(4, 11 if shapes else 8)
    check(forward, *calls, dynamic_shapes=shapes, opset_version=13)


@pytest.mark.parametrize("opset", [11, 13])
def test_quantization_per_channel(opset):
    def forward(x):
        scales, zeros = torch.tensor([0.1, 0.02, 0.3]), torch.tensor([3, -2, 0], dtype=torch.int32)
        per_channel = torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -128, 127)
        return per_channel, torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 255)

    program = check(forward, torch.randn(2, 3, 4) * 4, opset_version=opset)
    assert operators(program).count("QuantizeLinear") == (2 if opset == 13 else 1)


def test_branches_and_loops():
    def forward(x):
        for _ in range(x.shape[0]):
            x = x.softmax(0) * 3 if x.sum() >= 4 else x.triu() + x.sum(0)
        return x

    check(
        forward,
        torch.rand(2, 3),
        torch.rand(5, 3),
        -torch.rand(1, 3),
        dynamic_shapes=(ROWS,),
        opset_version=11,
    )


@pytest.mark.parametrize("optimize", [True, False])
def test_lists_that_grow_in_a_loop_and_are_joined(optimize):
    def forward(x):
        pieces, sums = [], [x.sum(0)]
        for piece in x.split(2):
            pieces.append(piece.t() * 2)
            sums.append(piece.sum(0))
        return torch.cat(pieces, -1), torch.stack(sums, 1)

    calls = torch.randn(5, 3), torch.randn(1, 3), torch.randn(8, 3)
    program = check(
        forward, *calls, dynamic_shapes=(ROWS,), opset_version=11, optimize=optimize, verify=False
    )
    assert not any("Sequence" in op_type for op_type in operators(program))


def test_a_power_of_mixed_dtypes():
    model = legalized(lambda g, x: g.Pow(x, g.constant(3)), f32(2), opset=11)
    np.testing.assert_array_equal(run(model, np.float32([2, -3]))[0], [8, -27])


def test_a_sequence_is_copied():
    def body(g, x):
        typed = Type(DType.FLOAT, (B,), "sequence")
        items = g.Identity(g.SequenceConstruct(x, x, outputs=typed), outputs=typed)
        return g.ConcatFromSequence(items, axis=0, outputs=f32(2 * B))

    np.testing.assert_array_equal(run(legalized(body, f32(B), opset=13), np.float32([1, 2]))[0], [1, 2, 1, 2])


def test_a_translation_for_a_newer_opset():
    table = {torch.ops.aten.sigmoid.default: lambda x: op.Softmax(x, axis=0)}
    x = torch.randn(2, 3, 4)
    program = fx2onnx.export(torch.sigmoid, (x,), custom_translation_table=table, opset_version=11)
    torch.testing.assert_close(program(x)[0], x.softmax(0))


def test_a_node_that_the_model_writes_keeps_the_meaning_of_its_opset():
    def forward(x):
        return torch.onnx.ops.symbolic("Softmax", [x], {"axis": 1}, dtype=x.dtype, shape=x.shape, version=11)

    x = torch.randn(2, 3, 4)
    program = fx2onnx.export(forward, (x,), opset_version=12)
    torch.testing.assert_close(program(x)[0], x.flatten(1).softmax(1).view_as(x))
    with pytest.raises(fx2onnx.UnsupportedError, match="Softmax of opset 11"):
        fx2onnx.export(forward, (x,), opset_version=13)


def pooled(x, aligned=True):
    return torchvision.ops.roi_align(x, torch.tensor([[0, 0.5, 1, 1, 3]]), 2, aligned=aligned)


def in_bfloat16(x):
    return x.bfloat16().sin().float()


def growing_list(x):
    rows = [x]
    for _ in range((x[0, 0, 0] > 0.5).sum()):
        rows.append(rows[-1] * 2)
    return torch.cat(rows), torch.cat(rows, 1), rows[-1]


@pytest.mark.parametrize(("forward", "needed"), [(pooled, 16), (in_bfloat16, 13), (growing_list, 13)])
def test_what_cannot_be_expressed_names_its_opset_and_its_line(forward, needed):
    x = torch.rand(1, 2, 4, 4)
    with pytest.raises(fx2onnx.UnsupportedError, match=rf"(?s)\w.py:\d+.*opset_version={needed}"):
        fx2onnx.export(forward, (x,), opset_version=11)
    check(forward, x, opset_version=needed, atol=1e-2)


def test_regions_that_are_not_aligned():
    check(lambda x: pooled(x, aligned=False), torch.rand(1, 2, 4, 4), opset_version=11)


def test_a_target_gets_the_expansions_of_what_it_lacks():
    def body(g, x):
        return g.Trilu(g.HardSwish(g.reshape(x, [N, B])))

    target = replace(PORTABLE, unsupported=frozenset(("Trilu", "Reshape.allowzero")))
    plain, expanded = (legalized(body, f32(B, N), opset=20, target=each) for each in (PORTABLE, target))
    assert (op_counts(expanded)["Trilu"], op_counts(expanded)["HardSwish"]) == (0, 1)
    assert not any("allowzero" in node.attributes for node in expanded.graph)
    x = np.random.default_rng(0).normal(size=(2, 3)).astype(np.float32)
    np.testing.assert_array_equal(run(expanded, x), run(plain, x))


def test_verification_finds_a_fault_at_an_old_opset():
    table = {torch.ops.aten.sigmoid.default: lambda x: op.Tanh(x)}
    with pytest.raises(fx2onnx.VerificationError, match="sigmoid"):
        fx2onnx.export(
            lambda x: x.softmax(0).triu().sigmoid().reshape(x.shape[1], x.shape[0]),
            (torch.randn(2, 3),),
            dynamic_shapes=(BOTH,),
            custom_translation_table=table,
            opset_version=11,
            verify=True,
        )
