"""Other projects' code, unmodified."""

import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fx2onnx import torch_onnx_backend


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run(path, **feeds):
    assert onnx.load(path).producer_name == "fx2onnx"
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in feeds.items()})[0])


@pytest.mark.parametrize("use_dynamo", [False, True])
def test_timm(tmp_path, use_dynamo):
    timm = pytest.importorskip("timm")
    from timm.utils.onnx import onnx_export

    model, path = timm.create_model("test_resnet", exportable=True), str(tmp_path / "m.onnx")
    with torch_onnx_backend():
        onnx_export(
            model, path, batch_size=1, opset=17, dynamic_size=True, check_forward=True, use_dynamo=use_dynamo
        )
    x = torch.randn(3, 3, 64, 96)
    assert_close(run(path, input0=x), model(x), rtol=1e-4, atol=1e-4)


def test_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("transformers.exporters", reason="early releases of transformers 5 have no exporter")
    from transformers.exporters.exporter_onnx import OnnxConfig, OnnxExporter

    def inputs(batch, length):
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[0, -1] = 0
        return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes)).eval()
    with torch_onnx_backend():
        OnnxExporter().export(model, inputs(2, 5), config=OnnxConfig(dynamic=True)).save_pretrained(tmp_path)
    other = inputs(3, 7)
    assert_close(run(tmp_path / "model.onnx", **other), model(**other)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamo", [False, True])
def test_lightning(tmp_path, dynamo):
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout())
            self.example_input_array = torch.randn(2, 4)

        def forward(self, x):
            return self.layers(x).to(self.device)

    model, x = Lit().train(not dynamo), torch.randn(5, 4)
    with torch_onnx_backend():
        model.to_onnx(tmp_path / "m.onnx", input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=dynamo)
    assert_close(run(tmp_path / "m.onnx", x=x), model.eval()(x))


COMPILE_WITHOUT_AN_IMPORT = """
import sys, torch, torchvision, transformers

torch.manual_seed(0)
sizes = dict(vocab_size=99, hidden_size=32, intermediate_size=8, num_attention_heads=4, num_key_value_heads=2)
llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).eval()
resnet = torchvision.models.resnet18().eval()
assert "fx2onnx" not in sys.modules
options = {"folder": sys.argv[1]}
with torch.no_grad():
    fast = torch.compile(resnet, backend="fx2onnx", options=options)
    for x in (torch.randn(2, 3, 64, 64), torch.randn(3, 3, 96, 80)):
        torch.testing.assert_close(fast(x), resnet(x), rtol=1e-4, atol=1e-4)
    fast = torch.compile(llama, backend="fx2onnx", options=options)
    for ids in (torch.randint(99, (2, 5)), torch.randint(99, (3, 9))):
        torch.testing.assert_close(fast(ids).logits, llama(ids).logits, rtol=1e-4, atol=1e-4)
"""


@pytest.mark.consumers
def test_resnet_and_llama_compile_in_a_fresh_interpreter(tmp_path):
    subprocess.run([sys.executable, "-c", COMPILE_WITHOUT_AN_IMPORT, tmp_path], check=True)
    assert len(list(tmp_path.glob("*.onnx"))) >= 4
