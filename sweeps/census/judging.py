"""Gives one model type its verdict for one task."""

import re
import signal
import tempfile
import traceback
import warnings
from collections.abc import Container, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

import fx2onnx
from fx2onnx.api.program import Program
from fx2onnx.core.errors import brief
from fx2onnx.core.signature import Call
from fx2onnx.integrations.huggingface.folder import NoProgress, write_folder
from fx2onnx.integrations.pretrained import plan_folder
from fx2onnx.integrations.transformers.request import PretrainedRequest
from fx2onnx.verification import CannotLoad, load_graph
from fx2onnx.verification.calls.sizes import OtherSizes, Sizes
from fx2onnx.verification.checker import Checker, Refused
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.compare.reference import ReferenceModel, Rejection
from fx2onnx.verification.compare.trial import LENIENT, TestCall
from fx2onnx.verification.verifier import ANY_FAILURE, checks_in
from sweeps.census.cases import Case
from sweeps.census.folders import NO_PROCESSOR, NotTried, candidate_for, processed_image
from sweeps.outcomes import Outcome, Verdict

OUT_OF_TIME = "out of time"
_OTHER_CALLS = 2
_REJECTS = "rejects the example"
_LONG = 64
_RUNTIME_BOILERPLATE = re.compile(
    r"\[ONNXRuntimeError\].*?while running |/onnxruntime_src\S* (\S+ ){0,3}\S+\(.*?\) "
)
_OTHER_AREAS = ((280, 170), (130, 390))
_STATES_SIZES = re.compile(r"grid|_sizes|_shapes")


class _OutOfTime(BaseException):
    """No `Exception`, so that neither the model nor the exporter takes it for a failure of its own."""


def judge(case: Case, seconds: float, **options: Any) -> Outcome:
    """The outcome, within this many seconds of CPU. `options` are keywords of `export_pretrained`."""
    stage = "building the model"
    try:
        with _limited(seconds), tempfile.TemporaryDirectory() as root:
            source, destination = Path(root, "source"), Path(root, "out")
            candidate = candidate_for(case)
            try:
                candidate.save(source)
            except Exception as error:
                raise candidate.failure or NotTried("cannot be saved", error) from error
            try:
                with warnings.catch_warnings(record=True) as warned:
                    warnings.simplefilter("always", fx2onnx.ExportWarning)
                    stage = "exporting"
                    # As `export_pretrained` does, but its verification is thorough and would take far longer.
                    plan = plan_folder(PretrainedRequest(str(source), case.task), may_stream=False)
                    written = write_folder(lambda: plan, destination, options, False, NoProgress())
                stage = "comparing"
                _compare(plan, written.programs, destination, candidate.processor)
            except Exception as error:
                if candidate.failure and _may_be_the_folders_fault(error):
                    raise candidate.failure from error
                if candidate.processor is None and "Save the model's own processor" in str(error):
                    raise NotTried(NO_PROCESSOR, "transformers lists none for the type") from error
                return _failed(case, error, root)
    except NotTried as reason:
        return Outcome(case, Verdict.NO_SAMPLES, str(reason))
    except _OutOfTime:
        return Outcome(case, Verdict.NO_SAMPLES, f"{OUT_OF_TIME}: still {stage} after {seconds:g} s of CPU")
    limits = [w.message for w in warned if w.category is fx2onnx.ExportWarning]
    return Outcome(case, Verdict.PASS, _anonymous(str(limits[0]), root) if limits else "")


@contextmanager
def _limited(seconds: float) -> Iterator[None]:
    def expire(*_: Any) -> None:
        raise _OutOfTime

    previous = signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, seconds, 1)  # and again, should the model swallow it
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def _compare(plan: Any, programs: dict[str, Program], folder: Path, processor: Any) -> None:
    """Raises unless the files agree with eager. A decoder is judged by the tokens that it generates."""
    files = {path: Program(load_graph(folder / path), made.conversion) for path, made in programs.items()}
    for component in plan.components:
        if plan.verify_generation is None or "encoder" in component.name:
            _compare_on_other_inputs(programs[component.path], files[component.path], processor)
    if plan.verify_generation is not None:
        plan.verify_generation(files)


def _compare_on_other_inputs(made: Program, file: Program, processor: Any) -> None:
    """Compares the first calls that eager accepts, and that no check which the export warned of refuses."""
    reference, compared = ReferenceModel.of(made.conversion), 0
    expected_failures = ANY_FAILURE if checks_in(made.model, made.conversion) else ()
    with closing(Checker(GraphUnderTest.of(file.model), LENIENT)) as checker:
        for description, call in _other_calls(reference, processor):
            with suppress(Rejection, Refused):
                checker.check(description, TestCall(reference, call), expected_failures)
                compared += 1
            if compared == _OTHER_CALLS:
                return
        if not compared:
            example = reference.source.calls[0].kwargs
            mirrored = {name: x.flip(-1) if x.is_floating_point() else x for name, x in example.items()}
            checker.check("other values", TestCall(reference, Call((), mirrored)))


def _other_calls(reference: ReferenceModel, processor: Any) -> Iterator[tuple[str, Call]]:
    """The example resized. If an input states the image's size, only the processor can make another call."""
    example = reference.source.calls[0].kwargs
    if any(map(_STATES_SIZES.search, example)) and hasattr(processor, "preprocess"):
        free = {entry.name: entry.dimensions for entry in reference.signature.inputs}
        for area in _OTHER_AREAS:
            made = processed_image(processor, area)
            call = {
                name: torch.as_tensor(made[name]).to(x.dtype) for name, x in example.items() if name in made
            }
            if call.keys() == example.keys() and all(
                _fits(call[n], example[n], free.get(n, ())) for n in call
            ):
                yield f"an image of {area}", Call((), call)
        return
    others = OtherSizes(reference)
    for sizes in _sizes_to_try(others.example):
        yield ", ".join(f"{name}={size}" for name, size in sizes.items()), others.call_with(sizes)


def _fits(tensor: torch.Tensor, example: torch.Tensor, free_axes: Container[int]) -> bool:
    sizes = enumerate(zip(tensor.shape, example.shape))
    return tensor.ndim == example.ndim and all(a == b or axis in free_axes for axis, (a, b) in sizes)


def _sizes_to_try(example: Sizes) -> list[Sizes]:
    """Those that change the most come first. Long axes, of pixels or samples, shrink so as to cost less."""
    moved = {name: n * 3 // 4 if n >= _LONG else n + 1 + k for k, (name, n) in enumerate(example.items())}
    changes = [
        moved,
        {name: 1 for name, n in example.items() if n < _LONG},
        {name: moved[name] for name, n in example.items() if n < _LONG},
        *({name: size} for name in example for size in (moved[name], 1)),
    ]
    distinct = {tuple((example | change).values()): example | change for change in changes}
    return [sizes for sizes in distinct.values() if sizes != example]


def _may_be_the_folders_fault(error: Exception) -> bool:
    """Not if eager ran and the file differs, nor if the architecture is refused before it has to run."""
    is_refused_outright = isinstance(error, fx2onnx.InputError) and not (
        error.__cause__ or _REJECTS in str(error)
    )
    return not (is_refused_outright or isinstance(error, fx2onnx.VerificationError))


def _failed(case: Case, error: Exception, root: str) -> Outcome:
    text = _anonymous(_RUNTIME_BOILERPLATE.sub("", str(error)), root)
    if isinstance(error, fx2onnx.VerificationError):
        crashes = isinstance(error, CannotLoad) or "ONNX Runtime rejects" in text or "graph fails" in text
        return Outcome(case, Verdict.BROKEN if crashes else Verdict.WRONG, text)
    if not isinstance(error, fx2onnx.ExportError):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        return Outcome(case, Verdict.BROKEN, brief(f"{type(error).__name__} at {place}: {text}"))
    if not error.problems:
        return Outcome(case, Verdict.REFUSED, text)
    problem = error.problems[0]
    place = f" ({problem.location.source})" if problem.location else ""
    verdict = Verdict.BROKEN if "Please report this" in problem.remedy else Verdict.REFUSED
    return Outcome(case, verdict, _anonymous(problem.what, root)[:230] + place)


def _anonymous(text: str, root: str) -> str:
    return brief(text.replace(str(Path(root, "source")), "the folder"))
