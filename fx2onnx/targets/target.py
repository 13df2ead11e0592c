"""The description of a runtime that files are written for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fx2onnx.core.dtypes import DType
from fx2onnx.core.onnx_schemas import Schema
from fx2onnx.targets.kernels import KernelTable
from fx2onnx.targets.quantized_forms import QuantizedForms

OPSETS = range(11, 24)
EVERY_OPERATOR = "*"
ON_EMPTY_TENSORS = frozenset(
    (
        "*.empty_result",
        *(
            f"{op}.empty_input"
            for op in ("Pad", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceProd", "ReduceSum")
        ),
    )
)
# ONNX Runtime's optimizer breaks these, and every target's file runs there too.
ALWAYS_AVOIDED = frozenset({"Resize.channels_last"})
_INDICES = frozenset((DType.INT32, DType.INT64))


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
    # Those that it runs, but slowly. They are rewritten where an expansion can, and never refused.
    avoided: frozenset[str] = frozenset()
    # Those that it runs, and that one of its builds gets wrong, each with a warning and its remedy.
    caveats: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    # The dtypes that it does not compute in, by operator. Those under `EVERY_OPERATOR` hold for all.
    unsupported_dtypes: Mapping[str, frozenset[DType]] = field(default_factory=dict)
    integer_bits: int = 64  # the most that it computes with, whatever the dtype
    # The dtypes that it cannot even cast or store. Where int8 is among them, it still quantizes to that.
    absent_dtypes: frozenset[DType] = frozenset()
    # Those of them that an input or output may have all the same, each with its drawback if it has one.
    interface_dtypes: Mapping[DType, str] = field(default_factory=dict)
    interface_containers: frozenset[str] = frozenset(("optional", "sequence"))
    quantized: QuantizedForms = field(default_factory=QuantizedForms)
    largest_file: int | None = None  # in bytes, for the graph and for each external data file
    domains: frozenset[str] = frozenset()  # of the operators beyond the standard that it may be given
    proves_sizes: bool = False  # it works out all sizes as it loads, as tract does
    suits_symbolic_inference: bool = False  # its files are spelt for ONNX Runtime's Python tools
    native_dtypes: bool = False  # whatever dtypes the standard allows are left to the runtime

    def lacks(self, name: str) -> bool:
        """Whether the runtime lacks an operator, as in `Trilu`, or a feature, as in `Resize.antialias`."""
        is_unlisted = self.operators is not None and "." not in name and name not in self.operators
        return is_unlisted or name in self.unsupported

    def avoids(self, name: str) -> bool:
        """Whether a graph is to do without an operator or a feature if it can."""
        return name in self.avoided or name in ALWAYS_AVOIDED or self.lacks(name)

    def runs(self, schema: Schema, dtypes: Mapping[str, DType]) -> bool:
        """Whether the operator runs with these dtypes for its type variables."""
        name = schema.definition.name
        absent = self.absent_dtypes - {DType.INT8} if name.endswith("izeLinear") else self.absent_dtypes
        lacking = absent.union(*(self.unsupported_dtypes.get(key, ()) for key in (EVERY_OPERATOR, name)))
        # Indices, and operands that can have only one dtype, are not what the operator computes in.
        is_held = all(
            dtype not in lacking or len(schema.allowed[variable]) == 1 or schema.allowed[variable] <= _INDICES
            for variable, dtype in dtypes.items()
        )
        return is_held and self.kernels.runs(schema, dtypes)

    def supports(self, schema: Schema, dtype: DType | None = None) -> bool:
        """Whether the runtime has this version of the operator, and computes it in `dtype` without loss.

        `dtype` is that of the first input. A 16-bit float may run in float32, by dtype legalization.
        """
        if self.avoids(schema.definition.name) or self.kernels.last_runnable_opset(schema):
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
