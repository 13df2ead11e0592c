"""The few operators that see a complex tensor whole. The rest are decompositions of its two parts."""

import torch

from fx2onnx.builder import Builder, Value
from fx2onnx.lowering.registry import lowers

aten = torch.ops.aten


@lowers(aten.complex, complex=True)
def complex_(g: Builder, real: Value, imag: Value) -> Value:
    return g.stack([g.expand(part, g.result.dims[:-1]) for part in (real, imag)], -1)


@lowers(aten._conj, aten._conj_copy, aten._conj_physical, complex=True)
def conjugate(g: Builder, z: Value) -> Value:
    return z * [1.0, -1.0]
