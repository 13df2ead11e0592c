import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import ANY, ROWS, check, net, operators


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_linear_on_a_matrix_is_one_gemm():
    program = check(nn.Linear(4, 3).eval(), torch.randn(2, 4), torch.randn(0, 4), dynamic_shapes=(ROWS,))
    assert operators(program) == ["Gemm"]


def test_linear_on_a_batch_keeps_no_transpose():
    calls = torch.randn(2, 5, 4), torch.randn(1, 1, 4)
    program = check(nn.Linear(4, 3).eval(), *calls, dynamic_shapes=({0: ANY, 1: ANY},))
    assert operators(program) == ["MatMul", "Add"]


def test_a_beta_of_zero_drops_nan():
    model = net(lambda self, c, a: (torch.addmm(c, a, a, beta=0), torch.baddbmm(c, a[None], a[None], beta=0)))
    check(model, (torch.full((3, 3), torch.nan), torch.randn(3, 3)))


def test_a_product_over_nothing_is_zero():
    model = net(
        lambda self, a, b: (a @ b, a[0] @ b, torch.einsum("ij,jk", a, b), F.linear(a, b.T, a.new_ones(3)))
    )
    calls = [(torch.randn(2, n), torch.randn(n, 3)) for n in (4, 0, 1)]
    check(model, *calls, dynamic_shapes=({1: ANY}, ROWS))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bA,Aa", [(2, 3), (3, 4)]),
        ("...ij,...jk->...ik", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...,i...->i", [(2, 3), (2, 4, 3)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("iij->ji", [(3, 3, 2)]),
        ("ij,jk,kl,m->li", [(2, 3), (3, 4), (4, 5), (2,)]),
        ("bhwc,hkc->bhwk", [(2, 3, 4, 5), (3, 2, 5)]),
        ("ii,jij", [(3, 3), (2, 3, 2)]),
        (",i", [(), (3,)]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_einsum(equation, shapes, dtype):
    operands = [(torch.randn(shape) * 9).to(dtype) for shape in shapes]
    check(net(lambda self, xs: torch.einsum(equation, xs)), (operands,), atol=1e-3)


def test_einsum_on_an_empty_batch_is_a_matrix_product():
    model = net(lambda self, x: torch.einsum("bld,bmd->blm", x, x))
    program = check(model, torch.randn(2, 3, 4), torch.randn(0, 3, 4), dynamic_shapes=(ROWS,))
    assert operators(program) == ["Transpose", "MatMul"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(2, 4, (2, 3), stride=(3, 2), padding=(0, 2), dilation=(1, 2), groups=2),
        lambda: nn.Conv2d(2, 3, 3, padding="same", dilation=2, padding_mode="replicate"),
        lambda: nn.ConvTranspose2d(2, 4, 3, stride=2, padding=1, output_padding=1, groups=2),
        lambda: nn.ConvTranspose2d(2, 3, 2, stride=1, output_padding=2, dilation=3),
    ],
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_convolution_at_any_size(make, batch):
    calls = [torch.randn(*batch, 2, *size) for size in [(8, 9), (5, 6), (2, 1)]]
    check(make().eval(), *calls, dynamic_shapes=({len(batch) + 1: ANY, len(batch) + 2: ANY},))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_with_a_dynamic_kernel():
    model = net(lambda self, x, w: F.conv1d(x, w, padding="same", dilation=3))
    calls = [(torch.randn(1, 2, 9), torch.randn(3, 2, k)) for k in (3, 4, 1)]
    check(model, *calls, dynamic_shapes=(None, {2: ANY}))


def test_transposed_convolution_to_a_dynamic_size():
    def forward(self, x):
        return self.up(self.down(x), output_size=x.shape[2:])

    model = net(forward, down=nn.Conv1d(2, 3, 3, 2, 1), up=nn.ConvTranspose1d(3, 2, 3, 2, 1))
    check(model, *(torch.randn(1, 2, n) for n in (8, 9, 3)), dynamic_shapes=({2: ANY},))


def test_convolution_with_time_first():
    model = net(lambda self, x, weight, bias: F.conv_tbc(x, weight, bias, 1))
    check(model, (torch.randn(6, 2, 3), torch.randn(2, 3, 4), torch.randn(4)))


def test_a_kernel_for_each_sample_of_a_dynamic_batch():
    def forward(self, x, style):
        batch = x.shape[0]
        kernels = (self.conv.weight * style[:, None, :, None, None]).flatten(0, 1)
        y = F.conv2d(x.reshape(1, -1, 5, 5), kernels, self.conv.bias.repeat(batch), padding=1, groups=batch)
        return y, F.conv_transpose2d(y, kernels, stride=2, groups=batch)

    calls = [(torch.randn(n, 2, 5, 5), torch.randn(n, 2)) for n in (2, 3, 1)]
    check(net(forward, conv=nn.Conv2d(2, 3, 3)), *calls, dynamic_shapes=(ROWS, ROWS))


@pytest.mark.parametrize(
    ("a", "b"),
    [((12, 4), (3, 4, 8)), ((3, 8, 4), (4, 12)), ((8, 12), (12, 8))],
    ids=["rows", "columns", "inner"],
)
def test_grouped_products_take_any_split(a, b):
    splits = ([4, 8, 12], [0, 12, 12], [4, 4, 12])
    calls = [(torch.randn(a), torch.randn(b), torch.tensor(ends, dtype=torch.int32)) for ends in splits]
    check(lambda a, b, ends: torch._grouped_mm(a, b, ends), *calls)
