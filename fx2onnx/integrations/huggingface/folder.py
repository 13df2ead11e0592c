"""From a list of components to a folder: export each, verify, write."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fx2onnx import verification
from fx2onnx.api.export import export
from fx2onnx.api.program import Program
from fx2onnx.core.errors import CaptureError, InputError, Problem, UnsupportedError, WarningKind
from fx2onnx.core.fx_graph import ancestors_of
from fx2onnx.core.warning import each_warning_once, warn
from fx2onnx.integrations.huggingface import javascript
from fx2onnx.integrations.huggingface.components import Component, FolderPlan, Programs, TokenAgreement
from fx2onnx.passes.quantization.settings import quantization_of
from fx2onnx.pipeline.quantization.calls import check_calibration
from fx2onnx.pipeline.quantization.progress import ProgressReporter
from fx2onnx.serialization.destination import as_save_error
from fx2onnx.serialization.folder import replacing_folder, save_sharing_weights
from fx2onnx.verification import Report


class NoProgress:
    """A `ProgressReporter` that tells nobody."""

    def begin(self, step: str) -> None: ...

    def advance(self, done: int, total: int) -> None: ...


@dataclass(frozen=True)
class WrittenFolder:
    """What `write_folder` exported and verified."""

    task: str
    programs: dict[str, Program]  # by the path of their component, like the next two
    sizes: dict[str, int]
    reports: dict[str, Report]
    generation: TokenAgreement


def write_folder(
    make_plan: Callable[[], FolderPlan],
    destination: str | os.PathLike[str],
    options: Mapping[str, Any],
    verify: bool,
    progress: ProgressReporter,
    calibration: Iterable[Any] | None = None,
) -> WrittenFolder:
    """Exports every component into a folder, atomically. `options` are keywords of `export`.

    The plan, which may take a download, is made once the destination is known to be writable.
    """
    settings = quantization_of(options.get("quantize"))
    check_calibration(calibration, settings is not None)
    with each_warning_once(), replacing_folder(destination) as draft:
        plan = make_plan()
        if calibration is not None and plan.calibration_calls is None:
            raise InputError(f"A folder for {plan.task} cannot be calibrated. Leave `calibration` out.")
        if isinstance(calibration, Iterator) and (len(plan.components) > 1 or plan.components[0].fallback):
            calibration = list(calibration)  # each export reads it
        programs, floats, reports, generation = {}, {}, {}, TokenAgreement()
        for component in plan.components:
            progress.begin(f"Exporting {component.path}")
            program = programs[component.path] = _export_or_fall_back(component, plan, options, calibration)
            if verify:
                progress.begin(f"Comparing {component.path} with PyTorch")
                reference = program._unquantized()
                floats[component.path] = Program(*reference) if settings else program
                reports[component.path] = verification.verify(*reference, generates=False)
                program._check_quantization()
        if verify and plan.verify_generation:
            progress.begin("Comparing generated tokens with PyTorch's")
            generation = plan.verify_generation(floats)
        with as_save_error(destination):
            sizes = _write_files(plan, programs, draft, progress)
    return WrittenFolder(plan.task, programs, sizes, reports, generation)


def _export_or_fall_back(
    component: Component, plan: FolderPlan, options: Mapping[str, Any], samples: Iterable[Any] | None
) -> Program:
    settings = quantization_of(options.get("quantize"))
    calls = settings and plan.calibration_calls and plan.calibration_calls(component, settings, samples)
    try:
        return _export(component, plan.task, {**options, "calibration": calls})
    except (CaptureError, UnsupportedError) as error:
        if component.fallback is None:
            raise
        lesser = component.fallback(error)
    return _export_or_fall_back(lesser, plan, options, samples)


def _export(component: Component, task: str, options: Mapping[str, Any]) -> Program:
    arguments, shapes = component.example
    program = export(
        component.function,
        kwargs=arguments,
        dynamic_shapes=shapes,
        weights=component.checkpoint,
        verify=False,
        **options,
    )
    used = ancestors_of([program.conversion.captured.graph.output_node()])
    if random := sorted(component.untrained & {n.meta["weight"].name for n in used if n.op == "get_attr"}):
        what = f"{len(random)} weight(s) are random, because the checkpoint lacks them: {', '.join(random)}"
        remedy = f"Use a model that was trained for {task}."
        program.conversion.warnings.add(problem := Problem(what, None, remedy, WarningKind.WEIGHTS))
        warn(problem, stacklevel=5)
    return program


def _write_files(
    plan: FolderPlan, programs: Programs, folder: Path, progress: ProgressReporter
) -> dict[str, int]:
    """Writes the graphs and the auxiliary files. Returns the size of each graph with its weights."""
    quantize = next(iter(programs.values())).conversion.options.quantize
    variant = javascript.variant_of(plan.dtype, quantize.precision if quantize else None)
    sizes, data_file_counts = {}, {}
    for path, program in programs.items():
        progress.begin(f"Writing {path}")
        graphs = {folder / path: program.model}
        if plan.is_for_javascript:
            graphs[folder / variant.path_of(path)] = javascript.with_float32_interface(program.model)
        data_files = save_sharing_weights(graphs, progress.advance)
        sizes[path] = sum(file.stat().st_size for file in (folder / path, *data_files))
        data_file_counts[path] = len(data_files)
    plan.write_auxiliary_files(programs, folder)
    if plan.is_for_javascript:
        javascript.write_settings(folder, variant, data_file_counts)
    return sizes
