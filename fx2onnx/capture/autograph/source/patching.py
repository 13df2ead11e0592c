"""Swaps rewritten code into the functions that use it, for the length of a trace."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, FunctionType

from fx2onnx.capture.environment.locations import codes_within
from fx2onnx.capture.environment.patches import patched


class CodePatches:
    """The rewritten code of one export, and the function objects that it is swapped into."""

    def __init__(self) -> None:
        self._rewritten: dict[CodeType, CodeType] = {}
        self._ours: set[CodeType] = set()
        self._originals: dict[CodeType, CodeType] = {}  # of the code that defines a rewritten function
        self._functions: dict[FunctionType, None] = {}
        self._searched_files: set[str] = set()
        self._finished_frames: list[FrameType] = []

    def add(self, original: CodeType, rewritten: CodeType, stack: Iterable[FrameType] = ()) -> None:
        """Registers rewritten code. The frames of `stack` help to find the functions that use it."""
        self._rewritten[original] = rewritten
        self._ours.update(codes_within(rewritten))
        self._finished_frames += stack

    def covers(self, code: CodeType) -> bool:
        """Whether the code has been rewritten, or is the result of a rewrite."""
        return code in self._ours or code in self._rewritten

    def original_of(self, code: CodeType) -> CodeType:
        """The unpatched form of code that defines a rewritten function. Other code is its own."""
        return self._originals.get(code, code)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swaps the rewritten code in for the length of the block."""
        self._find_functions()
        with ExitStack() as stack:
            for function in self._functions:
                if (code := self._patched(function.__code__)) is not function.__code__:
                    stack.enter_context(patched(function, "__code__", code))
            yield

    def _patched(self, code: CodeType) -> CodeType:
        """The code with its rewrites, including those of nested functions that each call defines anew."""
        if code in self._rewritten:
            return self._rewritten[code]
        constants = [self._patched(c) if isinstance(c, CodeType) else c for c in code.co_consts]
        is_same = all(new is old for new, old in zip(constants, code.co_consts))
        if is_same:
            return code
        self._originals[updated := code.replace(co_consts=tuple(constants))] = code
        return updated

    def _find_functions(self) -> None:
        # Code does not know its functions. A finished frame knows one, even if the collector is frozen.
        candidates = gc.get_referents(*self._finished_frames)
        files = {code.co_filename for code in self._rewritten}
        if any("<locals>" in code.co_qualname for code in self._rewritten) and files != self._searched_files:
            candidates += gc.get_objects()
            self._searched_files = files
        found = (f for f in candidates if type(f) is FunctionType and f.__code__.co_filename in files)
        self._functions |= dict.fromkeys(found)
        self._finished_frames.clear()
