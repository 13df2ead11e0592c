"""What eager PyTorch gives for a call, arranged like the graph's outputs."""

from dataclasses import dataclass
from typing import Any

import torch

from fx2onnx.capture.eager import copied, left_as_found
from fx2onnx.capture.weights import Members
from fx2onnx.conversion import Conversion
from fx2onnx.signature import Call, name_of
from fx2onnx.structure import leaves


@dataclass(frozen=True)
class Reference:
    outputs: list[Any]  # tensors, numbers and lists of tensors; None where eager has no such output
    further_outputs: list[str]  # tensors that eager returns and the graph does not
    drew_random_numbers: bool


def run_eagerly(conversion: Conversion, call: Call) -> Reference:
    """Leaves the model, the arguments and the random state as they were."""
    model, captured = conversion.source.model, conversion.captured
    args, kwargs = copied(call)
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with left_as_found(model), torch.no_grad(), torch.random.fork_rng(devices=gpus):
        before = _random_state(gpus)
        result = copied(model(*args, **kwargs))
        drew = not torch.equal(before, _random_state(gpus))
        tensors = Members(model).tensors if captured.updates else {}
        state = copied([tensors.get(update.name) for update in captured.updates])

    found = dict(leaves(result, is_leaf=set(captured.result_paths).__contains__))
    outputs = [found.pop(path, None) for path in captured.result_paths]
    further = [name_of(path) for path, leaf in found.items() if isinstance(leaf, torch.Tensor)]
    return Reference([*outputs, *state], further, drew)


def _random_state(gpus: list[int]) -> torch.Tensor:
    return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])
