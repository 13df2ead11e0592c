"""The `fx2onnx` command. Commands import torch only when they run, so that `--help` answers at once."""

import signal
import sys
from typing import Annotated

import typer

from fx2onnx.cli.command import command
from fx2onnx.cli.explain import explain
from fx2onnx.cli.export import export
from fx2onnx.cli.ops import ops
from fx2onnx.cli.run import SETTINGS, run
from fx2onnx.cli.verify import verify
from fx2onnx.core.version import __version__

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # it would take the sizes in x=float32[batch=2,3] for markup
)
for _function in (export, verify, explain, ops):
    app.command()(command(_function))
app.command(context_settings=SETTINGS)(run)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fx2onnx {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Export PyTorch models to ONNX."""


def main() -> None:
    """Runs the command on `sys.argv`."""
    # Unwinding, where the default is to die on the spot, removes a half-written file.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app(prog_name="fx2onnx")
