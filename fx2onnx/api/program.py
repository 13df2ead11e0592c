"""The result of an export."""

import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO

import onnx
import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from fx2onnx.api import rebuilding
from fx2onnx.api.calls import feeds_of
from fx2onnx.api.checksums import WeightChecksums
from fx2onnx.api.exported_program import export_with_torch
from fx2onnx.api.values import values_of_steps, with_outputs
from fx2onnx.api.weights import replacements_from, with_open_weights
from fx2onnx.capture.environment.patches import without_garbage_collection
from fx2onnx.core.errors import InputError, Problem, SaveError, VerificationError, WarningKind, brief
from fx2onnx.core.signature import Call
from fx2onnx.core.warning import warn
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.pipeline.quantization.report import QuantizationReport
from fx2onnx.pipeline.quantizing import unquantized
from fx2onnx.pipeline.stages import Converted, build
from fx2onnx.runtime.session import Session, run_reference, start_session
from fx2onnx.runtime.target_session import runtime_for
from fx2onnx.serialization import save_model
from fx2onnx.serialization.layout import Layout

if TYPE_CHECKING:
    from fx2onnx.verification import Report


def partly_unverified(uncompared: Sequence[str]) -> Problem:
    """The warning for a comparison with eager that had to leave these out."""
    what = f"Not compared with PyTorch: {'; '.join(uncompared)}"
    remedy = "The rest was compared. Check these in the runtime that the file is for."
    return Problem(what, None, remedy, WarningKind.UNVERIFIED)


class Program(torch.onnx.ONNXProgram):
    """An exported model, to save, run and verify. `model` is its `onnx_ir.Model`."""

    def __init__(self, model: ir.Model, conversion: Conversion) -> None:
        super().__init__(model, None)
        self.conversion = conversion
        self._checksums = WeightChecksums(conversion)
        self._session: Session | None = None
        self._renamed_axes: list[dict[Any, str]] = []

    def __repr__(self) -> str:
        return f"Program(\n{textwrap.indent(str(self.model), '    ')}\n)"

    @property
    def model_proto(self) -> onnx.ModelProto:
        """The model as a protobuf message, with a copy of its weights."""
        self._checksums.require_unchanged()
        return ir.serde.serialize_model(self.model)

    @property
    def exported_program(self) -> ExportedProgram | None:
        """The model as `torch.export` captures it, for tools that need that. It is made on first use."""
        if self._exported_program is None:
            self._checksums.require_unchanged()
            conversion = self.conversion
            self._exported_program: ExportedProgram | None = export_with_torch(
                conversion.source, conversion.signature, values_of_steps(self.model, conversion)
            )
        return self._exported_program

    @exported_program.setter
    def exported_program(self, program: ExportedProgram | None) -> None:
        self._exported_program = program

    @property
    def quantization(self) -> QuantizationReport | None:
        """What quantization did: size, latency and error before and after, and each layer's format."""
        return self.conversion.quantized.report if self.conversion.quantized else None

    # Running

    def __call__(self, /, *args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
        """Runs the graph in ONNX Runtime on arguments like the model's, and returns its outputs in order.

        With `state_as_inputs`, state is passed by its name, and defaults to its value at export.
        """
        feeds = self._feeds(args, kwargs)
        if self._session is None:
            self.initialize_inference_session()
        assert self._session is not None
        return self._results(self._session.run(feeds))

    def call_reference(self, /, *args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
        """As calling the program, but in ONNX's reference evaluator."""
        self._checksums.require_unchanged()
        return self._results(run_reference(self.model, self._feeds(args, kwargs)))

    def compute_values(
        self, value_names: Sequence[str], args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Sequence[torch.Tensor]:
        """Runs the graph, and returns the values with these names. Complex ones come as real pairs."""
        feeds = self._feeds(args if isinstance(args, (tuple, list)) else (args,), kwargs or {})
        names = list(dict.fromkeys(value_names))
        self._checksums.require_unchanged()
        with closing(Session(with_outputs(self.model, names))) as session:
            results = dict(zip(names, session.run(feeds)))
        return tuple(results[name] for name in value_names)

    def initialize_inference_session(self, initializer: Callable[[str | bytes], Any] = start_session) -> None:
        """Starts the session that calls use. `initializer` gets the model's bytes, or a large one's path."""
        self._checksums.require_unchanged()  # from here on, the session has its own copy
        self.release()
        self._session = Session(self.model, initializer)
        self._inference_session = self._session.session

    def release(self) -> None:
        """Frees the session. The next call starts another."""
        self._inference_session = None
        if self._session is not None:
            self._session.close()
        self._session = None

    def verify(
        self,
        *,
        examples: Sequence[Any] = (),
        rtol: float | None = None,
        atol: float | None = None,
        reproducer: str | os.PathLike[str] | None = None,
    ) -> "Report":
        """Compares the graph with eager PyTorch, on the examples and on calls made from them.

        It runs in ONNX Runtime, and also in OpenVINO or tract if that is its target and is installed.
        Of a quantized program, the float graph is compared so, and then the two graphs with each other.

        Args:
            examples: Further calls to check, as `export` takes them.
            rtol: The relative tolerance, in place of the one chosen for each dtype.
            atol: The absolute tolerance, likewise.
            reproducer: Where to write a script that shows a mismatch.

        Raises:
            VerificationError: On a mismatch.
        """
        from fx2onnx.verification import verify

        self._checksums.require_unchanged(VerificationError)
        report = verify(*self._unquantized(), examples=examples, rtol=rtol, atol=atol, reproducer=reproducer)
        if report.uncompared:
            warn(partly_unverified(report.uncompared), stacklevel=2)
        self._check_quantization(examples, afresh=True)
        return report

    def _check_quantization(self, examples: Sequence[Any] = (), *, afresh: bool = False) -> None:
        """Raises if the graph is quantized and over its budget. Measures it if that is due, or `afresh`."""
        if (quantized := self.conversion.quantized) is None:
            return
        from fx2onnx.verification.quantized import measure_quantized, require_within_budget

        is_due_in_target = runtime_for(self.model) and not quantized.report.target_runtime
        if afresh or quantized.report.error is None or is_due_in_target:
            report = measure_quantized(self.model, quantized, self._unquantized(), examples)
            quantized = replace(quantized, report=report)
            self.conversion = replace(self.conversion, quantized=quantized)
        require_within_budget(quantized.report)

    def _unquantized(self) -> Converted:
        """The float model with its conversion: this program's own, unless it is quantized."""
        if self.conversion.quantized is None:
            return Converted(self.model, self.conversion)
        self._checksums.require_rebuildable({})
        return unquantized(self.conversion)

    def _require_float(self, what: str) -> None:
        if self.conversion.quantized:
            remedy = "Export again, or export without `quantize`."
            raise InputError.of(Problem(f"The weights of a quantized program cannot be {what}", None, remedy))

    # Saving

    def save(
        self,
        destination: str | os.PathLike[str] | BinaryIO,
        *,
        include_initializers: bool = True,
        keep_initializers_as_inputs: bool = False,
        external_data: bool | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """Writes the model atomically: on any failure, what was at the destination stays as it was.

        Args:
            include_initializers: Whether the file holds the weights.
            keep_initializers_as_inputs: Whether the weights are inputs too. With either option changed, no
                weight is folded, so each has the name and the value that it has in the state dict.
            external_data: Whether weights go in an external data file. By default only past 2 GB.
            progress: Called with the bytes written so far and in all.
        """
        self._checksums.require_unchanged(SaveError)
        model = self._model_to_save(include_initializers, keep_initializers_as_inputs)
        self._write(model, destination, external_data=external_data, progress=progress)

    def _write(
        self,
        model: ir.Model,
        destination: str | os.PathLike[str] | BinaryIO,
        *,
        external_data: bool | None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """Saves a model, and checks the shared weights once more before the file takes its place."""

        def advance(done: int, total: int) -> None:
            if progress:
                progress(done, total)
            if done == total:  # before the file takes its place: another thread may have trained meanwhile
                self._checksums.require_unchanged(SaveError)

        with without_garbage_collection():  # a full collection here would take as long as the trace did
            layout = Layout(model)
        largest = self.conversion.options.target.largest_file
        save_model(layout, destination, external_data=external_data, largest_file=largest, progress=advance)

    def _model_to_save(self, stored: bool, as_inputs: bool) -> ir.Model:
        if stored and not as_inputs:
            return self.model
        self._require_float("left out or made inputs")
        return with_open_weights(
            self.model, self.conversion, self._rebuilt, stored=stored, as_inputs=as_inputs
        )

    # Changing

    def apply_weights(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Replaces weights, by their names in the model's state dict. What was folded is folded anew."""
        self._require_float("replaced")
        if not (given := replacements_from(state_dict, self.conversion)):
            return
        conversion = self.conversion.with_weights({**self.conversion.weights, **given})
        self._checksums.require_rebuildable(given)
        rebuilding.take_weights(self.model, self.conversion, conversion, given)
        self._checksums.replace(given)
        self.conversion = conversion
        self.release()

    def optimize(self) -> None:
        """Runs the passes of fx2onnx, unless the export did."""
        if not self.conversion.options.optimize:
            options = replace(self.conversion.options, optimize=True)
            conversion = replace(self.conversion, options=options)
            self.model, self.conversion = self._rebuilt(conversion), conversion
            self.release()

    def rename_axes(self, rename_mapping: dict[str | ir.SymbolicDim, str]) -> None:
        """Renames dynamic sizes, given by their names or as they are in the model's shapes."""
        try:
            super().rename_axes(rename_mapping)
        except ValueError as error:
            raise InputError(f"The axes cannot be renamed. {brief(error)}") from None
        self._renamed_axes.append(dict(rename_mapping))

    def _rebuilt(self, conversion: Conversion) -> ir.Model:
        """What another conversion gives, with the names and notes that the user has given this model."""
        self._checksums.require_rebuildable({})
        rebuilding.require_unedited(self.model, self.conversion)
        rebuilt = torch.onnx.ONNXProgram(build(conversion), None)
        for mapping in self._renamed_axes:
            rebuilt.rename_axes(mapping)
        rebuilding.copy_labels(self.model, rebuilt.model)
        return rebuilt.model

    def _feeds(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        example, call = self.conversion.source.calls[0], Call(tuple(args), dict(kwargs))
        return feeds_of(self.model, self.conversion.signature, example, call)

    def _results(self, results: Sequence[Any]) -> tuple[Any, ...]:
        pairs = {i for i, output in enumerate(self.conversion.signature.graph_outputs) if output.is_complex}
        return tuple(torch.view_as_complex(r) if i in pairs else r for i, r in enumerate(results))
