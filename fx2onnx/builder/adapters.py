"""Opset adapters: they respell a call to an operator for an opset that has the same operator in another form.

Lowerings write the newest form, and the builder respells it for no older opset than `OLDEST_SPELLING`, so
that passes need not know the forms before. Opset legalization takes the finished graph the rest of the way.
Where an opset lacks an operator or a feature of it, `passes/expansions` spells that out in others.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fx2onnx.builder.values import Value

OLDEST_SPELLING = 17
_NEWEST = 100
# Later operators that have an expansion, with their first opset. The builder refuses the others outright.
EMITTED_AT_ANY_OPSET = {f"Bitwise{kind}": 18 for kind in ("And", "Not", "Or", "Xor")} | {"DeformConv": 19}

Call: TypeAlias = tuple[Sequence[Any], dict[str, Any]]  # operands and attributes
_Adapter: TypeAlias = Callable[[Sequence[Any], dict[str, Any]], Call]


class NoOlderForm(TypeError):
    """Raised by an adapter for a call that the older form cannot express."""


def adapt(
    op_type: str, opset: int, operands: Sequence[Any], attributes: dict[str, Any], written: int = _NEWEST
) -> Call:
    """The operands and attributes of a call that is spelt for the opset `written`, as `opset` spells them."""
    for changed_at, adapter in _ADAPTERS.get(op_type, ()):
        if opset < changed_at <= written:
            operands, attributes = adapter(operands, attributes)
    return operands, attributes


def has_old_form(op_type: str, opset: int) -> bool:
    """Whether the opset spells the operator in a way that passes would misread."""
    return any(opset < changed_at <= OLDEST_SPELLING for changed_at, _ in _ADAPTERS.get(op_type, ()))


def _as_attribute(index: int, name: str) -> _Adapter:
    """An adapter for a last input that used to be an attribute, and so must be known at export."""

    def adapter(operands: Sequence[Any], attributes: dict[str, Any]) -> Call:
        if len(operands) <= index or (operand := operands[index]) is None:
            return operands, attributes
        if isinstance(operand, Value):
            if operand.literal is None:
                raise NoOlderForm(f"{name} is an attribute at this opset, so it must be a constant")
            operand = operand.literal.tolist()
        return operands[:index], attributes if operand == [] else {name: operand, **attributes}

    return adapter


def _renamed_values(name: str, older: dict[str, str]) -> _Adapter:
    """An adapter for an attribute whose values had other names."""

    def adapter(operands: Sequence[Any], attributes: dict[str, Any]) -> Call:
        if attributes.get(name) not in older:
            return operands, attributes
        return operands, attributes | {name: older[attributes[name]]}

    return adapter


def _last_axis_only(operands: Sequence[Any], attributes: dict[str, Any]) -> Call:
    """Softmax and its kin used to work on all axes from `axis` on, which was 1 by default."""
    last = operands[0].rank - 1
    if attributes.get("axis", -1) not in (-1, last):
        raise NoOlderForm("it works on all axes from the given one at this opset")
    return operands, {"axis": last}


def _with_empty_inputs(operands: Sequence[Any], attributes: dict[str, Any]) -> Call:
    """Resize used to take empty tensors for a region and for scales that are left out."""
    x, *optional = operands
    filled = [np.zeros(0, np.float32) if value is None else value for value in optional[:2]]
    return [x, *filled, *optional[2:]], attributes


def _per_tensor_only(operands: Sequence[Any], attributes: dict[str, Any]) -> Call:
    """Quantization used to have one scale, and so no axis."""
    if operands[1].rank:
        raise NoOlderForm("it has one scale at this opset")
    return operands, {name: value for name, value in attributes.items() if name != "axis"}


def _unaligned_only(operands: Sequence[Any], attributes: dict[str, Any]) -> Call:
    """RoiAlign used to have the one mode, which is not the default that it got."""
    others = dict(attributes)
    if others.pop("coordinate_transformation_mode", None) != "output_half_pixel":
        raise NoOlderForm("it does not shift its regions by half a pixel at this opset")
    return operands, others


def _without_ratio(operands: Sequence[Any], attributes: dict[str, Any]) -> Call:
    """Dropout used to have no switch for training. Without one it drops nothing, whatever its ratio."""
    if len(operands) > 2:
        raise NoOlderForm("it cannot be told to train at this opset")
    return operands[:1], {}


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# For each operator, newest first: the opset at which its form changed, and the adapter to the form before.
_ADAPTERS: dict[str, list[tuple[int, _Adapter]]] = {
    **{f"Reduce{kind}": [(18, _as_attribute(1, "axes"))] for kind in _REDUCTIONS},
    **{name: [(13, _last_axis_only)] for name in ("Hardmax", "LogSoftmax", "Softmax")},
    **{name: [(13, _as_attribute(1, "axes"))] for name in ("ReduceSum", "Squeeze", "Unsqueeze")},
    **{name: [(13, _per_tensor_only)] for name in ("DequantizeLinear", "QuantizeLinear")},
    "Dropout": [(12, _without_ratio)],
    "Resize": [(13, _with_empty_inputs)],
    "RoiAlign": [(16, _unaligned_only)],
    "Split": [(13, _as_attribute(1, "split"))],
    "DFT": [(20, _as_attribute(2, "axis"))],
    "GridSample": [(20, _renamed_values("mode", {"linear": "bilinear", "cubic": "bicubic"}))],
}
