"""Whether the model would catch an exception, were one raised where the trace now is.

This reads bytecode, so it holds for code that has no source and for code that was rewritten.
"""

import bisect
import contextlib
import dis
import enum
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from fx2onnx.capture.environment.locations import (
    FrameKind,
    Locator,
    frame_kind_of,
    is_models,
    is_ours,
    is_users,
)
from fx2onnx.capture.environment.monitoring import Monitor

OPERATOR_ERRORS = (torch.linalg.LinAlgError, IndexError, ValueError)  # the first is a RuntimeError
_EXITS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_UNKNOWN: Any = object()


class _Outcome(enum.Enum):
    """What a frame may do with an exception, from the least to the most."""

    PROPAGATED = 0
    REPLACED = 1  # by one of any class
    SWALLOWED = 2


class Handlers(Monitor):
    """The `except` clauses and context managers of the model that are active."""

    def __init__(self, locator: Locator) -> None:
        self._locator = locator
        self._managers: list[Any] = []
        self._swallowing: dict[int, CodeType] = {}  # the code that has run and can swallow an exception
        self._is_set_aside = False

    def on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_exceptiontable and _Bytecode.of(code).can_swallow:
            self._swallowing[id(code)] = code

    def on_library_call(self, frame: FrameType) -> None:
        code = frame.f_code
        manager = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if code.co_name == "__enter__" and _may_swallow(manager):
            self._managers.append(manager)
        elif code.co_name == "__exit__":
            self._managers = [other for other in self._managers if other is not manager]

    def would_catch(self, raised: type[BaseException] | None) -> bool:
        """Whether the model might carry on after an exception of this class, or of any class for None."""
        is_protocol = raised is not None and issubclass(raised, (StopIteration, AttributeError, LookupError))
        return self.has_handler_for(raised, is_protocol)

    def has_handler_for(self, raised: type[BaseException] | None, is_protocol: bool = False) -> bool:
        """As `would_catch`, but Python's own protocols count only if `is_protocol` is set."""
        if not (is_protocol or self._may_have_one()):
            return False
        for frame in self._locator.frames():
            if is_protocol and _ends_a_protocol(frame, raised):
                return True
            if frame.f_code.co_exceptiontable and is_users(frame):
                if (outcome := _outcome_in(frame, raised)) is _Outcome.SWALLOWED:
                    return True
                raised = None if outcome is _Outcome.REPLACED else raised
        return any(_swallows(manager, raised) for manager in self._managers)

    def would_catch_an_operator(self) -> bool:
        """Whether the model has a handler here for what torch's kernels raise."""
        return not self._is_set_aside and self._may_have_one() and any(map(self.would_catch, OPERATOR_ERRORS))

    def _may_have_one(self) -> bool:
        """Whether any handler may be active. This quick test runs for every operator."""
        frame: FrameType | None = sys._getframe(1) if self._swallowing else None
        while frame is not None and id(frame.f_code) not in self._swallowing:
            frame = frame.f_back
        return frame is not None or bool(self._managers)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Ignores the model's handlers within the block, for operators of the tracer's that cannot fail."""
        outer, self._is_set_aside = self._is_set_aside, True
        try:
            yield
        finally:
            self._is_set_aside = outer


def _ends_a_protocol(frame: FrameType, raised: Any) -> bool:
    """Whether Python itself may catch the exception, as `for`, `hasattr` and `Mapping.get` do."""
    if raised is None or not issubclass(raised, LookupError):
        return True
    if frame.f_code.co_name not in ("__getitem__", "__missing__") or (caller := frame.f_back) is None:
        return False
    is_subscript = dis.opname[caller.f_code.co_code[caller.f_lasti]].startswith(("BINARY_", "CACHE"))
    return not is_subscript or (not is_models(caller) and not is_ours(caller.f_code.co_filename))


def _may_swallow(manager: Any) -> bool:
    """Whether a context manager may swallow exceptions. Only `suppress` and the model's own do."""
    if isinstance(manager, contextlib.suppress):
        return True
    if inspect.isgenerator(generator := getattr(manager, "__dict__", {}).get("gen")):
        return frame_kind_of(generator.gi_code.co_filename) is FrameKind.USER
    code = getattr(getattr(type(manager), "__exit__", None), "__code__", None)
    return code is not None and frame_kind_of(code.co_filename) is FrameKind.USER and _may_return_true(code)


def _swallows(manager: Any, raised: type[BaseException] | None) -> bool:
    if isinstance(manager, contextlib.suppress):
        return raised is None or issubclass(raised, manager._exceptions)  # type: ignore[attr-defined]
    if inspect.isgenerator(generator := getattr(manager, "__dict__", {}).get("gen")):
        return (
            generator.gi_frame is not None
            and _outcome_in(generator.gi_frame, raised) is not _Outcome.PROPAGATED
        )
    return True


@functools.lru_cache(maxsize=256)
def _may_return_true(code: CodeType) -> bool:
    steps = _Bytecode.of(code).steps
    returns = [(steps[index - 1], step) for index, step in enumerate(steps) if step.opname in _EXITS]
    return not all(
        not step.argval
        if step.opname == "RETURN_CONST"
        else before.opname == "LOAD_CONST" and not before.argval and not step.is_jump_target
        for before, step in returns
    )


def _outcome_in(frame: FrameType, raised: type[BaseException] | None) -> _Outcome:
    bytecode = _Bytecode.of(frame.f_code)
    handler = bytecode.handler_at(frame.f_lasti)
    return (
        _Outcome.PROPAGATED
        if bytecode.always_propagates(handler)
        else bytecode.outcome(handler, raised, frame)
    )


class _Bytecode:
    """The instructions and exception table of one code object."""

    def __init__(self, code: CodeType) -> None:
        self.steps = list(dis.get_instructions(code))
        self._outcomes: dict[int | None, _Outcome] = {}
        self._offsets = [step.offset for step in self.steps]
        self._entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(code: CodeType) -> "_Bytecode":
        return _Bytecode(code)

    @functools.cached_property
    def can_swallow(self) -> bool:
        handlers = {self._index(entry.target) for entry in self._entries}
        return any(self.outcome(handler, None, None) is _Outcome.SWALLOWED for handler in handlers)

    def always_propagates(self, handler: int | None) -> bool:
        if handler not in self._outcomes:
            self._outcomes[handler] = self.outcome(handler, BaseException, None)
        return self._outcomes[handler] is _Outcome.PROPAGATED

    def handler_at(self, offset: int) -> int | None:
        covering = (entry for entry in self._entries if entry.start <= offset < entry.end)
        return next((self._index(entry.target) for entry in covering), None)

    def outcome(self, start: int | None, raised: Any, frame: FrameType | None) -> _Outcome:
        """The most that the handler at `start`, and those around it, may do with the exception."""
        outcome, seen, waiting = _Outcome.PROPAGATED, set(), [(start, raised)]
        while waiting:
            index, kind = state = waiting.pop()
            if state in seen:
                continue
            seen.add(state)
            if index is None:
                outcome = outcome if kind is raised else _Outcome.REPLACED
            elif self.steps[index].opname in _EXITS:
                return _Outcome.SWALLOWED
            else:
                waiting += self._successors(index, kind, frame)
        return outcome

    def _successors(self, index: int, raised: Any, frame: FrameType | None) -> list[tuple[int | None, Any]]:
        step = self.steps[index]
        if step.opname in ("RERAISE", "RAISE_VARARGS"):
            is_same = step.opname == "RERAISE" or step.arg == 0
            return [(self.handler_at(step.offset), raised if is_same else None)]
        if step.opname == "WITH_EXCEPT_START":  # what the manager does is judged by itself
            return [(self._next_jump(index) + 1, raised)]
        if step.opname == "CHECK_EXC_MATCH" and raised is not None and frame is not None:
            jump = self._next_jump(index)
            if (caught := self._operand(index - 1, frame)[0]) is not _UNKNOWN:
                return [(jump + 1 if issubclass(raised, caught) else self._target(jump), raised)]
        if step.opcode not in dis.hasjrel:
            return [(index + 1, raised)]
        is_always_taken = step.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD"))
        return [(self._target(index), raised), *([] if is_always_taken else [(index + 1, raised)])]

    def _operand(self, last: int, frame: FrameType) -> tuple[Any, int]:
        """The classes that the instructions up to `last` name, and the index of the one before those."""
        value, before = self._value(last, frame)
        classes = value if isinstance(value, tuple) else (value,)
        return (value if all(isinstance(item, type) for item in classes) else _UNKNOWN), before

    def _value(self, last: int, frame: FrameType) -> tuple[Any, int]:
        step = self.steps[last]
        if step.opname == "EXTENDED_ARG":
            return self._value(last - 1, frame)
        if self.steps[last + 1].is_jump_target:
            return _UNKNOWN, last
        if step.opname == "LOAD_GLOBAL":
            return frame.f_globals.get(step.argval, frame.f_builtins.get(step.argval, _UNKNOWN)), last - 1
        if step.opname in ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF"):
            return frame.f_locals.get(step.argval, _UNKNOWN), last - 1
        if step.opname == "LOAD_ATTR":
            owner, before = self._value(last - 1, frame)
            return inspect.getattr_static(owner, step.argval, _UNKNOWN), before
        if step.opname != "BUILD_TUPLE":
            return _UNKNOWN, last
        items, before = [], last - 1
        for _ in range(step.argval):
            item, before = self._value(before, frame)
            items.append(item)
        return tuple(items), before

    def _next_jump(self, index: int) -> int:
        return next(i for i in range(index, len(self.steps)) if self.steps[i].opcode in dis.hasjrel)

    def _target(self, index: int) -> int:
        return self._index(self.steps[index].argval)

    def _index(self, offset: int) -> int:
        return bisect.bisect_left(self._offsets, offset)
