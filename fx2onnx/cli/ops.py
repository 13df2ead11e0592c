"""`fx2onnx ops`."""

from typing import Annotated

from typer import Argument, Option

from fx2onnx.cli import terminal
from fx2onnx.cli.options import AsJson
from fx2onnx.core.errors import InputError, Problem


def ops(
    name: Annotated[str, Argument(metavar="[NAME]", help="Only operators whose name contains this.")] = "",
    missing: Annotated[bool, Option("--missing", help="List the unsupported operators instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the operators that can be exported, and how.

    \b
      lowering       written as ONNX operators
      composite      defined here in terms of other PyTorch operators
      decomposition  defined by PyTorch in terms of others, which must be supported in turn
      tracer         dealt with while the model is traced

    An operator may still refuse some arguments, sizes or opsets. The export then says which.
    """
    from fx2onnx.pipeline.coverage import coverage

    wanted = name.lower().replace("::", ".").removesuffix(".default")
    matches = {op: means for op, means in coverage().items() if wanted in op.lower()}
    if not matches:
        remedy = "Give a part of its name in torch.ops, such as conv or aten.index_put."
        raise InputError.of(Problem(f"No operator's name contains {name!r}", None, remedy))
    # Someone who asks by name should also see what is not supported.
    shown = {op: means for op, means in matches.items() if (not means if missing else means or name)}
    if as_json:
        terminal.show_json(shown)
    else:
        width = max(map(len, shown), default=0)
        terminal.show_rows(
            (op.ljust(width), ", ".join(means) or "unsupported") for op, means in shown.items()
        )
