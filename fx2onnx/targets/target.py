"""The description of a runtime that files are written for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fx2onnx.core.dtypes import DType
from fx2onnx.core.onnx_schemas import Schema
from fx2onnx.targets.kernels import KernelTable

OPSETS = range(11, 24)
EVERY_OPERATOR = "*"


@dataclass(frozen=True, eq=False)
class Target:
    """What a runtime supports and prefers. Lowerings and passes see it as `g.target`.

    A target equals its name, so a user's lowering may test `g.target == "onnxruntime"`.
    """

    name: str
    default_opset: int
    kernels: KernelTable  # ONNX Runtime's, for every target: its file runs there too
    fusions: frozenset[str]  # by their names in `passes.fusions`
    opsets: range = OPSETS
    runtime: str = "ONNX Runtime"
    version: str = ""  # of the runtime, as which the fields below were read
    source: str = ""  # where they were read
    operators: frozenset[str] | None = None  # the standard ones that the runtime has, if not all
    # Operators that it computes wrongly, and features that it lacks, by their names in `passes.expansions`.
    unsupported: frozenset[str] = frozenset()
    # The dtypes that it does not compute in, by operator. Those under `EVERY_OPERATOR` hold for all.
    unsupported_dtypes: Mapping[str, frozenset[DType]] = field(default_factory=dict)
    integer_bits: int = 64  # the most that it computes with, whatever the dtype
    domains: frozenset[str] = frozenset()  # of the operators beyond the standard that it may be given
    native_dtypes: bool = False  # whatever dtypes the standard allows are left to the runtime

    def lacks(self, name: str) -> bool:
        """Whether the runtime lacks an operator, as in `Trilu`, or a feature, as in `Resize.antialias`."""
        is_unlisted = self.operators is not None and "." not in name and name not in self.operators
        return is_unlisted or name in self.unsupported

    def runs(self, schema: Schema, dtypes: Mapping[str, DType]) -> bool:
        """Whether the operator runs with these dtypes for its type variables."""
        lacking = (self.unsupported_dtypes.get(key, ()) for key in (EVERY_OPERATOR, schema.definition.name))
        is_held = all(dtype not in those for those in lacking for dtype in dtypes.values())
        return is_held and self.kernels.runs(schema, dtypes)

    def supports(self, schema: Schema, dtype: DType | None = None) -> bool:
        """Whether the runtime has this version of the operator, and computes it in `dtype` without loss.

        `dtype` is that of the first input. A 16-bit float may run in float32, by dtype legalization.
        """
        if self.lacks(schema.definition.name) or self.kernels.last_runnable_opset(schema):
            return False
        if dtype is None:
            return True
        variable = (schema.input_variables or schema.output_variables)[0]
        choices = (dtype, DType.FLOAT) if dtype in (DType.FLOAT16, DType.BFLOAT16) else (dtype,)
        return any(c in schema.allowed[variable] and self.runs(schema, {variable: c}) for c in choices)

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, Target) else self.name == other

    def __hash__(self) -> int:
        return hash(self.name)
