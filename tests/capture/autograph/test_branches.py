"""Plain Python conditions become If, and every path matches eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx2onnx
from tests.support import ROWS, check, net, operators


def every_path():
    generator = torch.Generator().manual_seed(0)
    shifts = ((4, 1), (7, -1), (3, 9), (5, -9), (1, 0.5), (2, -0.2), (6, 3))
    return [torch.randn(rows, 6, generator=generator) * 0.1 + shift for rows, shift in shifts]


def if_else(x):
    if x.mean() > 0:
        x = x.sin()
    else:
        x = x.abs().sqrt()
    return x + 1


def early_returns(x):
    level = x.mean()
    if level > 5:
        return x * 0, 1
    if level > 0:
        x = x + 2
    elif level.item() < -5:
        if x.shape[0] > 4:
            return -x, 2
        x = x * 3
    return x + 1, 3


def boolean_operators(x):
    if (x.mean() > 0 and x.shape[0] > 3) or not x.max() > -5:
        return x.cos()
    return x


def conditional_expression(x):
    return x * (2 if x.sum() > 0 else 0.5) + (x.tanh() if x.shape[0] % 2 else x)


def chained_comparison(x):
    return x + 1 if 0 < x.mean() < 5 else x - 1


def python_numbers_merge(x):
    scale, count, flag = 1.0, 1, False
    if x.mean() > 0:
        scale, count, flag = 2.5, count + 2, True
    return x.repeat(count, 1) * scale if flag else x.repeat(1, count)[:, :3].repeat(1, 2)


def flags_interact(x):
    was_large = False
    if x.mean() > 2:
        was_large = True
    if x.shape[0] > 3:
        x = x + 1
        was_large = not was_large
    if was_large:
        x = x * 2
    return x


def pads_to_even(x):
    if x.shape[0] % 2:
        x = F.pad(x, (0, 0, 0, 1))
    return x.reshape(-1, 12).sum(1)


def compares_shapes(x):
    other = x[:4]
    if x.shape != other.shape:
        return other * 2
    return x + other if x.shape[0] in (1, 3) else x


def empty_selection(x):
    kept = x[x[:, 0] > 0]
    if len(kept) == 0:
        return x.new_zeros(6)
    return kept.amax(0)


def writes_in_one_arm(x):
    y = x.clone()
    first = y[0]
    if x.mean() > 0:
        y += 1
    else:
        y[:, 2] = 7
    return y, first


def fills_a_dict(x):
    result = {"scores": x, "kind": 0}
    if x.mean() > 0:
        result["scores"] = x.relu()
        result["kind"] = 1
    return result


def appends_in_one_arm(x):
    parts = [x]
    if x.mean() > 0:
        parts.append(x * 2)
    return torch.cat(parts), len(parts)


def temporary_in_one_arm(x):
    if x.mean() > 0:
        helper = x.sum(0)
        x = x + helper
    return x


def chooses_a_function(x):
    activation = torch.tanh if x.mean() > 0 else F.softplus
    return activation(x)


def indexes_a_list(x):
    return [x + 1, x * 2, -x][x.shape[0] % 3]


def built_ins_on_sizes(x):
    rows = int(x.shape[0])
    return x[: min(len(x), 3)] * max(rows, 4) / math.sqrt(rows) + float(rows) + math.ceil(rows / 2)


def built_ins_on_values(x):
    return x * max(x.mean(), x[0, 0] * 2) + int(x.abs().mean()) + float(x.sum())


def any_and_all(x):
    parts = x[:, :3], x[:, 3:]
    if all(part.mean() > 0 for part in parts) and not any(part.max() > 5 for part in parts):
        return x * 2
    return x


def size_passes_for_an_int(x):
    size = x.shape[0]
    return x * size if isinstance(size, int) else x


def in_a_closure(x):
    def clipped(y):
        return y / 4 if y.abs().max() > 2 else y

    return clipped(x) + clipped(x * 3)


def with_a_walrus(x):
    if (level := x.mean()) > 0:
        return x - level
    return x + level


def returns_through_with_and_try(x):
    with torch.no_grad():
        try:
            if x.mean() > 0:
                return x + 1
        finally:
            offset = 3
    return x - offset


def tensors_are_equal(x):
    return x + 1 if torch.equal(x.sign(), torch.ones(4, 6)) else x


def squeezes_a_single_row(x):
    if x.shape[0] == 1:
        return x.squeeze(0) * 2
    return x.sum(0)


def symbolic_option(x):
    q = x[None, None]
    return F.scaled_dot_product_attention(q, q * 2, q.cumsum(2), is_causal=x.shape[0] > 3)


def forms_differ_for_a_while(x):
    mask = x > 0 if x.mean() > 0 else None
    if x.shape[0] > 3:
        if x.mean() < 5:
            x = x.sum(0)
    if mask is not None:
        x = x * mask[0]
    return x.reshape(-1, 6).sum(0)


FUNCTIONS = [
    forms_differ_for_a_while,
    *(if_else, early_returns, boolean_operators, conditional_expression, chained_comparison),
    *(
        python_numbers_merge,
        flags_interact,
        pads_to_even,
        compares_shapes,
        empty_selection,
        writes_in_one_arm,
    ),
    *(fills_a_dict, appends_in_one_arm, temporary_in_one_arm, chooses_a_function, indexes_a_list),
    *(
        built_ins_on_sizes,
        built_ins_on_values,
        any_and_all,
        size_passes_for_an_int,
        in_a_closure,
        with_a_walrus,
    ),
    *(returns_through_with_and_try, tensors_are_equal, squeezes_a_single_row, symbolic_option),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_path_matches_eager(function):
    code = function.__code__
    check(function, *every_path(), dynamic_shapes=(ROWS,), atol=1e-4)
    assert function.__code__ is code
    assert "isinstance" not in globals()


class Clipping(nn.Linear):
    __limit = 3

    def forward(self, x):
        if x.abs().amax() > self.__limit:
            return super().forward(x / 4)
        return super().forward(x)


def test_each_guard_gives_one_if():
    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x

    model = net(forward, layers=nn.ModuleList(Clipping(6, 6) for _ in range(24)))
    assert operators(check(model, *every_path(), dynamic_shapes=(ROWS,), atol=1e-3)).count("If") == 24


def test_many_early_returns_do_not_nest_beyond_what_protobuf_reads():
    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x) * 0.1 + 0.2
            if x.mean() > 6:
                return x * 2
        return x

    model = net(forward, layers=nn.ModuleList(nn.Linear(6, 6) for _ in range(40)))
    check(model, *every_path(), dynamic_shapes=(ROWS,), atol=1e-3, rtol=1e-3)


def test_a_condition_on_weights_alone_is_decided_at_export():
    model = net(lambda self, x: x * 2 if self.flag[0] == 1 else x, flag=nn.Buffer(torch.tensor([1])))
    assert operators(check(model, *every_path(), dynamic_shapes=(ROWS,))) == ["Mul"]


def test_assertions_on_values_cost_nothing():
    def function(x):
        assert torch.isfinite(x).all(), f"bad input {x}"
        if (x > 1e6).any() or x.min() < -1e6:
            raise ValueError(f"too large: {x.max().item():.2f}")
        if x.mean() > 1e3 and x.std() > 1e3:
            raise ValueError("too wild")
        return x.exp()

    assert operators(check(function, *every_path(), dynamic_shapes=(ROWS,))) == ["Exp"]


def test_an_assertion_on_a_size_is_checked_at_run_time():
    def function(x):
        if x.shape[0] > 7:
            raise ValueError("too long")
        return x + 1

    program = check(function, *every_path(), dynamic_shapes=({0: "rows"},))
    with pytest.raises(fx2onnx.InputError, match="rows <= 7"):
        program(torch.ones(8, 6))


def test_a_raise_that_is_caught_is_not_dropped():
    def function(x):
        try:
            if x.mean() < 0:
                raise ValueError
            return x + 1
        except ValueError:
            return x - 1

    check(function, *every_path(), dynamic_shapes=(ROWS,))


def differs_in_rank(x):
    if x.mean() > 0:
        x = x.sum(0)
    return x * 2


def differs_in_dtype(x):
    return x.long() if x.mean() > 0 else x


def differs_in_structure(x):
    if x.mean() > 0:
        return x, x
    return x


def logs_a_string(x):
    log = []
    if x.mean() > 0:
        log.append("positive")
    return x * len(log)


def advances_an_iterator(x):
    scales = iter([1, 2])
    if x.mean() > 0:
        x = x * next(scales)
    return x * next(scales)


def writes_to_a_possible_alias(x):
    y = x.clone()
    z = y if x.mean() > 0 else x * 2
    z += 1
    return y


def in_a_generator(x):
    def parts():
        if x.mean() > 0:
            yield x

    return sum(parts())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (differs_in_rank, r"is either float32\[6\] or float32\[2, 6\]"),
        (differs_in_dtype, "either int64"),
        (differs_in_structure, "the returned value is either a tuple of 2 or a tensor"),
        (in_a_generator, "generator"),
        (eval("lambda x: x.long() if x.mean() > 0 else x"), "source code is not available"),
    ],
)
def test_what_cannot_be_expressed_gets_a_short_error(function, reason):
    with pytest.raises(fx2onnx.CaptureError, match=reason) as caught:
        fx2onnx.export(function, (-torch.ones(2, 6),))
    assert len(str(caught.value).splitlines()) <= 3
    assert "test_branches.py:" in str(caught.value) or "source" in reason


@pytest.mark.parametrize(
    "function",
    [
        logs_a_string,
        advances_an_iterator,
        writes_to_a_possible_alias,
        eval("lambda x: x + 1 if x.mean() > 0 else x"),
    ],
)
def test_paths_that_cannot_be_merged_are_kept_apart(function):
    check(function, *every_path(), dynamic_shapes=(ROWS,))


def test_a_size_condition_that_cannot_be_merged_warns_and_fails_outside():
    def function(x):
        if x.shape[0] > 2:
            x = x.sum(0)
        return x * 2

    with pytest.warns(fx2onnx.ExportWarning, match=r"(?s)rows > 2.*if x.shape\[0\] > 2"):
        program = check(function, torch.randn(4, 6), torch.randn(3, 6), dynamic_shapes=({0: "rows"},))
    with pytest.raises(fx2onnx.InputError, match="rows > 2"):
        program(torch.ones(2, 6))


def test_a_declared_range_settles_a_condition_and_is_checked():
    def function(x):
        return x.sum(0) if x.shape[0] > 2 else x

    rows = torch.export.Dim("rows", min=3)
    program = check(function, torch.randn(4, 6), torch.randn(3, 6), dynamic_shapes=({0: rows},))
    with pytest.raises(fx2onnx.InputError, match="rows > 2"):
        program(torch.ones(2, 6))


def test_transformer_decoder_detects_a_causal_mask_at_run_time():
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16, batch_first=True), 1)
    model = net(lambda self, x, memory, mask: self.decoder(x, memory, tgt_mask=mask), decoder=decoder)
    causal = nn.Transformer.generate_square_subsequent_mask
    calls = [
        (torch.randn(2, n, 8), torch.randn(2, 3, 8), mask)
        for n, mask in ((4, causal(4)), (5, torch.randn(5, 5)))
    ]
    check(model, *calls, dynamic_shapes=({1: "n"}, None, {0: "n", 1: "n"}))


def test_a_key_that_is_made_from_data_is_refused_and_not_taken_for_missing():
    def forward(self, x):
        for (index,) in (x.sum(0) > 0).nonzero():
            x = self.experts[f"expert_{index}"](x)
        return x

    model = net(forward, experts=nn.ModuleDict({f"expert_{n}": nn.Tanh() for n in range(3)}))
    with pytest.raises(fx2onnx.ExportError, match="look-up by text"):
        fx2onnx.export(model, (torch.ones(2, 3),), verify=False)
