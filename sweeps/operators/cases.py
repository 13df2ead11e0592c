"""Turns an operator's OpInfo samples into one function to export, and the inputs to try it on."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

DTYPES = ("float32", "float16", "int64", "bool")
SIZES = ("static", "dynamic")

_OPERATORS = {info.full_name: info for info in op_db}


@dataclass(frozen=True)
class Case:
    operator: str
    dtype: str
    sizes: str
    vmap: bool = False  # whether the operator is called under `torch.vmap`
    batch_only: bool = False  # whether dynamic sizes are those of the first axis alone

    def __str__(self) -> str:
        return f"{self.operator} {self.dtype} {self.sizes}{' vmap' * self.vmap}{' batch' * self.batch_only}"

    def varying_sizes(self, x: Tensor) -> torch.Size:
        """The leading sizes that may vary, if sizes are dynamic."""
        return x.shape[:1] if self.batch_only else x.shape


def all_cases(vmap: bool = False, batch_only: bool = False) -> list[Case]:
    return [
        Case(name, dtype, sizes, vmap, batch_only)
        for name, info in sorted(_OPERATORS.items())
        for dtype in DTYPES
        if info.supports_dtype(getattr(torch, dtype), "cpu")
        for sizes in SIZES
    ]


class Sample:
    """One call of an operator, whose tensors can be swapped for others."""

    def __init__(self, function: Any, given: Any) -> None:
        self._function = function
        self._leaves, self._layout = pytree.tree_flatten(((given.input, *given.args), given.kwargs))
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]

    def __call__(self, tensors: Iterator[Tensor]) -> list[Any]:
        filled = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(filled, self._layout)
        return [leaf for leaf in pytree.tree_leaves(self._function(*args, **kwargs)) if leaf is not None]

    @property
    def signature(self) -> str:
        """Everything but the tensors' contents."""
        return repr([(x.dtype, x.shape) if isinstance(x, Tensor) else x for x in self._leaves])

    def result_count(self, tensors: Sequence[Tensor]) -> int:
        """0 where eager gives no one answer: it raises, or draws random numbers."""
        try:
            with _NoRandomNumbers():
                return len(self(iter(copies(tensors))))
        except Exception:
            return 0


class MappedSample(Sample):
    """A sample under `torch.vmap`. Its batch is made of `items`, which are draws of one signature.

    Only the first `mapped` tensors get the batch axis, and the others are shared.
    """

    def __init__(self, items: Sequence[Sample], mapped: int) -> None:
        self._item = first = items[0]
        self._dims = tuple(0 if index < mapped else None for index in range(len(first.tensors)))
        columns = zip(*(item.tensors for item in items))
        self.tensors = [c[0] if dim is None else torch.stack(c) for c, dim in zip(columns, self._dims)]

    def __call__(self, tensors: Iterator[Tensor]) -> list[Any]:
        given = [next(tensors) for _ in self._dims]
        return torch.vmap(lambda *items: self._item(iter(items)), self._dims)(*given)

    @property
    def signature(self) -> str:
        return self._item.signature


class _NoRandomNumbers(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        state = torch.get_rng_state()
        result = op(*args, **(kwargs or {}))
        if not torch.equal(state, torch.get_rng_state()):
            raise RuntimeError(f"{op} draws random numbers")
        return result


class Trial(torch.nn.Module):
    """Several samples of a case as one model. `inputs` holds the example, then others to try."""

    def __init__(self, case: Case, count: int, seed: int) -> None:
        super().__init__()
        pairs = list(zip(_draw(case, 2 * seed), _draw(case, 2 * seed + 1)))
        random.Random(f"{case} {seed}").shuffle(pairs)
        self.samples: list[Sample] = []
        self.inputs: list[list[Tensor]] = [[] for _ in range(3 if case.sizes == "dynamic" else 2)]
        for example, other in pairs:
            is_dense = all(tensor.layout == torch.strided for tensor in example.tensors)
            if len(self.samples) == count or not is_dense:
                continue
            if case.vmap:  # every second sample maps its first tensor alone
                example, other = _mapped(example, other, 1 if len(self.samples) % 2 else len(example.tensors))
            self._add(case, example, other)

    def forward(self, tensors: Sequence[Tensor]) -> list[Any]:
        supply = iter(tensors)
        return [result for sample in self.samples for result in sample(supply)]

    def _add(self, case: Case, example: Sample, other: Sample) -> None:
        if not (results := example.result_count(example.tensors)):
            return
        self.samples.append(example)
        fresh = other.tensors if other.signature == example.signature else example.tensors
        for inputs, tensors in zip(self.inputs, (example.tensors, fresh, [_smaller(case, x) for x in fresh])):
            is_valid = tensors is example.tensors or example.result_count(tensors) == results
            inputs += copies(tensors if is_valid else example.tensors)


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]


def _draw(case: Case, seed: int) -> list[Sample]:
    info = _OPERATORS[case.operator]
    torch.manual_seed(seed)
    return [Sample(info.op, s) for s in info.sample_inputs("cpu", getattr(torch, case.dtype), set_seed=False)]


def _mapped(example: Sample, other: Sample, mapped: int) -> tuple[Sample, Sample]:
    """Two batches, each of both draws."""
    if other.signature != example.signature:
        other = example
    return MappedSample([example, other, other], mapped), MappedSample([other, example, other], mapped)


def _smaller(case: Case, x: Tensor) -> Tensor:
    """Sizes stay above 1, so that what broadcasts is as in the example."""
    return x[tuple(slice(max(size - 1, 2)) for size in case.varying_sizes(x))]
