"""Opset adapters: they respell a call to an operator for an opset that has the same operator in another form.

Lowerings write the newest form. An adapter leaves a call alone that is in the older form already. Where an
opset lacks the operator or a feature of it, a lowering asks `Builder.supports` instead.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fx2onnx.builder.values import Value

Call: TypeAlias = tuple[Sequence[Any], dict[str, Any]]  # operands and attributes
_Adapter: TypeAlias = Callable[[Sequence[Any], dict[str, Any]], Call]


def adapt(op_type: str, opset: int, operands: Sequence[Any], attributes: dict[str, Any]) -> Call:
    """The operands and attributes of a call, as `opset` spells them."""
    for changed_at, adapter in _ADAPTERS.get(op_type, ()):
        if opset < changed_at:
            operands, attributes = adapter(operands, attributes)
    return operands, attributes


def _as_attribute(index: int, name: str) -> _Adapter:
    """An adapter for a last input that used to be an attribute, and so must be known at export."""

    def adapter(operands: Sequence[Any], attributes: dict[str, Any]) -> Call:
        if len(operands) <= index or (operand := operands[index]) is None:
            return operands, attributes
        if isinstance(operand, Value):
            if operand.literal is None:
                raise TypeError(f"{name} is an attribute at this opset, so it must be a constant")
            operand = operand.literal.tolist()
        return operands[:index], {name: operand, **attributes}

    return adapter


def _renamed_values(name: str, older: dict[str, str]) -> _Adapter:
    """An adapter for an attribute whose values had other names."""

    def adapter(operands: Sequence[Any], attributes: dict[str, Any]) -> Call:
        if attributes.get(name) not in older:
            return operands, attributes
        return operands, attributes | {name: older[attributes[name]]}

    return adapter


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# For each operator, newest first: the opset at which its form changed, and the adapter to the form before.
_ADAPTERS: dict[str, list[tuple[int, _Adapter]]] = {
    **{f"Reduce{kind}": [(18, _as_attribute(1, "axes"))] for kind in _REDUCTIONS},
    "DFT": [(20, _as_attribute(2, "axis"))],
    "GridSample": [(20, _renamed_values("mode", {"linear": "bilinear", "cubic": "bicubic"}))],
}
