"""Verifies a decoder by the tokens that it generates from its own cache.

PyTorch scores the graph's tokens. If it would have picked each one next, it generates the same.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fx2onnx.api.program import Program
from fx2onnx.capture.environment.eager import copied, preserving_state
from fx2onnx.capture.inputs.source import Source
from fx2onnx.core.errors import InputError, Problem, VerificationError
from fx2onnx.core.signature import Signature
from fx2onnx.integrations.huggingface.components import TokenAgreement
from fx2onnx.integrations.transformers.decoders import cache_in, decoder_inputs, longest_prompt
from fx2onnx.integrations.transformers.encoder_decoders import attended, encoder_of, run_decoder
from fx2onnx.integrations.transformers.examples.inputs import token_ids
from fx2onnx.integrations.transformers.loading.pretrained import Pretrained
from fx2onnx.integrations.transformers.state.specs import KEYS_AND_VALUES, state_of
from fx2onnx.runtime.target_session import deployed_session
from fx2onnx.verification.compare.comparison import describe_difference
from fx2onnx.verification.compare.tolerances import ErrorBudgets
from fx2onnx.verification.compare.trial import Strictness
from fx2onnx.verification.compare.variation import PERTURBED_RUNS, perturbing_layers

STEPS = 8


class _Generated(NamedTuple):
    tokens: Tensor  # [batch, step]
    logits: Tensor  # [batch, step, vocabulary]


@torch.no_grad()
def verify_decoder(pretrained: Pretrained, program: Program) -> TokenAgreement:
    """Checks generation from a left-padded batch and from one token, against PyTorch with no cache."""
    model = pretrained.model
    agreement = TokenAgreement()
    with closing(deployed_session(program.model)) as session:
        for lengths in ([longest_prompt(model), 2, 5], [1]):
            ids = token_ids(pretrained, len(lengths), max(lengths))
            mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
            feeds = decoder_inputs(model, ids, mask) | empty_past(program, len(ids))
            made = generate(program.model, session.run, feeds)
            whole = (
                torch.cat([ids, made.tokens[:, :-1]], 1),
                nn.functional.pad(mask, (0, STEPS - 1), value=1),
            )
            score = partial(model, **decoder_inputs(model, *whole), use_cache=False)
            agreement += compare_generated(program.model, model, made, score)
    return agreement


@torch.no_grad()
def verify_encoder_decoder(pretrained: Pretrained, encoder: Program, decoder: Program) -> TokenAgreement:
    """Checks generation by the two graphs together, against PyTorch."""
    model, (encode, example) = pretrained.model, encoder_of(pretrained)
    with closing(deployed_session(encoder.model)) as session:
        names = (str(value.name) for value in encoder.model.graph.outputs)
        encoded = attended(example.arguments, dict(zip(names, session.run(example.arguments))))
    with closing(deployed_session(decoder.model)) as session:
        return verify_attending(
            model, decoder, session.run, encoded, lambda: encode(**example.arguments)["last_hidden_state"]
        )


def verify_attending(
    model: PreTrainedModel,
    decoder: Program,
    run: Callable[[Any], Any],
    encoded: Mapping[str, Tensor],
    encode: Callable[[], Tensor],
) -> TokenAgreement:
    """Checks a decoder that attends to `encoded`, against PyTorch's decoder on the states of `encode`."""
    sources = (model.generation_config, model.config, model.config.get_text_config(decoder=True))
    starts = (getattr(source, "decoder_start_token_id", None) for source in sources)
    batch, mask = len(encoded["encoder_hidden_states"]), encoded.get("encoder_attention_mask")
    ids = torch.full((batch, 1), next((token for token in starts if isinstance(token, int)), 0))
    made = generate(decoder.model, run, {"input_ids": ids, **encoded, **empty_past(decoder, batch)})

    def score() -> list[Tensor]:
        # Token by token, as `generate` does. Given them at once, FSMT has no causal mask.
        states, cache, logits = encode(), None, []
        for token in [ids, *made.tokens[:, :-1].split(1, dim=1)]:
            cache = cache_in(result := run_decoder(model, token, states, mask, cache))
            logits.append(result[0])
        return [torch.cat(logits, 1)]

    return compare_generated(decoder.model, model, made, score)


@torch.no_grad()
def verify_continuation(
    graph: ir.Model, model: PreTrainedModel, source: Source, signature: Signature
) -> TokenAgreement:
    """Checks generation onward from an example that has a cache, if the graph's sizes allow."""
    feeds = signature.feeds(source.calls[0])
    if source.is_training() or not _can_continue(graph.graph, model, feeds):
        return TokenAgreement()
    with closing(deployed_session(graph)) as session:
        made = generate(graph, session.run, feeds)

    @preserving_state(model)
    def score() -> list[Tensor]:
        arguments = copy.deepcopy(copied(signature.arguments))  # the model grows this cache in place
        names, logits = signature.parameters.bind(source.calls[0]), []
        for tokens in made.tokens.split(1, dim=1):
            logits.append(source.model(**{name: arguments[name] for name in names})["logits"][:, -1])
            arguments |= _advanced(arguments, tokens)
        return [torch.stack(logits, 1)]

    return compare_generated(graph, model, made, score)


def _can_continue(graph: ir.Graph, model: PreTrainedModel, feeds: Mapping[str, Any]) -> bool:
    is_static = {value.name: [isinstance(size, int) for size in value.shape or ()] for value in graph.inputs}
    past = [name for name in feeds if name.startswith(KEYS_AND_VALUES) and ".encoder." not in name]
    ids = f"{_prefix_in(feeds)}input_ids"
    if not past or ids not in feeds or graph.outputs[0].name != "logits":
        return False
    presents = {str(value.name).replace("present.", KEYS_AND_VALUES) for value in graph.outputs}
    if is_static.keys() != feeds.keys() or not presents.issuperset(past):  # the file has other names
        return False
    moving = _advanced(feeds, feeds[ids][:, -1:])
    longest = getattr(model.config, "max_position_embeddings", None)
    return (
        not any(is_static[name][2] for name in past)
        and all(new.shape == feeds[name].shape or not is_static[name][1] for name, new in moving.items())
        and all(tensor.ndim == 2 for tensor in moving.values())
        and feeds.keys() <= {*moving, *past, *(name for name in feeds if "encoder" in name), "attention_mask"}
        and max(feeds[name].shape[2] for name in past) + feeds[ids].shape[1] + STEPS <= (longest or torch.inf)
    )


def _prefix_in(inputs: Mapping[str, Any]) -> str:
    return "decoder_" if inputs.get("decoder_input_ids") is not None else ""


def _advanced(inputs: Mapping[str, Any], tokens: Tensor, *, has_cache: bool = True) -> dict[str, Tensor]:
    """The new values of the inputs that change when `tokens` come next."""
    prefix = _prefix_in(inputs)
    following = {
        "input_ids": lambda _: tokens,
        "attention_mask": lambda mask: torch.ones_like(mask[..., -1:]),
        "position_ids": lambda positions: positions[..., -1:] + 1,
    }
    changed = {}
    for name, follow in following.items():
        if (old := inputs.get(prefix + name)) is not None:
            is_whole = name == "attention_mask" or not has_cache
            changed[prefix + name] = (
                torch.cat([old, follow(old)], -1) if is_whole else follow(old).to(old.dtype)
            )
    return changed


def empty_past(program: Program, batch: int) -> dict[str, Tensor]:
    """The feeds of a cache that holds no tokens."""
    return {spec.name: spec.start(batch) for spec in state_of(program.model.graph)}


def generate(graph: ir.Model, run: Callable[[Any], Any], feeds: Mapping[str, Any]) -> _Generated:
    """The tokens that the graph picks greedily, and their logits. `run` takes feeds and gives its outputs."""
    names = [str(value.name) for value in graph.graph.outputs]
    state = state_of(graph.graph)
    logits = []
    for step in range(STEPS):
        try:
            results = dict(zip(names, run(feeds)))
        except InputError as error:
            raise _mismatch(f"The graph fails at step {step + 1}: {error}") from None
        logits.append(results["logits"][:, -1].clone())
        past = {spec.name: results[spec.output_name] for spec in state if spec.output_name in results}
        feeds = {
            **feeds,
            **past,
            **_advanced(feeds, logits[-1].argmax(1, keepdim=True), has_cache=bool(past)),
        }
    stacked = torch.stack(logits, 1)
    return _Generated(stacked.argmax(2), stacked)


def compare_generated(
    graph: ir.Model, model: nn.Module, made: _Generated, score: Callable[[], Any]
) -> TokenAgreement:
    """Compares the generated logits with PyTorch's, which are the last steps of `score()[0]`."""
    expected, budget = score()[0][:, -STEPS:], ErrorBudgets(graph.graph)[graph.graph.outputs[0]]
    tolerance, wanted = Strictness().tolerance_for(budget), expected.argmax(2)
    perturbed = []
    if any(describe_difference(a, b, tolerance) for a, b in zip(made.logits.unbind(1), expected.unbind(1))):
        with perturbing_layers(model, torch.Generator().manual_seed(0)):
            perturbed = [score()[0][:, -STEPS:] for _ in range(PERTURBED_RUNS)]
    for step in range(STEPS):
        nearby = [logits[:, step] for logits in perturbed]
        if fault := describe_difference(made.logits[:, step], expected[:, step], tolerance, nearby):
            tokens = f"{made.tokens[:, step].tolist()}, and PyTorch {wanted[:, step].tolist()}"
            raise _mismatch(f"At step {step + 1} the graph picks {tokens}. The logits tensor {fault}")
    return TokenAgreement(wanted.numel(), int((wanted != made.tokens).sum()))


def _mismatch(what: str) -> VerificationError:
    remedy = "Do not generate with this graph."
    return VerificationError.of(
        Problem(what, None, remedy), headline="The graph does not generate PyTorch's tokens"
    )
