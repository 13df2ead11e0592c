"""One decode step of SmolLM2-135M in float32, after pasts of several lengths."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

import fx2onnx
from benchmarks.exporters import file_of, is_reusable
from benchmarks.measuring import Call, Row, attempt, compare_files, in_new_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASTS = 32, 512, 2048


class FlatDecoder(torch.nn.Module):
    """Takes and gives its cache as tensors, as torch.onnx.export needs."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        layers = range(self.model.config.num_hidden_layers)
        self.cache_names = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]
        self.eval()

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, past: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2]))
        logits = self.model(ids, mask, positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def inputs(self, batch: int, past: int, new: int) -> dict[str, torch.Tensor]:
        config = self.model.config
        cached = batch, config.num_key_value_heads, past, config.head_dim
        return {
            "input_ids": torch.randint(config.vocab_size, (batch, new)),
            "attention_mask": torch.ones(batch, past + new, dtype=torch.int64),
            "position_ids": torch.arange(past, past + new).repeat(batch, 1),
            **{f"past_key_values.{name}": torch.randn(cached) for name in self.cache_names},
        }


def _pretrained(checkpoint: str) -> FlatDecoder:
    return FlatDecoder(transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32))


def measure(folder: Path, repeats: int) -> dict[str, Row]:
    checkpoint = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    name = MODEL.split("/")[1]
    ways = {
        "fx2onnx": (_with_fx2onnx, folder / f"{name}.portable/onnx/model.onnx"),
        "fx2onnx-onnxruntime": (_with_fx2onnx, folder / f"{name}.onnxruntime/onnx/model.onnx"),
        "torch": (_with_torch, file_of(folder, name, "torch")),
        "genai": (_with_genai, folder / f"{name}.genai/model.onnx"),
    }
    for exporter, (export, path) in ways.items():
        if not is_reusable(path, exporter):
            path.unlink(missing_ok=True)
            attempt(export, checkpoint, path)
    paths = {exporter: path for exporter, (_, path) in ways.items()}
    rows = in_new_process(compare_files, paths, in_new_process(_references, checkpoint), repeats)
    return dict(zip(map(str, PASTS), rows))


def _with_fx2onnx(checkpoint: str, path: Path) -> None:
    folder = path.parents[1]
    fx2onnx.export_pretrained(checkpoint, folder, target=folder.suffix[1:], verify=False)


def _with_torch(checkpoint: str, path: Path) -> None:
    decoder = _pretrained(checkpoint)
    inputs = decoder.inputs(batch=2, past=5, new=3)
    ids, mask, positions, *past = inputs.values()
    new = {0: "batch", 1: "length"}
    torch.onnx.export(
        decoder,
        (ids, mask, positions, past),
        path,
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [{0: "batch", 2: "past"}] * len(past)),
        input_names=list(inputs),
        output_names=["logits", *(f"present.{name}" for name in decoder.cache_names)],
        verbose=False,
    )


def _with_genai(checkpoint: str, path: Path) -> None:
    if importlib.util.find_spec("onnxruntime_genai") is None:
        raise ImportError("To compare with its model builder, run `pip install onnxruntime-genai`.")
    with tempfile.TemporaryDirectory() as scratch:
        arguments = ["-i", checkpoint, "-o", str(path.parent), "-c", scratch, "-p", "fp32", "-e", "cpu"]
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


@torch.no_grad()
def _references(checkpoint: str) -> list[Call]:
    torch.manual_seed(0)
    decoder, calls = _pretrained(checkpoint), []
    for length in PASTS:
        inputs = decoder.inputs(batch=1, past=length, new=1)
        ids, mask, positions, *past = inputs.values()
        calls.append(
            ({n: x.numpy() for n, x in inputs.items()}, decoder(ids, mask, positions, past)[0].numpy())
        )
    return calls
