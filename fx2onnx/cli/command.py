"""What all commands share: groups of options, and failures reported without a traceback."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from fx2onnx.cli import terminal
from fx2onnx.core.errors import ExportError, brief

_TRACEBACK = inspect.Parameter(
    "traceback",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--traceback", help="Show the Python traceback of a failure.")],
)


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Prepares a function for typer. A parameter whose type is a dataclass stands for that class's fields."""
    parameters = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }

    @functools.wraps(function)
    def run(*, traceback: bool, **options: Any) -> None:
        for name, group in groups.items():
            options[name] = group(**{f.name: options.pop(f.name) for f in dataclasses.fields(group)})
        try:
            function(**options)
        except typer.Exit:
            raise
        except Exception as error:
            if traceback:
                raise
            terminal.show_error(_message_of(error))
            raise typer.Exit(1) from error

    flat = [
        member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for member in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]
    flat.append(_TRACEBACK)
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def _message_of(error: Exception) -> str:
    if isinstance(error, ExportError):
        return str(error)
    return f"Unexpected {type(error).__name__}: {brief(error)}\n  Add --traceback to see where it came from."
