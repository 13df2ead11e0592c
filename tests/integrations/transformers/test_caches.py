import subprocess
import sys

import pytest
import torch
import transformers
from transformers.cache_utils import DynamicLayer

import fx2onnx
from tests.integrations.transformers.tiny import greedy_in_runtime, greedy_in_torch, left_padded, tiny

NEW = {0: "batch", 1: "length"}
PAST = {0: "batch", 2: "past"}
NAMES = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]


@torch.no_grad()
def call_after(model, past, new=3):
    ids, mask = left_padded(past + new, past + new - 1)
    cache = transformers.DynamicCache(config=model.config)
    if past:
        model(ids[:, :past], mask[:, :past], past_key_values=cache)
    else:
        for index in range(2):
            cache.update(torch.zeros(2, 2, 0, 4), torch.zeros(2, 2, 0, 4), index)
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, past:]
    return {
        "input_ids": ids[:, past:],
        "attention_mask": mask,
        "position_ids": positions,
        "past_key_values": cache,
    }


def shapes(of_cache=PAST):
    return {
        "input_ids": NEW,
        "attention_mask": {0: "batch", 1: "total"},
        "position_ids": NEW,
        "past_key_values": of_cache,
    }


@pytest.mark.parametrize(
    ("kind", "past", "new", "dynamic_shapes"),
    [
        ("llama", 5, 3, shapes([[PAST, PAST]] * 2)),
        ("llama", 0, 3, shapes([PAST] * 4)),
        ("llama", 5, 1, "auto"),
        ("mistral", 6, 2, shapes()),
        ("gemma3_text", 2, 3, shapes()),
    ],
)
@pytest.mark.sampled(1)
def test_one_graph_generates_from_an_empty_past_to_beyond_the_window(
    kind, past, new, dynamic_shapes, tmp_path
):
    model, path = tiny(kind), tmp_path / "m.onnx"
    call = call_after(model, past, new)
    program = fx2onnx.export(model, (), path, kwargs=call, dynamic_shapes=dynamic_shapes)
    assert program.verify().tokens_checked == 16

    graph = program.model.graph
    assert [v.name for v in graph.inputs][3:] == [f"past_key_values.{name}" for name in NAMES]
    assert [v.name for v in graph.outputs] == ["logits", *(f"present.{name}" for name in NAMES)]
    for lengths in [(7, 2, 5), (1,)]:
        prompt = left_padded(*lengths)
        assert greedy_in_runtime(path, *prompt, 8) == greedy_in_torch(model, *prompt, 8)
    assert call["past_key_values"].get_seq_length() == past
    assert all(type(layer).__module__ == DynamicLayer.__module__ for layer in call["past_key_values"].layers)

    later = call_after(model, 9, 2)
    torch.testing.assert_close(program(**later)[0], model(**later).logits, rtol=1e-4, atol=1e-4)


def test_a_sliding_window_needs_the_mask_to_know_its_position():
    model = tiny("mistral")
    call = call_after(model, 6)
    del call["attention_mask"]
    with pytest.raises(fx2onnx.InputError, match="how many tokens came before"):
        fx2onnx.export(model, kwargs=call)


def test_an_encoder_decoder_cache_keeps_its_cross_attention():
    model = tiny("bart", "Seq2SeqLM")

    @torch.no_grad()
    def call(*lengths, past):
        ids, mask = left_padded(*lengths)
        first = model(ids, mask, decoder_input_ids=ids[:, :past], use_cache=True)
        return {
            "attention_mask": mask,
            "decoder_input_ids": ids[:, -2:],
            "encoder_outputs": (first.encoder_last_hidden_state,),
            "past_key_values": first.past_key_values,
        }

    source = {0: "batch", 1: "past_of_encoder"}
    program = fx2onnx.export(model, kwargs=call(6, 4, past=3), dynamic_shapes=(source, NEW, (source,), PAST))
    names = [
        f"{n}.{role}.{kind}" for n in range(2) for role in ("decoder", "encoder") for kind in ("key", "value")
    ]
    assert [v.name for v in program.model.graph.inputs][3:] == [f"past_key_values.{name}" for name in names]
    assert not any("encoder_attn.k_proj" in name for name in program.model.graph.initializers)
    other = call(9, 3, 4, past=5)
    torch.testing.assert_close(program(**other)[0], model(**other).logits, rtol=1e-4, atol=1e-4)


def test_other_models_never_import_transformers():
    code = "import sys, torch, fx2onnx; fx2onnx.export(torch.sin, torch.ones(2))"
    code += "; print('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_a_cache_that_is_updated_in_either_branch_is_merged():
    def step(x, cache):
        if x.sum() > 0:
            cache.update(x, x, 0)
        else:
            cache.update(-x, x * 2, 0)
        return cache

    past, x = torch.randn(1, 2, 3, 4), torch.ones(1, 2, 1, 4)
    (cache := transformers.DynamicCache()).update(past, past, 0)
    program = fx2onnx.export(step, (x, cache), verify=False)
    keys, values = program(-x, cache)
    assert torch.equal(keys, torch.cat([past, x], 2)) and torch.equal(values, torch.cat([past, -2 * x], 2))
