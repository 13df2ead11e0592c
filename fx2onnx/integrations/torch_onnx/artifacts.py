"""What `torch.onnx.export` leaves beside the model on request: a log, a report, a profile, a program."""

import cProfile
import pstats
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import Self

import torch

from fx2onnx.api.program import Program
from fx2onnx.core.errors import ExportError
from fx2onnx.core.version import __version__
from fx2onnx.integrations.torch_onnx.arguments import Arguments
from fx2onnx.serialization.destination import as_save_error


class Artifacts:
    """Writes the files that one call asks for, under the names that torch gives its own."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._time = f"{datetime.now():%Y-%m-%d_%H-%M-%S-%f}"

    @contextmanager
    def recording(self) -> Iterator[Self]:
        """Profiles the export in the block and reports its failure, if the call asks for either."""
        profiler = cProfile.Profile() if self._arguments.profile else None
        try:
            with profiler or nullcontext():
                yield self
        except ExportError as error:
            self._report("failure", "The export failed.", error)
            raise
        finally:
            if profiler:
                with self._file(f"onnx_export_profile_{self._time}.txt") as path, path.open("w") as stream:
                    pstats.Stats(profiler, stream=stream).sort_stats("cumulative").print_stats(100)

    def add(self, program: Program) -> None:
        """Writes the log, the report and the `ExportedProgram` of a successful export, as asked."""
        if self._arguments.verbose:
            print(program.model)
        self._report("success", "The export succeeded.", *program.conversion.warnings, program.model)
        if self._arguments.dump_exported_program:
            exported = program.exported_program
            if not hasattr(exported, "graph"):
                raise ExportError(f"dump_exported_program cannot be honoured. Leave it out. {exported}")
            with self._file(f"onnx_export_{self._time}.pt2") as path:
                torch.export.save(exported, path)  # type: ignore[arg-type]

    def _report(self, status: str, summary: str, *details: object) -> None:
        if self._arguments.report:
            listing = "\n".join(f"    {line}" for line in "\n\n".join(map(str, details)).splitlines())
            with self._file(f"onnx_export_{self._time}_{status}.md") as path:
                path.write_text(f"# Export by fx2onnx {__version__}\n\n{summary}\n\n{listing}\n", "utf-8")

    @contextmanager
    def _file(self, name: str) -> Iterator[Path]:
        path = Path(self._arguments.artifacts_dir, name)
        with as_save_error(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path
