"""Operators whose schemas or meta functions in torch would fix a size, or reject what eager takes."""

import torch
from torch import nn

from fx2onnx.decompositions.nn.audio import recursive_filter
from tests.support import ANY, ROWS, check, net


def test_istft_to_the_length_of_the_input():
    def round_trip(x):
        window = torch.hann_window(8)
        z = torch.stft(x, 8, 2, window=window, return_complex=True)
        return torch.istft(z, 8, hop_length=2, window=window, length=x.shape[0])

    check(round_trip, torch.rand(20), torch.rand(33), dynamic_shapes=(ROWS,))


def test_bytes_as_a_condition_and_positions_along_an_axis():
    def chosen(x):
        return torch.where((x > 0.5).byte(), x, torch._dim_arange(x, 1))

    check(chosen, torch.rand(2, 3), torch.rand(4, 3), dynamic_shapes=(ROWS,))


def test_one_count_or_one_for_each_row():
    calls = (torch.rand(3), torch.tensor([2])), (torch.rand(2), torch.tensor([1, 3]))
    check(lambda x, counts: x.repeat_interleave(counts), *calls, dynamic_shapes=(ROWS, {0: ANY}))


def test_packed_gru_with_an_initial_state():
    def forward(self, x, state, lengths):
        return self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths), state)[1]

    calls = [
        (torch.rand(4, 2, 3), torch.rand(1, 2, 2), torch.tensor(lengths)) for lengths in ([4, 1], [3, 3])
    ]
    check(net(forward, rnn=nn.GRU(3, 2)), *calls)


def test_recursive_filter():
    coefficients = torch.tensor([[0.25, -0.5, 1.0]])

    def filtered(x):
        padded = x.new_zeros(1, 1, x.shape[0] + 2)
        if torch.compiler.is_exporting():
            return recursive_filter(x[None, None], coefficients, padded)
        for time, sample in enumerate(x):
            padded[0, 0, time + 2] = sample - padded[0, 0, time : time + 3] @ coefficients[0]
        return padded

    check(filtered, torch.rand(5), torch.rand(9), dynamic_shapes=(ROWS,))
