"""Keeps an eager run from going on for ever, and from advancing any random generator."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fx2onnx.capture.environment.eager import forked_python_generators

_SPARSE_MAKERS = (torch.sparse_coo_tensor, torch.sparse_csr_tensor)


class Overrun(BaseException):
    """The model has used up its calls of torch. A BaseException, so that the model does not catch it."""


class _CountingOperators(TorchDispatchMode):
    """Counts operators, for a loop in TorchScript, which calls none of torch's Python functions."""

    def __init__(self, count: Callable[[], None]) -> None:
        super().__init__()
        self._count = count

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._count()
        return op(*args, **(kwargs or {}))


class Supervisor(TorchFunctionMode):
    """Counts the model's calls of torch, and notes the generators that it passes to them."""

    def __init__(self, most_calls: float = math.inf, counts_operators: bool = False) -> None:
        super().__init__()
        self._operators = _CountingOperators(self.count) if counts_operators else nullcontext()
        self.calls = 0
        self.drew_random_numbers = False  # from torch; known once `running` has ended
        self._most_calls = most_calls
        self._generators: dict[torch.Generator, torch.Tensor] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Supervises the enclosed code, and restores every random generator afterwards."""
        gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
        with forked_python_generators(), torch.random.fork_rng(devices=gpus):
            before = _torch_state(gpus)
            try:
                with self, self._operators:
                    yield
                is_advanced = not torch.equal(before, _torch_state(gpus))
                self.drew_random_numbers = is_advanced or bool(self._generators)
            finally:
                for generator, state in self._generators.items():
                    generator.set_state(state)

    def count(self) -> None:
        """Counts one call. Raises `Overrun` if there have been too many."""
        self.calls += 1
        if self.calls > self._most_calls:
            raise Overrun

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling():  # as it is for the bodies of torch.cond
            self.count()
            if isinstance(generator := kwargs.get("generator"), torch.Generator):
                self._generators.setdefault(generator, generator.get_state())
            if func in _SPARSE_MAKERS:  # torch's kernels corrupt memory if a generated index is out of range
                kwargs = kwargs | {"check_invariants": True}
        return func(*args, **kwargs)


def _torch_state(gpus: list[int]) -> torch.Tensor:
    return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])
