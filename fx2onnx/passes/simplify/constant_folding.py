"""Constant folding. Literals are folded now; what comes from a weight is computed when it is read."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, origin_of, outputs_of
from fx2onnx.builder.metadata import LAZY_STEPS, WEIGHT_NAME
from fx2onnx.core.arrays import contiguous
from fx2onnx.core.onnx_graph import attribute, attributes_of
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.rewriter.driver import Rules
from fx2onnx.passes.rewriter.matching import (
    ELEMENTWISE,
    first_input,
    is_rewritable,
    is_used_once,
    known_from_inputs,
    produced_by,
    result_of,
)
from fx2onnx.passes.simplify.evaluation import DEFAULTS_ONLY, EVALUATORS
from fx2onnx.passes.simplify.parts import whole_cut_by

literal_rules = Rules()
weight_rules = Rules()

_MOST_BYTES_ADDED = 16 << 10
_MOST_BYTES_FILLED = 256
_MOST_CONSUMERS = 64
# A lazy weight is recomputed from the originals on each read, so this bounds its time and its stack.
_MOST_LAZY_STEPS = 32


@literal_rules.rewrites(*EVALUATORS)
def fold_literals(g: Builder, node: ir.Node) -> list[Value] | None:
    """Computes an operator whose inputs are all literals."""
    inputs = inputs_of(node)
    if any(value is not None and (value.const_value is None or value.is_weight) for value in inputs):
        return None
    if not can_evaluate(node) or not _is_worth_storing(node, _MOST_BYTES_ADDED):
        return None
    if node.op_type in ("Div", "Mod") and inputs[1].dtype.is_integer() and not inputs[1].literal.all():  # type: ignore[union-attr]
        return None
    try:
        return [g.constant(array) for array in evaluator_of(node)()]
    except (IndexError, ValueError):
        return None  # it fails at run time too, if its branch is ever taken


@weight_rules.rewrites(*EVALUATORS)
def fold_weights(g: Builder, node: ir.Node) -> list[Value] | None:
    """Replaces an operator on weights by lazy weights, unless the file would grow."""
    inputs = [value for value in inputs_of(node) if value is not None]
    weights = [value for value in inputs if value.is_weight]
    if not weights or any(value.const_value is None for value in inputs) or not can_evaluate(node):
        return None
    steps = 1 + _steps_behind(weights)
    is_shared = not all(_is_only_consumed_by(weight, node) for weight in weights)
    widens = node.op_type == "Cast" and result_of(node).dtype.bitwidth > weights[0].dtype.bitwidth
    # A shared weight's norm is small, and with it known the weight's other consumer folds too.
    allowance = 0 if is_shared and node.op_type != "ReduceL2" else _MOST_BYTES_ADDED
    if widens or steps > _MOST_LAZY_STEPS or not _is_worth_storing(node, allowance):
        return None

    name = WEIGHT_NAME.of(weights[0])
    if is_shared or len(weights) > 1 or math.prod(result_of(node).dims) != math.prod(weights[0].dims):
        name = f"{name}.{origin_of(node).step or 'folded'}"
    evaluate = evaluator_of(node)

    def lazy_result(index: int, old: Value) -> Value:
        return lazy_weight(g, lambda: evaluate()[index], old.typed, name, steps)

    return [lazy_result(index, old) for index, old in enumerate(outputs_of(node))]


@weight_rules.rewrites("Cast")
def fold_widened_weights(g: Builder, node: ir.Node) -> Value | None:
    """Folds float32 arithmetic on a narrower weight as a whole, together with the cast back."""
    nodes, weights = [node], []
    for step in nodes:
        for value in filter(None, inputs_of(step)):
            producer = produced_by(value, *ELEMENTWISE) if is_used_once(value) else None
            if value.const_value is not None:
                weights += [value] if value.is_weight else []
            elif producer is None or producer.op_type not in EVALUATORS or len(nodes) == _MOST_LAZY_STEPS:
                return None
            else:
                nodes.append(producer)
    if not weights or not all(map(is_used_once, weights)) or not all(map(can_evaluate, nodes)):
        return None
    steps, result = len(nodes) + _steps_behind(weights), result_of(node)
    if steps > _MOST_LAZY_STEPS or result.typed != weights[0].typed:
        return None
    evaluate = evaluator_of(node)
    return lazy_weight(g, lambda: evaluate()[0], result.typed, WEIGHT_NAME.of(weights[0]), steps)


@literal_rules.rewrites("Shape", "Size")
def fold_sizes(g: Builder, node: ir.Node) -> Value | None:
    """Replaces a Shape or Size by a literal, or by the inputs' sizes if nothing else uses its operand."""
    x = first_input(node)
    dims = list(x.dims[attribute(node, "start") : attribute(node, "end")])
    if not is_static(*dims):
        # Inputs have to be measured, since that is how their sizes are learnt.
        producer = x.producer()
        is_only_measured = x.use_count == 1 and not x.is_graph_output()
        if producer is None or not is_rewritable(producer) or producer.op_type == "OptionalGetElement":
            return None
        if not is_only_measured or not known_from_inputs(g, dims):
            return None
    return g.value(dims if node.op_type == "Shape" else math.prod(dims), DType.INT64)


def lazy_weight(
    g: Builder, compute: Callable[[], np.ndarray], typed: Type, name: str, steps: int = 1
) -> Value:
    """A weight that takes no memory until it is read. `compute` must hold tensors, not nodes."""
    shape = ir.Shape(map(int, typed.dims))
    weight = g.weight(_LazyArray(lambda: ir.Tensor(compute(), typed.dtype), typed.dtype, shape), name)
    LAZY_STEPS.set(weight, steps)
    return weight


class _LazyArray(ir.LazyTensor):
    """A lazy tensor that keeps a transposed weight as a view, so that saving can stream it."""

    def tobytes(self) -> bytes:
        return ir.Tensor(contiguous(self.numpy()), self.dtype).tobytes()  # which packs 4-bit types


def can_evaluate(node: ir.Node) -> bool:
    """Whether NumPy gives what a runtime would.

    Not for 8-bit floats, which saturate, packed dtypes, or float ranges, which runtimes round apart.
    """
    if node.op_type not in EVALUATORS or not is_rewritable(node):
        return False
    for value in (*inputs_of(node), *outputs_of(node)):
        if value is not None and value.dtype.bitwidth < (16 if value.dtype.is_floating_point() else 8):
            return False
    if node.op_type == "Range" and not result_of(node).dtype.is_integer():
        return False
    return all(is_static(*value.dims) for value in outputs_of(node)) and all(
        attribute(node, name, default) == default for name, default in DEFAULTS_ONLY.items()
    )


def evaluator_of(node: ir.Node) -> Callable[[], list[np.ndarray]]:
    """Computes the node's results, also after it is gone."""
    function, types = EVALUATORS[node.op_type], [value.typed for value in outputs_of(node)]
    loaders = [_loader(value) for value in node.inputs]
    if (whole := whole_cut_by(node)) is not None:
        loaders[0] = whole.read
    attributes = {name: value for name, value in attributes_of(node).items() if name not in DEFAULTS_ONLY}

    def evaluate() -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            results = function(*(load() for load in loaders), **attributes)
            return [
                np.asarray(result).astype(typed.dtype.numpy(), copy=False).reshape(typed.dims)
                for result, typed in zip(
                    results if isinstance(results, list) else [results], types, strict=True
                )
            ]

    return evaluate


def _loader(value: ir.Value | None) -> Callable[[], np.ndarray | None]:
    if value is None:
        return lambda: None
    if value.const_value is not None:
        return value.const_value.numpy
    producer = value.producer()
    assert producer is not None
    evaluate = evaluator_of(producer)
    return lambda: evaluate()[0]


def _steps_behind(weights: Sequence[Value]) -> int:
    return sum(LAZY_STEPS.get(weight) or 0 for weight in weights)


def _is_worth_storing(node: ir.Node, allowance: int) -> bool:
    """Whether the file grows by no more than the allowance, or by a reduction, which is no second copy."""
    added = _bytes_of(outputs_of(node))
    if node.op_type in ("Expand", "ConstantOfShape") and added > _MOST_BYTES_FILLED:
        consumers = result_of(node).consumers()
        if all(consumer.op_type in ELEMENTWISE for consumer in consumers):
            return False  # they can broadcast
    if added <= allowance or (node.op_type.startswith("Reduce") and added < _bytes_of([first_input(node)])):
        return True
    inputs = [value for value in dict.fromkeys(inputs_of(node)) if value is not None]
    if allowance == 0:
        inputs = [value for value in inputs if value.is_weight]
    freed = _bytes_of([value for value in inputs if _is_only_consumed_by(value, node)])
    return added <= freed + allowance or _is_cut_into_parts(inputs[0])


def _is_only_consumed_by(value: Value, node: ir.Node) -> bool:
    return value.use_count == node.inputs.count(value)


def _is_cut_into_parts(whole: Value) -> bool:
    """Whether all the value's consumers will fold, into no more bytes than it takes now."""
    if whole.use_count > _MOST_CONSUMERS:
        return False
    consumers = whole.consumers()
    for consumer in consumers:
        others = [value for value in inputs_of(consumer)[1:] if value is not None]
        if (
            consumer.op_type not in ("Gather", "Slice")
            or not is_rewritable(consumer)
            or any(v.literal is None for v in others)
        ):
            return False
    parts = [result_of(consumer) for consumer in consumers]
    return all(is_static(*part.dims) for part in parts) and _bytes_of(parts) <= _bytes_of([whole])


def _bytes_of(values: Sequence[Value]) -> int:
    return sum(math.prod(value.dims) * value.dtype.bitwidth // 8 for value in values)
