"""Which dtypes a runtime computes each operator in."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import TypeAlias

import onnx_ir as ir

from fx2onnx.core.dtypes import DType
from fx2onnx.core.onnx_schemas import Schema, schema_of

# The dtypes that one kernel takes for each type variable. A variable that is left out may be anything.
TypeConstraints: TypeAlias = dict[str, frozenset[DType]]


class KernelTable:
    """A runtime's kernels, read from a file in this package.

    The table is shipped rather than asked of the runtime, so that an export does not depend on what is
    installed. A subclass adds what the runtime does beyond its table.
    """

    def __init__(self, runtime: str, file: str, newest_complete_opset: int) -> None:
        self.runtime = runtime
        self._file = file
        self._newest_complete_opset = newest_complete_opset

    def runs(self, schema: Schema, dtypes: Mapping[str, DType]) -> bool:
        """Whether the operator runs with these dtypes for its type variables."""
        versions = self._kernels.get(schema.definition.name, {})
        known = [version for version in versions if version <= schema.definition.since_version]
        if not known:
            # Runtimes expand such an operator into others, and few of those take bfloat16.
            return DType.BFLOAT16 not in dtypes.values()
        return any(
            all(dtype in kernel[variable] for variable, dtype in dtypes.items() if variable in kernel)
            for kernel in versions[max(known)]
        )

    def failing_dtypes(self, node: ir.Node) -> frozenset[DType]:
        """The dtypes that `runs` accepts for the node's operator, and that fail on this node all the same."""
        return frozenset()

    def last_runnable_opset(self, schema: Schema) -> int | None:
        """The last opset with a kernel, if only older versions of the operator have one."""
        versions = self._kernels.get(schema.definition.name)
        version = schema.definition.since_version
        return version - 1 if versions and max(versions) < version <= self._newest_complete_opset else None

    def newest_runnable_opset(self, model: ir.Model) -> int:
        """The model's own opset, or the last at which the runtime has a kernel for each of its operators."""
        opset = model.opset_imports[""]
        used = {node.op_type for node in model.graph.all_nodes() if not node.domain} & self._kernels.keys()
        return min((self.last_runnable_opset(schema_of(op, opset)) or opset for op in used), default=opset)

    @functools.cached_property
    def _kernels(self) -> dict[str, dict[int, list[TypeConstraints]]]:
        return parse_kernels(resources.files(__package__).joinpath(self._file).read_text().splitlines())


def parse_kernels(lines: Iterable[str]) -> dict[str, dict[int, list[TypeConstraints]]]:
    """The kernels of each version of each operator, from lines such as `Add 14 T=1,6,7`."""
    known = {str(dtype.value): dtype for dtype in DType}
    table: defaultdict[str, dict[int, list[TypeConstraints]]] = defaultdict(dict)
    for op_type, version, *constraints in (line.split() for line in lines if not line.startswith("#")):
        kernel = {
            variable: frozenset(known[number] for number in numbers.split(",") if number in known)
            for variable, numbers in (constraint.split("=") for constraint in constraints)
        }
        table[op_type].setdefault(int(version), []).append(kernel)
    return dict(table)
