"""Loads a program, and finds inputs that take its paths in eager."""

import itertools
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch

_ROWS = [1, 2, 3, 4, 5, 6]
_RANGES = [(-2, 3), (-3, 2), (-1, 1), (-3, 3), (1, 3), (-3, -1), (0, 0)]
_POOL_SIZE = 60
_PATIENCE = 10  # inputs in a row that take no new arc
_MOST_LINES = 2000
_LARGEST_EXACT = 2**20


@dataclass(frozen=True)
class Sample:
    """An input, and what eager returns for it."""

    x: np.ndarray
    results: tuple[Any, ...]


class _Endless(BaseException):
    """Stops a program that shrinking has left with an endless loop."""


@contextmanager
def loaded(code: CodeType) -> Iterator[ModuleType]:
    """The program as a newly imported module, with none of the state that earlier calls left."""
    module = ModuleType("fuzzed_program")
    module.__file__ = code.co_filename
    sys.modules[module.__name__] = module
    try:
        exec(code, vars(module))
        yield module
    finally:
        sys.modules.pop(module.__name__, None)


def samples_of(code: CodeType, seed: int) -> list[Sample]:
    """Inputs that eager accepts, drawn until they stop reaching new arcs between lines.

    Those that reach no new arc stay, since they cost little to run and may diverge within a line.
    """
    samples: list[Sample] = []
    reached: set[tuple[int, int]] = set()
    idle = 0
    for x in itertools.islice(_pool(seed), _POOL_SIZE):
        arcs: set[tuple[int, int]] = set()
        if (results := _results(code, x, arcs)) is None:
            continue
        samples.append(Sample(x, results))
        idle = idle + 1 if arcs <= reached else 0
        reached |= arcs
        if idle == _PATIENCE:
            break
    return samples


def _pool(seed: int) -> Iterator[np.ndarray]:
    """Rows of three. Any six inputs in a row have every length, and any seven every range of values."""
    rng, values = random.Random(seed), np.random.default_rng(seed)
    lengths, ranges = (itertools.cycle(rng.sample(each, len(each))) for each in (_ROWS, _RANGES))
    for rows, (low, high) in zip(lengths, ranges):
        yield values.integers(low, high, (rows, 3), endpoint=True).astype(np.float32)


def _results(code: CodeType, x: np.ndarray, arcs: set[tuple[int, int]]) -> tuple[Any, ...] | None:
    """What the program returns, or None if it raises or gives anything but small numbers and tensors."""
    last_line = lines_run = 0

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal last_line, lines_run
        if frame.f_code.co_filename != code.co_filename:
            return None
        arcs.add((last_line, frame.f_lineno))
        last_line, lines_run = frame.f_lineno, lines_run + 1
        if lines_run > _MOST_LINES:
            raise _Endless
        return trace

    outer_trace = sys.gettrace()
    try:
        with loaded(code) as module, torch.no_grad():
            sys.settrace(trace)
            returned = module.model(torch.tensor(x))
    except (Exception, _Endless):
        return None
    finally:
        sys.settrace(outer_trace)
    results = returned if type(returned) is tuple else (returned,)
    results = tuple(r.detach().numpy() if isinstance(r, torch.Tensor) else r for r in results)
    return results if results and lines_run <= _MOST_LINES and all(map(_is_comparable, results)) else None


def _is_comparable(result: Any) -> bool:
    if isinstance(result, np.ndarray):
        return not (np.abs(result) > _LARGEST_EXACT).any()
    return type(result) in (bool, float) or (type(result) is int and abs(result) <= _LARGEST_EXACT)
