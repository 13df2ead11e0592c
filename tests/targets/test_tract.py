"""The tract target: its spelling of sizes changes nothing in ONNX Runtime, and tract agrees with eager."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import fx2onnx
from tests.support import ROWS, check, net, operators

torch.manual_seed(0)
CONV = nn.Conv2d(2, 2, 3, 2, 1).eval().requires_grad_(False)
RELU_RNN = nn.RNN(2, 3, nonlinearity="relu", bidirectional=True).eval().requires_grad_(False)
IMAGES = torch.rand(2, 2, 8, 10), -torch.rand(3, 2, 11, 13), torch.randn(1, 2, 3, 4)
SIZES = ({0: "batch", 2: "height", 3: "width"},)


def strided(x):
    y = CONV(CONV(x))
    return y.flatten(2).mT.reshape(len(x), -1), F.interpolate(y, size=x.shape[2:], mode="bilinear") + x


def padded_to_a_multiple(x):
    return F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4)).unflatten(3, (-1, 4))


def sliced(x):
    return x[:, :, 1:-1], x[..., :9], x[..., ::3], x.flip(2).roll(1, 3), x.repeat(1, 1, 2, len(x))


def selected(x):
    return x[x > 0.5] * 2, (x > 0).sum(2) // 3, x.argmax(3) % 2


def branches(x):
    return x * 2 if x.sum() > 0 else x - 1, (x[:, :, :9] * 2 if x.shape[2] > 9 else x).mean(2)


def recurrence(x):
    state, states = x[:, :, 0], []
    for row in range(x.shape[2]):
        state = state / 2 + x[:, :, row]
        states.append(state)
    return torch.stack(states, 2), RELU_RNN(x[:, :, 0].permute(2, 0, 1))[0]


def functions(x):
    return F.softplus(x * 200), F.celu(x, 2.0), (x * 0 + 41).div(41).floor(), torch.fft.rfft(x, 8).abs()


def far_apart(x):
    return (x * 500).log_softmax(3), x.transpose(1, 2)[:, :, :0].mean(2), x[:, :0].sin()


def infinite_and_undefined(x):
    return x.masked_fill(x < 2, -torch.inf).amax(3), torch.maximum(x.sqrt(), x), x.log().clamp(-1, 1)


def varying_channels(x):
    rows = x.transpose(1, 2)
    return F.avg_pool2d(rows, 2), F.max_pool2d(rows, 2), F.pixel_shuffle(rows.repeat(1, 4, 1, 1), 2)


CASES = pytest.mark.parametrize(
    "forward",
    [
        strided,
        padded_to_a_multiple,
        sliced,
        selected,
        branches,
        recurrence,
        functions,
        far_apart,
        infinite_and_undefined,
        varying_channels,
    ],
    ids=lambda forward: forward.__name__,
)


def in_tract(program, path):
    program.save(path)
    model = pytest.importorskip("tract").onnx().load(path).into_model().into_runnable()
    return lambda *inputs: [result.to_numpy() for result in model.run([x.numpy() for x in inputs])]


@CASES
@pytest.mark.sampled("strided", "recurrence")
def test_the_spelling_changes_nothing_in_onnx_runtime(forward):
    program = check(forward, *IMAGES, dynamic_shapes=SIZES, target="tract", verify=False, atol=1e-4)
    assert "Loop" not in operators(program)


@CASES
@pytest.mark.consumers
def test_tract_agrees_with_eager(forward, tmp_path):
    program = check(forward, *IMAGES, dynamic_shapes=SIZES, target="tract", verify=False, atol=1e-4)
    run = in_tract(program, tmp_path / "model.onnx")
    for x in IMAGES:
        for got, expected in zip(run(x), program(x), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("target", ["openvino", "tract"])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
@pytest.mark.sampled(1)
def test_packed_sequences_do_without_lengths(layer, target):
    def forward(self, x, lengths):
        y, last = self.layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return rnn.pad_packed_sequence(y, batch_first=True)[0], last

    x = torch.randn(3, 6, 2)
    x[0, 4:] = torch.nan
    calls = (x, torch.tensor([4, 6, 2])), (x[:2], torch.tensor([1, 5]))
    model = net(forward, layer=layer(2, 3, bidirectional=True))
    # The default check runs the file in the target too, if that is installed.
    program = check(model, *calls, dynamic_shapes=(ROWS, ROWS), target=target)
    layers = [node for node in program.model.graph.all_nodes() if node.op_type == layer.__name__]
    assert [node.inputs[4] for node in layers] == [None, None]


def test_a_loop_without_a_count_is_refused_at_its_line():
    def forward(x):
        while x.abs().max() > 1:
            x = x / 2
        return x

    with pytest.raises(fx2onnx.UnsupportedError, match=r"(?s)tract cannot run Loop.*while x\.abs"):
        fx2onnx.export(forward, (torch.ones(2),), target="tract")


@pytest.mark.consumers
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_batch_of_any_size_is_resized_to_a_fixed_one(mode, tmp_path):
    def resized(x):
        return F.interpolate(x, size=(5, 7), mode=mode)

    program = fx2onnx.export(
        resized, IMAGES[:1], dynamic_shapes=({0: "batch"},), target="tract", verify=False
    )
    x = torch.rand(3, 2, 8, 10)
    np.testing.assert_allclose(in_tract(program, tmp_path / "m.onnx")(x)[0], resized(x), atol=1e-5)
