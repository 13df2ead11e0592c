"""What onnxruntime-web runs, in each of its builds, and what keeps a graph on its WebGPU provider.

A node that WebGPU lacks runs in WebAssembly, with a copy from the GPU and back. So WebAssembly decides what
is refused, and WebGPU only what is rewritten.
"""

from fx2onnx.core.dtypes import FLOAT8_DTYPES, DType
from fx2onnx.targets.onnxruntime import CPU_KERNELS
from fx2onnx.targets.quantized_forms import QuantizedForms
from fx2onnx.targets.target import Target

# Missing from WebGPU's table, and cheap to do without.
_OFF_THE_GPU = """
    Attention Celu IsInf IsNaN LogSoftmax Max.floats Min.floats Mish PRelu RMSNormalization RotaryEmbedding
    Selu Sign.floats Softplus Sum Trilu
"""
_NOT_IN_EVERY_BUILD = "the build onnxruntime-web/webgpu, which transformers.js uses, cannot load it"
# It misreads bytes that have one scale. It leaves int4 to WebAssembly, and then mixes up the results.
_NOT_ON_THE_OLD_GPU_PROVIDER = (
    "The WebGPU provider in onnxruntime-web's default build gets this quantization wrong",
    'For WebGPU, import "onnxruntime-web/webgpu".',
)

WEB = Target(
    "web",
    runtime="onnxruntime-web",
    version="1.31.1",
    source="docs/webgpu-operators.md in its package, and each kernel loaded in its three builds",
    default_opset=20,
    kernels=CPU_KERNELS,
    fusions=frozenset(("gelu", "repeated_heads")),
    # The default build's WebGPU kernel subtracts the zero point from a uint8 without a sign, and overflows.
    unsupported=frozenset(("DequantizeLinear.unsigned", "OptionalGetElement", "OptionalHasElement")),
    avoided=frozenset(_OFF_THE_GPU.split()),
    caveats=dict.fromkeys(
        ("DequantizeLinear.one_scale", "DequantizeLinear.int4"), _NOT_ON_THE_OLD_GPU_PROVIDER
    ),
    absent_dtypes=FLOAT8_DTYPES | {DType.BFLOAT16, DType.DOUBLE, DType.INT16, DType.UINT16},
    interface_dtypes=dict.fromkeys((DType.DOUBLE, DType.INT16, DType.UINT16), _NOT_IN_EVERY_BUILD),
    interface_containers=frozenset(),  # its JavaScript takes and gives only tensors
    quantized=QuantizedForms(activations="signed"),
    largest_file=2_000_000_000,  # a file is read into one ArrayBuffer, and Chrome's is a little under 2 GiB
)
