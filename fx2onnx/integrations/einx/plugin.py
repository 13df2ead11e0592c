"""The hooks by which einx takes part in every export."""

import importlib.metadata
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

# The planner is private to einx. Any other release is traced as it is, and so needs static sizes.
_IS_SUPPORTED = importlib.metadata.version("einx").startswith("0.4.")


def computed_buffers(modules: Mapping[Any, str]) -> dict[str, Any]:
    """None, since einx has no modules."""
    return {}


def verify_generation(graph: Any, source: Any, signature: Any) -> int:
    """0, since einx has no decoders."""
    return 0


def trace_patches() -> AbstractContextManager[None]:
    """Has einx's operations take dynamic sizes within the block."""
    if not _IS_SUPPORTED:
        return nullcontext()
    from fx2onnx.integrations.einx.planning import planning_symbolically

    return planning_symbolically()


def is_lazy_setup(key: Any, value: Any) -> bool:
    """False, since einx has no modules."""
    return False
