"""transformers: text, vision, audio and multimodal models, each shrunk from its stock configuration."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from sweeps.architectures.subject import BATCH, BATCH_AND_LENGTH, Calling, Subject, on_images

_SIZES = {
    200: "vocab_size",
    32: "hidden_size d_model embedding_size n_embd pooler_hidden_size true_hidden_size word_embed_proj_dim",
    48: "intermediate_size d_ff encoder_ffn_dim decoder_ffn_dim ffn_dim hidden_dim moe_intermediate_size "
    "shared_expert_intermediate_size d_inner",
    2: "num_hidden_layers num_layers encoder_layers decoder_layers num_decoder_layers num_key_value_heads "
    "num_experts_per_tok eos_token_id",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads num_experts num_local_experts "
    "n_routed_experts rotary_dim",
    8: "head_dim d_kv d_head sliding_window",
    1: "bos_token_id decoder_start_token_id",
    0: "pad_token_id",
    0.1: "initializer_range init_std",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}


def _shrunk(stock: Any) -> dict[str, Any]:
    known = {key for key, value in stock.to_dict().items() if not isinstance(value, (list, tuple))}
    known |= {alias for alias, key in stock.attribute_map.items() if key in known}
    return {key: value for key, value in _SMALL.items() if key in known}


def _model(kind: str, auto: str = "AutoModel", **settings: Any) -> nn.Module:
    stock = transformers.AutoConfig.for_model(kind)
    parts = {
        name: _shrunk(part)
        for name in ("text_config", "vision_config")
        if (part := getattr(stock, name, None))
    }
    config = transformers.AutoConfig.for_model(kind, **_shrunk(stock) | parts | settings)
    return getattr(transformers, auto).from_config(config)


def _tokens(rows: int, length: int) -> tuple[Tensor, Tensor]:
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, length - length // 4 :] = 0
    return torch.randint(3, 200, (rows, length)), mask


def _on_text(model: nn.Module, function: Callable[..., Any]) -> Subject:
    calls = [_tokens(2, 7), _tokens(3, 29), _tokens(1, 4)]
    return Subject(Calling(model, function), calls, (BATCH_AND_LENGTH,) * 2)


def encoder(kind: str, **settings: Any) -> Subject:
    return _on_text(_model(kind, **settings), lambda model, ids, mask: model(ids, attention_mask=mask)[0])


def decoder(kind: str, **settings: Any) -> Subject:
    model = _model(kind, "AutoModelForCausalLM", **settings)
    return _on_text(model, lambda model, ids, mask: model(ids, attention_mask=mask, use_cache=False).logits)


def translator(kind: str, **settings: Any) -> Subject:
    def call(model: nn.Module, ids: Tensor, mask: Tensor, written: Tensor) -> Tensor:
        return model(ids, attention_mask=mask, decoder_input_ids=written, use_cache=False)[0]

    calls = [
        (*_tokens(n, read), _tokens(n, written)[0]) for n, read, written in ((2, 7, 5), (3, 18, 9), (1, 4, 1))
    ]
    return Subject(Calling(_model(kind, **settings), call), calls, (BATCH_AND_LENGTH,) * 3)


def vision(kind: str, size: int | None = None, auto: str = "AutoModel", **settings: Any) -> Subject:
    model = _model(kind, auto, **settings | ({"image_size": size} if size else {}))
    return on_images(Calling(model, lambda model, pixels: model(pixel_values=pixels)[0]), size)


def detector(kind: str, **settings: Any) -> Subject:
    stages = {"depths": [1] * 4, "hidden_sizes": [16, 16, 32, 32], "out_features": ["stage3", "stage4"]}
    backbone = transformers.ResNetConfig(embedding_size=16, **stages)
    return vision(
        kind, None, "AutoModelForObjectDetection", backbone_config=backbone, num_queries=5, **settings
    )


def waveform(kind: str, **settings: Any) -> Subject:
    model = Calling(_model(kind, conv_dim=(16,) * 7, **settings), lambda model, samples: model(samples)[0])
    return Subject(model, [(torch.randn(2, 3000),), (torch.randn(1, 5321),)], (BATCH_AND_LENGTH,))


def whisper() -> Subject:
    model = _model("whisper", max_source_positions=30)
    calling = Calling(model, lambda model, mel, ids: model(mel, decoder_input_ids=ids, use_cache=False)[0])
    calls = [(torch.randn(n, 80, 60), _tokens(n, length)[0]) for n, length in ((2, 4), (3, 7))]
    return Subject(calling, calls, (BATCH, BATCH_AND_LENGTH))


def text_and_image(kind: str) -> Subject:
    def call(model: nn.Module, ids: Tensor, mask: Tensor, pixels: Tensor) -> Tensor:
        return model(input_ids=ids, attention_mask=mask, pixel_values=pixels).logits_per_image

    model = _model(kind)
    side = model.config.vision_config.image_size
    calls = [(*_tokens(n, length), torch.randn(m, 3, side, side)) for n, length, m in ((2, 7, 3), (3, 12, 1))]
    return Subject(Calling(model, call), calls, (BATCH_AND_LENGTH, BATCH_AND_LENGTH, BATCH))


_ENCODERS = """
    albert bert camembert convbert deberta deberta-v2 distilbert electra ernie layoutlm megatron-bert
    modernbert mpnet nystromformer rembert roberta roformer squeezebert xlm-roberta xlnet
"""
_DECODERS = """
    biogpt bloom codegen cohere falcon falcon_mamba gemma gemma2 gemma3_text glm gpt2 gpt_bigcode gpt_neox
    gpt_oss gptj granite granitemoe llama mamba mistral mixtral mpt nemotron olmo olmo2 olmoe opt persimmon
    phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 stablelm starcoder2 xglm
"""
_TRANSLATORS = "bart blenderbot m2m_100 marian mbart mt5 pegasus plbart t5 umt5"
_STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [16, 16, 32, 32]}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_MAMBA2 = {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8}

SUBJECTS = {
    **{kind: partial(encoder, kind) for kind in _ENCODERS.split()},
    "fnet": lambda: _on_text(_model("fnet"), lambda model, ids, mask: model(ids)[0]),
    "mobilebert": partial(encoder, "mobilebert", intra_bottleneck_size=32),
    "longformer": partial(encoder, "longformer", attention_window=4),
    **{kind: partial(decoder, kind) for kind in _DECODERS.split()},
    "gpt_neo": partial(decoder, "gpt_neo", attention_types=[[["global", "local"], 1]], window_size=8),
    "deepseek_v3": partial(
        decoder,
        "deepseek_v3",
        num_key_value_heads=4,
        first_k_dense_replace=1,
        n_group=2,
        topk_group=1,
        **_LATENT,
    ),
    "mamba2": partial(decoder, "mamba2", **_MAMBA2),
    "jamba": partial(decoder, "jamba", attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False),
    "lfm2": partial(decoder, "lfm2", layer_types=["conv", "full_attention"]),
    "rwkv": partial(decoder, "rwkv", attention_hidden_size=32),
    **{kind: partial(translator, kind) for kind in _TRANSLATORS.split()},
    **{kind: partial(vision, kind, 64) for kind in ("beit", "deit", "vit", "dpt", "siglip_vision_model")},
    **{kind: partial(vision, kind) for kind in ("dinov2", "dinov3_vit", "mobilenet_v2")},
    **{kind: partial(vision, kind, **_STAGES) for kind in ("resnet", "poolformer")},
    "convnext": partial(vision, "convnext", depths=[1] * 4, hidden_sizes=[32] * 4),
    "segformer": partial(vision, "segformer", None, "AutoModelForSemanticSegmentation", depths=[1] * 4),
    "swin": partial(vision, "swin", 64, embed_dim=16, depths=[2, 2], num_heads=[2, 2], window_size=4),
    "yolos": partial(vision, "yolos", None, "AutoModelForObjectDetection", image_size=[64, 64]),
    **{kind: partial(detector, kind) for kind in ("detr", "conditional_detr", "deformable_detr")},
    **{kind: partial(waveform, kind) for kind in ("wav2vec2", "hubert", "wavlm", "data2vec-audio")},
    "wav2vec2-conformer": partial(waveform, "wav2vec2-conformer"),
    "whisper": whisper,
    **{kind: partial(text_and_image, kind) for kind in ("clip", "siglip")},
}
