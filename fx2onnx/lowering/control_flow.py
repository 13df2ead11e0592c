"""Branches, loops, run-time checks, sequences and optional inputs."""

from collections.abc import Sequence
from typing import Any

from fx2onnx.builder import Builder, Value
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.symbolic import Size, Symbolic, is_static
from fx2onnx.lowering.registry import lowers


@lowers(Primitive.BRANCH, complex=True)
def branch(g: Builder, condition: bool | Symbolic, if_true: Any, if_false: Any) -> Sequence[Value]:
    if is_static(condition):  # decided by a size that was specialized later on
        return if_true() if condition else if_false()
    return g.cond(condition, if_true, if_false)


@lowers(Primitive.LOOP, complex=True)
def loop(g: Builder, count: Size | None, starts: Any, carries: Sequence[Value], body: Any) -> Sequence[Value]:
    types = g.results
    if not types:
        return ()
    results = list(g.loop(count, carries, body, starts, body.input_types[1:]))
    # After no iterations, a runtime can only guess at the shape of a scan output.
    for index in range(len(carries), len(results)):
        if not is_static(*types[index].dims[1:]):
            length = g.Shape(results[index], start=0, end=1)
            shape = g.value([length, *types[index].dims[1:]])
            results[index] = g.Reshape(results[index], shape, allowzero=1, outputs=types[index])
    return results


@lowers(Primitive.CHECK)
def check(g: Builder, condition: bool | Symbolic, message: str) -> None:
    g.check(condition, message)


@lowers(Primitive.SEQUENCE)
def sequence(g: Builder) -> Value:
    return g.SequenceEmpty(dtype=g.result.dtype, outputs=g.result)


@lowers(Primitive.SEQUENCE_APPEND, complex=True)
def sequence_append(g: Builder, items: Value, tensor: Value) -> Value:
    producer = items.producer()
    if producer is not None and producer.op_type == "SequenceEmpty":  # whose dtype was not yet known
        return g.SequenceConstruct(tensor, outputs=g.result)
    return g.SequenceInsert(items, tensor, outputs=g.result)


@lowers(Primitive.SEQUENCE_INSERT, complex=True)
def sequence_insert(g: Builder, items: Value, index: Size, tensor: Value) -> Value:
    return g.SequenceInsert(items, tensor, index, outputs=g.result)


@lowers(Primitive.SEQUENCE_ERASE, complex=True)
def sequence_erase(g: Builder, items: Value, index: Size) -> Value:
    return g.SequenceErase(items, index, outputs=g.result)


@lowers(Primitive.SEQUENCE_AT, complex=True)
def sequence_at(g: Builder, items: Value, index: Size) -> Value:
    return g.SequenceAt(items, index, outputs=g.result)


@lowers(Primitive.SEQUENCE_LENGTH)
def sequence_length(g: Builder, items: Value) -> Value:
    return g.SequenceLength(items, outputs=g.result)


@lowers(Primitive.SEQUENCE_JOIN, complex=True)
def sequence_join(g: Builder, items: Value, axis: int, stack: bool) -> Value:
    return g.ConcatFromSequence(items, axis=axis, new_axis=stack, outputs=g.result)


@lowers(Primitive.IS_PRESENT)
def is_present(g: Builder, optional: Value) -> Value:
    return g.OptionalHasElement(optional, outputs=g.result)


@lowers(Primitive.CONTENT, complex=True)
def content(g: Builder, optional: Value) -> Value:
    return g.OptionalGetElement(optional, outputs=g.result)
