"""Scripted, traced, frozen and loaded TorchScript, compared with its own interpreter."""

import enum
import io
import math
from typing import NamedTuple

import onnx
import pytest
import torch
from torch import Tensor, nn

import fx2onnx
from fx2onnx.core.pytree import leaves
from tests.support import ANY, ROWS, net, operators

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")


def check(model, *calls, **options):
    """Exports on the first call, with a dynamic first axis in each tensor, and compares on all."""
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    options.setdefault("dynamic_shapes", tuple(ROWS if torch.is_tensor(arg) else None for arg in calls[0]))
    program = fx2onnx.export(model, calls[0], **{"verify": False} | options)
    onnx.checker.check_model(program.model_proto, full_check=True)
    for call in calls:
        with torch.no_grad():
            expected = [leaf for _, leaf in leaves(model(*call)) if leaf is not None]
        for got, want in zip(program(*call), expected, strict=True):
            want = want if torch.is_tensor(want) else torch.tensor(want, dtype=got.dtype)
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    return program


def rows(*counts, width=3):
    torch.manual_seed(0)
    return [torch.randn(count, width) for count in counts]


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2), nn.ReLU())

    def forward(self, x):
        y = self.layers(x[:, None])
        return y.view(y.size(0) * 4 // 2, -1) * 0.5


FORMS = {
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, torch.ones(2, 3)),
    "scripted archive": lambda model: reloaded(torch.jit.script(model)),
    "traced archive": lambda model: reloaded(torch.jit.trace(model, torch.ones(2, 3))),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)),
    "submodule": lambda model: nn.Sequential(torch.jit.script(model), nn.Tanh()).eval(),
    "method": lambda model: torch.jit.script(model).forward,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_graph_of_the_plain_model(form):
    program = check(FORMS[form](Flattening().eval()), *rows(2, 5, 1))
    assert "BatchNormalization" not in operators(program)
    assert program.model.graph.outputs[0].shape[1] == 3  # sizes stay expressions, also in a traced graph


def on_data(x):
    if x.sum() > 0:
        return x * 2
    return x - 1


def on_size(x):
    y = x + 1 if x.size(0) > 2 else x.flip(1)
    return y, x.size(0) in [1, 5]


def halving(x):
    steps = 0
    while bool(x.abs().max() > 0.5):
        x = x / 2
        steps += 1
    return x, steps


def growing_list(x):
    parts: list[Tensor] = []
    for i, row in enumerate(x):
        parts.append(row * i)
    return torch.stack(parts), len(parts)


def jumps(x):
    total = torch.zeros(3)
    for i in range(x.size(0) - 1, -1, -1):
        if x[i, 0] > 1:
            break
        if x[i, 1] < 0:
            continue
        total = total + x[i]
    return total


def return_in_a_loop(x):
    for i in range(len(x)):
        if x[i, 0] < 0:
            return x[i]
    return x.sum(0)


def nested_loops(x):
    y = x.clone()
    for i in range(x.size(0)):
        for j in range(2):
            y[i, j] += float(i * j)
    return y


def optional(x):
    bias: Tensor | None = None
    if x.size(0) > 2:
        bias = x[2]
    return x if bias is None else x + bias


def containers(x):
    table = {"a": x, "b": x + 1}
    table["c"] = table["a"] * table.pop("b")
    first, second, third = x.unbind(1)
    sizes = list(x.shape[:1])
    sizes += [1, 3]
    return table, [first, second + third], x.view(sizes), torch.cat(x.split(2)[::-1])


def numbers(x):
    n = x.size(0)
    return (
        n / 2,
        n // 2,
        x.long().sum().item() // 2,
        -n % 3,
        n**2,
        1 // (n * 0.1),
        max(n, 2.5),
        min(n, 3),
        round(n / 2),
        int(math.sqrt(n)),
    )


def dtypes(x):
    y = torch.tensor([x.size(0), 2], dtype=torch.int32).to(x.dtype).to(x.device)
    return y if y.dtype == torch.float32 else -y, x.long().contiguous(), x[x > 0]


def messages(x):
    if x.size(0) > 9:
        print("large: {}".format(x.size(0)))  # noqa: UP032
    assert x.dim() == 2, f"got {x.dim()}"
    with torch.no_grad():
        return x if "A".lower() == "a" else -x


def forked(x):
    futures = [torch.jit.fork(on_data, x * k) for k in range(2)]
    return [torch.jit.wait(future) for future in futures]


def gradient(x):
    y = x.detach().requires_grad_(True)
    slope = torch.autograd.grad([(y * y).sum()], [y])[0]
    assert slope is not None
    return slope


@pytest.mark.parametrize(
    ("function", "node"),
    [
        *((function, "If") for function in (on_data, on_size, optional, forked)),
        *((function, "Loop") for function in (halving, growing_list, jumps, return_in_a_loop, nested_loops)),
        *((function, None) for function in (containers, numbers, dtypes, messages)),
    ],
)
def test_functions(function, node):
    calls = rows(4, 1, 5, 2)
    program = check(torch.jit.script(function), *calls, *(-x for x in calls))
    assert node is None or node in operators(program)


def test_a_gradient():
    (x,) = rows(2)
    torch.testing.assert_close(fx2onnx.export(torch.jit.script(gradient), (x,), verify=False)(x)[0], 2 * x)


def test_a_scripted_function_in_a_plain_module_is_given_copies_of_lists():
    @torch.jit.script
    def appending(parts: list[Tensor], scale: float, dtype: torch.dtype):
        parts.append(on_data(parts[0]) * scale)
        return torch.cat(parts).to(dtype)

    def forward(self, x):
        parts = [x]
        return appending(parts, x.shape[0], dtype=torch.float64), torch.cat(parts)

    original = torch.jit.ScriptFunction.__call__
    check(net(forward), *rows(2, 5, 1, 3))
    assert torch.jit.ScriptFunction.__call__ is original


class Mode(enum.Enum):
    PLAIN = 1
    NEGATED = 2


class Result(NamedTuple):
    scores: Tensor
    extent: tuple[int, int]


class Scaler:
    def __init__(self, factor: float):
        self.factor, self.calls = factor, 0

    def scale(self, x: Tensor) -> Tensor:
        self.calls += 1
        return x * self.factor


class Rich(nn.Module):
    def __init__(self):
        super().__init__()
        self.scaler, self.mode, self.steps = Scaler(3.0), Mode.NEGATED, [1, 2]
        self.heads = nn.ModuleDict({"a": nn.Linear(3, 3), "if": nn.Tanh()})

    def forward(self, x, shift: float = 0.5):
        for head in self.heads.values():
            x = head(x) + shift * self.steps[1]
        return Result(self.scaler.scale(-x if self.mode == Mode.NEGATED else x), (x.size(0), 3))

    @torch.jit.export
    def encode(self, x):
        return self.heads["a"](x)


@pytest.mark.filterwarnings("ignore:forward changes")
def test_classes_enums_and_named_tuples():
    model = torch.jit.script(Rich().eval())
    fx2onnx.export(model, tuple(rows(2)), verify=True)
    assert model.scaler.calls == 0
    program = check(model, *rows(2, 4))
    assert program.model.graph.outputs[0].name == "scores"


def test_another_method_keeps_the_names_of_weights():
    program = check(torch.jit.script(Rich().eval()).encode, *rows(2, 4), verify=True)
    assert set(program.model.graph.initializers) == {"heads.a.weight", "heads.a.bias"}


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(3)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.total = self.total + x.sum(0)
        self.count += 1
        return self.total / self.count


def test_assigned_attributes_become_state_and_the_module_keeps_its_own():
    model, (x, y) = reloaded(torch.jit.script(Accumulator().eval())), rows(2, 2)
    attributes = vars(model)
    program = fx2onnx.export(model, (x,), state_as_inputs=True, verify=True)
    assert vars(model) is attributes and not model.total.any() and not model.count
    model(x)
    result = program(y, total=model.total.clone(), count=model.count.clone())
    torch.testing.assert_close(result[0], model(y))


def test_a_module_outside_the_model_runs_unless_it_changes_itself():
    outside = [torch.jit.script(nn.Linear(3, 2)), torch.jit.script(Accumulator())]
    check(net(lambda self, x: outside[0](x)), *rows(2, 4))
    with pytest.raises(fx2onnx.CaptureError, match="changes its module"):
        fx2onnx.export(net(lambda self, x: outside[1](x)), tuple(rows(2)))


class Ignoring(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.factor = nn.Linear(3, 3), 2

    @torch.jit.ignore
    def in_python(self, x: Tensor) -> Tensor:
        return x.sin() * self.factor

    def forward(self, x):
        return self.in_python(x) + self.layer(x)


def test_hooks_run_once_and_ignored_methods_are_traced():
    def hook(module, args: tuple[Tensor], result: Tensor):
        return result * 2

    model = Ignoring().eval()
    for module in (model, model.layer):
        module.register_forward_hook(hook)
    check(torch.jit.script(model), *rows(2, 4))


def test_a_raise_on_sizes_is_checked_at_run_time():
    def bounded(x):
        if x.size(0) > 4:
            raise ValueError(f"too many: {x.size(0)}")
        return x + 1

    program = check(torch.jit.script(bounded), *rows(2, 4))
    with pytest.raises(Exception, match="needs"):
        program(*rows(5))


def test_an_unknown_operator_is_refused_by_name_at_the_users_line_if_it_is_reached():
    def hashing(x, is_hashed: bool):
        if is_hashed:
            return x * hash(x.size(0))
        return x + 1

    check(torch.jit.script(hashing), (*rows(2), False))
    with pytest.raises(
        fx2onnx.CaptureError, match=r"(?s)aten::hash.*test_torchscript.py:\d+: return x \* hash"
    ):
        fx2onnx.export(torch.jit.script(hashing), (*rows(2), True))


def test_verification_stops_a_loop_that_never_ends():
    def until_large(x):
        while bool(x.sum() < 10):
            x = x * 2
        return x

    fx2onnx.export(torch.jit.script(until_large), (torch.ones(3),), verify=True)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_transformer_with_its_fused_kernel(is_nested):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, norm_first=not is_nested).eval()
    model = nn.TransformerEncoder(layer, 1).eval() if is_nested else layer
    calls = [
        (torch.randn(n, t, 4), None, torch.arange(t) > torch.arange(n)[:, None]) for n, t in ((2, 3), (3, 5))
    ]
    calls.append((calls[1][0], None, calls[1][2].flip(1)))
    check(torch.jit.script(model), *calls, dynamic_shapes=({0: ANY, 1: ANY}, None, {0: ANY, 1: ANY}))


def test_the_backend_takes_a_frozen_module():
    file, model = io.BytesIO(), torch.jit.freeze(torch.jit.script(nn.Linear(3, 2).eval()))
    with fx2onnx.torch_onnx_backend():
        torch.onnx.export(
            model, tuple(rows(2)), file, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]}
        )
    assert [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node] == ["Gemm"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")
@pytest.mark.parametrize("is_static", [False, True])
def test_a_quantized_archive_keeps_its_integer_weights(is_static):
    (x,), quantization = rows(8), torch.ao.quantization
    if is_static:
        model = quantization.QuantWrapper(nn.Sequential(nn.Linear(3, 4), nn.ReLU())).eval()
        model.qconfig = quantization.default_qconfig
        (model := quantization.prepare(model))(x)
        model = quantization.convert(model)
    else:
        model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 4)).eval())
    program = fx2onnx.export(archive := reloaded(torch.jit.script(model.eval())), (x,))
    torch.testing.assert_close(program(x)[0], archive(x), atol=0.03, rtol=0)
    assert any(w.dtype.itemsize == 1 and len(w.shape) == 2 for w in program.model.graph.initializers.values())
