"""Opset legalization: leaves only nodes that the file's opset has, spelt as that opset spells them."""

from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Operand, inputs_of, origin_of, outputs_of
from fx2onnx.builder.adapters import OLDEST_SPELLING, Call, NoOlderForm, adapt
from fx2onnx.core.errors import Problem, UnsupportedError
from fx2onnx.core.onnx_graph import attributes_of, nodes_of
from fx2onnx.core.onnx_schemas import schema_of, takes_types
from fx2onnx.passes import workarounds  # noqa: F401 - adds to the table of expansions
from fx2onnx.passes.expansions import apply_expansions, unsupported_nodes
from fx2onnx.passes.expansions.table import is_live
from fx2onnx.passes.legalize.dtypes import LEFT_ALONE


def legalize_opset(g: Builder) -> None:
    """Expands what the opset or the target lacks, and respells the rest. Refuses what is left over."""
    apply_expansions(g)
    problems = {
        node: _lacking(g, node, e.since, e.feature)
        for node, e in unsupported_nodes(g)
        if g.opset < e.since or g.target.lacks(e.name)
    }
    for node in nodes_of(g.model.graph) if g.target.operators or g.target.unsupported else ():
        if not node.domain and g.target.lacks(node.op_type) and is_live(node):
            problems.setdefault(node, _lacking(g, node))
    if g.opset < g.spelling:
        for node in nodes_of(g.model.graph):
            if node.domain or not is_live(node) or node in problems:
                continue
            if (call := _call_at(node, g.opset)) is not None:
                _respell(g, node, call)
            else:
                later = range(g.opset + 1, OLDEST_SPELLING)
                first = next((opset for opset in later if _call_at(node, opset)), OLDEST_SPELLING)
                problems[node] = _lacking(g, node, first)
        g.spelling = g.opset
    if problems:
        first_of_each = {problem.what: problem for problem in reversed(problems.values())}
        raise UnsupportedError.of(*reversed(first_of_each.values()))


def _call_at(node: ir.Node, opset: int) -> Call | None:
    """The node's operands and attributes as the opset spells them, if it can."""
    if not onnx.defs.has(node.op_type, opset):
        return None
    try:
        operands, attributes = adapt(node.op_type, opset, node.inputs, attributes_of(node), OLDEST_SPELLING)
    except NoOlderForm:
        return None
    schema = schema_of(node.op_type, opset)
    known = {name: value for name, value in attributes.items() if name in schema.attribute_types}
    # ONNX gives a new attribute the default that keeps the old meaning. Adapters see to the exceptions.
    if any(value != _default(node.op_type, name) for name, value in attributes.items() if name not in known):
        return None
    # Dtype legalization casts around most operators, given that Cast takes the dtype.
    castable = schema_of("Cast", opset).allowed["T1"]
    is_typed = takes_types(schema, node, any_dtype=node.op_type not in LEFT_ALONE)
    return (operands, known) if is_typed and castable.issuperset(_dtypes_of(node)) else None


def _default(op_type: str, name: str) -> Any:
    default = schema_of(op_type, OLDEST_SPELLING).definition.attributes[name].default_value
    return ir.serde.deserialize_attribute(default).value if default.type else None


def _respell(g: Builder, node: ir.Node, call: Call) -> None:
    """Changes the node in place, so that it keeps its origin, its values and any check that it carries."""
    operands: list[Operand | None] = list(call[0])
    node.resize_inputs(len(operands))
    for index, operand in enumerate(operands):
        if operand is not None and operand is not node.inputs[index]:
            node.replace_input_with(index, g.value(operand))
    types = schema_of(node.op_type, g.opset).attribute_types
    for name in node.attributes.keys() - call[1].keys():
        del node.attributes[name]
    for name, value in call[1].items():
        if name not in node.attributes or node.attributes[name].value is not value:
            node.attributes[name] = ir.convenience.convert_attribute(name, value, types[name])


def _dtypes_of(node: ir.Node) -> Iterator[DType]:
    return (value.dtype for value in (*inputs_of(node), *outputs_of(node)) if value is not None)


def _described(node: ir.Node) -> str:
    """The operator, and what about its types an old opset may lack."""
    values = [value for value in (*inputs_of(node), *outputs_of(node)) if value is not None]
    kinds = {"sequence": "a list of tensors", "optional": "an optional tensor"}
    if container := next((value.typed.container for value in values if value.typed.container), None):
        return f"{node.op_type} with {kinds[container]}"
    return f"{node.op_type} in bfloat16" if DType.BFLOAT16 in _dtypes_of(node) else f"This {node.op_type}"


def _lacking(g: Builder, node: ir.Node, since: int = 1, feature: str = "") -> Problem:
    location, target = origin_of(node).location, g.target
    if g.opset < since <= target.opsets[-1]:
        what = f"{_described(node)} needs opset {since}, and cannot be expressed at opset {g.opset}"
        return Problem(what, location, f"Pass opset_version={since}.")
    what = f"{node.op_type} ({feature.replace('_', ' ')})" if feature else node.op_type
    return Problem(
        f"{target.runtime} cannot run {what}, and the graph cannot do without it here",
        location,
        f"Compute this step another way, or use another target than {target.name!r}.",
    )
