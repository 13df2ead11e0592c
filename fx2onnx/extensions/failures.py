"""Failures in the user's own lowerings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fx2onnx.core.errors import Refusal, brief
from fx2onnx.extensions.registry import name_of_function


@contextmanager
def blaming(function: Callable[..., Any]) -> Iterator[None]:
    """Turns an exception into a refusal that names the function, so that it is not taken for our bug."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        name = name_of_function(function)
        raise Refusal(f"Your function {name} failed. {type(error).__name__}: {brief(error)}") from error
