"""Plain Python control flow on symbolic conditions."""

import contextlib

from fx2onnx.errors import Problem


class PythonFlow:
    def following(self, tracer: object, questions: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def explanation_of(self, error: Exception) -> Problem | None:
        return None

    def answer_without_raising(self, condition: object) -> bool | None:
        return None

    def retrace_if_rewritable(self) -> Problem:
        return Problem("it is plain Python.", None, "Use torch.cond or torch.while_loop.")
