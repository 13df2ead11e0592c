"""int8 for weights and activations, so that a runtime computes in integers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from fx2onnx.builder import Builder
from fx2onnx.passes.quantization.convolutions import Convolutions
from fx2onnx.passes.quantization.integer_weights import INTEGERS, WEIGHTS
from fx2onnx.passes.quantization.layers import Layer
from fx2onnx.passes.quantization.products import Products
from fx2onnx.passes.quantization.scheme import Calibrator, Format, Scheme
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.passes.quantization.statistics import gather_statistics
from fx2onnx.passes.quantization.weight_only import WeightOnly
from fx2onnx.passes.rewriter.driver import Replacement

_TINY = 0.002  # the share of all weights below which rounding one, for its size alone, is not worth it


class Integer(Scheme):
    """Gives convolutions and matrix products integer kernels. Of other layers, it rounds only the weights."""

    spare, negligible = 0.08, 0.04

    def __init__(self, settings: Quantization, *, has_static_products: bool) -> None:
        super().__init__(settings)
        self._convolutions, self._products = Convolutions(), Products(is_static=has_static_products)
        self._others = WeightOnly(replace(settings, scheme="weights"))
        self._ranges: dict[Convolutions | Products, str] = {
            self._convolutions: "static",
            self._products: "static" if has_static_products else "dynamic",
        }
        self._families: dict[Layer, Convolutions | Products] = {}

    @property
    def description(self) -> str:
        used = {family for layer, family in self._families.items() if family.has_kernel(layer)}
        kinds = dict.fromkeys(kind for family, kind in self._ranges.items() if family in used)
        return f"{' and '.join(kinds)} int8" if kinds else WEIGHTS

    def fit(self, g: Builder, layers: Sequence[Layer], calibrator: Calibrator) -> dict[Layer, list[Format]]:
        members = {family: [layer for layer in layers if family.takes(layer)] for family in self._ranges}
        wanted = self._products.wanted(g, members[self._products])
        if self.settings.scheme != "dynamic":
            wanted |= self._convolutions.wanted(g, members[self._convolutions])
        statistics = gather_statistics(wanted, calibrator)
        for family, own in members.items():
            family.fit(g, own, statistics, calibrator)
            self._families |= dict.fromkeys(family.weights, family)

        others = self._others.fit(g, [layer for layer in layers if layer not in self._families], calibrator)
        formats = {layer: [x._replace(name=WEIGHTS) for x in ladder] for layer, ladder in others.items()}
        work = sum(weight.work for family in self._ranges for weight in family.weights.values())
        size = sum(layer.float_bytes for layer in layers)
        for layer, family in self._families.items():
            has_kernel = family.has_kernel(layer)
            if has_kernel or layer.float_bytes > _TINY * size:
                formats[layer] = family.weights[layer].formats(layer.float_bytes, work, has_kernel=has_kernel)
        return formats

    def emit(self, g: Builder, layer: Layer, node: ir.Node, name: str) -> Replacement:
        if layer in self._families:
            return self._families[layer].emit(g, layer, node, name)
        return self._others.emit(g, layer, node, INTEGERS)

    def apply(self, g: Builder, formats: Mapping[Layer, str]) -> None:
        # Convolutions go first, while the values between them still have their keys.
        for family in self._ranges:
            family.apply(g, {x: name for x, name in formats.items() if self._families.get(x) is family})
        self._others.apply(g, {layer: INTEGERS for layer in formats if layer not in self._families})
