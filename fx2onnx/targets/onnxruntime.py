"""Which dtypes ONNX Runtime's CPU provider runs each operator in.

The list is shipped rather than asked of the runtime, so that an export does not depend on what is installed.
It is that of the oldest supported runtime, so that a file loads in all of them.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from importlib import resources
from typing import TypeAlias

import onnx_ir as ir

from fx2onnx.core.dtypes import DType
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.onnx_schemas import Schema, schema_of

# The dtypes that it takes for each type variable. A variable that is left out may be anything.
Kernel: TypeAlias = dict[str, frozenset[DType]]

_NEWEST_COMPLETE_OPSET = 25
_FAILING = {
    "GRU": frozenset([DType.DOUBLE]),
    "LSTM": frozenset([DType.DOUBLE]),
    "MeanVarianceNormalization": frozenset([DType.FLOAT16]),
}


def has_kernel(schema: Schema, dtypes: Mapping[str, DType]) -> bool:
    """Whether the operator runs with these dtypes for its type variables."""
    versions = _shipped_kernels().get(schema.definition.name, {})
    known = [version for version in versions if version <= schema.definition.since_version]
    if not known:
        # Runtimes expand such an operator into others, and few of those take bfloat16.
        return DType.BFLOAT16 not in dtypes.values()
    return any(
        all(dtype in kernel[variable] for variable, dtype in dtypes.items() if variable in kernel)
        for kernel in versions[max(known)]
    )


def failing_dtypes(node: ir.Node) -> frozenset[DType]:
    """The dtypes that the runtime lists for the operator, or casts to itself, and yet fails on."""
    if node.op_type.startswith("Scatter") and attribute(node, "reduction", "none") != "none":
        return frozenset((DType.BOOL, DType.FLOAT16, DType.BFLOAT16))
    if node.op_type == "Resize" and attribute(node, "mode") == "cubic":
        return frozenset((DType.INT8, DType.UINT8, DType.INT32))
    return _FAILING.get(node.op_type, frozenset())


def last_runnable_opset(schema: Schema) -> int | None:
    """If the runtime has kernels only for older versions of the operator, the last opset with one."""
    versions = _shipped_kernels().get(schema.definition.name)
    version = schema.definition.since_version
    return version - 1 if versions and max(versions) < version <= _NEWEST_COMPLETE_OPSET else None


def newest_runnable_opset(model: ir.Model) -> int:
    """The model's own, or the last at which the runtime has a kernel for each of its operators."""
    opset = model.opset_imports[""]
    used = {node.op_type for node in model.graph.all_nodes() if not node.domain} & _shipped_kernels().keys()
    return min((last_runnable_opset(schema_of(op_type, opset)) or opset for op_type in used), default=opset)


def parse_kernels(lines: list[str]) -> dict[str, dict[int, list[Kernel]]]:
    """The kernels of each version of each operator."""
    known = {str(dtype.value): dtype for dtype in DType}
    table: defaultdict[str, dict[int, list[Kernel]]] = defaultdict(dict)
    for op_type, version, *constraints in (line.split() for line in lines if not line.startswith("#")):
        kernel = {
            variable: frozenset(known[number] for number in numbers.split(",") if number in known)
            for variable, numbers in (constraint.split("=") for constraint in constraints)
        }
        table[op_type].setdefault(int(version), []).append(kernel)
    return dict(table)


@functools.cache
def _shipped_kernels() -> dict[str, dict[int, list[Kernel]]]:
    return parse_kernels(resources.files(__package__).joinpath("cpu_kernels.txt").read_text().splitlines())
