"""Plain `if`, `for` and `while` on symbolic conditions.

When the model's Python asks for the truth or value of a symbol, the function that asked is recompiled
from its source, with each such statement turned into a call that can record a branch or a loop, and the
trace starts again. The new code is swapped in only while a trace runs. Other functions are left alone.

    flow, paths, sites             decide what to do with a question, and remember what failed
    syntax, recompiling, patching  find a function's source, compile it anew, and swap that in
    rewriter                       turns its statements into calls
    desugaring, jumps, variables   prepare that source: plainer forms, flags for jumps, facts on names
    runtime, loops, calls          what those calls do, with built_ins, iteration, arithmetic and tables
    merging, looping, forking      trace a branch, a Loop, or a region once for each path
    pairing, growing, widening     match the Python state that two paths leave, with chosen
    handlers, exceptions           what the model would catch, with operator_errors
    disguises, blind_spots         keep a proxy's type and identity from showing
"""

from fx2onnx.capture.autograph.converter import Autograph

__all__ = ["Autograph"]
