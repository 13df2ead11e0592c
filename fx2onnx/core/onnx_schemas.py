"""What the ONNX standard says of each operator, in the form that the builder needs."""

import functools
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from fx2onnx.core.dtypes import DType
from fx2onnx.core.errors import Refusal

_DTYPE_NAMED = {f"tensor({dtype.name.lower()})": dtype for dtype in DType}
# Older releases of onnx infer no types for these, whose results are typed as the strict comparisons' are.
_INFERRED_AS = {"GreaterOrEqual": "Greater", "LessOrEqual": "Less"}


@dataclass(frozen=True, eq=False)
class Schema:
    """An operator's signature. Inputs and outputs with the same type variable have the same dtype."""

    definition: onnx.defs.OpSchema
    input_variables: tuple[str, ...]
    output_variables: tuple[str, ...]
    allowed: dict[str, frozenset[DType]]
    attribute_types: dict[str, ir.AttributeType]

    def input_variable(self, index: int) -> str:
        """The type variable of an input. Those past the last belong to a variadic one."""
        return self.input_variables[min(index, len(self.input_variables) - 1)]

    def output_variable(self, index: int) -> str:
        """The type variable of an output. Those past the last belong to a variadic one."""
        return self.output_variables[min(index, len(self.output_variables) - 1)]


@functools.cache
def schema_of(op_type: str, opset: int) -> Schema:
    """The operator's schema at an opset. Refuses, naming the opset needed, if it came later."""
    if not onnx.defs.has(op_type):
        raise AttributeError(f"ONNX has no operator {op_type}")
    if not onnx.defs.has(op_type, opset):
        first = next(version for version in range(opset, 100) if onnx.defs.has(op_type, version))
        raise Refusal(f"ONNX has {op_type} from opset {first}. Pass opset_version={first}.")
    definition = onnx.defs.get_schema(op_type, opset)  # a copy, so the change below stays ours
    if op_type in _INFERRED_AS and not definition.has_type_and_shape_inference_function:
        strict = onnx.defs.get_schema(_INFERRED_AS[op_type], opset)
        definition.set_type_and_shape_inference_function(strict.get_type_and_shape_inference_function())
    parameters = [*definition.inputs, *definition.outputs]
    attributes: dict[str, Any] = definition.attributes
    return Schema(
        definition,
        tuple(parameter.type_str for parameter in definition.inputs),
        tuple(parameter.type_str for parameter in definition.outputs),
        {p.type_str: frozenset(_DTYPE_NAMED[t] for t in p.types if t in _DTYPE_NAMED) for p in parameters},
        {name: ir.AttributeType(kind.type.value) for name, kind in attributes.items()},
    )


def is_valid_at(node: ir.Node, opset: int) -> bool:
    """Whether the opset has the node's operator, with its attributes and with those types that are known."""
    if not onnx.defs.has(node.op_type, opset):
        return False
    schema = schema_of(node.op_type, opset)
    return node.attributes.keys() <= schema.attribute_types.keys() and takes_types(schema, node)


def takes_types(schema: Schema, node: ir.Node, any_dtype: bool = False) -> bool:
    """Whether the schema allows the types of the node's values, or with `any_dtype`, their containers."""
    definition = schema.definition
    for values, parameters in (node.inputs, definition.inputs), (node.outputs, definition.outputs):
        for index, value in enumerate(values):
            if value is not None and value.type is not None and parameters:
                name = _type_name(value.type)
                wanted = name.partition("(")[0] if any_dtype else name
                if not any(t.startswith(wanted) for t in parameters[min(index, len(parameters) - 1)].types):
                    return False
    return True


def _type_name(typed: Any) -> str:
    """A type as schemas write it, such as `seq(tensor(float))`."""
    if isinstance(typed, (ir.SequenceType, ir.OptionalType)):
        return f"{'seq' if isinstance(typed, ir.SequenceType) else 'optional'}({_type_name(typed.elem_type)})"
    return f"tensor({typed.dtype.name.lower()})"
