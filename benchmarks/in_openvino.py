"""Times our file in OpenVINO, beside torch.onnx.export's file and OpenVINO's own conversion of the model.

Prints a table in Markdown: the median CPU milliseconds of a call on one thread, and the number of operators
that the compiled model runs.
"""

import argparse
import contextlib
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils._pytree import tree_leaves

from benchmarks.decode import FlatDecoder
from benchmarks.exporters import EXPORTERS, is_reusable, with_fx2onnx
from benchmarks.measuring import RELATIVE_TOLERANCE, Row, attempt, in_new_process, time_in_turns
from benchmarks.models import MODELS, Workload, build, language_workload
from sweeps.log import positive
from sweeps.outcomes import table

_PAST = 512
_NOT_COMPUTED = ("Const", "Input", "Output")


def _llama() -> torch.nn.Module:
    """Six of the thirty layers of SmolLM2-135M, and a small vocabulary, so that the layers count."""
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=6, **sizes)
    )


def _llama_step() -> Workload:
    decoder = FlatDecoder(_llama())

    def inputs(batch: int, past: int, new: int) -> dict[str, Any]:
        ids, mask, positions, *cache = decoder.inputs(batch, past, new).values()
        return {"ids": ids, "mask": mask, "positions": positions, "past": cache}

    new, cached = {0: "batch", 1: "length"}, [{0: "batch", 2: "past"}] * len(decoder.cache_names)
    axes: Any = {"ids": new, "mask": {0: "batch", 1: "total"}, "positions": new, "past": cached}
    return Workload(decoder, inputs(2, 5, 3), inputs(1, _PAST, 1), axes)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    **{name: MODELS[name] for name in ("resnet50", "vit_small", "minilm")},
    "llama_prompt": lambda: language_workload(_llama(), 128),
    "llama_step": _llama_step,
}


def _import_openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # the converter then reports nothing
    import openvino

    return openvino


def _with_openvino(workload: Workload, path: Path) -> None:
    """The conversion from PyTorch, with the same dynamic axes as the ONNX files, and float32 weights."""
    openvino, example = _import_openvino(), (*workload.example.values(),)
    axes = [
        a for entry in workload.dynamic_axes.values() for a in (entry if isinstance(entry, list) else [entry])
    ]
    shapes = [
        [-1 if i in a else n for i, n in enumerate(x.shape)] for x, a in zip(tree_leaves(example), axes)
    ]
    with torch.no_grad():
        model = openvino.convert_model(workload.model, example_input=example)
    model.reshape({index: openvino.PartialShape(shape) for index, shape in enumerate(shapes)})
    openvino.save_model(model, path, compress_to_fp16=False)


CONTESTANTS = {
    "fx2onnx": (partial(with_fx2onnx, target="openvino", verify=False), ".onnx"),
    "torch.onnx.export": (EXPORTERS["torch"], ".onnx"),
    "openvino.convert_model": (_with_openvino, ".xml"),
}


def measure(model: str, folder: Path, repeats: int) -> Row:
    paths = {name: folder / f"{model}.openvino.{name}{suffix}" for name, (_, suffix) in CONTESTANTS.items()}
    for name, path in paths.items():
        if not is_reusable(path, name):
            path.unlink(missing_ok=True)
            attempt(_export, model, name, path)
    return in_new_process(_compare, model, paths, repeats)


def _export(model: str, contestant: str, path: Path) -> None:
    CONTESTANTS[contestant][0](build(model, WORKLOADS), path)


def _compare(model: str, paths: dict[str, Path], repeats: int) -> Row:
    """For each contestant, its milliseconds and its operators by type, or what is wrong with it."""
    workload, core = build(model, WORKLOADS), _import_openvino().Core()
    with torch.no_grad():
        expected = tree_leaves(workload.model(**workload.timed))[0].numpy()
    feeds = [x.numpy() for x in tree_leaves(workload.timed)]
    row: Row = {name: {"fault": "no file"} for name in paths}
    calls = {}
    for name, path in ((name, path) for name, path in paths.items() if path.exists()):
        try:
            compiled = core.compile_model(
                path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
            )
            call = partial(
                compiled.create_infer_request().infer, feeds, share_inputs=True, share_outputs=True
            )
            actual = call()[0]
        except RuntimeError as error:
            print(error, file=sys.stderr)
            row[name] = {"fault": "does not run"}
            continue
        if (
            actual.shape != expected.shape
            or np.abs(actual - expected).max() > RELATIVE_TOLERANCE * abs(expected).max()
        ):
            row[name] = {"fault": "wrong"}
            continue
        types = (op.get_rt_info()["layerType"].astype(str) for op in compiled.get_runtime_model().get_ops())
        calls[name], row[name] = call, {"operators": Counter(t for t in types if t not in _NOT_COMPUTED)}
    for name, milliseconds in time_in_turns(calls, repeats).items():
        row[name]["ms"] = milliseconds
    return row


def _cell(result: Row) -> str:
    return result.get("fault") or f"{result['ms']:.3g} ms, {result['operators'].total()} operators"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.in_openvino", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--files", type=Path, help="a folder that keeps the exported files for later runs")
    parser.add_argument("--repeats", type=positive, default=45, help="timed calls of each model")
    parser.add_argument("--operators", action="store_true", help="also list the operators by type")
    options, rows = parser.parse_args(), []
    with contextlib.ExitStack() as stack:
        folder = options.files or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        for model in options.models:
            row = measure(model, folder, options.repeats)
            rows.append([model, *map(_cell, row.values())])
            for name, result in row.items() if options.operators else ():
                print(model, name, dict(sorted(result.get("operators", {}).items())), file=sys.stderr)
    print(table(["Model", *CONTESTANTS], rows))


if __name__ == "__main__":
    main()
