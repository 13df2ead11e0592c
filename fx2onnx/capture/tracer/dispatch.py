"""Decides what becomes of each operator that reaches the tracer.

An operator's definition is looked up in this order. The first that takes the call is used.

1. A function override (`function_mode.overrides`), before torch dispatches anything.
2. A trace-time handler (`_TRACE_TIME_HANDLERS`), for calls such as `item` that need the tracer itself.
3. Our decomposition (`register_decomposition`), the one for complex arguments first.
4. Functionalization, if the operator writes: its functional variant is dispatched from step 2, and the
   result is written back. With no such variant, torch's decomposition is traced at once.
5. A lowering. The tracer records a node, and the interpreter looks for its lowering later.
6. Torch's decomposition (`Decomposer`), which the interpreter traces if no lowering takes the node.

Steps 1 and 3 decline a call by returning `NotImplemented`; steps 3 and 5 also by raising `Refusal`.
An operator for which the user gave a lowering goes from step 1 to step 5 (`CustomOperators`).
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from fx2onnx.capture.shapes.meta_guards import MetaGuardHandler
from fx2onnx.capture.tracer import aliasing, functionalize, scalars
from fx2onnx.capture.tracer.registry import COMPLEX_DECOMPOSITIONS, DECOMPOSITIONS, LIBRARY_DECOMPOSITIONS
from fx2onnx.capture.tracer.scalars import DTYPE_OF_KIND, NUMBER_TYPES, number_type_of
from fx2onnx.capture.tracer.torch_decompositions import torch_decomposition_of
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.errors import Refusal
from fx2onnx.core.op_schemas import overloads_of, writes
from fx2onnx.core.pytree import flattened

aten = torch.ops.aten

_NUMBERS = (*NUMBER_TYPES, complex)


def dispatch(tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces one call of an operator, by steps 2 to 5 above, and returns what the model sees."""
    if args and isinstance(args[0], _NUMBERS) and _takes_one_tensor(op):
        args = (_as_wrapped_tensor(tracer, args[0]), *args[1:])
    if op in _TRACE_TIME_HANDLERS:
        return _TRACE_TIME_HANDLERS[op](tracer, *args, **kwargs)
    refusal = None
    for decomposition in decompositions_for(op, args, kwargs):
        try:
            if (result := _decompose(tracer, op, decomposition, args, kwargs)) is not NotImplemented:
                return result
        except Refusal as error:
            refusal = error  # reported if no lowering takes the operator either
    if not writes(op):
        return tracer.record(op, args, kwargs, refusal)
    if (result := functionalize.apply_in_place(tracer, op, args, kwargs)) is not NotImplemented:
        return result
    if (fallback := torch_decomposition_of(op)) is None:
        what = f"{op} writes to its arguments, and has no functional form."
        tracer.abort(what, "Use an operator that returns its result.")
    return _decompose_with_checks(tracer, op, fallback, args, kwargs)


def is_handled_while_tracing(op: OpOverload) -> bool:
    """Whether the tracer deals with the operator itself, so that it needs no lowering or decomposition."""
    return op in _TRACE_TIME_HANDLERS or op in _VIEWS_OF_SEVERAL or op.overloadpacket in _SIZE_QUERIES


def decompositions_for(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Callable[..., Any]]:
    """Our decompositions that apply to a call, in the order in which they are tried."""
    found = [DECOMPOSITIONS[op]] if op in DECOMPOSITIONS else []
    if op.namespace != "aten" and op.name() in LIBRARY_DECOMPOSITIONS:
        found.append(LIBRARY_DECOMPOSITIONS[op.name()])
    if op in COMPLEX_DECOMPOSITIONS and has_complex(args, kwargs):
        found.insert(0, COMPLEX_DECOMPOSITIONS[op])
    if op in _VIEWS_OF_SEVERAL:
        found.append(op.decompose)
    return found


def has_complex(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether any argument is a complex tensor, number or dtype."""
    return any(map(_is_complex, flattened((args, tuple(kwargs.values())))))


def _is_complex(arg: Any) -> bool:
    dtype = arg.dtype if isinstance(arg, torch.Tensor) else arg
    return isinstance(arg, complex) or (isinstance(dtype, torch.dtype) and dtype.is_complex)


def _takes_one_tensor(op: OpOverload) -> bool:
    """Whether the first parameter is the only tensor, so that a number there has nothing to promote with."""
    first, *others = (isinstance(argument.type, torch.TensorType) for argument in op._schema.arguments)
    return first and not any(others)


def _as_wrapped_tensor(tracer: Tracer, number: Any) -> torch.Tensor:
    """The tensor that C++ has wrapped a number in, and that dispatch hands to Python as the number again.

    The batching rules of `vmap` cast and expand such a tensor like any other.
    """
    dtype = torch.complex128 if isinstance(number, complex) else DTYPE_OF_KIND[number_type_of(number)]
    with tracer.reentered():
        return torch.scalar_tensor(number, dtype=dtype)


def _decompose(
    tracer: Tracer,
    op: OpOverload,
    decomposition: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    tracer.decomposing.append(op)
    try:
        with tracer.reentered():
            result = decomposition(*args, **kwargs)
    finally:
        tracer.decomposing.pop()
    if result is not NotImplemented and not tracer.decomposing and op not in _KEEP_LAYOUTS:
        # A decomposition has the values of eager's kernel, but not always its strides.
        tensors = (x for x in flattened((args, tuple(kwargs.values()))) if isinstance(x, torch.Tensor))
        inputs = [tracer.traced(x).storage_view for x in tensors]
        if has_complex(args, kwargs) or not aliasing.has_known_layout(op, kwargs, inputs):
            aliasing.forget_layouts(result, inputs)
    return result


def _decompose_with_checks(
    tracer: Tracer, op: OpOverload, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Traces a decomposition that writes. It cannot have probe runs, so every guard is checked."""
    shape_env, handler = tracer.shape_env, MetaGuardHandler(tracer.shape_env)
    with shape_env.handling_guards(handler):
        result = _decompose(tracer, op, function, args, kwargs)
    for condition in handler.requirements:
        shape_env.guard_handler.refine(condition)
    for condition in (*handler.assumptions, *(c if value else ~c for c, value in handler.guards.items())):
        shape_env.guard_handler.assume_with_check(condition)
    return result


def _new_tensor(tracer: Tracer, data: torch.Tensor) -> torch.Tensor:
    if type(data) is not torch.Tensor:
        return data
    # Torch cannot resize memory that belongs to an array.
    return tracer.literal(data.clone()) if data.untyped_storage().resizable() else tracer.numpy.borrow(data)


def _copy_of_new_tensor(tracer: Tracer, data: torch.Tensor) -> torch.Tensor:
    if type(data) is torch.Tensor:
        return tracer.literal(data.clone())
    return tracer.record(aten.clone.default, (data,), {})


# A traced view has one parent, so these are taken apart into one view each.
_VIEWS_OF_SEVERAL = frozenset(
    overloads_of(aten.broadcast_tensors, aten.meshgrid, aten.atleast_1d, aten.atleast_2d, aten.atleast_3d)
)
# Their decompositions are the ones that eager runs.
_KEEP_LAYOUTS = _VIEWS_OF_SEVERAL | {aten.reshape_as.default}
# A traced tensor serves these without dispatching them.
_SIZE_QUERIES = (
    aten.sym_size,
    aten.sym_numel,
    aten.sym_stride,
    aten.sym_storage_offset,
    aten.sym_is_contiguous,
)
_IGNORED = (
    *(aten._assert_async, aten._assert_scalar, aten._assert_tensor_metadata, aten._linalg_check_errors),
    *(aten.sym_constrain_range, aten.sym_constrain_range_for_size, aten._print, aten.record_stream.default),
)
_TRACE_TIME_HANDLERS: dict[OpOverload, Callable[..., Any]] = {
    **dict.fromkeys(overloads_of(*_IGNORED), lambda *args, **kwargs: None),
    **dict.fromkeys(overloads_of(aten.item, aten._local_scalar_dense), scalars.item),
    aten.lift_fresh.default: _new_tensor,
    aten.lift_fresh_copy.default: _copy_of_new_tensor,
    aten.is_nonzero.default: lambda tracer, x: bool(scalars.truth_of(tracer, x)),
    aten.equal.default: lambda tracer, a, b: bool(scalars.equal(tracer, a, b)),
    aten.as_strided.default: functionalize.as_strided,
    aten.set_.source_Tensor: functionalize.rebind,
    aten.detach_.default: lambda tracer, x: x,
    aten._has_compatible_shallow_copy_type.default: lambda tracer, a, b: True,
}
