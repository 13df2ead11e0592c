"""What transformers.js needs of a folder: graphs in onnx/, named by variant, that take and give float32."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
import torch

from fx2onnx.integrations.huggingface.repository import update_json


class Variant(NamedTuple):
    """A form of a model's weights, as transformers.js knows it."""

    dtype: str
    suffix: str

    def path_of(self, component: str) -> str:
        """Where transformers.js looks for a component."""
        return f"onnx/{component.removesuffix('.onnx')}{self.suffix}.onnx"


def variant_of(dtype: torch.dtype, precision: str | None = None) -> Variant:
    """The variant for a model of this dtype, quantized to this precision.

    bfloat16 has no name, and fp32 only means no suffix.
    """
    if precision == "int4":
        return Variant("q4f16", "_q4f16") if dtype == torch.float16 else Variant("q4", "_q4")
    if precision == "int8":
        return Variant("q8", "_quantized")
    return Variant("fp16", "_fp16") if precision or dtype == torch.float16 else Variant("fp32", "")


def with_float32_interface(model: ir.Model) -> ir.Model:
    """The model if it takes and gives float32, else a copy that does and that shares its weights.

    JavaScript would read the bits of a 16-bit float as an integer. A float16 cache is only handed back.
    """

    def is_narrow(value: ir.Value) -> bool:
        is_cache = str(value.name).startswith(("past_", "present"))
        return value.dtype == ir.DataType.BFLOAT16 or (value.dtype == ir.DataType.FLOAT16 and not is_cache)

    def take_name(narrow: ir.Value) -> ir.Value:
        wide = ir.Value(name=narrow.name, type=ir.TensorType(ir.DataType.FLOAT), shape=narrow.shape)
        narrow.name = f"{narrow.name}/narrow"
        return wide

    if not any(map(is_narrow, (*model.graph.inputs, *model.graph.outputs))):
        return model
    model = model.clone()
    graph = model.graph
    for index, narrow in enumerate(graph.inputs):
        if is_narrow(narrow):
            graph.inputs[index] = wide = take_name(narrow)
            cast = ir.node("Cast", [wide], {"to": int(narrow.dtype or 0)}, outputs=[narrow])
            graph.insert_before(graph[0], cast)
    for index, narrow in enumerate(graph.outputs):
        if is_narrow(narrow):
            wide = take_name(narrow)
            graph.append(ir.node("Cast", [narrow], {"to": int(ir.DataType.FLOAT)}, outputs=[wide]))
            graph.outputs[index] = wide
    return model


def write_settings(folder: Path, variant: Variant, data_files: Mapping[str, int]) -> None:
    """Adds to config.json which variant to load, and how many external data files each component has."""
    counts = {Path(variant.path_of(path)).name: count for path, count in data_files.items() if count}
    settings = {"dtype": variant.dtype, "use_external_data_format": counts}
    update_json(folder / "config.json", {"transformers.js_config": settings})
