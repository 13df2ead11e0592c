"""The description of a runtime that files are written for."""

from dataclasses import dataclass

from fx2onnx.core.dtypes import DType
from fx2onnx.core.onnx_schemas import Schema
from fx2onnx.targets.kernels import KernelTable

OPSETS = range(11, 24)


@dataclass(frozen=True, eq=False)
class Target:
    """What a runtime supports and prefers. Lowerings and passes see it as `g.target`.

    A target equals its name, so a user's lowering may test `g.target == "onnxruntime"`.
    """

    name: str
    default_opset: int
    kernels: KernelTable
    fusions: frozenset[str]  # by their names in `passes.fusions`
    opsets: range = OPSETS
    # Operators that the runtime lacks, and features of them, by their names in `passes.expansions`.
    unsupported: frozenset[str] = frozenset()
    domains: frozenset[str] = frozenset()  # of the operators beyond the standard that it may be given
    native_dtypes: bool = False  # whatever dtypes the standard allows are left to the runtime

    def supports(self, schema: Schema, dtype: DType | None = None) -> bool:
        """Whether the runtime has this version of the operator, and computes it in `dtype` without loss.

        `dtype` is that of the first input. A 16-bit float may run in float32, by dtype legalization.
        """
        if schema.definition.name in self.unsupported or self.kernels.last_runnable_opset(schema):
            return False
        if dtype is None:
            return True
        variable = (schema.input_variables or schema.output_variables)[0]
        choices = (dtype, DType.FLOAT) if dtype in (DType.FLOAT16, DType.BFLOAT16) else (dtype,)
        return any(
            c in schema.allowed[variable] and self.kernels.runs(schema, {variable: c}) for c in choices
        )

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, Target) else self.name == other

    def __hash__(self) -> int:
        return hash(self.name)
