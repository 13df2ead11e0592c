"""Lets eager continue with the graph's eigenvectors and singular vectors, whose signs PyTorch leaves open.

The vectors come from the trace, which holds the graph's algorithm. Eager adopts them only if they decompose
its own matrix with its own eigenvalues or singular values, so all that follows can be compared exactly.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from fx2onnx.core.fx_graph import bodies_of, with_inner_nodes
from fx2onnx.core.op_schemas import bind
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.verification.compare.replay import Replay

aten = torch.ops.aten

_SVD = (aten.linalg_svd.default, aten._linalg_svd.default)
_EIGH = (aten.linalg_eigh.default, aten._linalg_eigh.default)
_TRACED_AS = frozenset((*_SVD, *_EIGH, aten.svd.default))
_TOLERANCE = 1e-4


def has_free_signs(conversion: Conversion) -> bool:
    """Whether the trace computes eigenvectors or singular vectors."""
    return any(map(_is_spectral, with_inner_nodes(conversion.captured.graph.nodes)))


class AdoptingVectors(TorchDispatchMode):
    """A mode in which `svd` and `eigh` return the vectors that the trace computes for these feeds."""

    supports_higher_order_operators = True

    def __init__(self, conversion: Conversion, feeds: Mapping[str, Any]) -> None:
        super().__init__()
        replay = _CollectingReplay(conversion)
        replay.run_feeds(feeds)
        self._bases = replay.bases[::-1]  # a result comes after the steps that lead to it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SVD and result[0].numel():
            return self._svd(args[0], *result)
        if func in _EIGH and result[1].numel():
            is_upper = bind(func, args, kwargs or {}).get("UPLO") in ("U", "u")
            triangle = _adjoint(args[0]).tril() if is_upper else args[0].tril()
            lower = (triangle + triangle.tril(-1)) / 2  # with half of the diagonal
            return self._eigh(lower + _adjoint(lower), *result)
        return result

    def _svd(self, matrix: Tensor, u: Tensor, values: Tensor, vh: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rank = values.shape[-1]
        for left, right in itertools.product(self._like(u), self._like(vh)):
            if _is_close((left[..., :rank] * values.unsqueeze(-2)) @ right[..., :rank, :], matrix):
                return u.copy_(left), values, vh.copy_(right)
        return u, values, vh

    def _eigh(self, matrix: Tensor, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        for other in self._like(vectors):
            if _is_close((other * values.unsqueeze(-2)) @ _adjoint(other), matrix):
                return values, vectors.copy_(other)
        return values, vectors

    def _like(self, own: Tensor) -> Iterator[Tensor]:
        for basis in self._bases:
            if basis.shape == own.shape and basis.is_complex() == own.is_complex():
                yield basis.to(own)


class _CollectingReplay(Replay):
    """Collects the orthonormal matrices that `svd` and `eigh` compute outside their loops."""

    def __init__(self, conversion: Conversion) -> None:
        super().__init__(conversion)
        self.bases: list[Tensor] = []
        steps = with_inner_nodes(conversion.captured.graph.nodes)
        self._iterations = {body for step in steps if _is_spectral(step) for body in bodies_of(step)}

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The operator's result, which is kept if it may be a basis."""
        node = self.node
        result = self.compute(node, args, kwargs)
        if _is_spectral(node) and node.graph not in self._iterations and _is_orthonormal(result):
            self.bases.append(result)
        return result


def _is_spectral(step: fx.Node) -> bool:
    return step.meta.get("within") in _TRACED_AS


def _is_orthonormal(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.ndim < 2 or not value.numel():
        return False
    if not (value.is_floating_point() or value.is_complex()):
        return False
    gram = value.mH @ value if value.shape[-2] >= value.shape[-1] else value @ value.mH
    return _is_close(gram, torch.eye(gram.shape[-1]).to(gram))


def _adjoint(matrix: Tensor) -> Tensor:
    """The conjugate transpose, materialized: below a dispatch mode, operators ignore the flag of `mH`."""
    return matrix.mT.conj_physical()


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool(((actual - expected).abs() <= _TOLERANCE * expected.abs().amax((-2, -1), True)).all())
