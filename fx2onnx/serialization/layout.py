"""Plans every byte of a model's files without reading a weight.

Protobuf accepts a message's fields in any order, so the weights can follow the rest of the graph,
each behind a header whose length is known from its shape.
"""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx
import onnx_ir as ir

# Shapes, axes and the like stay in the model, where shape inference can read them.
_LARGEST_INLINE = 256
# Runtimes map weights into memory: by the page, and on Windows by 64 kB.
_PAGE, _WINDOWS_GRANULE = 4096, 65536
_LENGTH_DELIMITED = 2


@dataclass(frozen=True)
class TensorData:
    """The place of a tensor's raw bytes."""

    name: str
    tensor: ir.TensorProtocol

    def __len__(self) -> int:
        return self.tensor.nbytes


Part = bytes | TensorData


def size_of(parts: Iterable[Part]) -> int:
    """The number of bytes in these parts."""
    return sum(map(len, parts))


class Layout:
    """A model's files, as lists of parts."""

    def __init__(self, model: ir.Model) -> None:
        proto = _without_weights(model)
        self._graph = proto.graph.SerializeToString(deterministic=True)
        proto.ClearField("graph")
        self._preamble = proto.SerializeToString(deterministic=True)
        self._weights = [
            TensorData(name, value.const_value)
            for name, value in model.graph.initializers.items()
            if value.const_value is not None
        ]

    def single_file(self) -> list[Part]:
        """The model as one file, with its weights inside."""
        return self._model_file(map(_inline, self._weights))

    def with_data_files(
        self, location_of: Callable[[int], str], most_bytes: float = math.inf
    ) -> tuple[list[Part], list[list[Part]]]:
        """The model file and its numbered data files. Only one with a single weight exceeds `most_bytes`."""
        initializers: list[list[Part]] = []
        data_files: list[list[Part]] = []
        end = 0
        for weight in self._weights:
            if weight.tensor.dtype == ir.DataType.STRING or len(weight) <= _LARGEST_INLINE:
                initializers.append(_inline(weight))
                continue
            padding = -end % (_WINDOWS_GRANULE if len(weight) >= 16 * _WINDOWS_GRANULE else _PAGE)
            if not data_files or end + padding + len(weight) > most_bytes:
                data_files.append([])
                end = padding = 0
            initializers.append(_external(weight, location_of(len(data_files) - 1), end + padding))
            data_files[-1] += [bytes(padding), weight]
            end += padding + len(weight)
        return self._model_file(initializers), data_files

    def _model_file(self, initializers: Iterable[list[Part]]) -> list[Part]:
        graph: list[Part] = [self._graph]
        for initializer in initializers:
            graph += _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, initializer)
        return [self._preamble, *_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph)]


def reference_to(data_file_name: str) -> bytes:
    """Bytes that are in every model file whose weights are in this data file."""
    return onnx.StringStringEntryProto(key="location", value=data_file_name).SerializeToString()


def _without_weights(model: ir.Model) -> onnx.ModelProto:
    graph = model.graph
    view = ir.GraphView(
        graph.inputs,
        graph.outputs,
        nodes=graph,
        name=graph.name,
        doc_string=graph.doc_string,
        opset_imports=graph.opset_imports,
        metadata_props=graph.metadata_props,
    )
    shell = copy.copy(model)
    shell.graph = view  # type: ignore[assignment]
    proto = ir.serde.serialize_model(shell)
    for value in graph.initializers.values():
        # An initializer states its own type, so only annotations need an entry.
        if (value.metadata_props or value.doc_string) and not value.is_graph_input():
            ir.serde.serialize_value_into(proto.graph.value_info.add(), value)
    return proto


def _header(weight: TensorData) -> onnx.TensorProto:
    tensor = weight.tensor
    header = onnx.TensorProto(name=weight.name, data_type=tensor.dtype.value, dims=tensor.shape.numpy())
    if tensor.doc_string:
        header.doc_string = tensor.doc_string
    for key, value in sorted(tensor.metadata_props.items()):
        header.metadata_props.add(key=key, value=value)
    return header


def _inline(weight: TensorData) -> list[Part]:
    header = _header(weight)
    if weight.tensor.dtype == ir.DataType.STRING:
        header.string_data.extend(ir.serde.serialize_tensor(weight.tensor).string_data)
        return [header.SerializeToString()]
    return [header.SerializeToString(), *_field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [weight])]


def _external(weight: TensorData, data_file_name: str, offset: int) -> list[Part]:
    header = _header(weight)
    header.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": data_file_name, "offset": offset, "length": len(weight)}.items():
        header.external_data.add(key=key, value=str(value))
    return [header.SerializeToString()]


def _field(number: int, content: list[Part]) -> list[Part]:
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(size_of(content)), *content]


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
