"""Plain `if`, `for` and `while` on symbolic conditions.

When the model's Python guards on a symbol, the function that did so is recompiled from its source, with each
such statement turned into a call that can record an If or a Loop, and the trace restarts. The new code is
swapped in only while a trace runs. Other functions are left alone.

    guards, converter           handle a guard of the model's, and choose the functions to rewrite
    scouting                    finds more of those functions before the trace restarts
    recompiling, transform      turn a function's statements into calls, and compile the result
    operators, loop_statements  what those calls do
    recurrences                 on request, rolls up long loops of a fixed length
    shims/                      built-ins and type checks that keep a symbolic value symbolic
    paths/                      trace branches and loops, and join the Python state that they leave
    source/                     find, simplify and swap a function's source
"""

from fx2onnx.capture.autograph.converter import Autograph

__all__ = ["Autograph"]
