"""One call under `torch.compile(backend="fx2onnx")`, beside eager."""

import functools

import torch

from benchmarks.measuring import RELATIVE_TOLERANCE, Row, in_new_process, time_in_turns
from benchmarks.models import build

MODELS = "resnet50", "minilm"


def measure(model: str, repeats: int) -> Row:
    return in_new_process(_measure, model, repeats)


@torch.no_grad()
def _measure(name: str, repeats: int) -> Row:
    workload = build(name)
    ways = {
        "eager": workload.model,
        "compiled": torch.compile(workload.model, backend="fx2onnx"),
        "frozen": torch.compile(workload.model, backend="fx2onnx", options={"freeze": True}),
    }
    calls = {way: functools.partial(model, **workload.timed) for way, model in ways.items()}
    expected = calls["eager"]()
    for call in calls.values():
        torch.testing.assert_close(call(), expected, rtol=0, atol=RELATIVE_TOLERANCE * expected.abs().max())
    return {way: {"ms": taken} for way, taken in time_in_turns(calls, repeats).items()}
