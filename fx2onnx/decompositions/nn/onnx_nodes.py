"""`torch.onnx.ops.attention`, as eager computes it. From opset 23 its core is an Attention node again."""

import torch
import torch.onnx.ops

from fx2onnx.capture.tracer.registry import register_decomposition

_ATTENTION = torch.ops.onnx.Attention.opset23

register_decomposition(_ATTENTION)(torch.onnx.ops.aten_decompositions()[_ATTENTION])
