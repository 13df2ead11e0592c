import copy

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import fx2onnx
from fx2onnx import extend
from tests.support import net


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="fx2onnx", dynamic=dynamic, options=options or None)


def small_cnn():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))


def graphs_in(folder):
    return [onnx.load(path) for path in sorted(folder.glob("*.onnx"))]


@torch.no_grad()
def test_one_graph_serves_every_size(tmp_path):
    model = small_cnn().eval()
    fast = compiled(model, dynamic=True, folder=tmp_path / "graphs", providers=["CPUExecutionProvider"])
    for shape in [(2, 3, 12, 16), (5, 3, 20, 9), (4, 3, 8, 30)]:
        x = torch.randn(shape)
        assert_close(fast(x), model(x))
    (graph,) = graphs_in(tmp_path / "graphs")
    onnx.checker.check_model(graph, full_check=True)
    assert graph.producer_name == "fx2onnx"


def test_graph_breaks_keep_layouts_and_branches(tmp_path):
    def function(x):
        y = x.t().sin()
        if y.sum() > 0:
            return y.t().view(-1) * 2
        return y - 1

    fast = compiled(function, folder=tmp_path)
    for x in (torch.rand(3, 4), -torch.rand(3, 4)):
        assert_close(fast(x), function(x), check_stride=True)
    assert len(graphs_in(tmp_path)) == 3


@torch.no_grad()
def test_inputs_and_buffers_are_mutated():
    def forward(self, x):
        x[1:].mul_(2)
        self.calls.add_(1)
        return self.norm(x) + self.calls

    model = net(forward, calls=nn.Buffer(torch.zeros(())), norm=nn.BatchNorm1d(4)).train()
    eager_model = copy.deepcopy(model)
    fast = compiled(model)
    for _ in range(2):
        x = torch.randn(3, 4)
        same = x.clone()
        assert_close(fast(x), eager_model(same))
        assert_close(x, same)
    assert_close(model.state_dict(), eager_model.state_dict())


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_weights_may_change_between_calls(freeze, tmp_path):
    model, x = small_cnn().eval(), torch.randn(2, 3, 8, 8)
    fast = compiled(model, freeze=freeze, folder=tmp_path)
    assert_close(fast(x), model(x))
    assert_close(fast(x), model(x))
    model[0].weight.mul_(-2)
    assert_close(fast(x), model(x))
    model[-1].bias = nn.Parameter(torch.ones(2))
    assert_close(fast(x), model(x))
    graphs = graphs_in(tmp_path)
    assert len(graphs) == (3 if freeze else 1)
    assert (len(graphs[0].graph.input) == 1) == freeze
    if not freeze:
        model[0].weight.data.add_(1)
        assert_close(fast(x), model(x))


def attention_block():
    def forward(self, x):
        q = self.norm(self.project(x)).unsqueeze(1)
        return F.gelu(F.scaled_dot_product_attention(q, q, q, is_causal=True))

    return net(forward, project=nn.Linear(8, 8), norm=nn.LayerNorm(8))


@pytest.mark.parametrize(
    ("make", "shape"),
    [(small_cnn, (2, 3, 8, 8)), (lambda: small_cnn().eval(), (2, 3, 8, 8)), (attention_block, (2, 5, 8))],
)
def test_gradients_match_eager(make, shape):
    model = make()
    eager_model = copy.deepcopy(model)
    x = torch.randn(shape, requires_grad=True)
    same = x.detach().requires_grad_()
    compiled(model)(x).square().sum().backward()
    eager_model(same).square().sum().backward()
    assert_close(
        [x.grad, *(p.grad for p in model.parameters())],
        [same.grad, *(p.grad for p in eager_model.parameters())],
        rtol=1e-4,
        atol=1e-4,
    )


def test_dropout_differentiates_the_mask_that_it_drew():
    x = torch.ones(200, requires_grad=True)
    y = compiled(lambda x: F.dropout(x, 0.5))(x)
    y.sum().backward()
    assert_close(x.grad, y.detach())
    assert set(y.tolist()) == {0, 2}


def test_outputs_alias_as_in_eager():
    def function(x):
        y = x + 1
        return y, y.view(-1)[1:], x[0], torch.zeros(2), x.shape[0] * 2

    fast, x = compiled(function, dynamic=True), torch.zeros(2, 3)
    y, flat, row, zeros, count = fast(x)
    for tensor in (y, row, zeros):
        tensor.add_(5)
    assert (flat.tolist(), x[0, 0].item(), count) == ([6] * 5, 5, 4)
    assert fast(x)[3].tolist() == [0, 0]
    assert y.tolist() == [[6] * 3] * 2  # a later call does not reuse its memory


@torch.inference_mode()
def test_tensors_are_not_copied():
    conv = nn.Conv2d(3, 4, 1).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 5, 6).to(memory_format=torch.channels_last)
    fast = compiled(conv)
    assert_close(fast(x), conv(x), check_stride=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(x)
    assert not {"aten::copy_", "aten::clone", "aten::convolution"} & {e.name for e in profile.events()}


@pytest.mark.parametrize(
    "x",
    [
        torch.arange(6).bfloat16(),
        torch.arange(6).half(),
        torch.arange(6) > 2,
        torch.complex(torch.arange(6.0), torch.ones(6)).conj(),
        torch.arange(12.0)[1::2],
        torch.ones(1, 2).expand(3, 2),
        torch.empty(0, 2),
        torch.tensor(3.0),
    ],
)
def test_dtypes_and_layouts(x):
    assert_close(compiled(lambda x: x * x)(x), x * x)


def test_numbers_that_vary():
    def function(x, count, scale):
        return x.repeat(count) * scale + count

    fast = compiled(function)
    for arguments in [(torch.rand(3), 2, 0.5), (torch.rand(4), 3, 1.5), (torch.rand(5), 4, 2.5)]:
        assert_close(fast(*arguments), function(*arguments))


def test_sizes_that_depend_on_the_data():
    def function(x):
        positive = x[x > 0]
        return positive * x.argmax().item(), positive.shape[0]

    fast = torch.compile(function, backend="fx2onnx", fullgraph=True)
    for x in (torch.tensor([1.0, -1, 2]), torch.tensor([-1.0, -1, -2])):
        assert_close(fast(x), function(x))


def test_an_operator_that_needs_static_sizes_gets_a_graph_for_each(tmp_path):
    def lowering(g, x, kernel, *rest):
        return g.AveragePool(x, kernel_shape=kernel, strides=kernel)

    with extend.scope():
        extend.lowers(torch.ops.aten.avg_pool2d.default)(lowering)
        fast = compiled(lambda x: F.avg_pool2d(x, x.shape[1]), dynamic=True, folder=tmp_path)
        for channels in (2, 3, 2):
            x = torch.randn(1, channels, 12, 12)
            assert_close(fast(x), F.avg_pool2d(x, channels))
    assert len(graphs_in(tmp_path)) == 2


def test_failures_of_the_model_are_raised():
    def function(x, index):
        torch._assert_async(x.sum() > 0, "needs a positive sum")
        return x[index]

    fast = compiled(function)
    with pytest.raises(RuntimeError, match="needs a positive sum"):
        fast(-torch.ones(3), torch.tensor([0]))
    with pytest.raises(RuntimeError, match="out of"):
        fast(torch.ones(3), torch.tensor([3]))


def test_an_unsupported_operator_is_named_with_its_line():
    with pytest.raises(fx2onnx.UnsupportedError, match=r"(?s)linalg_eig.*test_torch_compile.py:\d+"):
        compiled(lambda x: torch.linalg.eig(x)[0].real + 1)(torch.eye(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"providers": ["NoSuchProvider"]}, "Choose among"), ({"fold": "x"}, "no option 'fold'")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(torch.sin, **options)(torch.ones(2))
