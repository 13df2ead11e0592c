"""Size, latency and error of quantized files, beside the quantizers that people use with ONNX Runtime."""

import argparse
import itertools
import pydoc_data.topics
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from onnxruntime import quantization as theirs
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

import fx2onnx
from benchmarks.measuring import Feeds, in_new_process, open_session, taken_by, time_in_turns

CHAT, SENTENCES = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
FITTED_PHOTOS = "astronaut.png coffee.png motorcycle_left.png grass.png hubble_deep_field.jpg coins.png"
JUDGED_PHOTOS = "chelsea.png rocket.jpg camera.png ihc.png brick.png retina.jpg"
CALIBRATION_CALLS, TIMED_CALLS, TOKENS_IN_CACHE = 48, 25, 128


@dataclass(frozen=True)
class Subject:
    """A model, the data that every quantizer is fitted on, and the data that it is judged on."""

    export: Callable[..., Any]  # takes a folder for model.onnx, and options
    samples: list[Any]  # for fx2onnx
    fitted: list[Feeds]  # the same, for the others
    judged: list[Feeds]
    timed: Feeds
    output: str


def manual(half: int, count: int, length: int) -> list[str]:
    """Evenly spaced passages from every other topic of Python's manual."""
    text = " ".join(" ".join(text for _, text in sorted(pydoc_data.topics.topics.items())[half::2]).split())
    return [text[at : at + length] for at in np.linspace(0, len(text) - length, count, dtype=int)]


def text_model(name: str) -> Subject:
    tokenizer, config = (
        kind.from_pretrained(name) for kind in (transformers.AutoTokenizer, transformers.AutoConfig)
    )

    def step(ids: np.ndarray, past: int = 0) -> Feeds:
        empty = np.zeros((1, config.num_key_value_heads, past, config.head_dim), np.float32)
        names = itertools.product(range(config.num_hidden_layers), ("key", "value"))
        positions = np.arange(past + ids.size)[None]
        tokens = {
            "input_ids": ids,
            "attention_mask": np.ones_like(positions),
            "position_ids": positions[:, past:],
        }
        return tokens | {f"past_key_values.{layer}.{kind}": empty for layer, kind in names}

    def feeds(text: str) -> Feeds:
        tokens = tokenizer(text, return_tensors="np", truncation=True, max_length=256)
        return step(tokens["input_ids"]) if name == CHAT else dict(tokens)

    samples, judged = manual(0, CALIBRATION_CALLS, 1000), [*map(feeds, manual(1, 12, 600))]
    timed = step(np.array([[42]]), TOKENS_IN_CACHE) if name == CHAT else judged[0]
    export = partial(fx2onnx.export_pretrained, name, verify=False)
    return Subject(
        export,
        samples,
        [*map(feeds, samples)],
        judged,
        timed,
        "logits" if name == CHAT else "sentence_embedding",
    )


def image_model(name: str) -> Subject:
    import skimage.data
    import timm
    from PIL import Image
    from torchvision.transforms import Normalize, RandomResizedCrop, ToTensor

    def views(files: str, count: int) -> list[torch.Tensor]:
        torch.manual_seed(0)
        crop = RandomResizedCrop(224, (0.2, 1))
        normalize = Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
        photos = [
            Image.open(Path(skimage.data.__file__).parent / file).convert("RGB") for file in files.split()
        ]
        return [
            normalize(ToTensor()(crop(photo)))[None]
            for photo in itertools.islice(itertools.cycle(photos), count)
        ]

    model, images = timm.create_model(name, pretrained=True).eval(), views(FITTED_PHOTOS, CALIBRATION_CALLS)
    fitted, judged = ([{"x": x.numpy()} for x in part] for part in (images, views(JUDGED_PHOTOS, 24)))

    def export(folder: Path, **options: Any) -> None:
        fx2onnx.export(model, (images[0],), folder / "model.onnx", **options)

    return Subject(export, [(x,) for x in images], fitted, judged, judged[0], "output")


def runtime_dynamic(_: Subject, source: Path, result: Path) -> None:
    theirs.quantize_dynamic(
        source, result, op_types_to_quantize=["MatMul", "Gemm", "Gather"], per_channel=True
    )


def runtime_static(subject: Subject, source: Path, result: Path) -> None:
    class Reader(theirs.CalibrationDataReader):
        def get_next(self) -> Feeds | None:
            return next(calls, None)

    calls = iter(subject.fitted)
    theirs.quantize_static(
        source, result, Reader(), per_channel=True, activation_type=theirs.QuantType.QUInt8
    )


def runtime_blocks(_: Subject, source: Path, result: Path) -> None:
    settings = DefaultWeightOnlyQuantConfig(32, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather"))
    quantizer = MatMulNBitsQuantizer(str(source), bits=4, block_size=32, algo_config=settings)
    quantizer.process()
    quantizer.model.save_model_to_file(str(result))


def genai_builder(_: Subject, source: Path, result: Path) -> None:
    saved, built = result.parent / "saved", result.parent / "built"
    for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        kind.from_pretrained(CHAT).save_pretrained(saved)
    command = f"-m onnxruntime_genai.models.builder -p int4 -e cpu -i {saved.name} -o {built.name} -c cache"
    options = "--extra_options algo_config=k_quant shared_embeddings=true"
    subprocess.run(
        [sys.executable, *f"{command} {options}".split()], cwd=result.parent, check=True, capture_output=True
    )
    onnx.save(onnx.load(built / "model.onnx"), result)


CONTESTS = {
    "smollm-int4": (partial(text_model, CHAT), [runtime_blocks, genai_builder]),
    "smollm-int8": (partial(text_model, CHAT), [runtime_dynamic]),
    "minilm-int8": (partial(text_model, SENTENCES), [runtime_dynamic]),
    "resnet50-int8": (partial(image_model, "resnet50.a1_in1k"), [runtime_static]),
    "resnet18-int8": (partial(image_model, "resnet18.a1_in1k"), [runtime_static]),
}


def error_of(result: np.ndarray, reference: np.ndarray, output: str) -> float:
    """The mean KL divergence of the next token in nats, or else the relative error."""
    if output != "logits":
        return float(np.linalg.norm(result - reference) / np.linalg.norm(reference))
    ours, wanted = (torch.from_numpy(logits[0]).log_softmax(-1) for logits in (result, reference))
    return float(torch.nn.functional.kl_div(ours, wanted, reduction="batchmean", log_target=True))


def rows_of(contest: str, folder: Path) -> list[str]:
    """The contest's rows of a Markdown table."""
    make, peers = CONTESTS[contest]
    subject = make()
    files = {
        name: folder / name / "model.onnx" for name in ("float32", *(p.__name__ for p in peers), "fx2onnx")
    }
    for file in files.values():
        file.parent.mkdir()
    subject.export(files["float32"].parent, target="onnxruntime")
    for peer in peers:
        peer(subject, files["float32"], files[peer.__name__])
    precision = contest.partition("-")[2]
    subject.export(
        files["fx2onnx"].parent, target="onnxruntime", quantize=precision, calibration=subject.samples
    )

    sessions = {name: open_session(file) for name, file in files.items()}

    def run(name: str, feeds: Feeds) -> np.ndarray:
        return sessions[name].run([subject.output], taken_by(sessions[name], feeds))[0]

    errors: dict[str, list[float]] = {name: [] for name in files}
    for feeds in subject.judged:
        results = {name: run(name, feeds) for name in files}
        for name, result in results.items():
            errors[name].append(error_of(result, results["float32"], subject.output))
    times = time_in_turns({name: partial(run, name, subject.timed) for name in files}, TIMED_CALLS)
    return [
        f"| {contest} | {name} | {file.stat().st_size / 1e6:.1f} | {times[name]:.1f} "
        f"| {statistics.mean(errors[name]):.4f} |"
        for name, file in files.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quantization", description=__doc__)
    parser.add_argument("contests", nargs="*", help=f"of {', '.join(CONTESTS)} (default: all)")
    contests = parser.parse_args().contests or list(CONTESTS)
    if unknown := set(contests) - CONTESTS.keys():
        parser.error(f"there is no contest {min(unknown)!r}")
    print("| Contest | Tool | MB | ms | Error |\n|---|---|--:|--:|--:|")
    for contest in contests:
        with tempfile.TemporaryDirectory() as folder:
            print(*in_new_process(rows_of, contest, Path(folder)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
