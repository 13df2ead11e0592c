"""`fx2onnx ops`."""

from typing import Annotated

from typer import Argument, Option

from fx2onnx.cli import terminal
from fx2onnx.cli.options import TARGET_NAMES, AsJson
from fx2onnx.core.errors import InputError, Problem


def ops(
    name: Annotated[str, Argument(metavar="[NAME]", help="Only operators whose name contains this.")] = "",
    missing: Annotated[bool, Option("--missing", help="List the unsupported operators instead.")] = False,
    target: Annotated[
        str | None, Option("--target", metavar="TARGET", help=f"Answer for a runtime: {TARGET_NAMES}.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the operators that can be exported, and how.

    \b
      lowering       written as ONNX operators
      composite      defined here in terms of other PyTorch operators
      decomposition  defined by PyTorch in terms of others, which must be supported in turn
      tracer         dealt with while the model is traced

    With --target, ONNX's operators follow, and those of their features that the runtime lacks:

    \b
      native         the runtime has it
      rewritten      written as other ONNX operators
      unsupported    the export does without it if it can, and is otherwise refused

    An operator may still refuse some arguments, sizes or opsets. The export then says which.
    """
    from fx2onnx.pipeline.coverage import coverage, coverage_in
    from fx2onnx.targets import target_named

    runtime = None if target is None else target_named(target)
    standard = coverage_in(runtime) if runtime else {}
    table = coverage() | standard
    wanted = name.lower().replace("::", ".").removesuffix(".default")
    spellings = wanted, wanted.replace("_", "")  # so that roi_align finds RoiAlign
    matches = {op: means for op, means in table.items() if any(s in op.lower() for s in spellings)}
    if not matches:
        remedy = "Give a part of its name in torch.ops, such as conv or aten.index_put."
        raise InputError.of(Problem(f"No operator's name contains {name!r}", None, remedy))
    # Someone who asks by name or by target should also see what is not supported.
    asked = matches if name else standard
    shown = {op: means for op, means in matches.items() if (not means if missing else means or op in asked)}
    if as_json:
        terminal.show_json(shown)
    else:
        if runtime is not None and runtime.source:
            terminal.show_rows([("Target", f"{runtime.runtime} {runtime.version}, from {runtime.source}")])
        width = max(map(len, shown), default=0)
        terminal.show_rows(
            (op.ljust(width), ", ".join(means) or "unsupported") for op, means in shown.items()
        )
