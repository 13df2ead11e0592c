"""The files that runtimes read besides the graphs: configurations and tokenizers."""

import json
from pathlib import Path
from typing import Any

from fx2onnx.api.program import Program
from fx2onnx.integrations.huggingface.components import Programs
from fx2onnx.integrations.huggingface.pooling import copy_sentence_modules
from fx2onnx.integrations.huggingface.repository import SENTENCE_MODULES, update_json
from fx2onnx.integrations.transformers.graphs import MODEL
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained
from fx2onnx.integrations.transformers.state.specs import KEYS_AND_VALUES, state_of

_USUAL_CONTEXT = 2048
_SEARCH_SETTINGS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


def write_auxiliary_files(pretrained: Pretrained, programs: Programs, folder: Path) -> None:
    """Writes the auxiliary files into a folder that holds the graphs already."""
    # Copied, not saved anew: other runtimes know the published formats better than transformers' latest.
    for repository in filter(None, (pretrained.repository, pretrained.adapter)):
        repository.copy_auxiliary_files(folder)
    if (holder := pretrained.holder_of(SENTENCE_MODULES)).has(SENTENCE_MODULES):
        copy_sentence_modules(holder, folder)
    backend = getattr(pretrained.tokenizer, "backend_tokenizer", None)
    if backend is not None and not (folder / "tokenizer.json").exists():
        backend.save(str(folder / "tokenizer.json"))
    if pretrained.tokenizer is not None:
        _name_the_tokenizer(type(pretrained.tokenizer).__name__, folder / "tokenizer_config.json")
    update_json(folder / "config.json", _configuration(pretrained))
    if MODEL in programs and (settings := _genai_configuration(pretrained, programs[MODEL])):
        update_json(folder / "genai_config.json", settings)


def _name_the_tokenizer(name: str, path: Path) -> None:
    """transformers infers a missing class from the model's type, and onnxruntime-genai cannot."""
    if not (path.exists() and json.loads(path.read_bytes()).get("tokenizer_class")):
        update_json(path, {"tokenizer_class": name})


def _configuration(pretrained: Pretrained) -> dict[str, Any]:
    settings = pretrained.repository.read_json("config.json")
    dtype = str(pretrained.dtype).removeprefix("torch.")
    loaded = json.loads(pretrained.model.config.to_json_string())
    return {
        # Other runtimes do not know the defaults that an old configuration leaves to transformers.
        # An adapter may have changed the vocabulary or the labels.
        **(settings | loaded if pretrained.adapter else loaded | settings),
        **{key: dtype for key in ("dtype", "torch_dtype") if key in settings},
        "architectures": [type(pretrained.model).__name__],
    }


def _genai_configuration(pretrained: Pretrained, program: Program) -> dict[str, Any] | None:
    """onnxruntime-genai's settings, or None unless the state is keys and values alike, from layer 0 on."""
    graph = program.model.graph
    state = state_of(graph)
    if not all(spec.name.startswith(KEYS_AND_VALUES) for spec in state):
        return None
    past = {spec.name: (spec.sizes[0], spec.sizes[2]) for spec in state}
    layers = len(past) // 2
    if len(set(past.values())) != 1 or f"past_key_values.{layers - 1}.key" not in past:
        return None
    heads, head_size = next(iter(past.values()))
    config = pretrained.model.config.get_text_config(decoder=True)
    published = pretrained.repository.has("generation_config.json")
    generation = pretrained.repository.read_json("generation_config.json") if published else {}

    def token(role: str) -> Any:
        key = f"{role}_token_id"
        return next((t for t in (generation.get(key), getattr(config, key, None)) if t is not None), None)

    context = getattr(config, "max_position_embeddings", None) or _USUAL_CONTEXT
    tokens = {f"{role}_token_id": token(role) for role in ("bos", "eos", "pad") if token(role) is not None}
    if end := tokens.get("eos_token_id"):
        tokens.setdefault("pad_token_id", end[0] if isinstance(end, list) else end)
    decoder = {
        "filename": MODEL,
        "session_options": {"provider_options": []},
        "inputs": {value.name: value.name for value in graph.inputs if value.name not in past}
        | {f"past_{kind}_names": f"past_key_values.%d.{kind}" for kind in ("key", "value")},
        "outputs": {"logits": "logits"}
        | {f"present_{kind}_names": f"present.%d.{kind}" for kind in ("key", "value")},
        "head_size": head_size,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": heads,
        "num_hidden_layers": layers,
    }
    vocabulary: Any = graph.outputs[0].shape
    search = {key: generation[key] for key in _SEARCH_SETTINGS if generation.get(key) is not None}
    return {
        "model": {
            "type": "decoder",
            "context_length": context,
            "vocab_size": vocabulary[2],
            **tokens,
            "decoder": decoder,
        },
        "search": {"max_length": context, "past_present_share_buffer": False, **search},
    }
