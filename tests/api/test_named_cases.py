"""The 39 named model cases that define what the exporter is for, each checked on calls it has not seen."""

from dataclasses import dataclass
from inspect import isfunction

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.support import ANY, ROWS, check, net

scan = torch.ops.higher_order.scan


@dataclass
class Case:
    model: nn.Module
    calls: list
    dynamic_shapes: object = None
    shown: int = 1  # how many of the calls the exporter sees
    rtol: float = 1e-4
    atol: float = 1e-4


def _one_input(forward, *tail, **members):
    return Case(net(forward, **members), [(randn(n, *tail),) for n in (4, 7, 3)], (ROWS,))


def _both_signs(forward, arity=1, **members):
    def call(rows, shift):
        return tuple(randn(rows, 6) + shift for _ in range(arity))

    calls = [call(4, 1), call(7, -1), call(3, 9), call(5, -9)]
    return Case(net(forward, **members), calls, (ROWS,) * arity)


def _head(forward):
    return net(forward, proj=nn.Linear(5, 1), offset=nn.Buffer(torch.tensor([0.25])))


def _columns(rows, count):
    return [randn(rows, 2 + k) for k in range(count)]


# Operators


def AtenAsStrided():
    return _one_input(lambda self, x: x.as_strided((2, 3, 4), (24, 2, 6), 1), 4, 6)


def AtenInterpolate():
    model = net(lambda self, x: F.interpolate(x, scale_factor=2.0, mode="bilinear"))
    return Case(model, [(randn(2, 3, 4, 5),), (randn(3, 3, 7, 6),)], ({0: ANY, 2: ANY, 3: ANY},))


def AtenNonZero():
    return _one_input(lambda self, x: x.relu().nonzero(), 5)


def AtenNonZeroTuple():
    return _one_input(lambda self, x: x.relu().nonzero(as_tuple=True), 5)


def AtenRollPos():
    return _one_input(lambda self, x: x.roll((2, 1), (0, -1)), 3, 5)


def AtenRollRelu():
    return _one_input(lambda self, x: x.roll(-2, -1).relu(), 3, 5)


def ComplexPolar():
    model = net(lambda self, x, angle: torch.polar(x.abs(), angle))
    return Case(model, [(randn(n, 3), randn(n, 3)) for n in (4, 6)], (ROWS, ROWS))


def TypeBFloat16():
    def forward(self, x):
        low = x.bfloat16()
        return (low * low + low).float()

    case = _one_input(forward, 5)
    case.rtol = case.atol = 2e-2
    return case


# torch.cond


def ControlFlowCond():
    return _both_signs(lambda self, x: torch.cond(x.mean() > 0, lambda t: t.tanh(), lambda t: t.exp(), (x,)))


def ControlFlowCond2Inputs():
    def forward(self, x, y):
        return torch.cond(x.mean() > 0, lambda a, b: (a * b, a.sin()), lambda a, b: (a - b, b.cos()), (x, y))

    return _both_signs(forward, 2)


def ControlFlowCond2Outputs():
    def forward(self, x):
        return torch.cond(x.mean() > 0, lambda t: (t + 1, t.sum(1)), lambda t: (t * 3, t.amax(1)), (x,))

    return _both_signs(forward)


def ControlFlowCondConstant():
    def forward(self, x):
        return torch.cond(
            x.mean() > 0, lambda t: t * torch.full(t.shape, 3.0), lambda t: t - torch.ones(1, 6), (x,)
        )

    return _both_signs(forward)


def ControlFlowCondNestedModule():
    def inner(self, x):
        return torch.cond(x.mean() > 5, lambda t: t * self.gain, lambda t: t - self.gain, (x,))

    def forward(self, x):
        return torch.cond(x.mean() > 0, lambda t: self.inner(t), lambda t: t + self.gain, (x,))

    return _both_signs(forward, inner=net(inner, gain=nn.Parameter(randn(6))), gain=nn.Parameter(randn(6)))


def ControlFlowNestCond():
    def forward(self, x):
        def positive(t):
            return torch.cond(t.mean() > 5, lambda u: u.sin(), lambda u: u * u, (t,))

        return torch.cond(x.mean() > 0, positive, lambda t: t.abs(), (x,))

    return _both_signs(forward)


# scan


def ControlFlowScan():
    def step(total, row):
        total = total * 0.5 + row
        return [total, total]

    return _one_input(lambda self, x: scan(step, [x.new_zeros(5)], [x], additional_inputs=[])[0], 5)


def ControlFlowScan2Carried():
    def step(low, high, a, b):
        low, high = low.minimum(a), high.maximum(b)
        return [low, high, low, high]

    def forward(self, x):
        return tuple(scan(step, [x.new_ones(5), x.new_zeros(5)], [x, -x], additional_inputs=[]))

    return _one_input(forward, 5)


def _distances(points, row):
    return [points.clone(), (points - row).square().sum(1).add(1).sqrt()]


def ControlFlowScanCDist():
    return _one_input(lambda self, x: scan(_distances, [x], [x], additional_inputs=[])[1], 5)


def ControlFlowScanCDist2():
    def step(spare, row, points):
        return [spare.clone(), _distances(points, row)[1]]

    return _one_input(
        lambda self, x: scan(step, [torch.tensor([0.0])], [x], additional_inputs=[x.clone()])[1], 5
    )


def ControlFlowScanCDistXY():
    model = net(lambda self, x, y: scan(_distances, [y], [x], additional_inputs=[])[1])
    calls = [(randn(3, 5), randn(4, 5)), (randn(9, 7), randn(2, 7))]
    return Case(model, calls, ({0: ANY, 1: ANY}, {0: ANY, 1: ANY}))


# Slices whose bound is known only at run time


def CropLastDimensionWithTensorContent():
    calls = [(randn(n, 2, 6), torch.tensor([k])) for n, k in ((4, 3), (5, 5), (3, 0), (3, 9), (3, -2))]
    return Case(net(lambda self, x, shape: x[..., : shape[0]]), calls, (ROWS, None))


def CropLastDimensionWithTensorShape():
    calls = [(randn(n, 2, 6), randn(k)) for n, k in ((4, 3), (5, 5), (3, 1))]
    return Case(net(lambda self, x, y: x[..., : y.shape[0]]), calls, (ROWS, ROWS))


# In-place updates


def InplaceAdd():
    def forward(self, x):
        x += self.shift
        return x

    return _one_input(forward, 5, shift=randn(5))


def InplaceAdd_():
    def forward(self, x):
        x.add_(self.shift)
        return x

    return _one_input(forward, 5, shift=randn(5))


def InplaceAdd_Mul():
    def forward(self, x):
        x.add_(self.shift, alpha=2)
        return 3 * x

    return _one_input(forward, 5, shift=randn(5))


def InplaceCloneAdd_():
    def forward(self, x):
        y = x.clone()
        y.add_(self.shift)
        return y, x * 1

    return _one_input(forward, 5, shift=randn(5))


def _set_columns(width, *orders):
    def forward(self, index, update):
        table = self.table.clone()
        table[..., index] = update
        return table

    return Case(net(forward, table=randn(1, 64, width)), [(torch.tensor(o), randn(64, 3)) for o in orders])


def InplaceSetItemEllipsis_1():
    return _set_columns(3, [2, 0, 1], [1, 2, 0])


def InplaceSetItemEllipsis_2():
    return _set_columns(7, [6, 0, 3], [1, -1, 4])


def InplaceSetItemMask():
    def forward(self, x):
        x[x > 0] = -4
        return x

    return _one_input(forward, 3, 5)


def _paint_corner(x):
    x[:2, 1:4] = 7
    return x


def InplaceSetItemSquare():
    return _one_input(lambda self, x: _paint_corner(x), 5)


def InplaceSetItemSquareAdd():
    return _one_input(lambda self, x: _paint_corner(x) + 1, 5)


def InplaceSetItemSquareAdd2():
    def forward(self, x):
        _paint_corner(x)
        return x + 1, x - 1

    return _one_input(forward, 5)


# Signatures. With shown=2 the exporter sees two calls, and what differs between them stays an input.


def SignatureFloat1():
    def forward(self, x, alpha: float = 2.0):
        return self.proj(x).tanh() + alpha * self.offset

    return Case(
        _head(forward), [(randn(4, 5), 0.5), (randn(6, 5), 3.0), (randn(3, 5), -1.25)], (ROWS, None), shown=2
    )


def SignatureInt1():
    def forward(self, x, i: int = 2):
        return self.proj(x) * x[:, i : i + 1]

    return Case(_head(forward), [(randn(4, 5), 2), (randn(6, 5), 3), (randn(3, 5), 0)], (ROWS, ANY), shown=2)


def SignatureInt2():
    def forward(self, x, i: int = 2):
        return self.proj(x)[:, 0] * x[:, i]

    return Case(_head(forward), [(randn(4, 5), 2), (randn(6, 5), 3), (randn(3, 5), 0)], (ROWS, ANY), shown=2)


def SignatureListFixedLength():
    def forward(self, x, lx: list):
        return self.proj(x) + lx[0].mean(1, keepdim=True) * lx[1]

    return Case(_head(forward), [(randn(n, 5), _columns(n, 2)) for n in (4, 6)], (ROWS, [ROWS, ROWS]))


def SignatureListVariableLength():
    def forward(self, x, lx: list):
        return self.proj(x) + torch.cat(lx, 1).amax(1, keepdim=True)

    calls = [(randn(n, 5), _columns(n, k)) for n, k in ((4, 2), (6, 3), (3, 5), (3, 1))]
    return Case(_head(forward), calls, (ROWS, [ROWS, ROWS]), shown=2)


def SignatureShapeAsIndex():
    def forward(self, x, y):
        return (self.proj(x) * x)[:, : y.shape[1]]

    calls = [(randn(n, 5), randn(n, k)) for n, k in ((4, 3), (6, 2), (3, 4))]
    return Case(_head(forward), calls, (ROWS, {0: ANY, 1: ANY}))


def BuildInLen():
    def forward(self, x, lx: list):
        y = self.proj(x) * lx[0].sum(1, keepdim=True) + lx[1].amin(1, keepdim=True)
        if len(lx) > 2:
            y = y - lx[2].mean(1, keepdim=True)
        return y

    calls = [(randn(n, 5), _columns(n, k)) for n, k in ((4, 2), (6, 3), (3, 4), (5, 2))]
    return Case(_head(forward), calls, (ROWS, [ROWS, ROWS]), shown=2)


def BuildInIsInstance():
    def forward(self, x, lx: list | torch.Tensor):
        extra = lx[0].sum(1, keepdim=True) * lx[1] if isinstance(lx, list) else lx
        return self.proj(x) + extra

    return Case(_head(forward), [(randn(n, 5), _columns(n, 2)) for n in (4, 6)], (ROWS, [ROWS, ROWS]))


CASES = [value for name, value in list(globals().items()) if name[0].isupper() and isfunction(value)]


def test_all_are_here():
    assert len(CASES) == 39


@pytest.mark.parametrize("opset", [18, 20, 23])
@pytest.mark.parametrize("make_case", CASES)
def test_case_matches_eager(make_case, opset):
    torch.manual_seed(0)
    case = make_case()
    varying = {"examples": case.calls[1:2]} if case.shown > 1 else {"dynamic_shapes": case.dynamic_shapes}
    check(case.model, *case.calls, rtol=case.rtol, atol=case.atol, opset_version=opset, **varying)
