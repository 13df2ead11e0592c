"""Values and state that no merge can hold. Each must come out as in eager, or be refused."""

import collections
import dataclasses
import enum
import functools
import io
import numbers
import queue
import runpy
import sys
import types

import pytest
import torch
from torch import nn

import fx2onnx
from tests.capture.autograph.test_branches import every_path
from tests.support import ROWS, check, net, operators


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0


class Meter:
    ticks = 0


@functools.singledispatch
def weight_of(value):
    return 7.0


weight_of.register(int, lambda value: 2.0)
SETTINGS = types.ModuleType("settings")
SETTINGS.gain = 1.0
ON, OFF = object(), object()


def dtype(x):
    kind = torch.int16 if len(x) > 3 else torch.float64
    return (x * 7).to(kind).float()


def sentinel(x):
    switch = ON if x.mean() > 0 else OFF
    return x + (1 if switch is ON else 5)


def enum_member(x):
    level = Level.HIGH if x.mean() > 0 else Level.LOW
    return x * (3 if level is Level.HIGH else 4) + len(level.name)


def enum_in_a_loop(x):
    level, total = Level.LOW, torch.zeros(6)
    for row in x:
        total = total + row * (3 if level is Level.HIGH else 1)
        level = Level.HIGH
    return total


def slots(x):
    tally = Tally()
    for row in x:
        if row.sum() > 0:
            tally.count += 1
    return x * tally.count


def class_attribute(x):
    Meter.ticks = 0
    if x.mean() > 0:
        Meter.ticks += 2
    return x * Meter.ticks


def another_modules_global(x):
    SETTINGS.gain = 1.0
    if x.mean() > 0:
        SETTINGS.gain = 4.0
    return x * SETTINGS.gain


def deep_object(x):
    tally = Tally()
    chain = functools.reduce(lambda inner, _: types.SimpleNamespace(inner=inner), range(40), tally)
    if x.mean() > 0:
        functools.reduce(lambda outer, _: outer.inner, range(40), chain).count = 3
    return x * tally.count


def bound_method(x):
    parts = [x]
    push = parts.append
    if x.mean() > 0:
        push(x * 2)
    return torch.cat(parts)


def a_queue(x):
    pending = queue.SimpleQueue()
    if x.mean() > 0:
        pending.put(1)
    return x + pending.qsize()


def chosen_container(x):
    left, right = {"n": 0}, {"n": 0}
    (left if x.mean() > 0 else right)["n"] += 1
    return x * left["n"] - right["n"]


def order_of_keys(x):
    parts = collections.OrderedDict(a=x, b=x * 2)
    if x.mean() > 0:
        parts.move_to_end("a")
    return torch.cat(list(parts.values()))


def tensor_identity(x):
    y = x.sin() if x.mean() > 0 else x
    return y * 2 if y is x else y


def tensor_as_a_key(x):
    y = x.sin() if x.mean() > 0 else x
    return y * {x: 3.0}.get(y, 5.0) + (id(y) == id(x))


def int_or_float(x):
    scale = min(2, len(x) / 2)
    return x * scale + isinstance(scale, int)


def kind_of_a_size(x):
    match len(x):
        case int():
            x = x + 1
    return x * weight_of(x.shape[0]) + (x.shape[0].__class__ is int) + isinstance(len(x), numbers.Integral)


def is_true(flag):
    return 2.0 if flag is True else 3.0


def flag_passed_on(x):
    match x.shape[0] > 2, 0:
        case True, _:
            x = x + 1
    return x * is_true(x.shape[0] > 3)


def resumed_iterator(x):
    rows, total = iter(x), torch.zeros(6)
    for row in rows:
        total = total + row
        if total.sum() > 8:
            break
    for row in rows:
        total = total - 2 * row
    return total


def named_iterator_of_a_list(x):
    scales = iter([1.0, 2.0, 3.0, 4.0])
    for scale in scales:
        if x.mean() < scale - 2:
            break
    return x * next(scales, 9.0)


def list_edited_ahead(x):
    rows = list(x.unbind(0))
    for index, row in enumerate(rows):
        if index + 1 < len(rows):
            rows[index + 1] = rows[index + 1] * 2 + row
    return torch.stack(rows)


def any_stops_early(x):
    seen = []
    found = any(seen.append(k) or x.mean() > k for k in (5, 0, -5))
    return x * len(seen) + found


def keyword_arguments(x):
    if x.mean() > 0:
        x = x * 2
    pieces = torch.split(x, split_size_or_sections=2)
    return torch.cat([piece.sum(0) for piece in pieces]) + sum([1, 2], start=3)


def a_few_values(x):
    return x * len("abc"[: len(x) % 3])


KINDS = [
    *(
        dtype,
        sentinel,
        enum_member,
        enum_in_a_loop,
        slots,
        class_attribute,
        another_modules_global,
        deep_object,
    ),
    *(bound_method, a_queue, chosen_container, order_of_keys, tensor_identity, tensor_as_a_key, int_or_float),
    *(kind_of_a_size, flag_passed_on, resumed_iterator, named_iterator_of_a_list, list_edited_ahead),
    *(any_stops_early, keyword_arguments, a_few_values),
]


@pytest.mark.parametrize("function", KINDS)
def test_it_matches_eager_on_every_path(function):
    check(function, *every_path(), dynamic_shapes=(ROWS,), verify=False)


def test_a_chosen_module_keeps_its_class_and_attributes():
    def forward(self, x):
        layer = self.layers[(x.mean() > 0).long()]
        return layer(x) * getattr(layer, "gain", 1.0) + isinstance(layer, nn.Linear)

    layers = nn.ModuleList([nn.Linear(6, 6), nn.Tanh()])
    layers[1].gain = 3.0
    check(net(forward, layers=layers), *every_path(), dynamic_shapes=(ROWS,))


def test_a_warm_cache_by_size_is_used_and_left_as_it_was():
    def forward(self, x):
        try:
            table = self.cache[len(x)]
        except KeyError:
            table = self.cache[len(x)] = torch.arange(len(x))[:, None]
        return x * table

    model = net(forward, cache=collections.OrderedDict({4: torch.arange(4)[:, None]}))
    check(model, *every_path(), dynamic_shapes=(ROWS,))
    assert list(model.cache) == [4]


def test_a_constant_that_changes_for_ever_in_a_loop_is_refused():
    def function(x):
        name = ""
        for _ in x:
            name += "a"
        return x * len(name)

    with pytest.raises(fx2onnx.CaptureError, match="`name` is either"):
        fx2onnx.export(function, (torch.ones(4, 6),), dynamic_shapes=(ROWS,))


def written(folder, text):
    (path := folder / f"model_{len(text)}.py").write_text(text)
    return runpy.run_path(str(path))["f"]


def test_a_long_chain_and_a_large_table_stay_shallow(tmp_path):
    chain = "".join(f"    elif m < {k / 4}:\n        y = x * {k}\n" for k in range(-20, 20))
    text = f"def f(x):\n    m = x.mean()\n    if m < -8:\n        y = x\n{chain}    else:\n        y = -x\n"
    text += "    return y * {n: torch.tensor(n) for n in range(40)}[len(x)]\nimport torch"
    check(written(tmp_path, text), *every_path(), dynamic_shapes=(ROWS,), verify=False)


def test_optional_values_in_a_row_take_one_branch_each(tmp_path):
    step = " b{0} = None\n if x.mean() > {0}: b{0} = x / 2\n if b{0} is not None: x = x + b{0}\n"
    function = written(tmp_path, "def f(x):\n" + "".join(map(step.format, range(10))) + " return x")
    assert operators(check(function, *every_path(), dynamic_shapes=(ROWS,))).count("If") == 10


def test_paths_that_multiply_are_refused():
    def function(x):
        names = set()
        for k in range(20):
            if x.mean() > k:
                names.add(k)
        return x * len(names)

    with pytest.raises(fx2onnx.CaptureError, match="member of `names`"):
        fx2onnx.export(lambda x: function(x[0]) + function(x[1]), (torch.ones(4, 6),), io.BytesIO())


def test_an_edited_source_file_is_not_taken_for_the_running_code(tmp_path, monkeypatch):
    text = "def f(x):\n    if x.mean() > 0:\n        x = x + 2\n    return x\n"
    (tmp_path / "edited.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    function = __import__("edited").f
    (tmp_path / "edited.py").write_text(text.replace("x + 2", "x * 2"))
    check(function, *every_path(), dynamic_shapes=(ROWS,), verify=False)


def conditional_sum(x):
    total, count = 0, 0
    for row in x:
        if row[0] > 0:
            total += row.sum()
            count += 0.5
    return x * total / max(count, 1)


def nearest_row(x):
    best, position = float("inf"), -1
    for index, row in enumerate(x):
        if (distance := row.abs().sum()) < best:
            best, position = distance, index
    return x[position] * best


@pytest.mark.parametrize("function", [conditional_sum, nearest_row])
def test_a_number_that_becomes_a_float_or_a_tensor_takes_one_loop(function):
    assert operators(check(function, *every_path(), dynamic_shapes=(ROWS,))).count("Loop") == 1


def type_of_what_follows(x):
    total = x.sum() if x.mean() > 0 else 0.0
    return x * (2 if torch.is_tensor(total * 2 + 1) else 3)


def second_name(x):
    total = before = x.sum() if x.mean() > 0 else 0.0
    total += 1
    return x * before


def promotion(x):
    scale = 3 if x.mean() > 0 else 0.5
    return (torch.full((2,), 100, dtype=torch.uint8) * scale).float()


def swapped_class(x):
    class Other(Meter):
        ticks = 5

    Meter.ticks, meter = 1, Meter()
    if x.mean() > 0:
        meter.__class__ = Other
    return x * meter.ticks


def default_dtype(x):
    if x.mean() > 0:
        torch.set_default_dtype(torch.float64)
    size = torch.ones(1).element_size()
    torch.set_default_dtype(torch.float32)
    return x * size


def has_three(table):
    return 3 in table


def size_as_a_key(x):
    table = {}
    table[len(x)] = 1
    return x * (2 if has_three(table) else 3)


@pytest.mark.parametrize(
    "function", [type_of_what_follows, second_name, promotion, swapped_class, default_dtype, size_as_a_key]
)
def test_a_difference_that_can_be_told_keeps_the_paths_apart(function):
    check(function, *every_path(), dynamic_shapes=(ROWS,), verify=False)


def test_a_path_does_not_fork_out_of_the_body_of_torch_cond():
    def rounded(x):
        return (x * 3).to(torch.int64 if x.mean() > 2 else torch.float32).float()

    def function(x):
        return torch.cond(x.mean() > 0, rounded, torch.neg, (x,))

    program = fx2onnx.export(function, (torch.ones(2, 6),), dynamic_shapes=(ROWS,), verify=False)
    for x in every_path():
        torch.testing.assert_close(program(x)[0], rounded(x) if x.mean() > 0 else -x)


HISTORY = []


def remembered(into=HISTORY):
    return len(into)


def test_a_list_that_later_code_reaches_in_another_way_is_not_replaced():
    def function(x):
        if x.mean() > 0:
            if len(x) > 99:
                return x
        else:
            HISTORY.append(1)
        return x * remembered()

    with pytest.warns(fx2onnx.ExportWarning, match="forward changes"):
        program = fx2onnx.export(function, (-torch.ones(2, 6),), verify=False)
    assert [program(torch.full((2, 6), value))[0].sum() for value in (1.0, -1.0)] == [0, -12]
    assert HISTORY == []
