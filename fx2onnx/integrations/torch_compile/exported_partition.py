"""The part of a graph that ONNX Runtime computes, exported and ready to run on torch's own memory."""

import functools
import itertools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import Dim

from fx2onnx.api.export import export
from fx2onnx.api.program import Program
from fx2onnx.core.dtypes import onnx_dtype
from fx2onnx.core.errors import ExportError, InputError, UnsupportedError, WarningKind, brief
from fx2onnx.core.tensors import as_real
from fx2onnx.integrations.torch_compile.aot import size_hint, size_name
from fx2onnx.integrations.torch_compile.partition import Partition
from fx2onnx.integrations.torch_compile.settings import Settings
from fx2onnx.runtime.session import Session, from_ort, import_onnxruntime, session_settings
from fx2onnx.serialization.destination import as_save_error

aten = torch.ops.aten

_DTYPE_OF_NUMBER = {bool: torch.bool, int: torch.int64, float: torch.float64}


class RestrictedExport(ExportError):
    """The export holds only for some of the sizes that Dynamo's graph holds for."""


class ExportedPartition:
    """A partition as an ONNX Runtime session, called with the values of the partition's inputs.

    ONNX tensors are contiguous, so a tensor is passed with its axes permuted into their order in memory.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        part: Partition,
        values: Sequence[Any],
        frozen: Mapping[fx.Node, torch.Tensor],
        is_dynamic: bool,
        settings: Settings,
    ) -> None:
        subgraph = _PartitionModule(module, part, dict(zip(part.inputs, values)), frozen, is_dynamic)
        program = _exported(subgraph, settings)
        if settings.folder is not None:
            _save_numbered(program, Path(settings.folder))
        self._session = Session(
            program.model, functools.partial(_start, providers=settings.providers)
        ).session
        self._inputs = [
            (node.name, part.inputs.index(node), order) for node, order in subgraph.inputs.items()
        ]
        self._outputs = [
            (value.name or "", node.meta["val"], order and _inverse(order))
            for value, node, order in zip(program.model.graph.outputs, part.computed, subgraph.output_orders)
        ]

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        binding = self._session.io_binding()
        tensors = [_as_fed(values[index], order) for _, index, order in self._inputs]  # alive until the end
        for (name, _, _), tensor in zip(self._inputs, tensors):
            # ONNX Runtime refuses the null pointer of an empty tensor, though it never reads there.
            pointer = tensor.data_ptr() or id(tensor)
            binding.bind_input(name, "cpu", 0, _element_type(tensor.dtype), tensor.shape, pointer)
        for name, _, _ in self._outputs:
            binding.bind_output(name)
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise RuntimeFailure(f"ONNX Runtime rejects the call: {brief(error)}") from None
        return [
            _as_traced(from_ort(result), traced, order)
            for result, (_, traced, order) in zip(binding.get_outputs(), self._outputs)
        ]


class RuntimeFailure(InputError, RuntimeError):
    """ONNX Runtime rejected a call. A RuntimeError too, as eager raises for a bad index."""


class _PartitionModule:
    """The computed part as a module to export, with an example call and its dynamic sizes."""

    def __init__(
        self,
        module: fx.GraphModule,
        part: Partition,
        values: Mapping[fx.Node, Any],
        frozen: Mapping[fx.Node, torch.Tensor],
        is_dynamic: bool,
    ) -> None:
        self._graph, self._is_dynamic = fx.Graph(), is_dynamic
        self._copies: dict[fx.Node, Any] = {}
        self._axes: dict[str, tuple[fx.Node, int]] = {}
        self.inputs: dict[fx.Node, list[int] | None] = {}
        self.example: list[Any] = []
        self.dynamic_shapes: list[Any] = []
        attributes = {n.target: getattr(module, n.target) for n in part.nodes if n.op == "get_attr"}  # type: ignore[arg-type]

        tensors = {node: value for node, value in values.items() if isinstance(value, torch.Tensor)}
        _require_known_layout(part, tensors)
        for node, tensor in tensors.items():
            if node in frozen:
                attributes[node.name] = tensor.detach().cpu()
                self._copies[node] = self._graph.create_node("get_attr", node.name)
            else:
                self._add_tensor(node, tensor)
        for node, value in values.items():
            if node not in tensors:
                self._add_number(node, value)
        for node in part.nodes:
            self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)

        self.output_orders = [_memory_order(node.meta["val"]) for node in part.computed]
        self._graph.output(
            [self._permuted(self._copies[n], o) for n, o in zip(part.computed, self.output_orders)]
        )
        self.module = fx.GraphModule(attributes, self._graph, "CompiledGraph").eval()  # type: ignore[arg-type]

    def _add_tensor(self, node: fx.Node, tensor: torch.Tensor) -> None:
        order = _memory_order(tensor)
        placeholder = self._add_input(node, (tensor.permute(order) if order else tensor).detach(), order)
        sizes = [node.meta["val"].shape[axis] for axis in order or range(tensor.ndim)]
        names = {
            axis: name for axis, size in enumerate(sizes) if self._is_dynamic and (name := size_name(size))
        }
        self._axes |= {name: (placeholder, axis) for axis, name in names.items() if name not in self._axes}
        self.dynamic_shapes.append(names)
        self._copies[node] = self._permuted(placeholder, order and _inverse(order))

    def _add_number(self, node: fx.Node, value: Any) -> None:
        traced = node.meta.get("val")
        if not self._is_dynamic or not isinstance(traced, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            self._copies[node] = value
        elif isinstance(traced, torch.SymInt) and (axis := self._axes.get(size_name(traced) or "")):
            self._copies[node] = self._graph.call_function(aten.sym_size.int, axis)
        else:
            self._copies[node] = self._add_input(node, value, None)
            self.dynamic_shapes.append(Dim.DYNAMIC)

    def _add_input(self, node: fx.Node, example: Any, order: list[int] | None) -> fx.Node:
        self.inputs[node] = order
        self.example.append(example)
        return self._graph.placeholder(node.name)

    def _permuted(self, node: fx.Node, order: list[int] | None) -> fx.Node:
        return self._graph.call_function(aten.permute.default, (node, order)) if order else node


def _exported(subgraph: _PartitionModule, settings: Settings) -> Program:
    with warnings.catch_warnings(record=True) as caught, torch.inference_mode(False):
        warnings.simplefilter("always")
        program = export(
            subgraph.module,
            tuple(subgraph.example),
            input_names=[node.name for node in subgraph.inputs],
            dynamic_shapes=subgraph.dynamic_shapes,
            target=settings.target,
            verify=False,  # the module is Dynamo's graph, which holds none of the model's Python
            opset_version=settings.opset_version,
            custom_translation_table=settings.custom_translation_table,
        )
    restrictions = [p for p in program.conversion.warnings if p.kind in (WarningKind.RESTRICTED, None)]
    if restrictions and any(subgraph.dynamic_shapes):
        raise RestrictedExport(str(restrictions[0]))
    for warning in caught:
        warnings.warn(warning.message, stacklevel=1)
    return program


def _save_numbered(program: Program, folder: Path) -> None:
    with as_save_error(folder):
        folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"graph_{number}.onnx" for number in itertools.count())
    program.save(next(path for path in paths if not path.exists()))


def _start(model: str | bytes, providers: Sequence[Any]) -> Any:
    settings = session_settings()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Between runs the cores belong to PyTorch, and to the other graphs' sessions.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return import_onnxruntime().InferenceSession(model, settings, providers=list(providers))


def _require_known_layout(part: Partition, tensors: Mapping[fx.Node, torch.Tensor]) -> None:
    """Refuses `as_strided` on a slice: it reads the base's storage, which ONNX does not see."""
    if any("as_strided" in str(node.target) for node in part.nodes) and any(
        t.storage_offset() or not t.permute(_memory_order(t) or list(range(t.ndim))).is_contiguous()
        for t in tensors.values()
    ):
        raise UnsupportedError(
            "The graph uses as_strided, and takes a slice of a larger tensor. Pass a `.clone()` of the slice."
        )


def _memory_order(value: Any) -> list[int] | None:
    """The axes from the slowest to the fastest, or None if they are in that order."""
    if not isinstance(value, torch.Tensor):
        return None
    strides = [size_hint(stride) for stride in value.stride()]
    moving = [axis for axis, size in enumerate(value.shape) if size_hint(size) != 1 and strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
    order = [next(by_stride) if axis in moving else axis for axis in range(value.ndim)]
    return None if order == sorted(order) else order


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@functools.cache
def _element_type(dtype: torch.dtype) -> int:
    return int(onnx_dtype(dtype))


def _as_fed(value: Any, order: list[int] | None) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.tensor(value, dtype=_DTYPE_OF_NUMBER[type(value)], device="cpu")
    tensor = (value.permute(order) if order else value).cpu().resolve_conj().resolve_neg().contiguous()
    return as_real(tensor)


def _as_traced(result: torch.Tensor, traced: Any, order: list[int] | None) -> Any:
    if not isinstance(traced, torch.Tensor):
        return result.item()
    if traced.dtype.is_complex:
        result = torch.view_as_complex(result)
    # A view would be taken by autograd for an alias of something else.
    result = result.permute(order).detach() if order else result.detach()
    return result.to(traced.fake_device if hasattr(traced, "fake_device") else traced.device)
