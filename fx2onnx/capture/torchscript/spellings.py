"""The Python for TorchScript's built-in operators, as templates.

`{0}`, `{1}` and so on are the operands in the order of the schema. `{all}` is all of them, and `{rest}` all
but the first. An operator that torch's dispatcher has needs no entry, unless the trace must see Python's
spelling of it. One that has neither is refused.
"""

import torch

from fx2onnx.core import opaque

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "remainder": "%",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "__and__": "&",
    "__or__": "|",
    "__xor__": "^",
    "__lshift__": "<<",
    "__rshift__": ">>",
    "__is__": "is",
    "__isnot__": "is not",
}
_MATH = (
    *opaque.MATH_FUNCTIONS,
    *("ceil", "floor", "fabs", "fmod", "copysign", "gcd", "degrees", "radians", "isnan", "isinf", "isfinite"),
)
_METHODS = (
    *("append", "extend", "insert", "pop", "remove", "clear", "copy", "reverse", "count", "index"),
    *("get", "setdefault", "update", "popitem", "cpu", "element_size"),
)
_PROPERTIES = (
    *(
        "device",
        "data",
        "requires_grad",
        "itemsize",
        "type",
        "index",
        "is_nested",
        "is_quantized",
        "is_sparse",
    ),
    *(
        "is_sparse_csr",
        "is_mkldnn",
        "is_meta",
        "is_cpu",
        "is_cuda",
        "is_mps",
        "is_xpu",
        "is_xla",
        "is_vulkan",
    ),
)

# Operators that only TorchScript has. An entry serves all such overloads of its name.
_BUILT_INS = {
    **{f"aten::{name}": f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{f"aten::{name}": f"math.{name}({{all}})" for name in _MATH},
    **{f"aten::{name}": f"{{0}}.{name}({{rest}})" for name in _METHODS},
    **{f"prim::{name}": f"{{0}}.{name}" for name in _PROPERTIES},
    # Numbers
    "aten::neg": "-{0}",
    "aten::__not__": "torch.sym_not({0})",
    "aten::floordiv": "script.floor_divide({0}, {1})",
    "aten::pow": "script.real({0}) ** {1}",
    "aten::round": "round(script.real({0}), 0)",
    "aten::divmod": "divmod({0}, {1})",
    "prim::abs": "abs({0})",
    "prim::min": "min(script.real({1}), script.real({0}))",  # of equals, and beside NaN, it takes the second
    "prim::max": "max(script.real({1}), script.real({0}))",
    "aten::Bool": "script.truth({0})",
    "aten::Int": "script.integer({0})",
    "aten::IntImplicit": "script.integer({0})",
    "aten::Float": "script.real({0})",
    "aten::FloatImplicit": "script.real({0})",
    "aten::ScalarImplicit": "{0}.item()",
    "prim::NumToTensor": "script.boxed({0})",
    "aten::__range_length": "script.range_length({all})",
    "aten::__derive_index": "{1} + {0} * {2}",
    # Containers and text
    "aten::len": "len({0})",
    "aten::__getitem__": "{0}[{1}]",
    "aten::__contains__": "{1} in {0}",
    "aten::list": "list({0})",
    "aten::dict": "dict({all})",
    "aten::keys": "list({0})",
    "aten::values": "list({0}.values())",
    "aten::items": "list({0}.items())",
    "aten::slice": "{0}[{1}:{2}:{3}]",
    "aten::sorted": "sorted({0})",
    "aten::sort": "{0}.sort(reverse={1})",
    "aten::sum": "sum({0})",
    "aten::any": "any({0})",
    "aten::all": "all({0})",
    "aten::Size": "[*{0}]",
    "aten::str": "str({0})",
    "aten::format": "{0}.format({rest})",
    "prim::EnumName": "{0}.name",
    "prim::EnumValue": "{0}.value",
    # Tensors
    "aten::size": "[*{0}.shape]",
    "aten::sym_size": "[*{0}.shape]",
    "aten::stride": "[*{0}.stride()]",
    "prim::dtype": "script.code_of({0}.dtype)",
    "prim::layout": "script.code_of({0}.layout)",
    "aten::numpy_T": "{0}.T",
    "aten::matrix_H": "{0}.H",
    "aten::mT": "{0}.mT",
    "aten::mH": "{0}.mH",
    "aten::cuda": "{0}",
    "aten::copy_": "{0}.copy_({1})",
    "aten::tensor": "torch.tensor({0}, dtype=script.dtype_of({1}), requires_grad={3})",
    "aten::as_tensor": "torch.as_tensor({0}, dtype=script.dtype_of({1}))",
    "aten::index_put": "aten.index_put.default({all})",
    "aten::index_put_": "aten.index_put_.default({all})",
    "aten::broadcast_shapes": "[*torch.broadcast_shapes({all})]",
    "aten::_infer_size": "[*torch.broadcast_shapes({all})]",
    "aten::__interpolate": "torch.nn.functional.interpolate({all})",
    "aten::grad": "[*torch.autograd.grad({0}, {1}, {2}, {3}, {4}, allow_unused={5})]",
    "aten::device": "torch.device({all})",
    # The process
    "aten::is_scripting": "True",
    "aten::has_torch_function": "False",
    "aten::_get_tracing_state": "False",
    "aten::is_grad_enabled": "torch.is_grad_enabled()",
    "aten::set_grad_enabled": "torch.set_grad_enabled({0})",
    "aten::is_autocast_enabled": "torch.is_autocast_enabled()",
    "aten::is_autocast_cpu_enabled": "torch.is_autocast_enabled('cpu')",
    "aten::_unwrap_optional": "{0}",
    "prim::unchecked_unwrap_optional": "{0}",
}

# Single overloads, of the dispatcher's operators too. These go first.
_OVERLOADS = {
    "aten::pow.int_to_int": "{0} ** {1}",
    "aten::Int.str": "int({0})",
    "aten::Float.str": "float({0})",
    "aten::count.default": "aten.count.default({all})",  # of text; an end of -1 is the very end
    "aten::index.str": "aten.index.str({all})",
    "aten::len.Tensor": "{0}.shape[0]",
    "aten::select.t": "{0}[{1}]",
    "aten::add_.t": "{0}.__iadd__({1})",
    "aten::mul_.t": "{0}.__imul__({1})",
    "aten::index.Tensor_hacked_twin": "aten.index.Tensor({all})",
    "aten::to.prim_Device": "{0}.to(script.dtype_of({2}) or {0}.dtype, copy={4})",
    "aten::to.prim_dtype": "{0}.to(script.dtype_of({1}) or {0}.dtype, copy={3})",
    "aten::to.prim_other": "{0}.to({0}.dtype, copy={2})",
    **{f"prim::{name}.int": f"torch.sym_{name}({{all}})" for name in ("min", "max")},
    **{
        f"prim::{name}.{overload}": f"{name}({{all}})"
        for name in ("min", "max")
        for overload in (
            "default",
            "int_list",
            "float_list",
            "bool_list",
            "self_int",
            "self_float",
            "self_bool",
        )
    },
    # The tracer answers these without an operator.
    **dict.fromkeys(("aten::size.int", "aten::sym_size.int"), "{0}.shape[{1}]"),
    **dict.fromkeys(("aten::numel.default", "aten::sym_numel.default"), "{0}.numel()"),
    **{
        f"aten::{name}.default": f"{{0}}.{name}({{rest}})"
        for name in ("dim", "item", "equal", "allclose", "is_floating_point", "is_complex", "is_contiguous")
    },
    "aten::stride.int": "{0}.stride({1})",
    "aten::storage_offset.default": "{0}.storage_offset()",
    "aten::is_nonzero.default": "script.truth({0})",
    "aten::is_same_size.default": "{0}.shape == {1}.shape",
    "aten::result_type.Tensor": "script.code_of(torch.result_type({all}))",
    "aten::contiguous.default": (
        "{0}.contiguous() if {1} == 0 else aten.contiguous.default({0}, memory_format={1})"
    ),
    "aten::requires_grad_.default": "{0}.requires_grad_({1})",
    # These take or give lists, whose length may vary.
    **{
        f"aten::{name}.default": f"torch.{name}({{all}})"
        for name in ("cat", "concat", "concatenate", "stack", "vstack", "hstack")
    },
    "aten::pad_sequence.default": "torch._C._nn.pad_sequence({all})",
    "aten::chunk.default": "[*{0}.chunk({rest})]",
    "aten::unbind.int": "list({0}.unbind({1}))",
    **dict.fromkeys(
        ("aten::split.Tensor", "aten::split.sizes", "aten::split.default", "aten::split_with_sizes.default"),
        "list({0}.split({rest}))",
    ),
    # Tensors of kinds that ONNX lacks
    "aten::_nested_tensor_from_mask_left_aligned.default": "nested.is_left_aligned({all})",
    "aten::_nested_tensor_from_mask.default": "nested.from_mask({all})",
    "aten::_transformer_encoder_layer_fwd.default": "nested.encoder_layer({all})",
    "aten::to_padded_tensor.default": "nested.to_padded({all})",
    "aten::to_mkldnn.default": "script.refuse('MKLDNN tensors, as after torch.jit.optimize_for_inference')",
    # Statements
    **{
        f"aten::_set_item.{overload}": "{0}[{1}] = {2}"
        for overload in ("t", "str", "int", "bool", "float", "Tensor")
    },
    **{
        f"aten::Delete.{overload}": "del {0}[{1}]"
        for overload in ("t", "Dict_str", "Dict_int", "Dict_bool", "Dict_float", "Dict_Tensor")
    },
}

# Nodes that the compiler makes, whatever their schema.
PRIMITIVES = {
    "prim::ListConstruct": "[{all}]",
    "prim::TupleIndex": "{0}[{1}]",
    "prim::unchecked_cast": "{0}",
    "prim::tolist": "{0}.tolist()",
    "prim::ModuleContainerIndex": (
        "{0}._modules[{1}] if isinstance({1}, str) else [*{0}._modules.values()][{1}]"
    ),
    "aten::wait": "{0}",  # a fork is run on the spot
}


def is_dispatched(schema: torch.FunctionSchema) -> bool:
    """Whether torch's dispatcher has the operator, so that a call of it reaches the tracer."""
    return torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))


def spelling_of(schema: torch.FunctionSchema) -> str | None:
    """The template for an operator, or None if it has none."""
    if template := _OVERLOADS.get(f"{schema.name}.{schema.overload_name or 'default'}"):
        return template
    return None if is_dispatched(schema) else _BUILT_INS.get(schema.name)


def is_text_method(schema: torch.FunctionSchema) -> bool:
    """Whether the operator is one of TorchScript's methods of `str`, which can be run as they are."""
    is_on_text = bool(schema.arguments) and schema.arguments[0].type.kind() == "StringType"
    return (
        is_on_text and schema.name.startswith("aten::") and hasattr(str, schema.name.removeprefix("aten::"))
    )
