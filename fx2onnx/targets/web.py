"""What ONNX Runtime Web runs."""

from fx2onnx.targets.onnxruntime import CPU_KERNELS, PORTABLE
from fx2onnx.targets.target import Target

WEB = Target(
    "web",
    runtime="ONNX Runtime Web",
    version="1.31",
    default_opset=20,
    kernels=CPU_KERNELS,
    fusions=PORTABLE.fusions,
)
