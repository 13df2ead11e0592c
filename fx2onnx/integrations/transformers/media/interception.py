"""Runs a model only as far as one of its modules."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from fx2onnx.capture.environment.signals import as_in_eager


class _Reached(Exception):
    """Ends a run that has given what was wanted of it."""


def result_of(module: nn.Module, run: Callable[[], Any]) -> Any:
    """What the module returns first during `run`, which ends there."""
    return _intercepted(module.register_forward_hook, run)


def keywords_of(module: nn.Module, run: Callable[[], Any]) -> dict[str, Any]:
    """The keyword arguments of the module's first call during `run`, which ends there."""
    return _intercepted(partial(module.register_forward_pre_hook, with_kwargs=True), run)


def _intercepted(register: Callable[..., Any], run: Callable[[], Any]) -> Any:
    found = []

    def stop(module: nn.Module, args: Any, wanted: Any) -> None:
        found.append(wanted)
        raise as_in_eager(_Reached())

    with register(stop), suppress(_Reached):
        run()
    return found[0]
