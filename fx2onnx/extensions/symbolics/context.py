"""The `g` of a symbolic function, which records its nodes as a small ONNX model."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from fx2onnx.core.dtypes import DType, onnx_dtype
from fx2onnx.core.errors import Refusal, brief
from fx2onnx.extensions.symbolics.values import CONSTANT, LIST, NONE, JitNode, JitTensorType, JitValue

_MOST_ELEMENTS_READ = 16
_OLDEST_OPSET = 9  # of those that symbolic functions were written for
_IR_VERSION = 10
_ONNX_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_Attribute = onnx.AttributeProto


def _tensor_proto(tensor: Any) -> onnx.TensorProto:
    return ir.serde.serialize_tensor(TorchTensor(torch.as_tensor(tensor).detach().cpu()))


# For each suffix of an attribute's name: how an item is converted, and the type of one and of a list.
_SUFFIXES: dict[str, tuple[Callable[[Any], Any], Any, Any]] = {
    "i": (operator.index, _Attribute.INT, _Attribute.INTS),
    "f": (float, _Attribute.FLOAT, _Attribute.FLOATS),
    "s": (
        lambda text: text if isinstance(text, bytes) else str.encode(text),
        _Attribute.STRING,
        _Attribute.STRINGS,
    ),
    "t": (_tensor_proto, _Attribute.TENSOR, _Attribute.TENSORS),
    "z": (_tensor_proto, _Attribute.TENSOR, _Attribute.TENSORS),
}


class GraphContext:
    """Checks each node against the standard as it is added, and infers its types."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.arguments: dict[str, Any] = {}  # what each input of the model stands for
        self._values: dict[str, JitValue] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._data: dict[str, onnx.TensorProto] = {}  # of the small constants
        self._serial = itertools.count()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"fx2onnx gives a symbolic g.op and g.opset, but not g.{name}")

    def op(self, opname: str, *args: Any, outputs: int = 1, **kwargs: Any) -> Any:
        """Adds a node. The name is "Op" or "domain::Op", and each attribute's name ends in its type."""
        if opname == NONE and not kwargs:  # how torch's helpers leave out an optional input
            return self.none()
        if opname == LIST:
            return self.list_of(args)
        domain, _, op_type = opname.rpartition("::")
        domain = "" if domain in ("onnx", "ai.onnx") else domain
        if domain in ("aten", "prim") or not (domain or onnx.defs.has(op_type)):
            raise Refusal(f'ONNX has no operator {opname}. Name a plugin as "its.domain::{op_type}".')
        given = {key: value for key, value in sorted(kwargs.items()) if value is not None}
        sources = [self._operand(arg) for arg in args]
        while sources and sources[-1].node().mustBeNone():
            sources.pop()
        if not domain and onnx.defs.has(op_type, self.opset):
            sources = self._promoted(onnx.defs.get_schema(op_type, self.opset), sources)

        node = JitNode(f"{domain or 'onnx'}::{op_type}", sources, dict(map(_readable, given.items())))
        results = [self._new_value(node) for _ in range(outputs)]
        proto = onnx.helper.make_node(op_type, _names(sources), _names(results), domain=domain)
        proto.attribute.extend(_attribute(key, value) for key, value in given.items())
        if node.kind() == CONSTANT and "value_s" in given:  # TorchScript's spelling of a string
            proto.attribute[0].name = "value_string"
        if not domain:
            self._infer_node(proto, sources)
        self._nodes.append(proto)
        return results[0] if outputs == 1 else tuple(results)

    # The values that a symbolic function is given

    def argument(self, origin: Any, typed: JitTensorType, read: Callable[[], Any] | None = None) -> JitValue:
        """The value for a tensor. `read` gives the content of a constant, and is called only if needed."""
        dims: Any = typed.dims
        is_small = len(dims) <= 1 and all(isinstance(n, int) and n <= _MOST_ELEMENTS_READ for n in dims)
        if read and is_small and typed.element == torch.int64:  # as axes or sizes, which inference reads
            return self.constant(read())
        node = JitNode(CONSTANT, (), {"value": ("t", read)}) if read else JitNode("prim::Param")
        value = self._new_value(node, typed.to_proto())
        self.arguments[value.name] = origin
        return value

    def constant(self, content: Any) -> JitValue:
        """The value for a tensor, or for numbers. A Python float is a double, as in TorchScript."""
        if isinstance(content, str):
            return self.op("Constant", value_s=content)
        tensor = torch.as_tensor(content, dtype=torch.double if isinstance(content, float) else None)
        is_empty_list = isinstance(content, (list, tuple)) and not content
        return self.op("Constant", value_t=tensor.long() if is_empty_list else tensor)

    def none(self) -> JitValue:
        """The value for None."""
        return JitValue("", JitNode(NONE), onnx.TypeProto(), self._infer_all)

    def list_of(self, items: Iterable[JitValue]) -> JitValue:
        """The value for a list of values."""
        return JitValue("", JitNode(LIST, list(items)), onnx.TypeProto(), self._infer_all)

    def finish(self, results: Sequence[Any]) -> onnx.ModelProto:
        """The model that computes these results, with no node or input that they do not need."""
        outputs: list[JitValue] = []
        for result in map(self._operand, results):
            is_taken = result.name in self.arguments or result in outputs
            outputs.append(self.op("Identity", result).setType(result.known) if is_taken else result)
        self._infer_all()
        needed, nodes = set(_names(outputs)), []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input, node.output)
                nodes.append(node)
        return self._model(nodes[::-1], needed, _names(outputs))

    def _new_value(self, node: JitNode, proto: onnx.TypeProto | None = None) -> JitValue:
        name = f"v{next(self._serial)}"
        self._values[name] = JitValue(name, node, proto or onnx.TypeProto(), self._infer_all)
        return self._values[name]

    def _operand(self, arg: Any) -> JitValue:
        """An input of a node. A list of numbers becomes a vector, and one of tensors a sequence."""
        if type(arg) is not JitValue:
            return self.none() if arg is None else self.constant(arg)
        if arg.name and self._values.get(arg.name) is not arg:
            raise Refusal("It uses a value that was kept from another call.")
        if arg.node().kind() != LIST:
            return arg
        items = arg.node().sources
        if any(item.known.dims != () for item in items):
            return self.op("SequenceConstruct", *items)
        return self.op("Concat", *(self.op("Reshape", item, [1]) for item in items), axis_i=0)

    def _promoted(self, schema: onnx.defs.OpSchema, sources: list[JitValue]) -> list[JitValue]:
        """Casts inputs that must share a dtype to the one that torch promotes to. Symbolics rely on that."""
        peers = defaultdict(list)
        for index, source in enumerate(sources if schema.inputs else ()):
            parameter = schema.inputs[min(index, len(schema.inputs) - 1)]
            if source.known.element is not None and parameter.is_homogeneous:
                peers[parameter.type_str].append(index)
        promoted = list(sources)
        for indices in peers.values():
            if len({sources[index].known.element for index in indices}) > 1:
                dtype = _common_dtype([sources[index] for index in indices])
                for index in (i for i in indices if sources[i].known.element != dtype):
                    promoted[index] = self.op("Cast", sources[index], to_i=onnx_dtype(dtype))
        return promoted

    def _infer_node(self, node: onnx.NodeProto, sources: Sequence[JitValue]) -> None:
        if fault := _fault_of(node, self.opset):
            opsets = range(_OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1)
            fitting = [opset for opset in opsets if not _fault_of(node, opset)]
            hint = f" It is valid from opset {fitting[0]} to {fitting[-1]}." if fitting else f" {fault}"
            raise Refusal(f"Its {node.op_type} node is invalid at opset {self.opset}.{hint}")
        types = {source.name: source.proto for source in sources if source.name}
        if not all(map(_has_dtype, types.values())):
            return
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self.opset),
                node,
                types,
                {name: self._data[name] for name in types if name in self._data},
                opset_imports=[onnx.helper.make_opsetid("", self.opset)],
            )
        except _ONNX_ERRORS as error:
            raise Refusal(f"Its {node.op_type} node does not fit its inputs. {brief(error)}") from None
        for name, proto in inferred.items():
            self._values[name].proto = proto
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            self._data[node.output[0]] = node.attribute[0].t

    def _infer_all(self) -> None:
        """Follows sizes through Shape and its kin, which inference of one node cannot."""
        model = self._model(self._nodes, self._values.keys(), [])
        named = {n for name in self.arguments for n in self._values[name].known.dims or ()}
        for info in onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info:
            value, found = self._values[info.name], JitTensorType.of(info.type)
            if found.element is not None:
                dims = found.dims and tuple(
                    n if isinstance(n, int) or n in named else None for n in found.dims
                )
                value.proto = value.known.completed_by(JitTensorType(found.element, dims)).to_proto()

    def _model(
        self, nodes: Sequence[onnx.NodeProto], kept: Iterable[str], outputs: Sequence[str]
    ) -> onnx.ModelProto:
        infos = {name: onnx.ValueInfoProto(name=name) for name in kept if name}
        for name, info in infos.items():
            if _has_dtype(self._values[name].proto) or name in outputs:
                info.type.CopyFrom(self._values[name].proto)
        inner = (infos[name] for node in nodes for name in node.output if name not in outputs)
        graph = onnx.helper.make_graph(
            nodes,
            "symbolic",
            [infos[name] for name in self.arguments if name in infos],
            [infos[name] for name in outputs],
            value_info=[info for info in inner if info.HasField("type")],
        )
        versions = dict.fromkeys((node.domain for node in nodes), 1) | {"": self.opset}
        opsets = list(itertools.starmap(onnx.helper.make_opsetid, versions.items()))
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def _names(values: Iterable[JitValue]) -> list[str]:
    return [value.name for value in values]


def _has_dtype(proto: onnx.TypeProto) -> bool:
    return (
        proto.WhichOneof("value") not in (None, "tensor_type")
        or proto.tensor_type.elem_type != DType.UNDEFINED
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (str, bytes, torch.Tensor))


def _readable(item: tuple[str, Any]) -> tuple[str, tuple[str, Callable[[], Any]]]:
    name, _, suffix = item[0].rpartition("_")
    return name, (suffix.replace("z", "t") + ("s" if _is_list(item[1]) else ""), lambda: item[1])


def _attribute(key: str, value: Any) -> onnx.AttributeProto:
    name, _, suffix = key.rpartition("_")
    if not name or suffix not in _SUFFIXES:
        raise Refusal(f"The attribute {key} must end in its type: _i, _f, _s or _t.")
    convert, of_one, of_several = _SUFFIXES[suffix]
    items = list(value) if _is_list(value) else [value]
    if any(type(item) is JitValue for item in items):
        raise Refusal(f"The attribute {key} is given a value of the graph. Give it a static Python value.")
    try:
        converted = list(map(convert, items))
    except (TypeError, ValueError):
        raise Refusal(f"The attribute {key} cannot be {brief(repr(value))}.") from None
    if _is_list(value):
        return onnx.helper.make_attribute(name, converted, attr_type=of_several)
    return onnx.helper.make_attribute(name, converted[0], attr_type=of_one)


def _fault_of(node: onnx.NodeProto, opset: int) -> str:
    """Why the standard rejects the node at this opset, or nothing."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = _IR_VERSION, {"": opset}
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError as error:
        return brief(error)
    return ""


def _common_dtype(values: Sequence[JitValue]) -> torch.dtype:
    """As in torch, a scalar decides the dtype only if it is of a higher category than the other tensors."""
    samples = [
        torch.empty([] if value.known.dims == () else [0], dtype=value.known.element) for value in values
    ]
    tensors = [sample for sample in samples if sample.ndim]
    variables = [s for s, value in zip(samples, values) if value.node().kind() != CONSTANT]
    leading = tensors or variables or samples
    dtype = functools.reduce(torch.promote_types, (sample.dtype for sample in leading))
    for sample in samples:
        number: Any = sample.new_zeros(()).item()
        dtype = torch.result_type(torch.empty(0, dtype=dtype), number)
    return dtype
