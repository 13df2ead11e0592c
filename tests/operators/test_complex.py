import pytest
import torch

from tests.support import ROWS, check, net


def numbers(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.complex64) for shape in shapes]


def write_through_views(z):
    z = z.clone()
    z.real.mul_(2)
    z[:, 0] = 1j
    z.conj()[:, 1] += 2 + 1j
    z.mH[2].mul_(1j)
    z[z.abs() > 2] = 0
    torch.view_as_real(z)[0, :, 1] = 5
    return z


FUNCTIONS = {
    "mixed operands": lambda z: (
        z * 2j + z.real,
        1 - z,
        z.imag / z,
        z.real * 1j,
        z.add(z, alpha=2j),
        z == z[0],
    ),
    "precisions": lambda z: (z * z.real.double(), z.real.long() + 1j, z.cdouble().cfloat(), z.bool()),
    "sizes": lambda z: (z / z.shape[0], z * z.shape[0] ** -0.5, z + z.shape[0]),
    "powers": lambda z: (z**2, z**-1.5, 2**z, z**z),
    "products": lambda z: (z.mH @ z, torch.einsum("ij,ik,il->jkl", z, z.conj(), z), z[0].vdot(z[0])),
    "reductions": lambda z: (z.sum(), z.mean(-1), z.var(1), z.cumsum(0), z.prod(1), z.cumprod(0), z.norm()),
    "rearranging": lambda z: (z.T.flatten(), z.flip(-1), torch.cat([z, z.real], -1), z[:, [2, 0]], z.roll(1)),
    "padding": lambda z: torch.nn.functional.pad(z, [1, 2], value=3.0),
    "creation": lambda z: (torch.ones_like(z), z.new_full([2], 1 - 2j), torch.polar(z.real, z.imag)),
    "writes": write_through_views,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_at_any_size(name):
    check(FUNCTIONS[name], *numbers((2, 3), (5, 3), (1, 3)), dynamic_shapes=(ROWS,))


def test_axes_and_branch_cuts():
    names = [
        "abs",
        "angle",
        "sgn",
        "sqrt",
        "log",
        "exp",
        "expm1",
        "log1p",
        "sin",
        "cosh",
        "tanh",
        "asin",
        "acos",
        "acosh",
        "asinh",
        "atan",
    ]
    parts = torch.tensor([-2.0, -0.5, -0.0, 0.0, 1e-6, 0.5, 3.0])
    z = torch.complex(*torch.meshgrid(parts, parts, indexing="ij"))
    check(lambda z: [getattr(z, name)() for name in names], z)


def test_extreme_magnitudes_do_not_overflow():
    (z,) = numbers(4)
    check(lambda z: (z.abs(), z / z.flip(0), z.sqrt()), z, z * 1e30, z * 1e-30, atol=0)


def test_conjugated_weights_and_inputs():
    weight, z = numbers(3, 3)
    model = net(lambda self, z: z * self.weight + self.weight.conj().imag.sum().item(), weight=weight.conj())
    check(model, z.conj(), z)


def test_rotary_embedding():
    def rotate(x):
        turns = torch.polar(torch.ones(2), torch.arange(x.shape[0])[:, None] * torch.tensor([1.0, 0.1]))
        return torch.view_as_real(torch.view_as_complex(x.reshape(-1, 2, 2)) * turns).flatten(1)

    check(rotate, *(z.real.clone() for z in numbers((3, 4), (6, 4))), dynamic_shapes=(ROWS,))
