"""Decoders that carry more than keys and values."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from transformers.cache_utils import LinearAttentionLayer
from transformers.models.lfm2 import modeling_lfm2

import fx2onnx
from fx2onnx.integrations.transformers.state.step import Step
from tests.integrations.transformers.tiny import left_padded, tiny

pytestmark = pytest.mark.usefixtures("in_a_folder")

KEY_AND_VALUE = ["past_key_values.1.key", "past_key_values.1.value"]


def exported(kind, **options):
    (model := tiny(kind)).save_pretrained("source")
    return model, fx2onnx.export_pretrained("source", "out", **options)["model.onnx"].model.graph


def logits_in_pieces(ids, mask, cuts):
    """Knows only that state starts as zeros, and pairs with the outputs after `logits`."""
    session = onnxruntime.InferenceSession("out/model.onnx")
    ports = [port for port in session.get_inputs() if port.name.startswith("past_")]
    shapes = [[n if isinstance(n, int) else 0 for n in port.shape[1:]] for port in ports]
    state, pieces = [np.zeros((len(ids), *shape), np.float32) for shape in shapes], []
    for start, end in pairwise(cuts):
        offered = {
            "input_ids": ids[:, start:end].numpy(),
            "attention_mask": mask[:, :end].numpy(),
            "position_ids": positions(mask)[:, start:end].numpy(),
        } | {port.name: tensor for port, tensor in zip(ports, state, strict=True)}
        logits, *state = session.run(None, {port.name: offered[port.name] for port in session.get_inputs()})
        pieces.append(torch.from_numpy(logits))
    return torch.cat(pieces, 1)


def positions(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


@torch.no_grad()
def assert_same_in_pieces(model, cuts):
    ids, mask = left_padded(cuts[-1], cuts[-1] - 3, cuts[-1] - 1)
    expected = model(ids, attention_mask=mask, position_ids=positions(mask), use_cache=False).logits
    got = logits_in_pieces(ids, mask, cuts)
    torch.testing.assert_close(got[mask.bool()], expected[mask.bool()], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "state"),
    [
        ("mamba", ["past_conv.0", "past_recurrent.0"]),
        ("lfm2", ["past_conv.0", *KEY_AND_VALUE]),
        ("bamba", ["past_conv.0", "past_recurrent.0", *KEY_AND_VALUE]),
        ("qwen3_next", ["past_conv.0", "past_recurrent.0", *KEY_AND_VALUE]),
        ("kimi_linear", ["past_conv.0", "past_recurrent.0", *KEY_AND_VALUE]),
        ("deepseek_v32", ["past_key_values.0.key", "past_key_values.0.value", "past_compressed.0.indexer"]),
    ],
)
@pytest.mark.sampled("mamba-state0", "bamba-state2")
def test_a_padded_text_has_the_same_logits_however_it_is_cut(kind, state):
    (model := tiny(kind)).save_pretrained("source")
    program = fx2onnx.export_pretrained("source", "out", verify=False)["model.onnx"]
    graph = program.model.graph
    assert program.conversion.weights  # they are streamed
    assert [value.name for value in graph.inputs if value.name.startswith("past_")] == state
    assert not Path("out/genai_config.json").exists()
    assert len(list(graph.all_nodes())) < 1000  # no recurrence is unrolled
    for cuts in ([0, 6, 7, 8, 12, 13], [0, 4, 5], [0, 70, 71]):
        assert_same_in_pieces(model, cuts)


@pytest.mark.parametrize("kind", ["recurrent_gemma"])
@pytest.mark.sampled(0)
def test_a_model_that_forgets_its_past_before_several_tokens_refuses_them(kind):
    with pytest.warns(fx2onnx.ExportWarning, match="forgets part of its state"):
        model, _ = exported(kind, verify=False)
    assert_same_in_pieces(model, [0, 6, 7, 8, 9])
    with pytest.raises(Exception, match="needs"):
        logits_in_pieces(*left_padded(9), [0, 6, 9])


def test_state_that_changes_the_logits_is_not_carried(monkeypatch):
    update = LinearAttentionLayer.update_conv_state

    def forgetful(layer, *args, **kwargs):
        window = update(layer, *args, **kwargs)
        layer.conv_states[0].zero_()
        return window

    monkeypatch.setattr(LinearAttentionLayer, "update_conv_state", forgetful)
    with pytest.warns(fx2onnx.ExportWarning, match="other logits from its state.*no cache"):
        model, graph = exported("mamba", verify=False)
    assert [value.name for value in graph.outputs] == ["logits"]
    assert_same_in_pieces(model, [0, 6])


@pytest.mark.parametrize("kind", ["lfm2"])
@pytest.mark.sampled(0)
def test_state_that_cannot_be_traced_is_not_carried(kind, monkeypatch):
    step, helper = Step.__call__, modeling_lfm2.create_recurrent_attention_mask

    def untraceable(*args, **kwargs):
        logits, present = step(*args, **kwargs)
        return torch.from_numpy(np.tanh(logits.numpy())) if torch.compiler.is_exporting() else logits, present

    monkeypatch.setattr(Step, "__call__", untraceable)
    with pytest.warns(fx2onnx.ExportWarning, match="no cache"):
        model, graph = exported(kind, verify=False)
    assert [value.name for value in graph.outputs] == ["logits"]
    assert modeling_lfm2.create_recurrent_attention_mask is helper
    assert_same_in_pieces(model, [0, 6])


@pytest.mark.parametrize(
    "options", [{}, {"quantize": "int8", "calibration": [{"input_ids": left_padded(9)[0]}]}]
)
@pytest.mark.sampled(0)
def test_state_is_verified_and_calibrated(options):
    _, graph = exported("lfm2", **options)
    assert [value.name for value in graph.outputs][:2] == ["logits", "present_conv.0"]


@pytest.mark.filterwarnings("ignore:The graph holds only where")
@pytest.mark.parametrize("kind", ["xglm"])
@pytest.mark.sampled(0)
def test_a_table_of_positions_that_may_grow_is_no_output(kind):
    model, graph = exported(kind, verify=False)
    assert [value.name for value in graph.outputs] == ["logits", "present.0.key", "present.0.value"]
    assert_same_in_pieces(model, [0, 6, 7, 12, 13])


def test_weights_that_are_chunks_of_one_tensor_are_no_outputs():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    second, first = torch.arange(8.0).view(4, 2).chunk(2)
    model[0].weight, model[1].weight = torch.nn.Parameter(first), torch.nn.Parameter(second)
    program = fx2onnx.export(model.eval(), (torch.ones(1, 2),), verify=True)
    assert len(program.model.graph.outputs) == 1


def test_a_model_that_generates_by_filling_in_a_token_is_refused():
    config = transformers.XLNetConfig(vocab_size=50, d_model=8, n_layer=1, n_head=2, d_inner=8)
    transformers.XLNetLMHeadModel(config).save_pretrained("source")
    with pytest.raises(fx2onnx.InputError, match="filling in a token"):
        fx2onnx.export_pretrained("source", "out", verify=False)
