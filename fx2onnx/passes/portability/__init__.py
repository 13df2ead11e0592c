"""Of spellings that mean the same, chooses those that ONNX Runtime's symbolic shape inference can follow.

That inference is the first step of the runtime's quantization guide and of its transformer optimizer. It
ignores the shapes that a file declares, and stops where two operands' sizes do not have the same formula.
"""

from fx2onnx.builder import Builder
from fx2onnx.passes.portability import operators
from fx2onnx.passes.portability.derived_sizes import read_derived_sizes
from fx2onnx.passes.portability.lost_sizes import restate_lost_sizes
from fx2onnx.passes.simplify.cse import eliminate_common_subexpressions


def respell_for_inference(g: Builder) -> None:
    """Respells operators and sizes. Rules of simplification would undo this, so it runs after them."""
    has_changed = restate_lost_sizes(g)
    has_changed |= read_derived_sizes(g)
    has_changed |= bool(operators.rules(g))
    if has_changed:
        eliminate_common_subexpressions(g)
