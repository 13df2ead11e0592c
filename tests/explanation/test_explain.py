"""What `explain` shows: equivalents, places, passes, costs, blockers and the page."""

import json
import linecache
import re

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fx2onnx
from tests.support import net


def block():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval(), torch.randn(1, 3, 8, 8)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2), (2, 4, 9)),
        (nn.Conv2d(4, 6, (3, 2), padding="same", groups=2, bias=False), (2, 4, 5, 6)),
        (nn.Conv2d(3, 2, 3), (3, 5, 6)),
        (nn.Conv3d(2, 2, 2, stride=(1, 2, 1)), (1, 2, 3, 4, 5)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, padding=3, output_padding=1, groups=2), (2, 4, 5, 6)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_equivalent_of_a_convolution_runs_and_matches(layer, shape):
    x, scope = torch.randn(shape), {}
    (operation,) = fx2onnx.explain(layer, x).operations
    exec(operation.equivalent, scope)
    torch.testing.assert_close(scope["convolution"](x, layer.weight, layer.bias), layer(x))
    assert operation.kernels[-1].backend


def test_places_are_read_from_the_installed_code():
    _, norm, _ = fx2onnx.explain(*block()).operations
    for place in (norm.decomposition, *norm.lowerings, *(kernel.source for kernel in norm.kernels)):
        nearby = "".join(linecache.getline(place.path, place.line + offset) for offset in range(3))
        assert "batch_norm" in nearby


def test_it_tells_what_the_passes_did():
    convolution, norm, relu = fx2onnx.explain(*block()).operations
    assert norm.onnx.passes[0].startswith("folded into 0")
    assert [[node.op_type for node in o.onnx.nodes] for o in (convolution, norm, relu)] == [
        ["Conv"],
        [],
        ["Relu"],
    ]


def test_products_are_counted_as_torch_counts_them():
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 32, 32)
    with FlopCounterMode(display=False) as counter:
        model(x)
    explained = fx2onnx.explain(model, x, dynamic_shapes=({0: "batch"},))
    products = sum(explained.only(operator=name).multiply_adds for name in ("conv2d", "linear"))
    assert products == counter.get_total_flops() // 2
    assert explained.parameter_bytes == sum(parameter.nbytes for parameter in model.parameters())
    assert {o.module for o in explained.only("layer1.*.conv1").operations} == {
        "layer1.0.conv1",
        "layer1.1.conv1",
    }


def test_transforms_and_loops_are_counted():
    def powers(x):
        for _ in range(x.shape[0]):
            x = x @ torch.eye(4)
        return x

    assert fx2onnx.explain(torch.fft.rfft, torch.ones(3, 64)).only(operator="fft").multiply_adds >= 3 * 64 * 6
    assert (
        fx2onnx.explain(powers, torch.ones(5, 4), dynamic_shapes=({0: "n"},)).multiply_adds == 5 * 5 * 4 * 4
    )


@pytest.mark.parametrize("obstacle", [lambda x: torch.linalg.eigvals(x), lambda x: x.numpy().cumprod()])
def test_what_blocks_an_export_is_marked(obstacle):
    explained = fx2onnx.explain(lambda x: obstacle(x.sin()), torch.ones(2, 2))
    assert explained.blockers
    *before, last = explained.operations
    assert before and last.onnx.blocker and not any(operation.onnx.blocker for operation in before)
    assert json.dumps(explained.as_json())


def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path):
    name = "</script><img src=x onerror=alert(1)>"
    explained = fx2onnx.explain(
        net(lambda self, x: getattr(self, name)(x), **{name: nn.ReLU()}), torch.ones(2)
    )
    explained.save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<img" not in page
    assert __file__ not in page
    assert not re.search(r'(src|href)="', page)
    assert explained._repr_html_().count("<") == 2
