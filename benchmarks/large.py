"""The memory that exporting a 6 GB model takes: loaded, and streamed under a limit of half its size."""

import filecmp
import json
import resource
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import fx2onnx
from benchmarks.measuring import Call, Row, compare_files, cost_of, in_new_process, megabytes

CONFIG = transformers.LlamaConfig(
    vocab_size=32000, hidden_size=2048, intermediate_size=5632, num_hidden_layers=28, num_attention_heads=16
)
IDS = torch.arange(8).view(2, 4)


def measure(folder: Path) -> dict[str, Row]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        checkpoint, loaded, streamed = (Path(scratch, name) for name in ("checkpoint", "loaded", "streamed"))
        sizes = in_new_process(_generate, checkpoint)
        rows = {
            "loaded": in_new_process(_export_loaded, checkpoint, loaded),
            "streamed": in_new_process(_export_streamed, checkpoint, streamed, sizes["weights"] // 2),
        }
        names = [path.name for path in loaded.iterdir()]
        if filecmp.cmpfiles(loaded, streamed, names, shallow=False)[0] != names:
            raise RuntimeError("The streamed export differs from the loaded one.")
        calls = [in_new_process(_reference, checkpoint)]
        (check,) = in_new_process(compare_files, {"file": streamed / "model.onnx"}, calls, 1)
        if fault := check["file"].get("fault"):
            raise RuntimeError(f"The large export is at fault: {fault}")
    return {name: sizes | row for name, row in rows.items()}


def _on_meta_device() -> torch.nn.Module:
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(CONFIG).eval()


def _generate(checkpoint: Path) -> Row:
    """A shard for each tensor."""
    torch.manual_seed(0)
    CONFIG.save_pretrained(checkpoint)
    tensors = _on_meta_device().state_dict()
    for name, tensor in tensors.items():
        values = torch.rand(tensor.shape).sub_(0.5).mul_(0.05).add_(tensor.ndim == 1)
        save_file({name: values}, checkpoint / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    sizes = [tensor.nbytes for tensor in tensors.values()]
    return {"weights": sum(sizes) >> 20, "largest tensor": max(sizes) >> 20}


def _export(model: torch.nn.Module, destination: Path, weights: Path | None = None) -> Row:
    fx2onnx.export(torch.nn.Tanh().eval(), torch.ones(2))  # pays for the imports
    destination.mkdir()
    options = {"kwargs": {"use_cache": False}, "dynamic_shapes": {"input_ids": {0: "batch", 1: "length"}}}
    cost = cost_of(lambda: fx2onnx.export(model, IDS, destination / "model.onnx", weights=weights, **options))
    return cost | {"peak": megabytes("VmHWM")}


def _export_loaded(checkpoint: Path, destination: Path) -> Row:
    model = transformers.LlamaForCausalLM.from_pretrained(checkpoint)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # or pages of the mapped files would count as the export's
    return _export(model, destination)


def _export_streamed(checkpoint: Path, destination: Path, limit: int) -> Row:
    resource.setrlimit(resource.RLIMIT_DATA, (limit << 20, limit << 20))
    return _export(_on_meta_device(), destination, checkpoint) | {"limit": limit}


@torch.no_grad()
def _reference(checkpoint: Path) -> Call:
    ids = torch.arange(100, 107)[None]
    return {"input_ids": ids.numpy()}, transformers.LlamaForCausalLM.from_pretrained(checkpoint)(
        ids
    ).logits.numpy()
