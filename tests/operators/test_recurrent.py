import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tests.support import ANY, ROWS, check, net, operators

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

BOTH = {0: ANY, 1: ANY}
NETWORKS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "lstm without biases": lambda: nn.LSTM(3, 4, bias=False, batch_first=True),
    "projected lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, 2, bidirectional=True, batch_first=True),
    "relu rnn": lambda: nn.RNN(3, 4, bidirectional=True, nonlinearity="relu"),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def padded_batches():
    lengths = [[3, 5, 2], [1, 4], [2], [6, 6, 1, 3]]
    return [(torch.randn(max(n) + len(n) % 2, len(n), 3), torch.tensor(n)) for n in lengths]


@pytest.mark.parametrize("name", NETWORKS)
def test_at_any_length_and_batch(name):
    model = net(lambda self, x: self.rnn(x, self.rnn(x)[1]), rnn=NETWORKS[name]())
    check(model, torch.randn(1, 1, 3), torch.randn(5, 2, 3), torch.randn(2, 7, 3), dynamic_shapes=(BOTH,))


def test_an_unbatched_sequence_is_one_lstm_with_folded_weights():
    program = check(nn.LSTM(3, 4).eval(), torch.randn(5, 3), torch.randn(2, 3), dynamic_shapes=(ROWS,))
    assert [op for op in operators(program) if "queeze" not in op] == ["LSTM"]


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(cell):
    model = net(lambda self, x: self.cell(x, self.cell(x)), cell=cell(3, 4))
    check(model, torch.randn(1, 3), torch.randn(5, 3), dynamic_shapes=(ROWS,))


@pytest.mark.parametrize("name", NETWORKS)
def test_packing_and_padding_again_packs_nothing(name):
    def forward(self, x, lengths):
        y, last = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(y, padding_value=-1), last

    program = check(net(forward, rnn=NETWORKS[name]()), *padded_batches(), dynamic_shapes=(BOTH, ROWS))
    assert "NonZero" not in operators(program)


def test_packed_data_can_be_read_and_replaced():
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths.sort(descending=True).values)
        y, last = self.rnn(PackedSequence(packed.data.tanh(), packed.batch_sizes))
        return y.data, y.batch_sizes, last, pad_packed_sequence(y, True, total_length=x.shape[0])

    check(net(forward, rnn=NETWORKS["gru"]()), *padded_batches(), dynamic_shapes=(BOTH, ROWS))
