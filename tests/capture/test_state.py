"""Buffers that forward updates."""

import copy

import pytest
import torch
from torch import nn

import fx2onnx
from tests.support import ROWS, check, net, operators


def in_place(self, x):
    self.total += x.sum(0)
    return x + self.total


def by_assignment(self, x):
    self.total = self.total * 0.5 + x.sum(0)
    return x + self.total


def branches_on_itself(self, x):
    if self.total.sum() == 0:
        self.total.copy_(x[0])
    else:
        self.total[0] += 1
    return x * self.total


def grows(self, x):
    self.total = torch.cat([self.total, x[0]])
    return x * self.total.mean() + len(self.total)


@pytest.mark.parametrize("forward", [in_place, by_assignment, branches_on_itself, grows])
def test_state_is_driven_call_after_call(forward):
    model = net(forward, total=nn.Buffer(torch.zeros(3)))
    program = fx2onnx.export(model, (torch.ones(2, 3),), dynamic_shapes=(ROWS,), state_as_inputs=True)
    assert model.total.tolist() == [0, 0, 0]
    assert [value.name for value in program.model.graph.inputs] == ["x", "total"]
    assert [value.name for value in program.model.graph.outputs] == ["output", "total.next"]
    state = {}
    for rows in (2, 5, 1):
        x = torch.randn(rows, 3)
        result, state["total"] = program(x, **state)
        torch.testing.assert_close((result, state["total"]), (model(x), model.total))


def test_a_result_that_depends_on_state_warns():
    with pytest.warns(fx2onnx.ExportWarning, match=r"(?s)depends on total.*state_as_inputs"):
        program = check(net(in_place, total=nn.Buffer(torch.ones(3))), torch.ones(2, 3), torch.randn(2, 3))
    assert program(torch.ones(2, 3))[1].tolist() == [3, 3, 3]


def test_a_python_counter_warns_and_is_put_back():
    def forward(self, x):
        self.calls += 1
        return x * self.calls

    model = net(forward, calls=0)
    with pytest.warns(fx2onnx.ExportWarning, match="changes calls from 0 to 1"):
        fx2onnx.export(model, (torch.ones(2),))
    assert model.calls == 0


def test_caches_in_attributes_are_put_back():
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3)
        self.seen.append(x)
        return x + self.table

    model = net(forward, table=None, seen=[])
    check(model, torch.ones(3), torch.randn(3))
    assert (model.table, model.seen) == (None, [])


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("decomposed", [False, True])
def test_batch_norm_in_training_updates_its_statistics(momentum, decomposed):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(3, momentum=momentum)
    nn.init.normal_(norm.weight)
    example = torch.randn(2, 3, 4, 4)
    if decomposed and momentum:
        exported = torch.export.export(
            copy.deepcopy(norm), (example,), dynamic_shapes=(ROWS,)
        ).run_decompositions()
        program = fx2onnx.export(exported, state_as_inputs=True)
    else:
        with pytest.warns(fx2onnx.ExportWarning, match="training mode"):
            program = fx2onnx.export(norm, (example,), dynamic_shapes=(ROWS,), state_as_inputs=True)
    assert norm.num_batches_tracked == 0
    names, state = [value.name for value in program.model.graph.inputs[1:]], {}
    for rows in (5, 3):
        x = torch.randn(rows, 3, 4, 4) + 2
        result, *updated = program(x, **state)
        state = dict(zip(names, updated))
        torch.testing.assert_close(result, norm(x))
        torch.testing.assert_close(state, dict(norm.named_buffers()))


def test_batch_norm_written_out_fuses_like_the_module():
    def forward(self, x):
        mean, variance, gain, shift = (
            t[:, None, None] for t in (self.mean, self.variance, self.gain, self.shift)
        )
        return (self.conv(x) - mean) * torch.rsqrt(variance + 1e-5) * gain + shift

    statistics = {name: nn.Buffer(torch.rand(4) + 0.5) for name in ("mean", "variance", "gain", "shift")}
    model = net(forward, conv=nn.Conv2d(3, 4, 3), **statistics)
    assert operators(check(model, torch.randn(1, 3, 5, 5), torch.randn(1, 3, 5, 5))) == ["Conv"]


def test_a_table_that_makes_its_items_on_each_read_is_left_alone():
    class Factories(dict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

        def __iter__(self):
            return iter(self.keys())

    table = Factories(relu=nn.ReLU)
    check(net(lambda self, x: self.table["relu"](x), table=table), torch.randn(3))
    assert dict.get(table, "relu") is nn.ReLU


def test_a_table_that_grows_only_when_it_is_short_has_no_limit():
    def forward(self, x):
        if x.shape[0] > len(self.table):
            self.table = nn.Buffer(torch.arange(x.shape[0]).float(), persistent=False)
        return x * self.table[: x.shape[0], None]

    model = net(forward, table=nn.Buffer(torch.arange(4.0), persistent=False))
    program = fx2onnx.export(model, (torch.ones(3, 1),), dynamic_shapes=(ROWS,))
    assert program(torch.ones(6, 1))[0].flatten().tolist() == [*range(6)]


def test_a_module_may_be_cast_to_its_own_dtype():
    model = net(lambda self, x: self.layer.to(torch.float32)(x), layer=nn.Linear(3, 2))
    assert operators(check(model, torch.randn(2, 3))) == ["Gemm"]
