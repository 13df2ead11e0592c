"""PEFT adapters. peft comes with the `consumers` extra."""

import json
import shutil

import pytest
import torch
import transformers

import fx2onnx
from tests.integrations.transformers.tiny import (
    greedy_in_runtime,
    greedy_in_torch,
    left_padded,
    run_file,
    tiny,
)

pytestmark = [pytest.mark.consumers, pytest.mark.usefixtures("in_a_folder")]


def adapted(model, kind="LoraConfig", **settings):
    import peft

    settings = {"r": 2, "init_lora_weights": False, **settings} if kind == "LoraConfig" else settings
    model = peft.get_peft_model(model, getattr(peft, kind)(**settings)).eval()
    model.save_pretrained("source")
    return model


def base(*kind, auto=transformers.AutoModelForCausalLM, **settings):
    tiny(*kind).save_pretrained("base")
    return auto.from_pretrained("base", **settings)


def test_a_decoder_with_added_tokens_generates_as_adapted(tmp_path):
    (model := base("llama")).resize_token_embeddings(56)
    model, prompt = adapted(model, task_type="CAUSAL_LM"), left_padded(5, 3)
    program = fx2onnx.export_pretrained("source", "out", verify=False)["model.onnx"]
    assert not any("lora" in name for name in program.model.graph.initializers)
    assert greedy_in_runtime("out/model.onnx", *prompt, 6) == greedy_in_torch(
        model.base_model.model, *prompt, 6
    )
    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == 56


@torch.no_grad()
def test_an_adapter_brings_its_task_and_its_head():
    model = base("bert", None, auto=transformers.AutoModelForSequenceClassification, num_labels=5)
    model, (ids, mask) = adapted(model, task_type="SEQ_CLS"), left_padded(5, 3)
    fx2onnx.export_pretrained("source", "out", verify=False)
    call = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
    torch.testing.assert_close(run_file("out/model.onnx", **call)["logits"], model(**call).logits)


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_what_cannot_be_merged_is_refused():
    adapted(base("llama"), task_type="CAUSAL_LM")
    tiny("llama", num_hidden_layers=1).save_pretrained("base")
    with pytest.raises(fx2onnx.InputError, match="does not fit"):
        fx2onnx.export_pretrained("source", "out")
    shutil.rmtree("base")
    with (
        pytest.raises(fx2onnx.InputError, match="needs its base model"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        fx2onnx.export_pretrained("source", "out")
    adapted(base("llama"), "PromptTuningConfig", task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(fx2onnx.InputError, match="no weights to merge"):
        fx2onnx.export_pretrained("source", "out")
