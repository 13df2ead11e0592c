"""From a pretrained model to a folder: load, export each graph, verify, write."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fx2onnx import verification
from fx2onnx.api.export import export
from fx2onnx.api.program import Program
from fx2onnx.core.errors import InputError, Problem, WarningKind
from fx2onnx.core.fx_graph import ancestors_of
from fx2onnx.core.warning import each_warning_once, warn
from fx2onnx.integrations.transformers.auxiliary_files import external_data_name, write_auxiliary_files
from fx2onnx.integrations.transformers.generation import (
    TokenAgreement,
    verify_decoder,
    verify_encoder_decoder,
)
from fx2onnx.integrations.transformers.graphs import DECODER, ENCODER, MODEL, Graph, graphs_of
from fx2onnx.integrations.transformers.loading import Pretrained, load_pretrained
from fx2onnx.integrations.transformers.request import PretrainedRequest
from fx2onnx.serialization import save_model
from fx2onnx.serialization.destination import as_save_error
from fx2onnx.serialization.folder import replacing_folder
from fx2onnx.verification import Report


class ProgressReporter(Protocol):
    """Is told how the export of a folder is going."""

    def begin(self, step: str) -> None:
        """Reports that a step starts."""

    def advance(self, done: int, total: int) -> None:
        """Reports how many bytes of a file are written."""


class _NoProgress:
    def begin(self, step: str) -> None: ...

    def advance(self, done: int, total: int) -> None: ...


@dataclass(frozen=True)
class WrittenFolder:
    """What `write_folder` exported and verified."""

    task: str
    programs: dict[str, Program]  # by file name, like the next two
    sizes: dict[str, int]
    reports: dict[str, Report]
    generation: TokenAgreement


def write_folder(
    request: PretrainedRequest,
    destination: str | os.PathLike[str],
    options: Mapping[str, Any],
    verify: bool,
    progress: ProgressReporter | None = None,
) -> WrittenFolder:
    """Exports a pretrained model into a folder, atomically. `options` are keywords of `export`."""
    progress, source = progress or _NoProgress(), Path(request.model).expanduser()
    if request.model and source.exists() and os.path.exists(destination) and source.samefile(destination):
        raise InputError(f"{destination} is the folder that the model is read from. Write to another.")
    with each_warning_once(), replacing_folder(destination) as draft:
        progress.begin(f"Loading {request.model}")
        pretrained = load_pretrained(request, may_stream=not verify)
        programs, reports, sizes = {}, {}, {}
        for name, graph in graphs_of(pretrained, request.last_token_logits).items():
            progress.begin(f"Exporting {name}")
            program = programs[name] = _export(pretrained, graph, options)
            if verify:
                progress.begin(f"Comparing {name} with PyTorch")
                reports[name] = verification.verify(program.model, program.conversion, generates=False)
        generation = _verify_generation(pretrained, programs, progress) if verify else TokenAgreement()

        for name, program in programs.items():
            progress.begin(f"Writing {name}")
            save_model(
                program.model,
                draft / name,
                data_file_name=external_data_name(name),
                progress=progress.advance,
            )
            sizes[name] = sum(file.stat().st_size for file in draft.glob(f"{name}*"))
        with as_save_error(destination):
            write_auxiliary_files(pretrained, programs, draft)
    return WrittenFolder(pretrained.task.name, programs, sizes, reports, generation)


def _export(pretrained: Pretrained, graph: Graph, options: Mapping[str, Any]) -> Program:
    arguments, shapes = graph.example
    program = export(
        graph.function,
        kwargs=arguments,
        dynamic_shapes=shapes,
        weights=pretrained.checkpoint,
        verify=False,
        **options,
    )
    used = ancestors_of([program.conversion.captured.graph.output_node()])
    if random := sorted(pretrained.untrained & {n.meta["weight"].name for n in used if n.op == "get_attr"}):
        what = f"{len(random)} weight(s) are random, because the checkpoint lacks them: {', '.join(random)}"
        remedy = f"Use a model that was trained for {pretrained.task.name}."
        program.conversion.warnings.add(problem := Problem(what, None, remedy, WarningKind.WEIGHTS))
        warn(problem, stacklevel=4)
    return program


def _verify_generation(
    pretrained: Pretrained, programs: Mapping[str, Program], progress: ProgressReporter
) -> TokenAgreement:
    if pretrained.task.graphs == "single":
        return TokenAgreement()
    progress.begin("Comparing generated tokens with PyTorch's")
    if pretrained.task.graphs == "decoder":
        return verify_decoder(pretrained, programs[MODEL])
    return verify_encoder_decoder(pretrained, programs[ENCODER], programs[DECODER])
