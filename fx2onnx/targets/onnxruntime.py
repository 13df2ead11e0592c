"""ONNX Runtime's CPU provider, and the two targets that are held to it."""

from collections.abc import Mapping

import onnx_ir as ir

from fx2onnx.core.dtypes import DType
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.onnx_schemas import Schema
from fx2onnx.targets.kernels import KernelTable
from fx2onnx.targets.target import Target

_FAILING = {
    "GRU": frozenset([DType.DOUBLE]),
    "LSTM": frozenset([DType.DOUBLE]),
    "MeanVarianceNormalization": frozenset([DType.FLOAT16]),
}


class _CpuKernels(KernelTable):
    """The kernel table, with the casts that the runtime inserts and the kernels that are known to fail."""

    def runs(self, schema: Schema, dtypes: Mapping[str, DType]) -> bool:
        if super().runs(schema, dtypes):
            return True
        # Around an operator that reads float16, the runtime inserts casts of its own.
        reads_half = any(dtypes.get(name) == DType.FLOAT16 for name in schema.input_variables)
        widened = {name: DType.FLOAT if dtype == DType.FLOAT16 else dtype for name, dtype in dtypes.items()}
        return reads_half and super().runs(schema, widened)

    def failing_dtypes(self, node: ir.Node) -> frozenset[DType]:
        if node.op_type.startswith("Scatter") and attribute(node, "reduction", "none") != "none":
            return frozenset((DType.BOOL, DType.FLOAT16, DType.BFLOAT16))
        if node.op_type == "Resize" and attribute(node, "mode") == "cubic":
            return frozenset((DType.INT8, DType.UINT8, DType.INT32))
        return _FAILING.get(node.op_type, frozenset())


# The table is that of the oldest supported release, so that a file loads in all of them.
_OLDEST = "1.24.1"
CPU_KERNELS = _CpuKernels("ONNX Runtime", "cpu_kernels.txt", newest_complete_opset=25)

PORTABLE = Target(
    "portable",
    version=_OLDEST,
    suits_symbolic_inference=True,
    unsupported=frozenset({"DeformConv"}),  # which came with 1.25
    default_opset=20,
    kernels=CPU_KERNELS,
    fusions=frozenset(("gelu", "rms_norm", "rotary", "attention", "repeated_heads")),
)
ONNXRUNTIME = Target(
    "onnxruntime",
    version=_OLDEST,
    default_opset=23,
    kernels=CPU_KERNELS,
    fusions=PORTABLE.fusions | {"joined_heads"},
    domains=frozenset({"com.microsoft"}),
)
