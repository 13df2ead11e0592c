"""`fx2onnx run`."""

import os
import runpy
import sys
import traceback
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fx2onnx.cli import terminal
from fx2onnx.cli.options import TargetName
from fx2onnx.core.errors import ExportError, InputError, Location

# Whatever follows the script's name is the script's.
SETTINGS = {"allow_interspersed_args": False}


def run(
    script: Annotated[str, Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[ARGS]...", help="The script's own.")] = None,
    is_module: Annotated[bool, Option("-m", "--module", help="Run a module, as `python -m` does.")] = False,
    opset: Annotated[
        int | None,
        Option("--opset", metavar="N", help="The opset for calls that name none, or one outside 11 to 23."),
    ] = None,
    target: TargetName = "portable",
    verify: Annotated[
        bool | None,
        Option(
            "--verify/--no-verify",
            help="Compare each export with PyTorch, or none. By default, those with Python control flow, "
            "and those for OpenVINO or tract.",
            show_default=False,
        ),
    ] = None,
    show_traceback: Annotated[
        bool, Option("--traceback", help="Show the Python traceback of a failed export.")
    ] = False,
) -> None:
    """Run a Python script, with its calls of torch.onnx.export done by fx2onnx.

    \b
    Example:
      fx2onnx run --target onnxruntime export_model.py --checkpoint best.pt
    """
    try:
        _prepare_interpreter(script, arguments or [], is_module)
        from fx2onnx.integrations.torch_onnx.routing import routing

        with routing({"opset_version": opset, "target": target, "verify": verify}) as backend:
            if is_module:
                runpy.run_module(script, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(script, run_name="__main__")
    except Exception as error:
        _show(error, show_traceback)
        raise typer.Exit(1) from None
    if not backend.calls:
        typer.echo("fx2onnx: the script did not call torch.onnx.export in this process.", err=True)


def _prepare_interpreter(script: str, arguments: list[str], is_module: bool) -> None:
    """Sets `sys.argv` and `sys.path` as Python would for the script."""
    if not is_module and not os.path.exists(script):
        raise InputError(f"There is no file {script}. Give the path of a Python script, or -m and a module.")
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))


def _show(error: Exception, show_traceback: bool) -> None:
    """Prints a failure. The script's own look as they do under Python, without the frames of `runpy`."""
    frames: Any = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    if isinstance(error, ExportError) and not show_traceback:
        terminal.show_error("\n".join(filter(None, [str(error), _last_call_into_fx2onnx(frames)])))
    else:
        traceback.print_exception(type(error), error, frames)


def _last_call_into_fx2onnx(frames: Any) -> str:
    caller = ""
    for frame, line in traceback.walk_tb(frames):
        if frame.f_globals.get("__name__", "").partition(".")[0] in ("fx2onnx", "contextlib"):
            break
        path = frame.f_code.co_filename
        caller = f"Called {Location(file=path, line=line, path=path)}"
    return caller
