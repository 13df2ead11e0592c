"""Pretrained models that are exported without their weights being loaded."""

from collections import Counter

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import fx2onnx
from fx2onnx.integrations.pretrained import plan_folder
from fx2onnx.integrations.transformers.request import PretrainedRequest
from fx2onnx.serialization.checkpoint import StoredTensor
from tests.integrations.transformers.test_state import assert_same_in_pieces
from tests.integrations.transformers.tiny import tiny

pytestmark = pytest.mark.usefixtures("in_a_folder")


def streamed():
    return fx2onnx.export_pretrained("source", "out", verify=False)["model.onnx"]


@pytest.mark.parametrize("kind", ["mixtral", "jetmoe"])
@pytest.mark.sampled(1)
def test_experts_are_streamed_and_not_read_once_for_each(kind, monkeypatch):
    (model := tiny(kind)).save_pretrained("source")
    program = streamed()
    assert len(program.conversion.weights) >= len([*model.parameters()])
    assert_same_in_pieces(model, [0, 6, 7])

    reads = Counter()
    monkeypatch.setattr(StoredTensor, "_chunks", counting(StoredTensor._chunks, reads))
    program.save("again.onnx")
    assert max(reads.values()) <= 2  # tied weights are read for each use


def counting(chunks, reads):
    def counted(stored):
        reads[stored.offset] += 1
        return chunks(stored)

    return counted


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt2", "bamba"])
@pytest.mark.sampled(0)
def test_the_weights_are_those_that_transformers_loads(kind, dtype):
    (model := tiny(kind).to(torch.bfloat16)).save_pretrained("source")
    loaded = type(model).from_pretrained("source", dtype=getattr(torch, dtype))
    (component,) = plan_folder(PretrainedRequest("source", dtype=dtype), may_stream=True).components
    computed = {name: entry.compute() for name, entry in component.checkpoint.items()}
    torch.testing.assert_close(computed, dict(loaded.named_parameters()), rtol=0, atol=0)


@pytest.mark.exhaustive
def test_a_model_that_writes_to_its_weights_is_loaded_whole(monkeypatch):
    forward = LlamaMLP.forward

    def rescaling_once(mlp, x):
        if not hasattr(mlp, "is_rescaled"):
            mlp.is_rescaled = True
            mlp.down_proj.weight.data.div_(2)
        return forward(mlp, x)

    (model := tiny("llama")).save_pretrained("source")
    monkeypatch.setattr(LlamaMLP, "forward", rescaling_once)
    assert not streamed().conversion.weights
    assert_same_in_pieces(model, [0, 6, 7])
