"""The result of an export."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import onnx_ir as ir
import torch

from fx2onnx.conversion import Conversion
from fx2onnx.runtime import Session, start_session
from fx2onnx.saving import save_model
from fx2onnx.signature import Call

if TYPE_CHECKING:
    from fx2onnx.verification import Report


class Program(torch.onnx.ONNXProgram):
    """An exported model, to save, run and verify. `model` is its `onnx_ir.Model`."""

    def __init__(self, model: ir.Model, conversion: Conversion) -> None:
        super().__init__(model, conversion.source.exported_program)
        self.conversion = conversion
        self._session: Session | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
        """Runs the graph in ONNX Runtime on arguments like the model's, and returns its outputs in order.

        With `state_as_inputs`, state is passed by its name, and defaults to its value at export.
        """
        signature = self.conversion.signature
        feeds = signature.feeds(Call(args, kwargs))
        if self._session is None:
            self.initialize_inference_session()
        assert self._session is not None
        complex_names = {
            o.name for o in [*signature.outputs, *(s.output for s in signature.state)] if o.is_complex
        }
        return tuple(
            torch.view_as_complex(result) if value.name in complex_names else result
            for value, result in zip(self.model.graph.outputs, self._session.run(feeds))
        )

    def save(  # type: ignore[override]
        self,
        destination: str | os.PathLike[str] | BinaryIO,
        *,
        external_data: bool | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """Writes the model atomically: on any failure, what was at the destination stays as it was.

        `progress` is called with the bytes written so far and in all.
        """
        save_model(self.model, destination, external_data=external_data, progress=progress)

    def verify(self) -> "Report":
        """Compares the graph with eager PyTorch, on the examples and at other sizes. Raises on a mismatch."""
        from fx2onnx.verification import verify

        return verify(self)

    def initialize_inference_session(self, initializer: Callable[[Any], Any] = start_session) -> None:
        self.release()
        self._session = Session(self.model, initializer)

    def release(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = None
