"""The description of a runtime that files are written for."""

from dataclasses import dataclass

from fx2onnx.targets.kernels import KernelTable

OPSETS = range(17, 24)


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
    native_dtypes: bool = False  # whatever dtypes the standard allows are left to the runtime

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, Target) else self.name == other

    def __hash__(self) -> int:
        return hash(self.name)
