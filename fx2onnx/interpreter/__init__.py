"""Walks a traced graph, and dispatches each target to its lowering."""

from fx2onnx.interpreter.interpreter import Interpreter

__all__ = ["Interpreter"]
