"""ONNX nodes that the model itself writes, through `torch.onnx.ops` or a symbolic function."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
import torch.onnx.ops  # defines the operators

from fx2onnx.builder import Builder, Value
from fx2onnx.builder.fragments import Fragment, emit_fragment
from fx2onnx.core.errors import Refusal
from fx2onnx.core.primitives import Primitive
from fx2onnx.lowering.registry import lowers


@lowers(Primitive.FRAGMENT)
def fragment(g: Builder, recorded: Fragment, inputs: Sequence[Value]) -> list[Value]:
    return list(emit_fragment(g, recorded.graph_for(inputs), inputs, g.results))


@lowers(torch.ops.onnx_symbolic._symbolic)
def symbolic(g: Builder, inputs: Sequence[Value | None], op_type: str, dtype: int, **options: Any) -> Value:
    return symbolic_multi_out(g, inputs, op_type, [dtype], **options)[0]


@lowers(torch.ops.onnx_symbolic._symbolic_multi_out)
def symbolic_multi_out(
    g: Builder, inputs: Sequence[Value | None], op_type: str, dtypes: Sequence[int], **options: Any
) -> list[Value]:
    domain, version = options["domain"], options["version"]
    domain = "" if domain == "ai.onnx" else domain
    if not domain and version and onnx.defs.has(op_type, version):
        needed = onnx.defs.get_schema(op_type, version).since_version
        if needed > g.opset:
            raise Refusal(f"It asks for {op_type} of opset {needed}. Pass opset_version={needed}.")
    given = [value for value in inputs if value is not None]
    proxies = [value and ir.Value() for value in inputs]
    node = ir.node(op_type, proxies, _attributes(options), domain=domain, num_outputs=len(g.results))
    node.metadata_props.update(zip(options["metadata_props_keys"], options["metadata_props_values"]))
    opsets = {domain: version or g.model.opset_imports.get(domain, 1)}
    graph = ir.Graph(list(filter(None, proxies)), node.outputs, nodes=[node], opset_imports=opsets)
    return list(emit_fragment(g, graph, given, g.results))


def _attributes(options: dict[str, Any]) -> dict[str, Any]:
    """Torch packs them into one list for each type. A kind is "i", "f" or "s", with an "s" for a list."""
    pools = {"i": options["attr_ints"], "f": options["attr_floats"], "s": options["attr_strs"]}
    return {
        name: pools[kind[0]][start:end] if kind[1:] else pools[kind][start]
        for name, kind, (start, end) in zip(options["attr_keys"], options["attr_types"], options["attr_pos"])
    }


@lowers(torch.ops.onnx.RotaryEmbedding.opset23)
def rotary_embedding(
    g: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None,
    *,
    interleaved: bool,
    num_heads: int,
    rotary_embedding_dim: int,
) -> Any:
    if not g.supports("RotaryEmbedding") or not x.dtype == cos.dtype == sin.dtype:
        return NotImplemented
    return g.RotaryEmbedding(
        x,
        cos,
        sin,
        positions and g.cast(positions, ir.DataType.INT64),
        interleaved=interleaved,
        num_heads=num_heads or None,
        rotary_embedding_dim=rotary_embedding_dim or None,
        outputs=g.result,
    )
