"""Records the operators that an ONNX Script function calls, as a model of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript
from onnx_ir.passes.common import InlinePass
from onnx_ir.schemas import AttributeParameter, OpSignature, Parameter

from fx2onnx.builder import DType, Value
from fx2onnx.core.errors import Refusal

_LARGEST_LITERAL_SHOWN = 64


def _operator(op_type: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return getattr(operands[0].opset, op_type)(*(operands[::-1] if reflected else operands))

    return method


class Tensor(ir.Value):
    """A value in an ONNX Script function. As in torch.onnx, only arguments know their shape and dtype."""

    __slots__ = ("opset",)

    def __init__(self, opset: Any) -> None:
        super().__init__()
        self.opset = opset

    @property
    def rank(self) -> int | None:
        """The number of axes, if it is known."""
        return None if self.shape is None else len(self.shape)

    def __mod__(self, other: Any) -> Any:
        return self.opset.Mod(
            self, other, fmod=int(self.dtype is not None and self.dtype.is_floating_point())
        )

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__ = __rand__ = _operator("And")
    __or__ = __ror__ = _operator("Or")
    __matmul__, __pow__, __neg__ = _operator("MatMul"), _operator("Pow"), _operator("Neg")


class Recorder:
    """An ONNX Script evaluator. Each node's `version` is the opset that it was written for."""

    def __init__(self, opset: int) -> None:
        self.op = getattr(onnxscript, f"opset{opset}")
        graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="translation")
        self._model = ir.Model(graph, ir_version=10)
        self._proxies: dict[Value, Tensor] = {}
        self.sources: list[Value] = []  # what each input of the graph stands for

    def proxy(self, value: Value) -> Tensor:
        """The tensor that the function gets in place of one of the builder's values."""
        if value not in self._proxies:
            if value.literal is not None and value.literal.size <= _LARGEST_LITERAL_SHOWN:
                tensor = self._constant(value.literal)
            else:
                tensor = Tensor(self.op)
                self._model.graph.inputs.append(tensor)
                self.sources.append(value)
            tensor.type, tensor.shape = value.type, value.shape
            self._proxies[value] = tensor
        return self._proxies[value]

    def finish(self, results: Sequence[Any]) -> ir.Model:
        """The model that computes these results, with every function inlined."""
        outputs = [self.op.Identity(result) for result in results]
        self._model.graph.outputs.extend(outputs)
        return InlinePass()(self._model).model

    def eval_op(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Records a call to an operator. ONNX Script calls this."""
        if op.op_signature is None:  # an operator of the user's own domain
            inputs, attributes = (
                [self._operand(arg) for arg in args],
                ir.convenience.convert_attributes(kwargs),
            )
            return self._append(op, inputs, attributes, 1)
        inputs, attributes = self._bind(op.op_signature, args, kwargs)
        return self._append(op, inputs, attributes, _output_count(op, inputs, kwargs))

    def eval_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Records a call to an ONNX Script function. ONNX Script calls this."""
        if function.traceable:
            return function.function(*args, **kwargs)
        for called in (function, *function.function_ir.get_called_functions().values()):
            self._define(ir.serde.deserialize_function(called.to_function_proto()))
        inputs, attributes = self._bind(function.op_signature, args, kwargs)
        return self._append(function, inputs, attributes, len(function.function_ir.outputs))

    def _define(self, function: ir.Function) -> None:
        for node in function.all_nodes():
            node.version = function.opset_imports.get(node.domain)
            for value in node.outputs:
                value.shape = None  # a bare FLOAT says "scalar", but scripts mean it for any shape
        function.opset_imports.pop("", None)  # the inliner would insist on the model's
        self._model.functions[function.identifier()] = function

    def _append(self, op: Any, inputs: Sequence[Any], attributes: Sequence[ir.Attr], count: int) -> Any:
        domain, version = op.opset.domain, op.opset.version
        results = [Tensor(self.op) for _ in range(count)]
        self._model.graph.append(
            ir.Node(domain, op.name, inputs, attributes, outputs=results, version=version)
        )
        self._model.opset_imports.setdefault(domain, version)
        return results[0] if count == 1 else results

    def _bind(
        self, signature: OpSignature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], list[ir.Attr]]:
        parameters = list(signature.params)
        if variadic := next((p for p in parameters if isinstance(p, Parameter) and p.variadic), None):
            before = parameters[: parameters.index(variadic)]
            parameters = [*before, *[variadic] * (len(args) - len(before)), *parameters[len(before) + 1 :]]
        unknown = [*map(repr, args[len(parameters) :]), *(kwargs.keys() - {p.name for p in parameters})]
        if unknown:
            raise Refusal(f"{signature.name} has no parameter for the argument {unknown[0]}. Add one.")
        given = [(p, args[i] if i < len(args) else kwargs.get(p.name)) for i, p in enumerate(parameters)]
        if missing := [p.name for p, arg in given if arg is None and p.required]:
            raise TypeError(f"{signature.name} needs {missing[0]}")

        operands = [(p.type_constraint, arg) for p, arg in given if isinstance(p, Parameter)]
        peers = {kind.name: arg for kind, arg in reversed(operands) if isinstance(arg, ir.Value)}
        inputs = [self._operand(arg, peers.get(kind.name), kind.allowed_types) for kind, arg in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = [
            _attribute(p, arg) for p, arg in given if isinstance(p, AttributeParameter) and arg is not None
        ]
        return inputs, attributes

    def _operand(self, arg: Any, peer: ir.Value | None = None, allowed: Any = ()) -> Any:
        """A Python value takes the dtype of its `peer`, an operand that must have the same one."""
        if arg is None or isinstance(arg, ir.Value):
            return arg
        if allowed and all(isinstance(kind, ir.SequenceType) for kind in allowed):
            return self.op.SequenceConstruct(*arg)
        if isinstance(arg, (list, tuple)) and any(isinstance(item, ir.Value) for item in arg):
            first = next(item for item in arg if isinstance(item, ir.Value))
            return self.op.Concat(
                *(self.op.Reshape(self._operand(item, first), [-1]) for item in arg), axis=0
            )
        if hasattr(arg, "dtype"):
            return self._constant(np.asarray(arg))
        array = np.asarray(arg) if np.size(arg) else np.asarray(arg, np.int64)
        if peer is not None:
            return self.op.CastLike(self._constant(array), peer)
        dtypes = {kind.dtype for kind in allowed}
        natural = DType.FLOAT if array.dtype.kind == "f" else DType.from_numpy(array.dtype)
        return self._constant(
            array.astype((min(dtypes) if dtypes and natural not in dtypes else natural).numpy())
        )

    def _constant(self, array: np.ndarray) -> Tensor:
        tensor = self.op.Constant(value=ir.tensor(array))
        tensor.const_value = ir.tensor(array)
        return tensor


def _attribute(parameter: AttributeParameter, value: Any) -> ir.Attr:
    if isinstance(value, ir.Value):
        raise Refusal(
            f"{parameter.name} is an attribute, so it cannot vary. Make it an input, or keep it static."
        )
    if parameter.type == ir.AttributeType.TENSOR:
        value = ir.tensor(value)
    elif parameter.type in (ir.AttributeType.INT, ir.AttributeType.FLOAT):
        if parameter.type == ir.AttributeType.INT and value != int(value):
            raise TypeError(f"{parameter.name} is an integer, not {value}")
        value = int(value) if parameter.type == ir.AttributeType.INT else float(value)
    return ir.convenience.convert_attribute(parameter.name, value, parameter.type)


def _output_count(op: Any, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> int:
    if op.name == "BatchNormalization" and not attributes.get("training_mode"):
        return 1
    if op.name != "Split":
        return len(op.op_signature.outputs)
    if attributes.get("num_outputs"):
        return attributes["num_outputs"]
    if len(inputs) < 2 or (sizes := ir.convenience.get_const_tensor(inputs[1])) is None:
        raise TypeError("Split needs num_outputs, or constant sizes")
    return sizes.size
