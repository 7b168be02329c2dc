"""Kimi-K3's configuration, with the keys of the released `config.json`."""

import json
import math
from collections import Counter
from typing import Any

from transformers import PreTrainedConfig

KDA, MLA = "linear_attention", "full_attention"
NESTED_TEXT_TYPE = "kimi_linear"
MERGE_SIZE = 2  # a square of patches with this side becomes one token
RELEASED_VOCAB_SIZE = 163840
RELEASED_TOKEN_IDS = {"bos_token_id": 163584, "eos_token_id": 163586, "pad_token_id": 163839}
# The 0.40B checkpoints carry these, which are '"', "#" and "!" in the released vocabulary.
STRAY_TOKEN_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}

SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"),
    *("num_experts_per_token", "moe_intermediate_size", "moe_layer_freq", "num_expert_group", "topk_group"),
)
OPTIONAL_SIZES = (
    *("attn_res_block_size", "q_lora_rank", "qk_rope_head_dim"),
    *("num_experts", "num_shared_experts", "routed_expert_hidden_size", "first_k_dense_replace"),
)
KDA_SIZES = ("num_heads", "head_dim", "short_conv_kernel_size")
SITU_LIMITS = ("activation_situ_beta", "activation_situ_linear_beta")
SWITCHES = ("mla_use_nope", "mla_use_output_gate", "latent_moe_use_norm", "moe_renormalize")
SHARED_KEYS = ("dtype", "quantization_config", "dsa_config")  # these may stand at either level
DTYPE_NAMES = ("bfloat16", "float32", "float16", "float64", "half", "float", "double")
CHOICES = {"hidden_act": ("situ", "silu"), "moe_router_activation_func": ("sigmoid", "softmax")}


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(f"Kimi-K3 config: {message}")


def mend_token_ids(settings: object, vocab_size: int) -> None:
    """Give a config or a generation config the released control ids in place of the 0.40B checkpoints' own."""
    if vocab_size == RELEASED_VOCAB_SIZE:
        for key, stray in STRAY_TOKEN_IDS.items():
            if getattr(settings, key, None) in (stray, [stray]):
                setattr(settings, key, RELEASED_TOKEN_IDS[key])


def take_packed_format(keys: dict[str, Any]) -> dict[str, Any] | None:
    """Remove the MXFP4 description from `keys`, where transformers would have every expert decoded."""
    described = keys.get("quantization_config")
    if not isinstance(described, dict) or described.get("quant_method") == "bitsandbytes":
        return None
    method, form = described.get("quant_method"), described.get("format") or described.get("quant_algo")
    require(
        (method, form) == ("compressed-tensors", "mxfp4-pack-quantized"),
        f"quantization_config asks for {method} ({form}). NVFP4, FP8 and other formats are not implemented, only MXFP4",
    )
    return keys.pop("quantization_config")


def check_dtype(dtype: object) -> None:
    require(not isinstance(dtype, str) or dtype in DTYPE_NAMES, f"dtype is {dtype!r}, and must be one of {DTYPE_NAMES}")


def refuse_variants(config: PreTrainedConfig) -> None:
    require(getattr(config, "dsa_config", None) is None, "dsa_config marks Kimi-K3.1, which is not implemented")
    require(
        not getattr(config, "num_nextn_predict_layers", 0),
        "num_nextn_predict_layers is above 0, and multi-token prediction layers are not implemented",
    )


def stored_json(text: str) -> str:
    """A config's JSON with the names that the released files use."""
    keys = json.loads(text)
    text_keys = keys.get("text_config", keys)
    if text_keys is not keys:
        text_keys["model_type"] = NESTED_TEXT_TYPE
    if packed_format := text_keys.pop("packed_format", None):
        # A bitsandbytes trunk needs the usual key for itself.
        text_keys["packed_format" if "quantization_config" in text_keys else "quantization_config"] = packed_format
    return json.dumps(keys, indent=2, sort_keys=True) + "\n"


class KimiK3TextConfig(PreTrainedConfig):
    """The language model. Sizes default to the released ones, and each of K3's additions to Kimi-Linear to off.

    `linear_attn_config` holds KDA's `num_heads`, `head_dim` and `short_conv_kernel_size`, the lists `kda_layers` and
    `full_attn_layers` (counted from 1), and optionally `gate_lower_bound` and `use_full_rank_gate`.
    """

    model_type = "kimi_k3_text"
    keys_to_ignore_at_inference = ["past_key_values", "cache", "router_logits"]

    vocab_size: int = RELEASED_VOCAB_SIZE
    hidden_size: int = 7168
    intermediate_size: int = 33792
    num_hidden_layers: int = 93
    attn_res_block_size: int | None = None
    rms_norm_eps: float = 1e-5
    hidden_act: str | None = None
    activation_situ_beta: float | None = None
    activation_situ_linear_beta: float | None = None

    linear_attn_config: Any = None
    num_attention_heads: int = 96
    q_lora_rank: int | None = None
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    mla_use_nope: bool = True
    mla_use_output_gate: bool = False

    num_experts: int | None = None
    num_experts_per_token: int = 16
    num_shared_experts: int = 0
    moe_intermediate_size: int = 3072
    first_k_dense_replace: int = 0
    moe_layer_freq: int = 1
    routed_expert_hidden_size: int | None = None
    latent_moe_use_norm: bool = False
    moe_router_activation_func: str = "sigmoid"
    moe_renormalize: bool = True
    routed_scaling_factor: float = 1.0
    num_expert_group: int = 1
    topk_group: int = 1
    packed_format: dict[str, Any] | None = None

    max_position_embeddings: int = 1048576
    initializer_range: float = 0.02
    use_cache: bool = True
    output_router_logits: bool = False
    tie_word_embeddings: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    def __post_init__(self, **keys: Any) -> None:
        for derived in ("model_type", "layer_types"):
            keys.pop(derived, None)
        self.packed_format = take_packed_format(keys) or self.packed_format
        if self.linear_attn_config is None:
            layers = range(1, self.num_hidden_layers + 1)
            self.linear_attn_config = dict(zip(KDA_SIZES, (96, 128, 4), strict=True)) | {
                "kda_layers": [number for number in layers[:-1] if number % 4],
                "full_attn_layers": [number for number in layers if number % 4 == 0 or number == layers[-1]],
            }
        if self.hidden_act is None:
            self.hidden_act = "situ" if any(getattr(self, key) for key in SITU_LIMITS) else "silu"
        mend_token_ids(self, self.vocab_size)
        self.check_sizes()
        check_dtype(self.dtype)
        super().__post_init__(**keys)
        self.check()

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The text model's keys. A whole checkpoint's others, such as `vision_config`, stay in `outer_config`."""
        keys, unused = super().get_config_dict(*args, **kwargs)
        if "text_config" in keys:
            shared = {key: value for key in SHARED_KEYS if (value := keys.pop(key, None)) is not None}
            keys = keys.pop("text_config") | shared | {"outer_config": keys}
        if keys.get("model_type") == NESTED_TEXT_TYPE:
            keys["model_type"] = cls.model_type
        require(keys.get("model_type") == cls.model_type, f"model_type is {keys.get('model_type')!r}, not Kimi-K3's")
        return keys, unused

    def to_json_string(self, use_diff: bool = True) -> str:
        return stored_json(super().to_json_string(use_diff))

    @property
    def layer_types(self) -> list[str]:
        kda_layers = set(self.linear_attn_config["kda_layers"])
        return [KDA if index + 1 in kda_layers else MLA for index in range(self.num_hidden_layers)]

    def is_moe_layer(self, index: int) -> bool:
        return bool(self.num_experts) and index >= (self.first_k_dense_replace or 0) and not index % self.moe_layer_freq

    def check(self) -> None:
        """Raise a ValueError that names a contradictory or unsupported key."""
        refuse_variants(self)
        self.check_sizes()
        for key, allowed in CHOICES.items():
            require(getattr(self, key) in allowed, f"{key} is {getattr(self, key)!r}, and must be one of {allowed}")
        for key in SWITCHES:
            require(getattr(self, key) in (True, False, None), f"{key} is {getattr(self, key)!r}, not true or false")
        require(self.mla_use_nope, "mla_use_nope must be true: rotary positions are not implemented")
        for key in ("rms_norm_eps", "routed_scaling_factor", *(key for key in SITU_LIMITS if getattr(self, key))):
            value = getattr(self, key)
            is_positive = isinstance(value, int | float) and 0 < value < math.inf
            require(is_positive, f"{key} is {value!r}, and must be a positive, finite number")
        bound = self.linear_attn_config.get("gate_lower_bound")
        require(
            bound is None or (isinstance(bound, int | float) and bound < 0),
            f"linear_attn_config.gate_lower_bound is {bound!r}, and must be a negative number",
        )
        if self.num_experts:
            self.check_routing(self.num_experts)

    def check_sizes(self) -> None:
        kda = self.linear_attn_config
        require(isinstance(kda, dict), f"linear_attn_config is {kda!r}, and must be an object")
        sizes = {key: getattr(self, key) for key in SIZES}
        sizes |= {key: getattr(self, key) for key in OPTIONAL_SIZES if getattr(self, key)}
        sizes |= {f"linear_attn_config.{key}": kda.get(key) for key in KDA_SIZES}
        for key, size in sizes.items():
            require(isinstance(size, int) and size > 0, f"{key} is {size!r}, and must be a positive integer")
        lists = kda.get("kda_layers"), kda.get("full_attn_layers")
        named = [number for numbers in lists if isinstance(numbers, list | tuple) for number in numbers]
        require(
            None not in lists and Counter(named) == Counter(range(1, self.num_hidden_layers + 1)),
            "linear_attn_config's kda_layers and full_attn_layers must together name each layer from 1 to "
            f"num_hidden_layers ({self.num_hidden_layers}) once",
        )

    def check_routing(self, experts: int) -> None:
        groups, kept = self.num_expert_group, self.topk_group
        if groups > kept:
            require(
                experts % groups == 0 and experts >= 2 * groups,
                f"num_expert_group ({groups}) must divide num_experts ({experts}) into groups of two or more",
            )
            experts = experts // groups * kept
        require(
            self.num_experts_per_token <= experts,
            f"num_experts_per_token is {self.num_experts_per_token}, but num_experts and topk_group leave {experts}",
        )


class KimiK3Config(PreTrainedConfig):
    """A whole checkpoint: `text_config`, and `vision_config`, which is kept as it is."""

    model_type = "kimi_k3"
    sub_configs = {"text_config": KimiK3TextConfig}
    keys_to_ignore_at_inference = KimiK3TextConfig.keys_to_ignore_at_inference

    text_config: Any = None
    vision_config: dict[str, Any] | None = None
    media_placeholder_token_id: int = 163605
    output_router_logits: bool = False
    tie_word_embeddings: bool = False

    def __post_init__(self, **keys: Any) -> None:
        if not isinstance(self.text_config, PreTrainedConfig):
            self.text_config = KimiK3TextConfig(**self.text_config or {})
        self.text_config.packed_format = take_packed_format(keys) or self.text_config.packed_format
        check_dtype(self.dtype)
        super().__post_init__(**keys)
        mend_token_ids(self, self.text_config.vocab_size)
        refuse_variants(self)

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The whole model's keys, from a whole or a text-only checkpoint."""
        keys, unused = super().get_config_dict(*args, **kwargs)
        if keys.get("model_type") in (NESTED_TEXT_TYPE, KimiK3TextConfig.model_type):
            outer = keys.pop("outer_config", {})
            keys = outer | {"model_type": cls.model_type, "text_config": keys, "dtype": keys.get("dtype")}
        require(keys.get("model_type") == cls.model_type, f"model_type is {keys.get('model_type')!r}, not Kimi-K3's")
        require("text_config" in keys, "text_config is missing")
        return keys, unused

    def to_json_string(self, use_diff: bool = True) -> str:
        return stored_json(super().to_json_string(use_diff))
