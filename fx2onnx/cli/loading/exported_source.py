"""Sources saved by `torch.export.save`."""

import inspect
import logging
import zipfile
from pathlib import Path

import torch

from fx2onnx.cli.loading.problems import bad_input, existing_file, failing_as
from fx2onnx.cli.loading.source import LoadedSource, SourceRequest, require_no_arguments
from fx2onnx.core.signature import Call

_REMEDY = "Write it again with torch.export.save, using this version of PyTorch."


def load_exported(request: SourceRequest) -> LoadedSource:
    """The program in a `.pt2` file, with its saved example."""
    path = existing_file(Path(request.name), "source file")
    require_no_arguments(request, path)
    if not zipfile.is_zipfile(path):
        raise bad_input(f"{path} is damaged, or is not a .pt2 archive", _REMEDY)
    with failing_as(f"Cannot read {path}", _REMEDY):
        program = _read(path)
    example = Call(*program.example_inputs) if program.example_inputs else None
    return LoadedSource(program, _signature_of(program), example)


def _read(path: Path) -> torch.export.ExportedProgram:
    """The program, or the true cause of a failure, which `torch.export.load` only logs."""
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return not record.exc_info

    log = logging.getLogger("torch.export")
    log.addFilter(keep_cause)
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except RuntimeError as error:
        raise (causes[0] if causes else error) from None
    finally:
        log.removeFilter(keep_cause)


def _signature_of(program: torch.export.ExportedProgram) -> inspect.Signature:
    """The program's signature, in which inputs that were exported as keywords are keyword-only."""
    keywords = program.call_spec.in_spec.child(1).context
    parameters = inspect.signature(program.module().forward).parameters.values()
    return inspect.Signature(
        [p.replace(kind=p.KEYWORD_ONLY) if p.name in keywords else p for p in parameters]
    )
