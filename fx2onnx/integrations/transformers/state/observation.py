"""Finds a decoder's state by running it for two steps, and checks that carrying it changes no logits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fx2onnx.core.pytree import Path, leaves, map_leaves
from fx2onnx.integrations.transformers.state.branchless import (
    CannotCarry,
    of_new_tokens,
    replacements_for,
    slowly_growing_axis,
    with_whole_past,
)
from fx2onnx.integrations.transformers.state.specs import PAST_LENGTH, StateSpec, input_name
from fx2onnx.integrations.transformers.state.step import Step, Tensors

InputsFor = Callable[[Tensor, Tensor], dict[str, Any]]  # from new ids, and a mask that covers the past too

_LEAST_TOLERANCE, _ROUNDINGS = 2e-3, 16  # of the logits' relative error; the second counts epsilons


@torch.no_grad()
def observe(
    model: nn.Module, parameter: str, state: Any, seen: int, following: dict[str, Any], batch: int
) -> Step:
    """The step of a model that left `state` after `seen` tokens. `following` are the inputs of some more."""
    template = with_whole_past(state)
    new = following["input_ids" if "input_ids" in following else "inputs_embeds"].shape[1]
    mask_covers_past = True
    try:
        later = _after(model, parameter, template, following)
    except RuntimeError:
        if "attention_mask" not in following:
            raise
        mask, mask_covers_past = of_new_tokens(following["attention_mask"], new), False
        later = _after(model, parameter, template, following | {"attention_mask": mask})

    before, after = dict(leaves(template)), dict(leaves(later))
    if before.keys() != after.keys():
        raise CannotCarry("changes the structure of its state from step to step")
    specs: dict[Path, StateSpec] = {}
    counters = set()
    for path, old in before.items():
        if isinstance(old, Tensor) and old.ndim > 0 and len(old) == batch:
            specs[path] = _spec_of(path, old, after[path], (seen, seen + new), len(specs))
        elif _equals(old, seen) and _equals(after[path], seen + new):
            counters.add(path)
        elif not _equals(old, after[path]):
            raise CannotCarry(f"keeps {input_name(path)}, which is no tensor with a row for each text")
    if not specs:
        raise CannotCarry("returns no state")
    if counters and "attention_mask" not in following and all(PAST_LENGTH not in s.sizes for s in specs.values()):
        raise CannotCarry("counts its tokens, and takes no mask to count them by")
    return Step(parameter, template, specs, frozenset(counters), replacements_for(model), mask_covers_past)


def _after(model: nn.Module, parameter: str, state: Any, inputs: Tensors) -> Any:
    state = map_leaves(lambda _, leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, state)
    model(**inputs, **{parameter: state}, use_cache=True)
    return state


def _equals(a: Any, b: Any) -> bool:
    return a is b or bool(torch.as_tensor(a == b).all())


def _spec_of(path: Path, old: Tensor, new: Tensor, tokens: tuple[int, int], number: int) -> StateSpec:
    if old.ndim != new.ndim or old.dtype != new.dtype:
        raise CannotCarry(f"changes the rank or dtype of {input_name(path)} from step to step")
    sizes: list[int | str] = []
    for axis, lengths in list(enumerate(zip(old.shape, new.shape)))[1:]:
        if lengths == tokens:
            sizes.append(PAST_LENGTH)
        elif lengths[0] != lengths[1] or axis == slowly_growing_axis(path):
            sizes.append(f"past_length_{number}")  # two that are equal so far may still grow at other rates
        else:
            sizes.append(lengths[0])
    return StateSpec(input_name(path), tuple(sizes), old.dtype)


@torch.no_grad()
def checked(step: Step, model: Any, inputs_for: InputsFor, ids: Tensor) -> Step:
    """The step in a form that gives the logits of the whole text, from zeros and however the text is cut.

    `ids` has at least 3 rows and 10 columns. Raises `CannotCarry` if there is no such form.
    """
    mask = torch.ones_like(ids)
    mask[1, :2] = mask[2, :1] = 0
    length = ids.shape[1]
    # A prompt, one token, several, and one more to show what they left.
    cuts = pairwise([0, length - 5, length - 4, length - 1, length])
    calls = [inputs_for(ids[:, start:end], mask[:, :end]) for start, end in cuts]
    expected = model(**inputs_for(ids, mask), use_cache=False)[0]

    past = step(model, step.start(len(ids)), calls[0])[1]
    one, several = calls[1], inputs_for(ids[:, -5:-2], mask[:, :-2])
    if any(_ignored_kinds(step, model, past, one, several)):
        step = replace(step, is_token_by_token=True)
        if kind := next(_ignored_kinds(step, model, past, one, several), None):
            raise CannotCarry(f"ignores {kind} when it is given several tokens")

    past, pieces = step.start(len(ids)), []
    for call in calls:
        logits, past = step(model, past, call)
        pieces.append(logits)
    got, wanted = (logits[mask.bool()].float() for logits in (torch.cat(pieces, 1), expected))
    is_ruled_out = wanted.isneginf() & got.isneginf()
    got, wanted = (logits.masked_fill(is_ruled_out, 0) for logits in (got, wanted))
    error = float(((got - wanted).norm(dim=1) / wanted.norm(dim=1)).nan_to_num(torch.inf).max())
    if error > max(_LEAST_TOLERANCE, _ROUNDINGS * torch.finfo(model.dtype).eps):
        raise CannotCarry(f"gives other logits from its state than from the whole text (by {error:.1%})")
    return step


def _ignored_kinds(step: Step, model: nn.Module, past: Tensors, one: Tensors, several: Tensors) -> Iterator[str]:
    """The kinds of fixed-size state that one token reads, and several do not.

    NaN shows this exactly, where the state's share in the logits may be below any tolerance.
    """
    fixed = [spec for spec in step.specs.values() if not spec.growing_axes and spec.dtype.is_floating_point]
    for kind in dict.fromkeys(spec.kind for spec in fixed):
        poisoned = {**past, **{spec.name: past[spec.name] * torch.nan for spec in fixed if spec.kind == kind}}
        if not step(model, poisoned, several)[0].isnan().any() and step(model, poisoned, one)[0].isnan().any():
            yield kind
