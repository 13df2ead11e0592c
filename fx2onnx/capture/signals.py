"""Ways out of a trace. They are not `Exception`s, so that the model's own `except` cannot swallow them."""

from fx2onnx.errors import Problem


class Retrace(BaseException):
    """Something was learnt that the trace should have known from its start."""


class NeedsAutograd(Retrace):
    """The model differentiates. Autograd is otherwise off, as it takes operators like `linear` apart."""


class Abort(BaseException):
    """The model cannot be traced."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
