"""Makes any stock configuration small, with its sub-configurations, by what its settings are called."""

import copy
import dataclasses
import enum
import inspect
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

VOCABULARY = 256
_FEWEST_LAYERS, _MOST_LAYERS = 2, 4
_LARGEST_IMAGE = 512


class Widths(enum.Enum):
    """What becomes of widths and head counts. Each way suits models whose constraints the others break."""

    UNIFORM = enum.auto()  # the same in all parts of the model
    DIVIDED = enum.auto()  # in their stock proportions
    STOCK = enum.auto()


_LAYERS = re.compile(
    r"(.*_)?(num|n)_(\w+_)?layers?|(\w+_)?(en|de)coder_layers|[lxr]_layers|layers|depth|resampler_depth"
    r"|num_blocks|num_self_attends_per_block|num_layers_per_stack"
)
_NOT_LAYERS = re.compile(r".*(feat_extract|kv_shared|full_attention|dense|nextn|mtp|global|residual).*")
_LAYER_INDICES = re.compile(
    r".*(_indexes|_idxs|layer_ids|(layers?|block|state)_indices)"
    r"|(cross_attention|moe|mlp_only|index|extract|spatial_target|subsample)_layers|intermediate_hook_ids"
)
_STAGE_DEPTHS = re.compile(r"depths?|num_block_repeats|stage_num_blocks|stage_numb_of_layers|n_attn_blocks")
_STAGE_WIDTHS = re.compile(r"depths|hidden_sizes|embed_dims?|embed_dim_per_stage|(stage_)?out_channels")
_TOKEN = re.compile(r".*(token_ids?|token_index|_id)")
_HEADS = re.compile(r"(?!.*(mamba|linear|ngram)).*(heads|n_head)")
_HEAD_WIDTH = re.compile(r"(?!.*(mamba|linear)).*(head_dim|head_size)|d_kv|d_head|dim_head|kv_channels")
_INNER_WIDTH = re.compile(
    r".*(intermediate|ffn|feed_?forward|mlp).*(size|dim|size_mlp)|.*dim_feedforward|d_ff|dff|dim_ff|d_inner"
    r"|.*linear_units"
)
_WIDTH = re.compile(
    r"(?!position).*(hidden_size|hidden_dim|embed_dim|emb_dim|embedding_size|embedding_dim|d_model|project(ion)?_(dim|size))"
    r"|n_embd|dim|d_latents|lru_width|output_(dim|channels|proj_dims)|hidden_size_global|num_pos_feats"
    r"|adapter_(in|out)_dim|projector_(in|out)put_dim|vision_output_dim|codebook_dim|vit_dim|latent_channels"
    r"|vector_quantization_hidden_dimension|pooler_output_size|intra_bottleneck_size|mask_feature_size"
    r"|fpn_feature_size|base_channels|upsample_initial_channel|subsampling_conv_channels|conv_dim|mask_dim"
)
_MAY_BE_WIDTH = re.compile(
    r"(?!.*(position|window|chunk|im(a)?g|block|codebook|frame)).*(size|dim|channels|width)"
)
_OUTWARD = re.compile(r"projection_dim|(out|text)_hidden_size")  # of a part, and shared with the others
_IF_UNSET = {
    1: r"n_group|topk_group",
    2: r"num_experts_per_tok|top_k_experts",
    4: r"num_experts|n_routed_experts|num_key_value_heads",
    16: r"head_dim",
    256: r"moe_intermediate_size",
}
# The most that these may be, whatever becomes of the widths.
_BOUNDS = {
    VOCABULARY: r"(?!type).*vocab_size.*|.*_group_vocab|ngram_vocab_size_base|num_(bpe|wordpiece)_labels",
    1: r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|attn_layer_offset"
    r"|moe_layer_start_index|moe_layer_end_index|max_window_layers|insert_layer_id|group_detr",
    2: r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|attn_layer_period|num_code_?(books|groups)",
    4: r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num",
    8: r"sliding_window(_size)?|attention_window(_size)?|attention_chunk_size|(mamba_)?chunk_size|num_queries"
    r"|(ssm_)?state_size|mamba_d_state",
    0: r"num_kv_shared_layers|num_nextn_predict_layers",
}
_UNIFORM = {
    1: r"(mamba_)?n_groups",
    2: r"linear_num_key_heads|o_groups",
    4: r"linear_num(_value)?_heads",
    8: r"rotary_dim|qk_(rope|nope)_head_dim|mamba_(n|num)_heads",
    16: r"(kv|q|o)_lora_rank|linear_(key_|value_)?head_dim|mamba_(d_head|head_dim)",
    32: r"num_pos_feats",
    128: r"mamba_d_ssm",
}


def shrunk(stock: PreTrainedConfig, widths: Widths, **overrides: Any) -> PreTrainedConfig:
    """A small configuration of the same class. Whether a model can be made of it is not checked."""
    return _Shrinker(widths, _model_widths(stock)).shrunk(stock, overrides)


class _Shrinker:
    """Shrinks the parts of one model alike, so that they agree on widths and on special tokens."""

    def __init__(self, widths: Widths, model_widths: set[int]) -> None:
        self._widths, self._model_widths = widths, model_widths
        self._tokens: dict[int, int] = {}

    def shrunk(self, stock: PreTrainedConfig, overrides: dict[str, Any]) -> PreTrainedConfig:
        names = {field.name for field in dataclasses.fields(stock)}
        own = {key: value for key, value in vars(stock).items() if key in names and key[0] != "_"}
        aliases = {key: alias for alias, key in stock.attribute_map.items()}
        # The widths of a network of stages follow from each other, and are modest.
        is_staged = any(_STAGE_WIDTHS.fullmatch(key) and _is_list(value) for key, value in own.items())
        is_staged &= "d_model" not in own
        settings = _given_by_parent(stock)
        for key, value in own.items():
            if isinstance(value, PreTrainedConfig):
                settings[key] = self.shrunk(value, {})
            else:
                widths = Widths.STOCK if is_staged and not _OUTWARD.fullmatch(key) else self._widths
                smaller = (self._smaller(name, value, widths) for name in (key, aliases.get(key, key)))
                settings |= next(({key: new} for new in smaller if new != value), {})
        settings |= {} if is_staged else _fewer_layers(stock, own)
        if self._widths is not Widths.STOCK:
            settings |= _rotary_sections(stock, own | settings)
        return type(stock)(**copy.deepcopy(settings | overrides))

    def _smaller(self, name: str, value: Any, widths: Widths) -> Any:
        if _is_list(value) and all(type(n) is int for n in value):
            if name == "vision_feature_layer":
                return [-1, -2, -1, -2][: len(value)]
            if _STAGE_DEPTHS.fullmatch(name):
                return type(value)(1 for _ in value)
            if _TOKEN.fullmatch(name) or name in ("conv_dim", "tdnn_dim", "image_size", "intermediate_size"):
                return type(value)(self._smaller(name, n, widths) for n in value)
        if name in ("backbone", "architecture") and value == "resnet50":
            return "test_resnet"  # timm's, with one narrow block in each stage
        if value is None and widths is Widths.UNIFORM:
            return _look_up(_IF_UNSET, name)
        if type(value) is not int:
            return value
        if _TOKEN.fullmatch(name) and "layer" not in name:
            is_small = value < VOCABULARY // 2
            return value if is_small else self._tokens.setdefault(value, VOCABULARY - 1 - len(self._tokens))
        if name == "vision_feature_layer":
            return value if value in (-1, -2) else -1
        if (bound := _look_up(_BOUNDS, name)) is not None:
            return min(value, bound)
        if value in self._model_widths and _MAY_BE_WIDTH.fullmatch(name) and not _is_known(name):
            name = "hidden_size"
        if widths is Widths.UNIFORM:
            return _uniform(name, value)
        return _divided(name, value) if widths is Widths.DIVIDED else value


def _model_widths(config: PreTrainedConfig) -> set[int]:
    """The hidden sizes of the model's parts. Another size that equals one is taken to be meant so."""
    own = vars(config)
    widths = {n for key in ("hidden_size", "d_model") if type(n := own.get(key)) is int and n > VOCABULARY}
    return widths.union(*(_model_widths(part) for part in own.values() if isinstance(part, PreTrainedConfig)))


def _is_known(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_HEAD_WIDTH, _INNER_WIDTH)) or bool(
        _look_up(_UNIFORM, name)
    )


def _uniform(name: str, value: int) -> int:
    if (size := _look_up(_UNIFORM, name)) is not None:
        return size if value else 0
    if name == "image_size":
        return value // 4 if value > _LARGEST_IMAGE else value
    if _HEADS.fullmatch(name):
        return 4 if value > 1 else value
    for pattern, size in ((_HEAD_WIDTH, 16), (_INNER_WIDTH, 256), (_WIDTH, 64)):
        if pattern.fullmatch(name):
            return size if value > 1 else value
    return 64 if name == "tdnn_dim" else value


def _divided(name: str, value: int) -> int:
    if _HEADS.fullmatch(name) or re.fullmatch(r"mamba_(n|num)_heads", name):
        return max(1, value // 4) if value else 0
    if _HEAD_WIDTH.fullmatch(name) or re.fullmatch(r"rotary_dim|mamba_(d_head|head_dim)", name):
        return value // 2
    is_width = _WIDTH.fullmatch(name) or _INNER_WIDTH.fullmatch(name) or name == "mamba_d_ssm"
    return value // 8 if is_width and value >= 64 else value


def _fewer_layers(stock: PreTrainedConfig, own: dict[str, Any]) -> dict[str, Any]:
    """The settings that keep one layer of each kind, and any that a backbone's user reads."""
    counts = {
        key: value
        for key, value in own.items()
        if type(value) is int and _LAYERS.fullmatch(key) and not _NOT_LAYERS.fullmatch(key)
    }
    total = counts.get(stock.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    total = total or len(own.get("layer_types") or own.get("layers_block_type") or ())
    total = total or max(counts.values(), default=0)
    indices = {key: v for key, v in own.items() if _is_list(v) and _LAYER_INDICES.fullmatch(key)}
    by_layer = {
        key: value
        for key, value in own.items()
        if _is_list(value) and len(value) == total > _FEWEST_LAYERS and key not in indices
        if re.search("layer|types|pattern|sliding_windows|intermediate_size|limit_list", key)
    }
    kinds = [tuple(v[n] for v in by_layer.values() if isinstance(v[n], str)) for n in range(total)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:_MOST_LAYERS]
    read = vars(stock).get("_out_indices") or own.get("backbone_out_indices") or own.get("out_indices") or ()
    least = min(max(_FEWEST_LAYERS, len(read)), total)
    kept = sorted(kept + [n for n in range(total) if n not in kept][: max(0, least - len(kept))])
    count = max(len(kept), _FEWEST_LAYERS)

    settings: dict[str, Any] = {key: min(value, count) for key, value in counts.items()}
    settings |= {key: type(value)(value[n] for n in kept) for key, value in by_layer.items()}
    settings |= {key: type(value)([count - 1 - (value[0] == 0)]) for key, value in indices.items()}
    if "intermediate_size" in by_layer:
        settings["intermediate_size"] = [256] * count
    if "_out_indices" in vars(stock):
        settings |= {"out_features": None, "out_indices": list(range(count + 1))[-len(read) :]}
    for key in own.keys() & {"backbone_out_indices", "out_indices"}:
        settings[key] = read and list(range(count))[-len(read) :]
    return settings


def _given_by_parent(config: PreTrainedConfig) -> dict[str, Any]:
    """The settings in which a sub-configuration differs from its class's defaults."""
    try:
        defaults = vars(type(config)())
    except Exception:
        defaults = {}
    names = {field.name for field in dataclasses.fields(config)}
    given = {
        key: value
        for key, value in vars(config).items()
        if key[0] != "_" and not isinstance(value, PreTrainedConfig)
        if key not in defaults or (key in names and defaults[key] != value)
    }
    if (read := vars(config).get("_out_indices")) is not None:
        given["out_indices"] = list(read)
    return given


def _rotary_sections(stock: PreTrainedConfig, small: dict[str, Any]) -> dict[str, Any]:
    """Shares a small head's frequencies among time, height and width, if the model's code does so."""
    if not (rope := copy.deepcopy(small.get("rope_parameters"))) or "vocab_size" not in small:
        return {}
    sources = Path(inspect.getfile(type(stock))).parent.glob("modeling_*.py")
    if not any("mrope_section" in source.read_text("utf-8") for source in sources):
        return {}
    head = small.get("qk_rope_head_dim") or small.get("head_dim")
    head = head or small["hidden_size"] // small["num_attention_heads"]
    for parameters in [p for p in rope.values() if isinstance(p, dict)] or [rope]:
        pairs = int(head * parameters.get("partial_rotary_factor", 1)) // 2
        third = -(-pairs // 3)
        parameters["mrope_section"] = [third, third, pairs - 2 * third]
    return {"rope_parameters": rope}


def _look_up(table: dict[int, str], name: str) -> int | None:
    return next((size for size, pattern in table.items() if re.fullmatch(pattern, name)), None)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0
