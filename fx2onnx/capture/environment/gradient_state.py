"""Keeps what autograd holds on the model's tensors: their gradients, their hooks and `requires_grad`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor


@contextmanager
def preserving_gradients(tensors: Iterable[Tensor], lends_copies: bool = False) -> Iterator[None]:
    """Restores the leaves among the tensors when the block ends.

    With `lends_copies`, the block gets copies of the gradients, since a real `backward` adds in place.
    """
    saved = [(x, x.grad, x.requires_grad, set(x._backward_hooks or ())) for x in tensors if x.is_leaf]
    try:
        for x, gradient, _, _ in saved if lends_copies else ():
            if gradient is not None:
                x.grad = gradient.clone()
        yield
    finally:
        for x, gradient, requires_grad, hooks in saved:
            if x.requires_grad != requires_grad:
                x.requires_grad = requires_grad
            if x.grad is not gradient:
                x.grad = gradient
            for key in set(x._backward_hooks or ()) - hooks:
                del x._backward_hooks[key]  # type: ignore[union-attr]
