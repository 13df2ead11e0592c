"""Text to calibrate on when the user gives none: a little of our own, which a decoder then continues."""

import tomllib
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from fx2onnx.integrations.transformers.loading.pretrained import Pretrained, quiet_transformers
from fx2onnx.pipeline.quantization import progress

_MOST_PROMPT_TOKENS, _NEW_TOKENS, _LIKELIEST = 96, 128, 50


def own_samples(pretrained: Pretrained, *, is_decoder: bool) -> list[dict[str, Tensor]]:
    """Tokenized samples, or none if the tokenizer does not fit. A streamed model cannot continue them."""
    tokenizer, config = pretrained.tokenizer, pretrained.model.config.get_text_config()
    text = tomllib.loads(resources.files(__package__).joinpath("own_text.toml").read_text("utf-8"))
    context = getattr(config, "max_position_embeddings", None) or _MOST_PROMPT_TOKENS + _NEW_TOKENS
    with quiet_transformers():
        prompts = [tokenizer(passage)["input_ids"] for passage in text["passages"]]
        prompts += [_as_chat(tokenizer, request) for request in text["requests"]]
    prompts = [ids[: min(_MOST_PROMPT_TOKENS, context // 2)] for ids in prompts if ids]
    prompts = [ids for ids in prompts if max(ids) < config.vocab_size]
    if is_decoder and pretrained.checkpoint is None and prompts:
        with pretrained.repository.loading("text to calibrate on from the model"):
            prompts = _continued(pretrained.model, prompts, min(_NEW_TOKENS, context // 2))
    return [{"input_ids": torch.tensor([ids])} for ids in prompts]


def _as_chat(tokenizer: Any, request: str) -> list[int]:
    if not getattr(tokenizer, "chat_template", None):
        return tokenizer(request)["input_ids"]
    chat = [{"role": "user", "content": request}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]


def _continued(model: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    """Each prompt, with what the model samples after it, up to the end of its text."""
    longest, ends = max(map(len, prompts)), model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    ids = torch.tensor([[prompt[0]] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = (torch.arange(longest, 0, -1) <= torch.tensor([len(prompt) for prompt in prompts])[:, None]).long()
    # All settings are given, so that the model's published ones, such as a low temperature, do not apply.
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": _LIKELIEST, "top_p": 1.0, "num_beams": 1}
    progress.begin("Sampling text to calibrate on")
    with torch.no_grad(), torch.random.fork_rng(devices=[]), quiet_transformers():
        torch.manual_seed(0)
        made = model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=count,
            pad_token_id=ends[0] or 0,
            return_dict_in_generate=True,
            streamer=_Progress(count),
            **sampling,
        )
    texts = []
    for prompt, new in zip(prompts, made["sequences"][:, longest:].tolist()):
        texts.append(prompt + new[: next((n + 1 for n, token in enumerate(new) if token in ends), count)])
    return texts


class _Progress:
    """A streamer for `generate` that counts its steps."""

    def __init__(self, total: int) -> None:
        self._done, self._total = -1, total  # the prompt comes first

    def put(self, _: Tensor) -> None:
        self._done += 1
        progress.advance(self._done, self._total)

    def end(self) -> None: ...
