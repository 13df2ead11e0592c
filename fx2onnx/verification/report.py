"""What a successful verification covered."""

from dataclasses import dataclass

from fx2onnx.core.errors import Problem


@dataclass(frozen=True)
class CheckedCall:
    """One call on which the graph and eager were compared."""

    description: str  # such as "example 2" or "batch=1, length=8"
    largest_error: float


@dataclass(frozen=True)
class Report:
    """What a successful verification covered."""

    largest_error: float  # absolute, over all calls and outputs
    calls: tuple[CheckedCall, ...]
    # Calls that the model rejects, that are too large to try, or where the export warned that it would fail.
    skipped: tuple[str, ...]
    random_outputs: tuple[str, ...]  # compared by dtype and shape only
    sensitive_outputs: tuple[str, ...]  # beyond the tolerance, by what rounding or a near-tie explains
    warnings: tuple[Problem, ...] = ()  # those of the export
    unreached: tuple[str, ...] = ()  # branches that no checked call took, as "the true branch at net.py:7"
    inconclusive: tuple[str, ...] = ()  # generated calls that differ where eager has no one right result
    tokens_checked: int = 0  # generated from the graph's own cache, if it is a decoder
    # Symbolic functions whose `forward` is no reference for them, and outputs that need a plugin.
    uncompared: tuple[str, ...] = ()
    quantized: str = ""  # for a quantized file, how far it is from the float graph, which the rest is about
    runtime: str = ""  # the target's own if it was used, else ONNX Runtime, as in "OpenVINO 2026.5.1"
    runtime_note: str = ""  # why the target's own was not used, if it was not
