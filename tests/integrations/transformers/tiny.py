"""Small transformers models with random weights, and generation in plain ONNX Runtime."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

VOCABULARY = 50
_LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _LAYERS | {"vocab_size": VOCABULARY, "initializer_range": 0.3}
_DECODER = _TEXT | {
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 64,
    "eos_token_id": 49,
}
_SEQ2SEQ = {
    "vocab_size": VOCABULARY,
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "init_std": 0.3,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
_SETTINGS = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "mistral": _DECODER | {"sliding_window": 4},
    "gemma3_text": _DECODER | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": _TEXT | {"n_positions": 64, "bos_token_id": 1, "eos_token_id": 49},
    "mamba": {"vocab_size": VOCABULARY, "hidden_size": 8, "state_size": 2, "num_hidden_layers": 1}
    | {"initializer_range": 0.8},
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"]},
    "bamba": _DECODER
    | {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 2, "mamba_chunk_size": 4},
    "qwen3_next": _DECODER
    | {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1], "head_dim": 8}
    | {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "kimi_linear": _TEXT
    | {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "dense"]}
    | {"linear_head_dim": 4, "linear_num_heads": 2, "num_key_value_heads": 4, "kv_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
    | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 49},
    "mixtral": _DECODER | {"num_hidden_layers": 1, "num_local_experts": 6},
    "jetmoe": {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    | {"num_key_value_heads": 2, "kv_channels": 4, "num_local_experts": 6, "initializer_range": 0.3},
    "deepseek_v32": _TEXT
    | {"num_hidden_layers": 1, "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 4}
    | {
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "index_head_dim": 8,
        "index_n_heads": 16,
        "index_topk": 5,
    },
    "recurrent_gemma": _DECODER
    | {"block_types": ["recurrent", "attention"], "lru_width": 16, "attention_window_size": 4},
    "xglm": {"vocab_size": VOCABULARY, "d_model": 16, "ffn_dim": 32, "num_layers": 1, "attention_heads": 2}
    | {"max_position_embeddings": 16, "init_std": 0.3},
    "bert": _TEXT | {"num_hidden_layers": 1},
    "t5": {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    | {"decoder_start_token_id": 0},
    "bart": _SEQ2SEQ,
    "whisper": _SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 64},
    "wav2vec2": _TEXT
    | {"conv_dim": (8, 8), "conv_kernel": (10, 8), "conv_stride": (10, 8), "num_hidden_layers": 1}
    | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "initializer_range": 0.02},
    "vit": _LAYERS | {"image_size": 16, "patch_size": 8, "num_hidden_layers": 1},
    "resnet": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]},
    "yolos": _LAYERS | {"image_size": [32, 32], "num_detection_tokens": 3, "num_hidden_layers": 1},
}
_LAYER = _LAYERS | {"num_hidden_layers": 1, "initializer_range": 0.3}
_VISION = _LAYER | {"image_size": 16, "patch_size": 4}
_LANGUAGE = _DECODER | {"model_type": "llama", "num_hidden_layers": 1, "pad_token_id": 0}
_SEEING = {"text_config": _LANGUAGE, "image_token_id": 48}
_SETTINGS |= {
    "clip": {
        "text_config": _SETTINGS["bert"] | {"bos_token_id": 1, "eos_token_id": 2},
        "vision_config": _VISION,
    },
    "segformer": {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [2], "hidden_sizes": [8]}
    | {"num_attention_heads": [1], "decoder_hidden_size": 8, "initializer_range": 0.3},
    "videomae": _VISION | {"num_frames": 4},
    "layoutlm": _SETTINGS["bert"],
    "idefics3": _SEEING | {"vision_config": _VISION, "pad_token_id": 0},
    "llava": _SEEING
    | {"vision_config": _VISION | {"model_type": "clip_vision_model"}, "vision_feature_layer": -1},
    "vision-encoder-decoder": {
        "encoder": _VISION | {"model_type": "vit"},
        "decoder": _SEQ2SEQ | {"model_type": "trocr", "decoder_layers": 1, "is_decoder": True},
    },
}

_PLAIN = {key: value for key, value in _LANGUAGE.items() if key != "model_type"}
_PLAIN |= {"hidden_size": 32, "head_dim": 8, "num_hidden_layers": 2, "max_position_embeddings": 1024}
_MARKED = {"image_token_id": 48, "video_token_id": 47, "vision_start_token_id": 46, "vision_end_token_id": 45}
_GRID = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_QWEN = _MARKED | {"text_config": _PLAIN | _GRID | {"bos_token_id": 1}}
_PATCHES = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.3}
_MERGED = _PATCHES | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
TILINGS = [[16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]
_SETTINGS |= {
    "qwen2_vl": _QWEN | {"vision_config": _PATCHES | {"embed_dim": 16, "hidden_size": 32}},
    "qwen2_5_vl": _QWEN | {"vision_config": _MERGED | {"window_size": 16, "fullatt_block_indexes": [1]}},
    "qwen3_vl": _QWEN
    | {"vision_config": _MERGED | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}},
    "paligemma": {
        "text_config": _LANGUAGE | {"model_type": "gemma"},
        "image_token_id": 48,
        "projection_dim": 16,
    }
    | {"vision_config": _VISION | {"model_type": "siglip_vision_model"}, "hidden_size": 16},
    "florence2": {"text_config": _SEQ2SEQ | {"model_type": "bart"}, "image_token_id": 48}
    | {
        "vision_config": {
            "embed_dim": [8],
            "num_heads": [2],
            "num_groups": [2],
            "depths": [1],
            "window_size": 2,
        }
        | {"patch_size": [7], "patch_stride": [8], "patch_padding": [3], "patch_prenorm": [False]}
        | {"projection_dim": 16, "initializer_range": 0.3}
    },
    "blip-2": {"vision_config": _VISION, "qformer_config": _TEXT, "text_config": _LANGUAGE}
    | {"num_query_tokens": 5, "image_token_index": 48, "initializer_range": 0.3},
    "sam_hq": {
        "vision_config": _VISION | {"output_channels": 16, "num_pos_feats": 8, "global_attn_indexes": [0]},
        "prompt_encoder_config": {"hidden_size": 16, "image_size": 16, "patch_size": 4},
        "mask_decoder_config": {"hidden_size": 16, "num_attention_heads": 2, "mlp_dim": 16, "vit_dim": 16},
    },
    "moonshine": {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32}
    | {
        f"{part}_num_{what}": 2
        for part in ("encoder", "decoder")
        for what in ("hidden_layers", "attention_heads")
    }
    | {"initializer_range": 0.3},
    "llava_next": _SETTINGS["llava"] | {"image_grid_pinpoints": TILINGS},
    "gemma4": {"image_token_id": 48, "video_token_id": 47, "audio_token_id": 46}
    | {
        "text_config": _PLAIN
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4, "global_head_dim": 8}
        | {"sliding_window": 8, "use_bidirectional_attention": "vision"},
        "vision_config": _LAYER
        | {"num_key_value_heads": 4, "head_dim": 4}
        | {"patch_size": 2, "position_embedding_size": 128, "pooling_kernel_size": 2},
    },
    "blip": {
        "vision_config": _VISION,
        "text_config": _SETTINGS["bert"] | {"bos_token_id": 1, "sep_token_id": 99, "encoder_hidden_size": 16},
    },
    "vitpose": {
        "backbone_config": _LAYER
        | {"model_type": "vitpose_backbone", "image_size": [32, 24], "patch_size": [8, 8], "out_indices": [1]}
        | {"num_experts": 3, "part_features": 4}
    },
    "sapiens2": _LAYER
    | {"num_attention_heads": 2, "num_key_value_attention_heads": 2, "patch_size": 8, "image_size": [32, 24]}
    | {"num_labels": 3, "head_config": {"upsample_out_channels": [8], "conv_out_channels": [8]}},
    "pp_ocrv6_tiny_rec": {"head_out_channels": 20},
    "tapas": _SETTINGS["bert"] | {"num_aggregation_labels": 3},
    "timesfm": _LAYER | {"head_dim": 4, "patch_length": 4, "context_length": 16, "horizon_length": 4},
    "dac": {"encoder_hidden_size": 4, "decoder_hidden_size": 8, "downsampling_ratios": [2, 4]}
    | {"n_codebooks": 2, "codebook_size": 8},
    "encodec": {"hidden_size": 8, "num_filters": 2, "upsampling_ratios": [4, 2], "codebook_size": 8}
    | {"sampling_rate": 800, "num_lstm_layers": 1, "normalize": True},
    "parakeet_rnnt": {"vocab_size": 9, "blank_token_id": 8, "pad_token_id": 0, "decoder_hidden_size": 8}
    | {"encoder_config": _LAYER | {"subsampling_conv_channels": 4}, "initializer_range": 1.0},
    "qwen3_asr": {"text_config": _PLAIN, "audio_token_id": 48}
    | {
        "audio_config": {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "output_dim": 32}
        | {"encoder_ffn_dim": 16, "downsample_hidden_size": 2, "num_mel_bins": 16, "n_window_infer": 200}
    },
    "voxtral": {"text_config": _LANGUAGE, "audio_token_id": 48}
    | {"audio_config": _LAYER | {"num_mel_bins": 8, "max_source_positions": 50}},
}


def tiny(kind, head="CausalLM", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(_SETTINGS[kind]) | settings)
    return getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(config).eval()


def tiny_if_known(kind, head):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {kind}")
    return tiny(kind, head)


def run_file(path, **offered):
    """The outputs of a file by name, from those of the offered tensors that it takes."""
    session = onnxruntime.InferenceSession(path)
    results = session.run(None, {port.name: np.asarray(offered[port.name]) for port in session.get_inputs()})
    return {port.name: torch.from_numpy(result) for port, result in zip(session.get_outputs(), results)}


def left_padded(*lengths):
    ids = torch.randint(3, 45, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return ids * mask, mask.long()


def greedy_in_torch(model, ids, mask, steps):
    settings = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids, attention_mask=mask, **settings)[:, -steps:].tolist()


def greedy_in_runtime(path, ids, mask, steps, **constant):
    """Uses nothing but the customary names."""
    session = onnxruntime.InferenceSession(path)
    ids, mask, tokens = ids.numpy(), mask.numpy(), []
    feeds = {
        port.name: np.zeros((len(ids), port.shape[1], 0, port.shape[3]), np.float32)
        for port in session.get_inputs()
        if port.name.startswith("past_key_values.")
    }
    for _ in range(steps):
        positions = (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]
        feeds |= {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **constant}
        results = session.run(None, {port.name: feeds[port.name] for port in session.get_inputs()})
        feeds |= {
            o.name.replace("present", "past_key_values"): r for o, r in zip(session.get_outputs(), results)
        }
        ids, mask = feeds["logits"][:, -1:].argmax(-1), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
        tokens.append(ids)
    return np.concatenate(tokens, 1).tolist()
