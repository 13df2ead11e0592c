"""Finds a decoder's state by running it for two steps, and checks that carrying it changes no logits."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from fx2onnx.capture.environment.eager import copied
from fx2onnx.core.pytree import Path, leaves
from fx2onnx.integrations.transformers.state.branchless import (
    CannotCarry,
    of_new_tokens,
    replacements_for,
    slowly_growing_axis,
    with_whole_past,
)
from fx2onnx.integrations.transformers.state.modules import (
    Attribute,
    lent_to_modules,
    store,
    tensor_attributes,
)
from fx2onnx.integrations.transformers.state.specs import PAST_LENGTH, StateSpec, input_name
from fx2onnx.integrations.transformers.state.step import SeveralTokens, Step, Tensors, tokens_in

InputsFor = Callable[[Tensor, Tensor], dict[str, Any]]  # from new ids, and a mask that covers the past too

_LEAST_TOLERANCE, _ROUNDINGS = 2e-3, 16  # of the logits' relative error; the second counts epsilons


@torch.no_grad()
def observe(
    model: Any, parameter: str, state: Any, prompt: dict[str, Any], following: dict[str, Any]
) -> Step:
    """The step of a model that takes its state as `parameter`, from the inputs of two calls in a row.

    `state` is what the model returned for the prompt, or None if it only fills a cache that it is given.
    """
    (batch, seen), new = tokens_in(prompt), tokens_in(following)[1]
    attributes: tuple[Attribute, ...] = ()
    if state is None:
        state, attributes = _kept_elsewhere(model, parameter, prompt)
    template = with_whole_past(state)

    def continued(inputs: Tensors) -> Any:
        state = copied(template)
        with lent_to_modules(model, state, attributes):
            model(**inputs, **{parameter: state}, use_cache=True)
        return state

    try:
        later, mask_covers_past = continued(following), True
    except RuntimeError:
        if "attention_mask" not in following:
            raise
        mask = of_new_tokens(following["attention_mask"], new)
        later, mask_covers_past = continued(following | {"attention_mask": mask}), False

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
        raise CannotCarry("keeps no state")
    if (
        counters
        and "attention_mask" not in following
        and all(PAST_LENGTH not in s.sizes for s in specs.values())
    ):
        raise CannotCarry("counts its tokens, and takes no mask to count them by")
    return Step(
        parameter, template, specs, frozenset(counters), replacements_for(model), attributes, mask_covers_past
    )


def _kept_elsewhere(model: Any, parameter: str, prompt: Tensors) -> tuple[Any, tuple[Attribute, ...]]:
    """A cache that the prompt has filled, with the tensors that it assigned to modules, and their places."""
    cache, before = DynamicCache(config=model.config), tensor_attributes(model)
    model(**prompt, **{parameter: cache}, use_cache=True)
    assigned = {place: x for place, x in tensor_attributes(model).items() if x is not before.get(place)}
    store(cache, assigned)
    return cache, tuple(assigned)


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
    length, prompt = ids.shape[1], ids.shape[1] - 5

    def call(start: int, end: int) -> dict[str, Any]:
        return inputs_for(ids[:, start:end], mask[:, :end])

    def forgets(form: SeveralTokens) -> bool:
        def following(rows: int, count: int) -> dict[str, Any]:
            text = ids[:1, : prompt + count].repeat(rows, 1)
            return inputs_for(text[:, prompt:], torch.ones_like(text))

        return _forgets(replace(step, several_tokens=form), model, past, following)

    logits, past = step(model, step.start(len(ids)), call(0, prompt))
    if best := next((f for f in (SeveralTokens.AT_ONCE, SeveralTokens.ONE_BY_ONE) if not forgets(f)), None):
        cuts = [prompt, prompt + 1, length - 1, length]  # the last token shows what several left
    else:
        best, cuts = SeveralTokens.ONLY_AS_PROMPT, [*range(prompt, length + 1)]
    if best is SeveralTokens.ONE_BY_ONE:  # which takes the prompt in another way too
        logits, past = replace(step, several_tokens=best)(model, step.start(len(ids)), call(0, prompt))

    step, pieces = replace(step, several_tokens=best), [logits]
    for start, end in pairwise(cuts):
        logits, past = step(model, past, call(start, end))
        pieces.append(logits)
    expected = model(**call(0, length), use_cache=False)[0]
    got, wanted = (logits[mask.bool()].float() for logits in (torch.cat(pieces, 1), expected))
    is_ruled_out = wanted.isneginf() & got.isneginf()
    got, wanted = (logits.masked_fill(is_ruled_out, 0) for logits in (got, wanted))
    error = float(((got - wanted).norm(dim=1) / wanted.norm(dim=1)).nan_to_num(torch.inf).max())
    if error > max(_LEAST_TOLERANCE, _ROUNDINGS * torch.finfo(model.dtype).eps):
        raise CannotCarry(f"gives other logits from its state than from the whole text (by {error:.1%})")
    return step


def _forgets(step: Step, model: nn.Module, past: Tensors, following: Callable[[int, int], Tensors]) -> bool:
    """Whether there is a kind of fixed-size state that one token reads, and several do not.

    NaN shows this exactly, where the state's share in the logits may be below any tolerance. Each kind is
    poisoned in a copy of the first text, of which `following(rows, count)` gives the next tokens.
    """
    fixed = [spec for spec in step.specs.values() if not spec.growing_axes and spec.dtype.is_floating_point]
    if not (kinds := list(dict.fromkeys(spec.kind for spec in fixed))):
        return False
    poisoned = {name: tensor[[0] * len(kinds)] for name, tensor in past.items()}
    for spec in fixed:
        poisoned[spec.name][kinds.index(spec.kind)] = torch.nan

    def is_read_by(count: int) -> Tensor:
        return step(model, poisoned, following(len(kinds), count))[0].isnan().flatten(1).any(1)

    is_unread = ~is_read_by(3)
    return bool(is_unread.any() and (is_unread & is_read_by(1)).any())
