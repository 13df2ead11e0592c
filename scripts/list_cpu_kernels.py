"""Regenerates fx2onnx/targets/cpu_kernels.txt from the installed ONNX Runtime.

Run it with the oldest supported one, in the environment that `scripts/test-versions oldest` makes:

.venv-oldest/bin/python scripts/list_cpu_kernels.py
"""

from collections import defaultdict
from pathlib import Path

import onnx
import onnxruntime
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

TABLE = Path(__file__).parents[1] / "fx2onnx" / "targets" / "cpu_kernels.txt"
OLDEST_OPSET, NEWEST_PROBED = 11, 25
OPEN_ENDED = 2**31 - 1
DTYPE_OF = {f"tensor({name.lower()})": number for name, number in TensorProto.DataType.items()}


def schemas():
    """The standard operators' definitions that are in force at the oldest opset or later."""
    versions = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain:
            versions[schema.name].append(schema)
    for _, history in sorted(versions.items()):
        history.sort(key=lambda schema: schema.since_version)
        first = max((s.since_version for s in history if s.since_version <= OLDEST_OPSET), default=0)
        yield from (schema for schema in history if schema.since_version >= first)


def serves(kernel, schema):
    first, last = kernel.version_range
    return first == schema.since_version or first < schema.since_version <= last != OPEN_ENDED


def registered(schema, kernels):
    """For each kernel, the types that it takes for each type variable."""
    parameters = [*schema.inputs, *schema.outputs]
    # A kernel may constrain a parameter by its name.
    variable_of = {name: p.type_str for p in parameters for name in (p.name, p.type_str)}
    variables = {constraint.type_param_str for constraint in schema.type_constraints}
    return [
        {
            variable_of[name]: set(types) & DTYPE_OF.keys()
            for name, types in kernel.type_constraints.items()
            if variable_of.get(name) in variables
        }
        for kernel in kernels
        if serves(kernel, schema)
    ]


def expanded(schema):
    """The types at which the runtime, lacking a kernel, can run the operator's definition as a function."""
    variables = {p.type_str for p in [*schema.inputs, *schema.outputs]}
    if (
        len(variables) != 1
        or not opsets_of(schema)
        or not (schema.has_function or schema.has_context_dependent_function)
    ):
        return []
    # The runtime's own casts serve float16, and definitions are not written with integers in mind.
    floats = {"tensor(float)", "tensor(double)"} & set(schema.inputs[0].types)
    types = {
        name for name in floats if all(loads(schema, DTYPE_OF[name], opset) for opset in opsets_of(schema))
    }
    return [{variables.pop(): types}] if types else []


def opsets_of(schema):
    """The opsets in which the definition is in force. Whether it expands may differ between them."""
    candidates = range(max(schema.since_version, OLDEST_OPSET), max(schema.since_version, NEWEST_PROBED) + 1)
    return [
        v for v in candidates if onnx.defs.get_schema(schema.name, v).since_version == schema.since_version
    ]


def loads(schema, dtype, opset):
    inputs = [helper.make_tensor_value_info(f"x{i}", dtype, [1, 1, 1, 1]) for i in range(schema.min_input)]
    required = {name: 1 for name, attribute in schema.attributes.items() if attribute.required}
    node = helper.make_node(schema.name, [value.name for value in inputs], ["y"], **required)
    graph = helper.make_graph([node], "probe", inputs, [helper.make_tensor_value_info("y", dtype, None)])
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    except Exception:  # the runtime's errors share no narrower base
        return False
    return True


def merged(kernels):
    """Joins the kernels that differ in one variable only."""
    rows = []
    for kernel in kernels:
        for row in rows:
            if row.keys() == kernel.keys() and sum(row[name] != kernel[name] for name in row) <= 1:
                row.update({name: row[name] | kernel[name] for name in row})
                break
        else:
            rows.append(dict(kernel))
    return rows


def table_lines():
    onnxruntime.set_default_logger_severity(4)
    kernels = defaultdict(list)
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            kernels[kernel.op_name].append(kernel)
    for schema in schemas():
        for row in merged(registered(schema, kernels[schema.name]) + expanded(schema)):
            constraints = [
                f"{name}={','.join(map(str, sorted(DTYPE_OF[t] for t in types)))}"
                for name, types in sorted(row.items())
                if types
            ]
            yield " ".join([schema.name, str(schema.since_version), *constraints])


if __name__ == "__main__":
    header = [
        f"# Generated by scripts/list_cpu_kernels.py from ONNX Runtime {onnxruntime.__version__}.",
        "# Operator, version, and the TensorProto data types that one kernel takes for each type variable.",
    ]
    TABLE.write_text("\n".join([*header, *table_lines(), ""]))
