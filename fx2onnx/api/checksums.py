"""Detects writes to the weights that a program shares with its model."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import torch

from fx2onnx.core.errors import ExportError, InputError, Problem
from fx2onnx.core.tensors import identity_of
from fx2onnx.interpreter.weights import has_data, is_copied
from fx2onnx.pipeline.conversion import Conversion

_MOST_BYTES_HASHED = 1 << 16
_WORDS_PER_SUM = 251  # a prime, so that the sums do not fall in step with a weight's rows
_REMEDY = (
    "A program shares its weights with the model. Save it before you train on, export a copy.deepcopy of "
    "the model, or take the new weights with program.apply_weights(model.state_dict())."
)


class _Entry(NamedTuple):
    name: str
    tensor: torch.Tensor
    alias: torch.Tensor  # like the graph's, it keeps the old storage if `tensor.data` is assigned
    checksum: int


class WeightChecksums:
    """Checksums of the weights as exported. Version counters would miss writes through `.data` and NumPy."""

    def __init__(self, conversion: Conversion) -> None:
        self._entries: dict[object, _Entry] = {}
        replacements = conversion.replacements
        for node in conversion.captured.graph.find_nodes(op="get_attr", sort=False):
            weight = node.meta["weight"]
            if not is_copied(weight):
                self._add(weight.name or node, replacements.get(weight.name, weight.tensor))

    def replace(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Takes these tensors as the weights of their names from now on."""
        for name, tensor in weights.items():
            self._add(name, tensor)

    def require_unchanged(self, error: type[ExportError] = InputError) -> None:
        """Raises unless the graph's initializers hold what they held at export."""
        _refuse([e.name for e in self._entries.values() if checksum_of(e.alias) != e.checksum], error)

    def require_rebuildable(self, replaced: Mapping[str, torch.Tensor]) -> None:
        """Raises unless building the graph again would read the same values, apart from those `replaced`."""
        kept = (entry for key, entry in self._entries.items() if key not in replaced)
        _refuse([entry.name for entry in kept if not _is_rebuildable(entry)], InputError)

    def _add(self, key: object, tensor: object) -> None:
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and has_data(tensor):
            name = key if isinstance(key, str) else "a tensor that the model reads"
            self._entries[key] = _Entry(name, tensor, tensor.detach(), checksum_of(tensor))


def checksum_of(tensor: torch.Tensor) -> int:
    """A CRC of the tensor's bytes. A large tensor is first summed in blocks, at the speed of memory."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.numel():
        return 0
    axes = sorted(
        (pair for pair in zip(tensor.stride(), tensor.shape) if pair[0] and pair[1] > 1), reverse=True
    )
    in_memory_order = tensor.as_strided([size for _, size in axes], [stride for stride, _ in axes])
    content = in_memory_order.contiguous().view(-1).view(torch.uint8)
    parts = [content]
    if len(content) > _MOST_BYTES_HASHED:
        start = -content.storage_offset() % 8
        end = len(content) - (len(content) - start) % (8 * _WORDS_PER_SUM)
        sums = content[start:end].view(torch.int64).view(-1, _WORDS_PER_SUM).sum(1)
        parts = [content[:start], sums, content[end:]]
    return zlib.crc32(b"".join(part.cpu().numpy().tobytes() for part in parts))


def _is_rebuildable(entry: _Entry) -> bool:
    is_moved = identity_of(entry.tensor) != identity_of(entry.alias)
    tensors = [entry.alias, entry.tensor] if is_moved else [entry.alias]
    return all(has_data(tensor) and checksum_of(tensor) == entry.checksum for tensor in tensors)


def _refuse(changed: list[str], error: type[ExportError]) -> None:
    if changed:
        what = f"{len(changed)} weight(s) have changed since the export: {', '.join(changed)}"
        raise error.of(Problem(what, None, _REMEDY))
