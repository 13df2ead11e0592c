"""`--input`: the notation `x=float32[batch=2,3]`, and example values for it."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from fx2onnx.cli.loading.problems import bad_input, failing_as, suggestion
from fx2onnx.cli.loading.source import literal_of, split_name

_NOTATION = "Write it as NAME=DTYPE[SIZES], in quotes: --input 'x=float32[batch=2,3,224,224]'."
_DTYPES = (
    *("float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"),
    *("uint16", "uint32", "uint64", "complex64", "complex128", "float", "half", "double", "long"),
)


@dataclass(frozen=True)
class InputSpec:
    """One `--input`: its name, an example value, and the names of its dynamic axes."""

    name: str | None  # None for the next parameter in order
    example: Any
    dynamic_axes: dict[int, str] = field(default_factory=dict)


def parse_input_specs(texts: list[str]) -> list[InputSpec]:
    """The specs of all `--input` options. A later one may use a size that an earlier one named."""
    named_sizes: dict[str, int] = {}
    return [_parse(text, named_sizes) for text in texts]


def _parse(text: str, named_sizes: dict[str, int]) -> InputSpec:
    name, value = split_name(text)
    tensor = re.fullmatch(r"(?:torch\.)?(\w+)\s*\[([^\[\]]*)\]", value)
    if not tensor:
        return InputSpec(name, _plain_value(value, text))
    dtype, sizes = tensor[1].lower(), tensor[2].strip().removesuffix(",")
    if dtype not in _DTYPES:
        raise bad_input(f"--input {text} has the unknown dtype {dtype!r}", suggestion(dtype, _DTYPES))
    axes = [_axis(size, named_sizes, text) for size in sizes.split(",")] if sizes else []
    with failing_as(f"Cannot make an example for --input {text}", "Use smaller sizes."):
        example = _example(name or "", getattr(torch, dtype), [size for _, size in axes])
    return InputSpec(name, example, {axis: label for axis, (label, _) in enumerate(axes) if label})


def _plain_value(value: str, text: str) -> Any:
    try:
        literal = literal_of(value)
        # A bare 1,3,224,224 is a shape that lacks its dtype far more often than it is a list.
        if not isinstance(literal, list | tuple):
            return literal
    except ValueError:
        pass
    raise bad_input(f"--input {text} is malformed", _NOTATION)


def _axis(axis: str, named_sizes: dict[str, int], text: str) -> tuple[str | None, int]:
    label, size = split_name(axis)
    if label is None and size.isidentifier():
        if size not in named_sizes:
            raise bad_input(f"--input {text} gives {size} no example size", f"Write, say, {size}=2.")
        return size, named_sizes[size]
    if not size.isdecimal():
        remedy = "A size is a whole number, or NAME=NUMBER to keep it dynamic, as in [batch=2,3]."
        raise bad_input(f"--input {text} has the malformed size {axis.strip()!r}", remedy)
    if label and named_sizes.setdefault(label, int(size)) != int(size):
        what = f"--input gives {label} two sizes, {named_sizes[label]} and {size}"
        raise bad_input(what, "Sizes of one name are equal. Give them one size, or two names.")
    return label, int(size)


def _example(name: str, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    if "mask" in name.lower():
        # A mask with both values in every row hides some positions but not all, whichever means "keep".
        mask = torch.ones(shape, dtype=dtype)
        if shape and shape[-1] > 1:
            mask[..., -1] = 0
        return mask
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype)
    # 0 and 1 are the only integers that are sure to be valid as an index, a label or a token.
    return torch.randint(256 if dtype == torch.uint8 else 2, shape).to(dtype)
