"""One step of a decoder as a function of the tensors that it carries."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fx2onnx.capture.autograph.recurrences import rolling_up_recurrences
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.pytree import Path, leaves, map_leaves
from fx2onnx.core.symbolic import expr_of
from fx2onnx.integrations.transformers.state.branchless import (
    Replacement,
    of_new_tokens,
    recur_token_by_token,
    replacing,
)
from fx2onnx.integrations.transformers.state.modules import Attribute, lent_to_modules
from fx2onnx.integrations.transformers.state.specs import PAST_LENGTH, StateSpec

Tensors = Mapping[str, Tensor]


class SeveralTokens(enum.Enum):
    """How a model can take several tokens on top of its state, from best to worst."""

    AT_ONCE = enum.auto()
    ONE_BY_ONE = enum.auto()  # in its recurrences
    ONLY_AS_PROMPT = enum.auto()


@dataclass(frozen=True)
class Step:
    """How to hand a model its state, and take it back."""

    parameter: str  # of `forward`
    template: Any  # the model's own state after a prompt
    specs: Mapping[Path, StateSpec]  # by their place in the template
    counters: frozenset[Path]  # the places that hold the number of tokens so far
    replacements: list[Replacement]
    attributes: tuple[Attribute, ...]  # the state that is in its modules
    mask_covers_past: bool = True  # whether the model expects that; the graph's mask always does
    several_tokens: SeveralTokens = SeveralTokens.AT_ONCE

    def start(self, batch: int) -> dict[str, Tensor]:
        """The state before the first token."""
        return {spec.key: spec.start(batch) for spec in self.specs.values()}

    def __call__(
        self, model: nn.Module, past: Tensors, inputs: Tensors, **settings: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits of the new tokens, and the state after them. `past` is left as it is."""
        batch, new = tokens_in(inputs)
        torch._check(new >= 1)  # so that `x[-new:]` keeps its size, and all layers trace alike
        inputs, seen = dict(inputs), self._tokens_held(past)
        if (mask := inputs.get("attention_mask")) is not None:
            if seen is None:
                seen = mask.shape[1] - new
            else:  # the reshape states that the mask covers past and new tokens, so no branch has to pad it
                mask = mask.reshape(batch, seen + new)
            inputs["attention_mask"] = mask if self.mask_covers_past else of_new_tokens(mask, new)
        state = self._filled(past, seen)
        if self.several_tokens is SeveralTokens.ONE_BY_ONE:
            recur_token_by_token(state, new)
        elif self.several_tokens is SeveralTokens.ONLY_AS_PROMPT:
            _require(
                (seen == 0) | (new == 1),
                "The model forgets part of its state when it is given several tokens.",
            )
        with (
            replacing(self.replacements),
            lent_to_modules(model, state, self.attributes),
            rolling_up_recurrences(),
        ):
            logits = model(**inputs, **settings, **{self.parameter: state}, use_cache=True)[0]
        after = dict(leaves(state))
        present: dict[str, Tensor] = {}
        for path, spec in self.specs.items():
            # Branches blur the sizes, and a runtime that binds outputs needs those of the input.
            sizes = [now if isinstance(n, str) else n for n, now in zip(spec.sizes, after[path].shape[1:])]
            present[spec.key] = after[path].reshape(batch, *sizes)
        return logits, present

    def _tokens_held(self, past: Tensors) -> int | None:
        """How many tokens came before, if a tensor has an entry for each."""
        for spec in self.specs.values():
            if PAST_LENGTH in spec.sizes:
                return past[spec.name].shape[1 + spec.sizes.index(PAST_LENGTH)]
        return None

    def _filled(self, past: Tensors, seen: Any) -> Any:
        def fill(path: Path, leaf: Any) -> Any:
            if path in self.specs:
                return past[self.specs[path].name].clone()  # models update their state in place
            if path in self.counters:
                return torch.full(leaf.shape, seen, dtype=leaf.dtype) if isinstance(leaf, Tensor) else seen
            return leaf

        return map_leaves(fill, self.template)


def tokens_in(inputs: Tensors) -> tuple[int, int]:
    """The number of texts in a call, and of new tokens in each."""
    tokens = inputs["input_ids" if "input_ids" in inputs else "inputs_embeds"]
    return tokens.shape[0], tokens.shape[1]


def _require(condition: Any, reason: str) -> None:
    """Refuses other calls: in eager at once, and in a trace by a run-time check, with a warning."""
    if isinstance(condition, torch.SymBool):
        shape_env = active_tracer().shape_env
        shape_env.guard_handler.assume_with_check(expr_of(shape_env.unwrap(condition)), reason)
    elif not condition:
        raise ValueError(reason)
