"""From a command's options to a model and its example calls."""

from fx2onnx.cli.loading.subject import Subject, load

__all__ = ["Subject", "load"]
