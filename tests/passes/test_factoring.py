"""An If holds only what differs between its branches."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import ANY, ROWS, check, net


def inside_branches(program):
    graph = program.model.graph
    return Counter(node.op_type for node in graph.all_nodes()) - Counter(node.op_type for node in graph)


def test_layers_around_a_choice_of_size_leave_the_branches():
    def forward(self, x):
        size = x.shape[2:] if x.shape[2] % 2 else None  # as diffusers' UNet decides
        y = self.down(x).relu()
        y = F.interpolate(y, scale_factor=2.0) if size is None else F.interpolate(y, size=size)
        return self.up(y + x)

    model = net(forward, down=nn.Conv1d(2, 2, 3, 2, 1), up=nn.Conv1d(2, 2, 3))
    program = check(model, torch.randn(1, 2, 8), torch.randn(1, 2, 11), dynamic_shapes=({2: ANY},))
    assert inside_branches(program)["Resize"]
    assert not inside_branches(program)["Conv"]


def test_a_layer_that_both_branches_call_is_computed_once():
    def forward(self, x):
        return self.layer(x.sin()).relu() if x.sum() > 0 else self.layer(x.cos()).tanh()

    x = torch.rand(3, 4)
    program = check(net(forward, layer=nn.Linear(4, 4)), x, -x[:2], dynamic_shapes=(ROWS,))
    assert inside_branches(program) == {"Sin": 1, "Cos": 1, "Relu": 1, "Tanh": 1}


def test_different_layers_stay_where_they_are():
    model = net(lambda self, x: self.a(x) if x.sum() > 0 else self.b(x), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    x = torch.rand(3, 4)
    assert inside_branches(check(model, x, -x)) == {"Gemm": 2}


def test_what_may_fail_stays_behind_its_condition():
    def forward(self, x):
        return self.layer(x[4]) if x.shape[0] > 4 else self.layer(x[0])

    check(net(forward, layer=nn.Linear(4, 4)), torch.randn(6, 4), torch.randn(2, 4), dynamic_shapes=(ROWS,))


@pytest.mark.parametrize("rows", [(5, 2), (2, 5)])
def test_branches_of_different_sizes_share_what_follows(rows):
    def forward(self, x):
        if x.shape[0] > 3:
            return self.layer(x[:3] * 2).flatten().cumsum(0)
        return self.layer(x.repeat(2, 1)).flatten().cumsum(0)

    check(net(forward, layer=nn.Linear(4, 4)), *(torch.randn(n, 4) for n in rows), dynamic_shapes=(ROWS,))
