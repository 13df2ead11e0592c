"""Appends nodes and constants to a graph: `g.Conv(x, weight, strides=[2, 2])`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fx2onnx.builder.adapters import EMITTED_AT_ANY_OPSET, OLDEST_SPELLING, adapt
from fx2onnx.builder.metadata import WEIGHT_NAME, MetaKey
from fx2onnx.builder.shape_inference import Dims, infer
from fx2onnx.builder.sizes import Sizes
from fx2onnx.builder.values import Operand, Type, Value, active_emitter
from fx2onnx.core.dtypes import DType
from fx2onnx.core.errors import Location, Refusal
from fx2onnx.core.onnx_schemas import Schema, schema_of
from fx2onnx.core.symbolic import Size, Symbolic, is_static, size_symbol
from fx2onnx.core.version import __version__

MODULE_KEY, SOURCE_KEY = "fx2onnx.module", "fx2onnx.source"
DTYPE_OF_KIND = {bool: DType.BOOL, int: DType.INT64, float: DType.DOUBLE}
_MOST_SIZES_IN_A_VECTOR = 16


@dataclass(frozen=True)
class Origin:
    """The provenance of a node: the line and the traced node that it was emitted for."""

    location: Location = field(default_factory=Location)
    step: str = ""  # the name of the traced node
    passes: tuple[str, ...] = ()  # the rewrites that led to the node, in order


ORIGIN = MetaKey[Origin]("origin")
_SERIAL = MetaKey[Iterator[int]]("serial")  # shared by all builders of a model


def origin_of(node: ir.Node) -> Origin:
    """The node's origin, which is empty if no builder made the node."""
    return ORIGIN.get(node) or Origin()


def empty_model(opset: int) -> ir.Model:
    """A model with an empty graph at this opset, in the oldest version of the format that has the opset."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="main")
    oldest_format = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    # Metadata on nodes came with version 10. Older readers skip it, as protobuf does any unknown field.
    return ir.Model(graph, ir_version=oldest_format, producer_name="fx2onnx", producer_version=__version__)


class Emitter:
    """Emits standard operators as methods. Numbers, lists and sizes become operands of the right dtype."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = model.opset_imports[""]  # that of the file
        # The opset whose forms the nodes have. Opset legalization brings it down to the file's.
        self.spelling = max(self.opset, OLDEST_SPELLING)
        self.graph = model.graph
        self.insert_before: ir.Node | None = None
        self.origin = Origin()
        self.emitted: list[ir.Node] = []  # for callers to read and clear
        self.sizes = Sizes(self)
        self._serial = _SERIAL.setdefault(model, itertools.count())
        self._constants: dict[tuple[Any, ...], Value] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """A context in which Python's operators on values emit their nodes through this emitter."""
        token = active_emitter.set(self)
        try:
            yield
        finally:
            active_emitter.reset(token)

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(f"the builder has no method {op_type!r}")
        return functools.partial(self.op, op_type)

    def op(
        self,
        op_type: str,
        *operands: Operand | None,
        outputs: int | Type | Sequence[Type] | None = None,
        **attributes: Any,
    ) -> Any:
        """Emits a standard operator. Attributes that are None are left out.

        `outputs` is their number or their types. Given a number or a list, the result is a tuple.
        """
        schema = schema_of(op_type, max(self.spelling, EMITTED_AT_ANY_OPSET.get(op_type, 0)))
        adapted, attributes = adapt(op_type, max(self.spelling, OLDEST_SPELLING), operands, attributes)
        inputs = self._inputs(schema, adapted)
        given = {name: _plain(value) for name, value in attributes.items() if value is not None}
        for name in given.keys() - schema.attribute_types.keys():
            raise TypeError(f"{op_type} has no attribute {name!r} at opset {self.spelling}")
        if outputs is None or isinstance(outputs, int):
            inferred = infer(schema, inputs, given, outputs or 1)
            types = [Type(dtype, self.known_dims(dims)) for dtype, dims in inferred]
        else:
            types = [outputs] if isinstance(outputs, Type) else list(outputs)
        attrs = [ir.convenience.convert_attribute(n, v, schema.attribute_types[n]) for n, v in given.items()]
        results = self._append("", op_type, inputs, attrs, types)
        return results[0] if outputs is None or isinstance(outputs, Type) else results

    def custom_op(
        self,
        domain: str,
        op_type: str,
        *inputs: Value | None,
        outputs: Type | Sequence[Type],
        version: int = 1,
        **attributes: Any,
    ) -> Any:
        """Emits an operator from outside the standard. Nothing is inferred, so `outputs` gives the types."""
        if self.model.opset_imports.setdefault(domain, version) != version:
            raise Refusal(f"The domain {domain!r} is used at two versions. Use one throughout.")
        attrs = ir.convenience.convert_attributes({name: _plain(value) for name, value in attributes.items()})
        if isinstance(outputs, Type):
            return self._append(domain, op_type, inputs, attrs, [outputs])[0]
        return self._append(domain, op_type, inputs, attrs, outputs)

    def input(self, name: str, typed: Type) -> Value:
        """Adds an input to the main graph. Sizes are read from the first input that has them."""
        value = Value(typed, name)
        self.model.graph.inputs.append(value)
        for axis, dim in enumerate(() if typed.container else typed.dims):
            if isinstance(dim, Symbolic):
                self.sizes.input_axes.setdefault(dim.expr, [(value, axis)])
        return value

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        """A literal. Equal bytes share one value; 0.0 and -0.0 do not."""
        array = np.asarray(data)
        if dtype is not None:
            with np.errstate(all="ignore"):
                array = array.astype(dtype.numpy())
        key = (array.dtype, array.shape, array.tobytes())
        value = self._constants.get(key)
        if value is None or not value.is_initializer():
            tensor = ir.Tensor(array)
            value = self._constants[key] = self._initializer(tensor)
            if tensor.dtype == DType.INT64 and array.ndim < 2 and array.size <= _MOST_SIZES_IN_A_VECTOR:
                value.content = tuple(array.ravel().tolist())
        return value

    def weight(self, tensor: ir.TensorProtocol, name: str) -> Value:
        """A weight, stored under `name`, or a close one if another weight has it when the graph is done."""
        value = self._initializer(tensor)
        value.is_weight = True
        WEIGHT_NAME.set(value, name)
        return value

    def value(self, operand: Operand, dtype: DType | None = None) -> Value:
        """The operand as a value, of `dtype` if that is given. A list becomes a vector."""
        if isinstance(operand, Symbolic):
            operand = self.sizes.scalar(operand)
        elif isinstance(operand, (list, tuple)) and any(isinstance(x, (Symbolic, Value)) for x in operand):
            operand = self.sizes.vector(operand)
        elif not isinstance(operand, Value):
            return self.constant(operand, dtype or _natural_dtype(operand))
        return operand if dtype is None else self.cast(operand, dtype)

    def cast(self, x: Value, dtype: DType) -> Value:
        """`x` in this dtype. No node is emitted if it has the dtype already, or is a scalar literal."""
        if x.dtype == dtype:
            return x
        if x.literal is not None and x.rank == 0:
            return self.constant(x.literal, dtype)
        return self.op("Cast", x, to=dtype, outputs=replace(x.typed, dtype=dtype))

    def new_size(self) -> Symbolic:
        """A new symbol for a size known only at run time. It is read from the first value that has it."""
        # The prefix is ONNX's for an unknown size, which tract then does not try to prove.
        return Symbolic(size_symbol(f"unk__size{next(self._serial)}"))

    def known_dims(self, dims: Dims) -> tuple[Size, ...]:
        """The sizes, with a new symbol for each that is None."""
        return tuple(self.new_size() if dim is None else dim for dim in dims)

    def new_value(self, typed: Type) -> Value:
        """A value for a node's output or a graph's input. Its final name is given when the graph is done."""
        value = Value(typed, f"%{next(self._serial)}")
        self.sizes.observe(value)
        return value

    def _initializer(self, tensor: ir.TensorProtocol) -> Value:
        typed = Type(tensor.dtype, tuple(tensor.shape.numpy()))
        value = Value(typed, f"%{next(self._serial)}", tensor)
        self.model.graph.register_initializer(value)
        return value

    def _inputs(self, schema: Schema, operands: Sequence[Operand | None]) -> list[Value | None]:
        bound = {schema.input_variable(i): x.dtype for i, x in enumerate(operands) if isinstance(x, Value)}
        inputs: list[Value | None] = []
        for index, operand in enumerate(operands):
            if operand is not None and not isinstance(operand, Value):
                variable = schema.input_variable(index)
                dtype = bound.setdefault(variable, _fitting_dtype(operand, schema.allowed[variable]))
                if dtype.is_integer() and isinstance(operand, float) and not operand.is_integer():
                    raise TypeError(f"{operand} cannot be an operand of {dtype} {schema.definition.name}")
                operand = self.value(operand, dtype)
            inputs.append(operand)
        while inputs and inputs[-1] is None:
            inputs.pop()
        return inputs

    def _append(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Value | None],
        attributes: Sequence[ir.Attr],
        types: Sequence[Type],
    ) -> tuple[Value, ...]:
        results = tuple(self.new_value(typed) for typed in types)
        location = self.origin.location
        metadata = {MODULE_KEY: location.module, SOURCE_KEY: location.source}
        node = ir.Node(
            domain, op_type, inputs, attributes, outputs=results, name=op_type, metadata_props=metadata
        )
        ORIGIN.set(node, self.origin)
        if self.insert_before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.insert_before, node)
        self.emitted.append(node)
        return results


def _plain(attribute: Any) -> Any:
    """An attribute as ONNX stores it. Asking a dynamic size for its value refuses the operator."""
    if isinstance(attribute, (list, tuple, range)):
        return [_plain(item) for item in attribute]
    if isinstance(attribute, np.ndarray):
        return ir.Tensor(attribute)
    return int(attribute) if isinstance(attribute, int) or not is_static(attribute) else attribute


def _natural_dtype(operand: Any) -> DType:
    if isinstance(operand, (np.ndarray, np.generic)):
        return DType.from_numpy(operand.dtype)
    if isinstance(operand, Value):
        return operand.dtype
    if isinstance(operand, (list, tuple, range)):
        return min(map(_natural_dtype, operand), default=DType.INT64)  # floats come first
    if isinstance(operand, Symbolic):
        return DTYPE_OF_KIND[operand.kind]
    return DType.FLOAT if isinstance(operand, float) else DTYPE_OF_KIND[type(operand)]


def _fitting_dtype(operand: Any, allowed: frozenset[DType]) -> DType:
    natural = _natural_dtype(operand)
    return natural if natural in allowed or not allowed else min(allowed)
