"""Real tensors as initializers. A weight stays the model's own tensor until it is written."""

from collections.abc import Mapping

import torch
from onnx_ir.tensor_adapters import TorchTensor

from fx2onnx.builder import Builder, Value
from fx2onnx.capture.weights import Weight

_LARGEST_LITERAL = 1024


def weight_value(g: Builder, weight: Weight, replaced: Mapping[str, torch.Tensor]) -> Value:
    tensor = replaced.get(weight.name, weight.tensor)
    tensor = tensor.detach().resolve_conj().resolve_neg()
    stored = TorchTensor(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
    if not weight.name and tensor.numel() <= _LARGEST_LITERAL:
        return g.constant(stored.numpy().copy())
    return g.weight(stored, weight.name or "constant")
