"""Routes `torch.onnx.export` through fx2onnx, for code that calls it and cannot be changed."""

from fx2onnx.integrations.torch_onnx.routing import torch_onnx_backend

__all__ = ["torch_onnx_backend"]
