import random
import threading
from contextlib import contextmanager

import onnx
import pytest
import torch
import torchvision
from torch import nn
from torch.autograd.function import FunctionMeta
from torch.onnx import JitScalarType, symbolic_helper, symbolic_opset9, symbolic_opset11
from torch.testing import assert_close

import fx2onnx
from fx2onnx import CaptureError, ExportWarning, VerificationError, extend
from tests.support import ROWS, check, net, operators

X, LONGER = torch.linspace(-2, 2, 6).view(2, 3), torch.linspace(-3, 1, 15).view(5, 3)
BY_ROWS = {"dynamic_shapes": (ROWS,)}


def function(forward, symbolic, **more):
    methods = {"forward": forward, "symbolic": symbolic, **more}
    return type("Custom", (torch.autograd.Function,), {n: staticmethod(f) for n, f in methods.items()})


def dummy(symbolic):
    return function(lambda ctx, x, *rest: torch.zeros_like(x), symbolic)


def using(custom, *rest):
    apply = custom.apply  # bound before the export, as libraries do
    return net(lambda self, x: apply(x, *rest))


def foreign(program):
    onnx.checker.check_model(program.model_proto, full_check=True)
    return [node for node in program.model.graph if node.domain]


@contextmanager
def registered(name, symbolic, opset=9):
    torch.onnx.register_custom_op_symbolic(name, symbolic, opset)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(name, opset)


@torch.library.custom_op("symbolics::scaled", mutates_args=())
def scaled(x: torch.Tensor, by: float, axes: list[int], mode: str, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.from_numpy(x.numpy().transpose(axes) * by).contiguous()


scaled.register_fake(lambda x, by, axes, mode, bias: x.permute(axes).contiguous())


@torch.library.custom_op("symbolics::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return (x > 0).nonzero().t().contiguous()


def test_the_symbolic_is_exported_in_place_of_a_dummy():
    custom = dummy(lambda g, x, slope: g.op("LeakyRelu", x, alpha_f=slope))
    program = fx2onnx.export(using(custom, 0.25), (X,), dynamic_axes={"x": {0: "n"}})
    assert operators(program) == ["LeakyRelu"]
    assert str(program.model.graph.outputs[0].shape) == "[n,3]"
    assert_close(program(LONGER)[0], nn.functional.leaky_relu(LONGER, 0.25))
    assert not custom.apply(X, 0.25).any() and "__getattribute__" not in vars(FunctionMeta)


def test_a_dummy_neither_fixes_a_size_nor_draws_random_numbers():
    def forward(ctx, boxes, scores, most, overlap):
        return torch.randint(0, 9, (random.randint(0, 9), 3))

    nms = function(forward, lambda g, *inputs: g.op("NonMaxSuppression", *inputs))

    def detect(self, boxes, scores):
        kept = nms.apply(boxes[None], scores[None, None], self.most, torch.tensor([0.3]))[:, 2]
        return boxes[kept].reshape(kept.shape[0] * 2, 2)

    def call(count):
        corners = torch.rand(count, 2, generator=torch.Generator().manual_seed(count)) * 3
        return torch.cat([corners, corners + 1], 1), torch.linspace(0.1, 1, count)

    states = random.getstate(), torch.get_rng_state()
    program = fx2onnx.export(net(detect, most=torch.tensor([99])), call(9), dynamic_shapes=(ROWS, ROWS))
    assert random.getstate() == states[0] and torch.equal(torch.get_rng_state(), states[1])
    for boxes, scores in map(call, (1, 30)):
        assert_close(program(boxes, scores)[0], boxes[torchvision.ops.nms(boxes, scores, 0.3)].view(-1, 2))


def test_a_plugin_has_typed_attributes_and_several_outputs():
    def symbolic(g, x):
        numbers = {"limit_i": True, "sizes_i": (-1,), "none_i": [], "scale_f": 2, "gains_f": [1, 0.5]}
        others = {"version_s": "1", "tags_s": ["a"], "table_t": torch.ones(2), "absent_i": None}
        return g.op("TRT::Plugin", x, None, torch.ones(1), outputs=2, **numbers, **others)

    def forward(ctx, x):
        return torch.from_numpy(x.numpy()), torch.zeros(20, dtype=torch.int32)

    program = fx2onnx.export(using(function(forward, symbolic)), (X,))
    (node,) = foreign(program)
    assert (node.domain, node.op_type, node.inputs[1]) == ("TRT", "Plugin", None)
    assert {name: attribute.type.name for name, attribute in node.attributes.items()} == {
        "limit": "INT",
        "sizes": "INTS",
        "none": "INTS",
        "scale": "FLOAT",
        "gains": "FLOATS",
        "version": "STRING",
        "tags": "STRINGS",
        "table": "TENSOR",
    }
    outputs = program.model.graph.outputs
    assert [(value.dtype.name, len(value.shape)) for value in outputs] == [("FLOAT", 2), ("INT32", 1)]
    assert outputs[1].shape.is_dynamic(0)  # 20 may be the dummy's alone


def test_the_model_goes_on_after_a_plugin():
    gelu = function(lambda ctx, x: nn.functional.gelu(x), lambda g, x: g.op("com.microsoft::Gelu", x))
    layers = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = net(lambda self, x: self.layers(gelu.apply(x) + x), layers=layers)
    images = torch.linspace(-1, 1, 150).view(3, 2, 5, 5)
    check(model, images[:2], images, **BY_ROWS)


@pytest.mark.parametrize(
    ("declare", "shape"),
    [
        (lambda x: x.type(), "[n,3]"),
        (lambda x: x.type().with_dtype(torch.float32).with_device(x.type().device()), "[n,3]"),
        (lambda x: torch._C.TensorType.get().with_dtype(torch.float32).with_sizes([None, 3]), ",3]"),
    ],
)
def test_set_type_does_without_forward(declare, shape):
    custom = function(lambda ctx, x: 1 / 0, lambda g, x: g.op("my::Op", x).setType(declare(x)))
    program = fx2onnx.export(using(custom), (X,), dynamic_axes={"x": {0: "n"}})
    assert str(program.model.graph.outputs[0].shape).endswith(shape)


def test_a_declared_size_that_forward_refutes_is_read_at_run_time():
    custom = function(lambda ctx, x: x[:, :1], lambda g, x: g.op("my::Op", x).setType(x.type()))
    shape = fx2onnx.export(using(custom), (X,)).model.graph.outputs[0].shape
    assert shape[0] == 2 and shape.is_dynamic(1)


def test_a_size_of_a_plugins_result_that_python_needs_is_forwards_with_a_check():
    gelu = function(lambda ctx, x: nn.functional.gelu(x), lambda g, x: g.op("com.microsoft::Gelu", x))
    model = net(lambda self, x: x * len(bytes(gelu.apply(x).shape[0])))
    with pytest.warns(ExportWarning, match="setType"):
        program = check(model, X, **BY_ROWS)
    with pytest.raises(fx2onnx.ExportError, match="== 2"):
        program(LONGER)


def test_standard_nodes_may_follow_an_untyped_plugin():
    def symbolic(g, x):
        return g.op("Neg", g.op("com.microsoft::Gelu", x))

    check(using(function(lambda ctx, x: -nn.functional.gelu(x), symbolic)), X, LONGER, **BY_ROWS)


def test_torchs_helpers_take_our_values():
    @symbolic_helper.parse_args("v", "f", "i")
    def symbolic(g, x, floor, axis):
        assert (floor, symbolic_helper._is_value(x), symbolic_helper._is_none(x)) == (-1.0, True, False)
        assert symbolic_helper._get_tensor_sizes(x) == [None, 3] and symbolic_helper._get_tensor_rank(x) == 2
        assert x.type().scalarType() == "Float" and JitScalarType.from_value(x) == JitScalarType.FLOAT
        mask = g.op("Less", x, g.op("Constant", value_t=torch.tensor(floor)))
        y = symbolic_opset9.softmax(
            g, symbolic_opset9.masked_fill(g, x, mask, g.op("Constant", value_t=torch.tensor(0))), axis
        )
        y = symbolic_helper._slice_helper(g, symbolic_opset11.unsqueeze(g, y, 0), [2], [1], [3])
        return symbolic_helper._reshape_helper(g, y, [-1])

    def forward(ctx, x, floor, axis):
        return x.masked_fill(x < floor, 0).softmax(axis)[:, 1:].flatten()

    check(using(function(forward, symbolic), torch.tensor(-1.0), 0), X, LONGER, **BY_ROWS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int32])
def test_scalars_are_promoted(dtype):
    custom = function(lambda ctx, x: x * 2.5, lambda g, x: g.op("Mul", x, torch.tensor(2.5)))
    check(using(custom), X.to(dtype))


def test_sizes_lists_and_missing_results():
    def symbolic(g, parts, count):
        return g.op("Mul", g.op("Concat", *parts, axis_i=0), count), None, parts[0]

    custom = function(lambda ctx, parts, count: (torch.cat(parts) * count, None, parts[0] + 0), symbolic)
    check(net(lambda self, x: custom.apply([x, x + 1], x.shape[0])), X, LONGER, **BY_ROWS)


def test_a_function_that_writes_to_its_argument():
    def forward(ctx, x):
        ctx.mark_dirty(x.relu_())
        return x

    custom = function(forward, lambda g, x: g.op("Relu", x))

    def model(self, x):
        y = x + 1
        custom.apply(y[0])
        return y

    check(net(model), X, LONGER, **BY_ROWS)


def test_an_argument_that_forward_uses_as_scratch_space_cannot_be_read_again():
    custom = function(lambda ctx, x: x.mul_(2) + 0, lambda g, x: g.op("Add", x, x))
    check(net(lambda self, x: custom.apply(x + 1)), X)
    with pytest.raises(CaptureError, match="read after the in-place write"):
        fx2onnx.export(net(lambda self, x: custom.apply(x) + x), (X,))


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_nodes_mean_what_they_mean_at_the_opset_of_the_file(opset):
    def symbolic(g, x):
        assert g.opset == opset
        return g.op("Softmax", symbolic_helper._unsqueeze_helper(g, x, [0]), axis_i=1)

    def forward(ctx, x):
        return (x.softmax(0) if opset >= 13 else x.flatten().softmax(0).view_as(x))[None]

    check(using(function(forward, symbolic)), X, LONGER, opset_version=opset, **BY_ROWS)


@pytest.mark.parametrize("opset", [11, 17])
def test_a_librarys_symbolic_once_the_user_registers_it(opset):
    calls = []

    def symbolic(g, *arguments):
        calls.append(g.opset)
        return torchvision.ops._register_onnx_ops.symbolic_multi_label_nms(g, *arguments)

    boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 2.1], [3, 3, 4, 4]])
    model = net(lambda self, x: x[torchvision.ops.nms(x, x[:, 3], 0.5)])
    with registered("torchvision::nms", symbolic, 10):
        check(model, boxes, boxes[:2], opset_version=opset, **BY_ROWS)
    assert opset in calls


def test_python_can_read_a_result_that_follows_from_constants():
    rounded = function(lambda ctx, x: x.round(), lambda g, x: g.op("Round", x))
    model = net(lambda self, x: x[:, : int(rounded.apply(self.width))], width=nn.Buffer(torch.tensor(1.8)))
    assert check(model, X).model.graph.outputs[0].shape == [2, 2]


def test_a_gradient_goes_through_backward():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    custom = function(
        forward, lambda g, x: g.op("Sin", x), backward=lambda ctx, d: d * ctx.saved_tensors[0].cos()
    )

    def model(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(custom.apply(x).square().sum(), x)

    check(net(model), X, LONGER, **BY_ROWS)


def test_other_threads_and_direct_calls_get_forward(capsys):
    custom = dummy(lambda g, x: g.op("Neg", x))

    def model(self, x):
        (thread := threading.Thread(target=lambda: print(custom.apply(X).any().item()))).start()
        thread.join()
        return custom.forward(None, x)

    assert not fx2onnx.export(net(model), (X,))(X)[0].any()
    assert set(capsys.readouterr().out.split()) == {"False"}


def test_forward_can_be_asked_for():
    custom = function(lambda ctx, x: x.sin(), lambda g, x: g.op("my::Sine", x))
    with extend.scope():
        extend.trace_through(custom)
        assert operators(check(using(custom), X)) == ["Sin"]
    assert operators(fx2onnx.export(using(custom), (X,))) == ["Sine"]


@pytest.mark.parametrize(
    ("symbolic", "message"),
    [
        (lambda g, x: g.op("Reluu", x), "no operator Reluu"),
        (lambda g, x: g.op("aten::relu", x), "no operator aten::relu"),
        (lambda g, x: g.op("LeakyRelu", x, alpha=1.0), "alpha must end in its type"),
        (lambda g, x: g.op("LeakyRelu", x, alpha_f=x), "static Python value"),
        (lambda g, x: g.op("Softmax", x, axis_i=0.5), "axis_i cannot be 0.5"),
        (lambda g, x: g.op("Unsqueeze", x, axes_i=[0]), "valid from opset 9 to 12"),
        (lambda g, x: g.op("MatMul", x, x), "does not fit its inputs"),
        (lambda g, x: g.at("relu", x), "not g.at"),
        (lambda g, x: (x, x), "2 value.s. in place of 1"),
        (lambda g, x: None, "returns no value"),
        (lambda g, x: 3, "returns a int"),
        (lambda g, x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_symbolic_that_cannot_be_run_is_an_error(symbolic, message):
    with pytest.raises(
        CaptureError, match=rf"(?s)Custom.symbolic cannot be run.*{message}.*test_symbolics.py"
    ):
        fx2onnx.export(using(dummy(symbolic)), (X,))


def test_a_registered_symbolic_gets_every_argument_as_a_value():
    def symbolic(g, x, by, axes, mode, bias):
        assert symbolic_helper._maybe_get_const(mode, "s") == "fast" and symbolic_helper._is_none(bias)
        return g.op("Mul", g.op("Transpose", x, perm_i=symbolic_helper._get_const(axes, "is", "axes")), by)

    model = net(lambda self, x: scaled(x, 2.0, [1, 0], "fast", None))
    with registered("symbolics::scaled", symbolic), registered("symbolics::scaled", lambda g, *_: 1 / 0, 21):
        check(model, X, LONGER, verify=True, **BY_ROWS)
    with registered("symbolics::scaled", lambda g, x, *_: x), pytest.raises(CaptureError, match="the shape"):
        fx2onnx.export(model, (X,))
    with registered("symbolics::scaled", lambda g, x, *_: g.op("Transpose", x)):
        program = fx2onnx.export(model, (X,))
    with pytest.raises(VerificationError, match="scaled's symbolic"):
        program.verify()


def test_a_registered_symbolic_needs_no_meta_function():
    with registered("symbolics::positives", lambda g, x: g.op("NonZero", g.op("Relu", x))):
        check(net(lambda self, x: positives(x) + 1), X, LONGER, **BY_ROWS)


def test_a_registered_symbolic_overrides_ours_and_not_the_users_lowering():
    model = net(lambda self, x: (x + 1).relu_())
    with registered("::relu", lambda g, x: g.op("my::Relu", x)), extend.scope():
        assert len(foreign(fx2onnx.export(model, (X,)))) == 1
        extend.lowers(torch.ops.aten.relu.default)(lambda g, x: g.Max(x, 0))
        assert not foreign(check(model, X))


def test_one_symbolic_for_all_functions():
    class Plain(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, count: x + count)

    with registered("prim::PythonOp", lambda g, x, name, **_: g.op(f"my::{name}", x)):
        assert operators(fx2onnx.export(using(Plain, 1), (X,))) == ["Plain"]


def test_verification_compares_a_symbolic_with_a_real_forward():
    custom = function(lambda ctx, x: x.tanh(), lambda g, x: g.op("Tanh", x))
    assert fx2onnx.export(using(custom), (X,), **BY_ROWS).verify().uncompared == ()


def test_verification_names_a_dummy_and_compares_the_rest():
    custom = dummy(lambda g, x: g.op("Relu", x))
    model = net(lambda self, x: custom.apply(x * 2) + self.shift, shift=1)
    program = fx2onnx.export(model, (X,), **BY_ROWS)
    with pytest.warns(ExportWarning, match="Not compared with PyTorch: Custom.symbolic"):
        assert program.verify().uncompared == ("Custom.symbolic, since its forward computes something else",)
    model.shift = 2
    with pytest.raises(VerificationError):
        program.verify()


def test_verification_names_the_outputs_that_need_a_plugin():
    custom = dummy(lambda g, x: g.op("TRT::Plugin", x))
    program = fx2onnx.export(net(lambda self, x: (custom.apply(x), x.sin())), (X,), output_names=["a", "b"])
    with pytest.warns(ExportWarning, match="a, which needs TRT::Plugin"):
        assert program.verify().calls
    with pytest.raises(VerificationError, match="Plugin"):
        fx2onnx.export(using(custom), (X,), verify=True)


def test_a_symbolic_in_a_branch_and_in_explain():
    custom = function(lambda ctx, x: x.tanh(), lambda g, x: g.op("Tanh", x))

    def forward(self, x):
        return custom.apply(x) if x.sum() > 0 else x

    assert "If" in operators(check(net(forward), X + 1, X - 1))
    assert "Tanh" in str(fx2onnx.explain(using(custom), (X,)))
