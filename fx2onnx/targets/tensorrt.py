"""What TensorRT runs."""

from fx2onnx.targets.onnxruntime import CPU_KERNELS, PORTABLE
from fx2onnx.targets.target import Target

TENSORRT = Target(
    "tensorrt",
    runtime="TensorRT",
    version="10.15",
    default_opset=20,
    kernels=CPU_KERNELS,
    fusions=PORTABLE.fusions,
)
