"""Which operators can be exported, and by what means."""

import onnx
from torch._ops import OpOverload

from fx2onnx.capture.tracer.dispatch import is_handled_while_tracing
from fx2onnx.capture.tracer.functionalize import functional_variant
from fx2onnx.capture.tracer.torch_decompositions import torch_decomposition_of
from fx2onnx.core.op_schemas import arguments_of, registered_overloads, writes
from fx2onnx.decompositions import DECOMPOSITIONS
from fx2onnx.lowering import LOWERINGS
from fx2onnx.passes.expansions import EXPANSIONS
from fx2onnx.passes.legalize.lists import PACKED_OPERATORS
from fx2onnx.targets.target import ALWAYS_AVOIDED, Target


def means_of(op: OpOverload) -> list[str]:
    """How the operator is exported, in the order tried. Empty if it cannot be."""
    if is_handled_while_tracing(op):
        return ["tracer"]
    own = [name for name, table in (("composite", DECOMPOSITIONS), ("lowering", LOWERINGS)) if op in table]
    if own:
        return own
    if writes(op) and (variant := functional_variant(op)) is not None:
        return means_of(variant)
    return ["decomposition"] if torch_decomposition_of(op) else []


def coverage() -> dict[str, list[str]]:
    """The means for each aten overload but those with `out=`, and for the other operators that have one."""
    ours = {op for op in (*LOWERINGS, *DECOMPOSITIONS) if isinstance(op, OpOverload)}
    aten = {op for op in registered_overloads("aten") if not any(a.is_out for a in arguments_of(op))}
    return dict(sorted((str(op).removesuffix(".default"), means_of(op)) for op in ours | aten))


def coverage_in(target: Target) -> dict[str, list[str]]:
    """The means for each ONNX operator of the target's opset, and for each feature that the target avoids."""
    schemas = (schema for schema in onnx.defs.get_all_schemas() if not (schema.domain or schema.deprecated))
    names = {schema.name for schema in schemas if onnx.defs.has(schema.name, target.default_opset)}
    declared = target.unsupported | target.avoided | ALWAYS_AVOIDED
    features = {name for name in declared if name.partition(".")[0] in names}
    rewritten = {expansion.name for expansion in EXPANSIONS if not expansion.is_limit} | PACKED_OPERATORS

    def means(name: str) -> list[str]:
        if target.avoids(name) and name in rewritten:
            return ["rewritten"]
        return [] if target.lacks(name) else ["native"]

    return {f"onnx.{name}": means(name) for name in sorted(names | features)}
