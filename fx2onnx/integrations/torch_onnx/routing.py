"""Puts fx2onnx in the place of torch's exporters, and puts them back."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from fx2onnx.api.export import export
from fx2onnx.capture.environment.patches import patched
from fx2onnx.core.errors import InputError
from fx2onnx.extensions import registered
from fx2onnx.integrations.torch_onnx.entry_points import entry_points
from fx2onnx.integrations.torch_onnx.exporting import export_for_torch
from fx2onnx.pipeline.options import Options
from fx2onnx.targets import target_named


@dataclass(eq=False)
class Backend:
    """One active `torch_onnx_backend` block: its options, and how many exports it has served."""

    options: dict[str, Any]
    calls: int = 0


_lock = threading.Lock()
_backends: list[Backend] = []  # the innermost is last
_patches = ExitStack()


@contextmanager
def torch_onnx_backend(**options: Any) -> Iterator[None]:
    """A context in which `torch.onnx.export` is done by fx2onnx, in every thread.

    It takes the keyword options of `fx2onnx.export`, such as `target`. They apply wherever the call of
    `torch.onnx.export` does not say otherwise.
    """
    with routing(options):
        yield


@contextmanager
def routing(options: dict[str, Any]) -> Iterator[Backend]:
    """Patches torch's entry points for the block, and yields the `Backend` that serves them."""
    _check(options)
    backend = Backend(options)
    with _lock:
        if not _backends:
            for module, name, dynamo in entry_points():
                _patches.enter_context(patched(module, name, _wrapper(getattr(module, name), dynamo)))
        _backends.append(backend)
    try:
        yield backend
    finally:
        with _lock:  # threads may leave in any order
            _backends.remove(backend)
            if not _backends:
                _patches.close()


def _wrapper(original: Callable[..., Any], dynamo: bool | None) -> Callable[..., Any]:
    """The replacement for an entry point, which sends calls to the innermost backend."""
    signature = inspect.signature(original)

    @functools.wraps(original)  # callers read the signature to learn what torch supports
    def routed(*args: Any, **kwargs: Any) -> Any:
        if not (active := _backends[-1:]):  # someone kept this function past the end of the block
            return original(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        if dynamo is not None:
            # torch passes on every argument, so the ones at their default were most likely left out.
            given = {n: v for n, v in given.items() if v is not signature.parameters[n].default}
            given["dynamo"] = dynamo
        active[0].calls += 1
        return export_for_torch(given, active[0].options)

    return routed


def _check(options: dict[str, Any]) -> None:
    parameters = inspect.signature(export).parameters.values()
    known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "kwargs"]
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"torch_onnx_backend has no option {unknown[0]!r}. It takes {', '.join(known)}.")
    Options(
        target=target_named(options.get("target", "portable")),
        opset_version=options.get("opset_version"),
        extensions=registered(options.get("custom_translation_table")),
    )
