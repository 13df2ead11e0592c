"""Writing a model to disk: atomically, with the weights streamed, and the same bytes every time."""

from fx2onnx.serialization.destination import check_destination
from fx2onnx.serialization.save import save_model

__all__ = ["check_destination", "save_model"]
