import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx2onnx
from tests.support import ANY, check, net, operators

HEADS = {0: torch.export.Dim("batch"), 2: ANY}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def calls(key_heads=4):
    sizes = [(2, 3, 5), (1, 4, 4), (3, 6, 2), (2, 1, 1)]
    return [(torch.randn(b, 4, m, 8), torch.randn(b, key_heads, n, 8)) for b, m, n in sizes]


def hidden_rows(q, k):
    """Hides some keys from every query, and all of them from some."""
    return (q[:, :1, :, :1] > -0.5) & (k[:, :1, None, :, 0] > -0.5)


SETTINGS = {
    "plain": lambda q, k: {},
    "scaled": lambda q, k: {"scale": -0.3},
    "causal": lambda q, k: {"is_causal": True},
    "boolean mask": lambda q, k: {"attn_mask": hidden_rows(q, k)},
    "additive mask": lambda q, k: {"attn_mask": torch.where(hidden_rows(q, k), q[..., :1], -torch.inf)},
    "lowest mask": lambda q, k: {"attn_mask": ~hidden_rows(q, k) * torch.finfo(q.dtype).min},
    "padding mask": lambda q, k: {"attn_mask": k[:, :1, None, :, 0] > 0},
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(("opset", "key_heads"), [(17, 4), (20, 2), (23, 2)])
def test_at_any_length(name, opset, key_heads):
    def forward(self, q, k):
        return F.scaled_dot_product_attention(q, k, k[..., :6], enable_gqa=True, **SETTINGS[name](q, k))

    program = check(net(forward), *calls(key_heads), dynamic_shapes=(HEADS, HEADS), opset_version=opset)
    assert ("Attention" in operators(program)) == (opset == 23 and name != "scaled")


def test_layers_share_the_work_on_a_mask():
    def forward(self, q, k):
        mask = hidden_rows(q, k)
        for _ in range(3):
            q = F.scaled_dot_product_attention(q, k, k, mask)
        return q

    used = operators(check(net(forward), *calls(), dynamic_shapes=(HEADS, HEADS)))
    assert (used.count("Softmax"), used.count("Where"), used.count("ReduceSum")) == (3, 2, 1)


def test_dropout_keeps_the_mean():
    model = net(lambda self, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    x = torch.ones(1, 1, 200, 2)
    (y,) = fx2onnx.export(model, (x,))(x)
    assert y.mean() == pytest.approx(1, abs=0.05)
    assert y.std() == pytest.approx(200**-0.5, rel=0.4)


def test_transformer_from_a_batch_of_one():
    def forward(self, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        padding = source[..., 0] > source[:, :1, 0]
        return self.core(source, target, tgt_mask=mask, memory_key_padding_mask=padding)

    model = net(forward, core=nn.Transformer(8, 2, 1, 1, 16, batch_first=True))
    sizes = [(1, 4, 3), (3, 6, 5), (2, 1, 1)]
    batches = [(torch.randn(b, m, 8), torch.randn(b, n, 8)) for b, m, n in sizes]
    check(model, *batches, dynamic_shapes=({0: ANY, 1: ANY},) * 2)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    def attend(x):
        return flex_attention(
            x, x, x, lambda score, batch, head, i, j: torch.where(i >= j, score + j - i, -torch.inf)
        )

    check(
        attend, torch.randn(2, 2, 5, 4), torch.randn(3, 2, 9, 4), dynamic_shapes=({0: "batch", 2: "length"},)
    )
