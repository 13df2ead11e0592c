"""Detects the uses of a proxy that raise no guard: `is`, `id`, hashing, and conversion to text."""

import dis
import enum
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from fx2onnx.capture.autograph.paths.exceptions import implements_python
from fx2onnx.capture.autograph.paths.paths import Paths, active_paths
from fx2onnx.capture.autograph.source import syntax
from fx2onnx.capture.environment.locations import codes_within, is_installed, is_users
from fx2onnx.capture.environment.monitoring import Monitor
from fx2onnx.capture.environment.patches import patched
from fx2onnx.capture.environment.signals import Abort
from fx2onnx.capture.tracer.tensors import Traced
from fx2onnx.core.errors import Problem, WarningKind
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, Symbolic

IDENTITY = "a value is one of several objects, whose identity is then tested"


class _Tested(enum.Flag):
    """What a piece of code tests the identity of."""

    FLAGS = enum.auto()
    OBJECTS = enum.auto()


class UnguardedUses(Monitor):
    """Finds the functions that may test a proxy's identity, so that they can be rewritten."""

    def __init__(self, paths: Paths, guarding_frame: Callable[[], FrameType]) -> None:
        self._paths, self._guarding_frame = paths, guarding_frame
        self._testing: list[FrameType] = []
        self._given_a_proxy: dict[FrameType, list[Any]] = {}
        self._given_a_table: list[FrameType] = []  # a dict whose symbolic keys only rewritten code finds
        self._making_flags: set[CodeType] = set()

    def on_call(self, frame: FrameType) -> None:
        if _identity_tests(frame.f_code):
            self._testing.append(frame)
            self._look_into(frame)
        if self._paths.symbolic_dicts and any(
            id(value) in self._paths.symbolic_dicts for value in frame.f_locals.values()
        ):
            self._given_a_table.append(frame)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Patches the proxy classes, for the length of the block, to report their unguarded uses."""
        reports: dict[tuple[type, str], Callable[[Any, FrameType], None]] = {
            (torch.SymBool, "__init__"): self._on_new_flag,
            (Traced, "__hash__"): self._on_hash,
            **dict.fromkeys(
                itertools.product((*SYMBOLIC_TYPES, Traced), ("__repr__", "__format__")), self._on_text
            ),
        }
        with ExitStack() as stack:
            for (owner, name), report in reports.items():
                method = _any_format if name == "__format__" else getattr(owner, name)
                stack.enter_context(patched(owner, name, _reporting(method, report)))
            yield

    def misled_frames(self) -> list[FrameType]:
        """One frame for each function whose `is` may have met a proxy.

        In an installed package that is taken to need the proxy in a variable, or a flag made on the spot.
        """
        present = _Tested.FLAGS if self._making_flags else _Tested(0)
        present |= _Tested.OBJECTS if self._paths.joined or self._paths.replaced_lists else _Tested(0)
        found = {frame.f_code: frame for frame in self._given_a_table}
        for frame in self._testing:
            code = frame.f_code
            if tested := _identity_tests(code) & present:
                self._look_into(frame)
                makes_flags = _Tested.FLAGS in tested and code in self._making_flags
                if frame in self._given_a_proxy or (
                    code not in found and (makes_flags or not is_installed(code.co_filename))
                ):
                    found[code] = frame
        return list(found.values())

    def keep_proxies_from(self, frame: FrameType) -> None:
        """Escalates or aborts if a proxy reached this frame, whose function cannot be rewritten."""
        for proxy in self._given_a_proxy.get(frame, ()):
            if (joined := self._paths.joined.get(id(proxy))) is not None:
                joined.escalate(IDENTITY)
            what = "A flag that varies is tested with `is`, in a function that cannot be rewritten."
            location = self._paths.tracer.locator.among(iter([(frame, frame.f_code.co_firstlineno)]))
            raise Abort(Problem(what, location, "Test the flag itself, as in `if flag:`."))

    def _look_into(self, frame: FrameType) -> None:
        tested, joined = _identity_tests(frame.f_code), self._paths.joined
        for value in frame.f_locals.values() if joined or self._making_flags else ():
            is_flag = type(value) is torch.SymBool and _Tested.FLAGS in tested
            if is_flag or (id(value) in joined and _Tested.OBJECTS in tested):
                self._given_a_proxy.setdefault(frame, []).append(value)

    def _on_new_flag(self, flag: Any, caller: FrameType) -> None:
        if (
            is_users(frame := self._guarding_frame())
            and self._paths.tracer.shape_env.guard_handler is self._paths.guards
        ):
            self._making_flags.add(frame.f_code)

    def _on_hash(self, tensor: Any, caller: FrameType) -> None:
        joined = self._paths.joined.get(id(tensor))
        if joined is not None and (is_users(caller) or implements_python(caller)):
            joined.escalate(IDENTITY)

    def _on_text(self, proxy: Any, caller: FrameType) -> None:
        tracer, is_tensor = self._paths.tracer, type(proxy) is Traced
        varies = is_tensor or isinstance(tracer.shape_env.unwrap(proxy), Symbolic)
        if varies and is_users(caller) and syntax.keeps_text(caller):
            what = "A tensor" if is_tensor else "A number that varies"
            what += " is made into text, which holds a symbol's name and not its digits."
            remedy = "That does no harm in a message or a cache's key. Otherwise use the number itself."
            here = self._paths.made_text = tracer.locator.here()
            self._paths.guards.warnings.append(Problem(what, here, remedy, WarningKind.TEXT))


def _any_format(proxy: Any, specification: str) -> str:
    """`__format__` for a proxy, which accepts a number's format, as in `f"{loss:.3f}"`."""
    return str(proxy)


def _reporting(method: Callable[..., Any], report: Callable[[Any, FrameType], None]) -> Callable[..., Any]:
    def reporting(proxy: Any, *args: Any, **kwargs: Any) -> Any:
        if active_paths.get(None) is not None:  # and not in another thread
            report(proxy, sys._getframe(1))
        return method(proxy, *args, **kwargs)

    return reporting


@functools.lru_cache(maxsize=4096)
def _identity_tests(code: CodeType) -> _Tested:
    found = _Tested(0)
    if code.co_name == "<module>" or (code.co_name.startswith("<") and code.co_name != "<lambda>"):
        return found  # a comprehension counts as part of its function
    for inner in codes_within(code):
        found |= _Tested.OBJECTS if {"id", "is_", "is_not"}.intersection(inner.co_names) else found
        if dis.opmap["IS_OP"] not in inner.co_code[::2]:
            continue
        for operand, step in itertools.pairwise(dis.get_instructions(inner)):
            if step.opname == "IS_OP" and operand.opname != "LOAD_CONST":
                found |= _Tested.OBJECTS | _Tested.FLAGS
            elif step.opname == "IS_OP" and isinstance(operand.argval, bool):
                found |= _Tested.FLAGS
    return found
