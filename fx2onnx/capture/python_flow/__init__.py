"""Plain `if`, `for` and `while` on symbolic conditions.

When the model's Python asks for the truth or value of a symbol, the function that asked is recompiled
from its source, with each such statement turned into a call that can record a branch or a loop, and the
trace starts again. The new code is swapped in only while a trace runs. Other functions are left alone.

    syntax      finds the source of running code      rewriter     turns statements into calls
    desugaring  spells `match` and more plainly       runtime      what those calls do
    jumps       turns return and break into flags     calls        stands in for `len`, `split` and the like
    patching    swaps code in and out                 merging      merges the Python state of two arms
    flow        decides, and remembers what failed    looping      carries Python state through a loop
"""

from fx2onnx.capture.python_flow.flow import PythonFlow

__all__ = ["PythonFlow"]
