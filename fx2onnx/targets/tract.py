"""What tract runs."""

from fx2onnx.targets.onnxruntime import CPU_KERNELS, PORTABLE
from fx2onnx.targets.target import Target

TRACT = Target(
    "tract",
    runtime="tract",
    version="0.23",
    default_opset=18,
    kernels=CPU_KERNELS,
    fusions=PORTABLE.fusions,
)
