"""What OpenVINO runs."""

from fx2onnx.targets.onnxruntime import CPU_KERNELS, PORTABLE
from fx2onnx.targets.target import Target

OPENVINO = Target(
    "openvino",
    runtime="OpenVINO",
    version="2026.5",
    default_opset=20,
    kernels=CPU_KERNELS,
    fusions=PORTABLE.fusions,
)
