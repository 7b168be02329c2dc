"""The configuration of Kimi-K3 and Kimi-K3.1, with the keys of the released `config.json`.

transformers saves this file by itself, so it must have no relative imports.
"""

import contextlib
import dataclasses
import json
import math
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import cached_file

# These are transformers' names for the two kinds of attention layer, as `layer_types` lists them.
KDA = "linear_attention"
MLA = "full_attention"

# The released `text_config` has this `model_type`. transformers has a model of that name, without K3's features, so
# we never save it at the top level.
NESTED_TEXT_TYPE = "kimi_linear"
# A whole checkpoint has one of these two types. Only `dsa_config` tells the models apart, since K3.1 is met with both.
K3_TYPE = "kimi_k3"
K31_TYPE = "kimi_k31"
WHOLE_TYPES = (K3_TYPE, K31_TYPE)
K31_ARCHITECTURE = "KimiK31ForConditionalGeneration"  # Other engines choose their code by this name.

MERGE_SIZE = 2  # A square of image patches with this side becomes one token.

RELEASED_VOCAB_SIZE = 163840
RELEASED_TOKEN_IDS = {"bos_token_id": 163584, "eos_token_id": 163586, "pad_token_id": 163839}
# A vocabulary like the released one ends with this many control tokens, of which [BOS] is the first and [PAD] the last.
NUM_CONTROL_TOKENS = 256
CONTROL_OFFSETS = {"[BOS]": 0, "[EOS]": 1, "<|end_of_msg|>": 2, "<|media_pad|>": 21}
# The 0.40B checkpoints carry these ids, which are '"', "#" and "!" in the released vocabulary.
WRONG_TOKEN_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}

# The keys of these three, in this order, feed the hash that cache files store. Changing them invalidates those files.
CHOICES = {"hidden_act": ("situ", "silu"), "moe_router_activation_func": ("sigmoid", "softmax")}
SITU_LIMITS = ("activation_situ_beta", "activation_situ_linear_beta")
SWITCHES = ("mla_use_nope", "mla_use_output_gate", "latent_moe_use_norm", "moe_renormalize")

# Each size must be a positive integer. An optional one may also be None or 0.
REQUIRED_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "v_head_dim",
    "num_experts_per_token",
    "moe_intermediate_size",
    "moe_layer_freq",
    "num_expert_group",
    "topk_group",
)
OPTIONAL_SIZES = (
    "attn_res_block_size",
    "q_lora_rank",
    "qk_rope_head_dim",
    "num_experts",
    "num_shared_experts",
    "routed_expert_hidden_size",
    "first_k_dense_replace",
    "first_control_token_id",
)
RELEASED_KDA_SIZES = {"num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4}
RELEASED_MLA_INTERVAL = 4

# These are the keys of `dsa_config`, beside `dsa_layers`. A variant that is left out has its one implemented value.
DSA_SIZES = ("index_topk", "index_num_heads", "index_head_dim")
DSA_VARIANTS = {"index_k_norm_type": "layernorm", "index_rope_dim": 0, "index_topk_freq": 1}
DSA_IGNORED = ("index_skip_topk_offset", "indexer_use_fp8")

SHARED_KEYS = ("dtype", "quantization_config")  # These may stand at the top level or in `text_config`.
OUTER_SETTINGS = (*RELEASED_TOKEN_IDS, "use_cache")  # transformers prefers a file's top level for these.
LABEL_KEYS = ("id2label", "label2id", "problem_type")  # A classifier's model reads these from its outermost config.
HUB_OPTIONS = ("cache_dir", "local_files_only", "token", "revision", "subfolder")
DTYPE_NAMES = ("bfloat16", "float32", "float16", "float64", "half", "float", "double")


class KimiK3TextConfig(PreTrainedConfig):
    """The language model. Sizes default to the released ones, and each of K3's additions to Kimi-Linear to off.

    A layer has one of two kinds of attention, KDA or MLA, and then either a dense MLP or a mixture of experts (MoE).

    The residual stream:
        vocab_size, hidden_size, num_hidden_layers, rms_norm_eps: These have their usual meanings.
        attn_res_block_size: Turns on attention residuals. The layers' outputs are summed in blocks of this many layers,
            and each layer reads a learned, softmax-weighted mix of the blocks in place of their plain sum.

    The MLPs, dense or expert:
        intermediate_size: The width of a dense MLP.
        hidden_act: "silu" is `silu(gate) * up`. "situ" is `a * tanh(gate / a) * sigmoid(gate) * b * tanh(up / b)`,
            which is bounded. The default is "situ" if `a` or `b` is set.
        activation_situ_beta: This is `a`, which is 1 if unset.
        activation_situ_linear_beta: This is `b`. If it is unset, `up` is left as it is.

    KDA (Kimi Delta Attention), a linear attention with a state of fixed size. Its keys are in `linear_attn_config`:
        num_heads, head_dim: Each head's state is a `[head_dim, head_dim]` matrix.
        short_conv_kernel_size: The width of the causal convolution over the queries, keys and values.
        kda_layers, full_attn_layers: The layers with KDA and those with MLA, counted from 1.
        gate_lower_bound: If set, the state's log-decay is this negative number times a sigmoid, not a softplus.
        use_full_rank_gate: If true, the output gate is one matrix, not a product of two of low rank.

    MLA (multi-head latent attention), a softmax attention that caches one small latent vector for each token:
        num_attention_heads: The number of heads.
        q_lora_rank: If set, the queries are projected through a bottleneck of this width.
        kv_lora_rank: The width of the latent from which each head's keys and values are computed.
        qk_nope_head_dim, qk_rope_head_dim: The widths of a key's two parts: the head's own, and one that all share.
        v_head_dim: The width of a head's values.
        mla_use_nope: Must be true. There is no position encoding, so even the "rope" part is never rotated.
        mla_use_output_gate: Whether the heads' output is multiplied by a sigmoid gate.

    Kimi-K3.1's indexer, which picks the tokens that an MLA layer attends to. Its keys are in `dsa_config`, which is
    None for K3:
        index_topk: How many tokens each token attends to.
        index_num_heads, index_head_dim: The number and the width of the heads that score the tokens.
        dsa_layers: The layers with an indexer, counted from 1. They must be those with MLA.
        index_k_norm_type, index_rope_dim, index_topk_freq: Must be "layernorm", 0 and 1.
        index_skip_topk_offset, indexer_use_fp8: These are ignored. Any other key is refused.

    The experts:
        num_experts: The number of routed experts in a layer. If it is unset, every layer has a dense MLP.
        n_routed_experts_per_layer: If set, each layer's own number, counted from 0, as in an unevenly pruned model.
            The entries for dense layers mean nothing.
        first_k_dense_replace, moe_layer_freq: Layer `i`, counted from 0, has experts if `i` is at least the first and a
            multiple of the second.
        moe_intermediate_size: The width of an expert.
        num_shared_experts: Every token also goes through one MLP that is as wide as this many experts.
        routed_expert_hidden_size: If set, the routed experts work in a latent space of this width.
        latent_moe_use_norm: Whether the sum of the routed experts' outputs is normalized.
        packed_format: The checkpoint's `quantization_config`, if that describes MXFP4 experts. It is kept under this
            name because transformers would otherwise have every expert decoded, and is saved under its own again.

    The router:
        num_experts_per_token: How many routed experts a token goes through.
        moe_router_activation_func: "sigmoid" or "softmax", which turns the router's logits into scores.
        num_expert_group, topk_group: The experts form groups, and a token chooses only within its best `topk_group`.
        moe_renormalize: Whether the chosen experts' scores are divided by their sum to give their weights.
        routed_scaling_factor: A factor on those weights.

    The vocabulary:
        first_control_token_id: Where the control tokens start. It is saved only once the vocabulary's size and the ids
            of BOS and padding have been changed so that they no longer show it.

    The remaining keys have transformers' usual meanings.
    """

    model_type = "kimi_k3_text"
    attribute_map = {"num_experts_per_tok": "num_experts_per_token"}  # Most other models have the first name.
    keys_to_ignore_at_inference = ["past_key_values", "cache", "router_logits", "chosen_experts", "expert_weights"]

    vocab_size: int = RELEASED_VOCAB_SIZE
    hidden_size: int = 7168
    intermediate_size: int = 33792
    num_hidden_layers: int = 93
    attn_res_block_size: int | None = None
    rms_norm_eps: float = 1e-5
    hidden_act: str | None = None
    activation_situ_beta: float | None = None
    activation_situ_linear_beta: float | None = None

    linear_attn_config: Any = None  # It is always a dict once the config is built.
    num_attention_heads: int = 96
    q_lora_rank: int | None = None
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    mla_use_nope: bool = True
    mla_use_output_gate: bool = False
    dsa_config: Any = None  # It is None or a dict once the config is built.

    num_experts: int | None = None
    n_routed_experts_per_layer: Any = None  # It is None or a list once the config is built.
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
    first_control_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        # The class decides these two, whatever a file says.
        kwargs.pop("model_type", None)
        kwargs.pop("layer_types", None)
        self.packed_format = _pop_packed_format(kwargs) or self.packed_format
        if self.linear_attn_config is None:
            self.linear_attn_config = _default_linear_attn_config(self.num_hidden_layers)
        if self.hidden_act is None:
            self.hidden_act = "situ" if any(getattr(self, key) for key in SITU_LIMITS) else "silu"
        fix_token_ids(self, self.vocab_size)

        # The base class reads the sizes and the dtype, and would fail on bad ones without naming the key.
        self._check_sizes()
        _check_dtype(self.dtype)
        super().__post_init__(**kwargs)
        self.check()
        self.first_control_token_id = self.control_token_id("[BOS]")

    @classmethod
    def get_config_dict(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Read the text model's keys, from a text-only or a whole checkpoint.

        A whole checkpoint's other keys, such as `vision_config`, are kept under `outer_config`.
        """
        _check_files(pretrained_model_name_or_path, kwargs)
        _download_code_together(pretrained_model_name_or_path, kwargs)
        config_dict, unused_kwargs = super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        if "text_config" in config_dict:
            outer_config = config_dict
            nest_dsa_config(outer_config)
            config_dict = dict(outer_config.pop("text_config"))
            _move_keys((*SHARED_KEYS, *LABEL_KEYS), outer_config, config_dict)
            config_dict["outer_config"] = outer_config
        if _is_text_only(config_dict):
            config_dict["model_type"] = cls.model_type
        _check_model_type(config_dict, cls.model_type)
        return config_dict, unused_kwargs

    def to_dict(self) -> dict[str, Any]:
        config_dict = super().to_dict()
        if self._shows_control_tokens() or self.first_control_token_id is None:
            config_dict.pop("first_control_token_id", None)
        return config_dict

    def to_json_string(self, use_diff: bool = True) -> str:
        return _with_released_names(super().to_json_string(use_diff))

    @property
    def layer_types(self) -> list[str]:
        """Each layer's kind of attention, `KDA` or `MLA`."""
        kda_layers = set(self.linear_attn_config["kda_layers"])
        return [KDA if number in kda_layers else MLA for number in range(1, self.num_hidden_layers + 1)]

    @property
    def image_token_id(self) -> int:
        """The id of `<|media_pad|>`. TRL keeps a model from writing it, even one that takes no images."""
        stated = getattr(self, "outer_config", {}).get("media_placeholder_token_id")
        token_id = self.control_token_id("<|media_pad|>") if stated is None else stated
        if token_id is None:
            raise AttributeError("This config has no image_token_id, as its vocabulary is not laid out like Kimi-K3's")
        return token_id

    @image_token_id.setter
    def image_token_id(self, token_id: int) -> None:
        self.outer_config = getattr(self, "outer_config", {}) | {"media_placeholder_token_id": token_id}

    def control_token_id(self, name: str) -> int | None:
        """Find a token of `CONTROL_OFFSETS` without a tokenizer. Return None for a vocabulary of another layout."""
        first_id = self.bos_token_id if self._shows_control_tokens() else self.first_control_token_id
        if first_id is None or first_id + CONTROL_OFFSETS[name] >= self.vocab_size:
            return None
        return first_id + CONTROL_OFFSETS[name]

    def _shows_control_tokens(self) -> bool:
        """Tell whether the vocabulary's size or the padding's id shows that the control tokens start at BOS."""
        if not isinstance(self.bos_token_id, int):
            return False
        end = self.bos_token_id + NUM_CONTROL_TOKENS
        return self.vocab_size == end or self.pad_token_id == end - 1

    def is_moe_layer(self, layer_idx: int) -> bool:
        """Tell whether a layer, counted from 0, has experts in place of a dense MLP."""
        if not self.num_experts:
            return False
        return layer_idx >= (self.first_k_dense_replace or 0) and layer_idx % self.moe_layer_freq == 0

    def num_experts_in(self, layer_idx: int) -> int:
        """Return the number of routed experts in a layer that has them."""
        if self.n_routed_experts_per_layer is None:
            return self.num_experts or 0
        return self.n_routed_experts_per_layer[layer_idx]

    def check(self) -> None:
        """Raise a ValueError that names a contradictory or unsupported key."""
        _refuse_unimplemented_variants(self)
        self._check_sizes()
        self._check_choices()
        self._check_real_numbers()
        if self.n_routed_experts_per_layer is not None:
            self._check_uneven_experts(self.n_routed_experts_per_layer)
        elif self.num_experts:
            self._check_routing(self.num_experts, "num_experts")
        if self.dsa_config is not None:
            self._check_indexer(self.dsa_config)

    def _check_sizes(self) -> None:
        kda_config = self.linear_attn_config
        require(isinstance(kda_config, dict), f"linear_attn_config is {kda_config!r}, and must be an object")
        sizes = {key: getattr(self, key) for key in REQUIRED_SIZES}
        sizes |= {key: getattr(self, key) for key in OPTIONAL_SIZES if getattr(self, key)}
        sizes |= {f"linear_attn_config.{key}": kda_config.get(key) for key in RELEASED_KDA_SIZES}
        for key, size in sizes.items():
            require(isinstance(size, int) and size > 0, f"{key} is {size!r}, and must be a positive integer")

        layer_lists = [kda_config.get("kda_layers"), kda_config.get("full_attn_layers")]
        named_layers: list[int] = []
        for layer_list in layer_lists:
            if isinstance(layer_list, list | tuple):
                named_layers += layer_list
        require(
            None not in layer_lists and Counter(named_layers) == Counter(range(1, self.num_hidden_layers + 1)),
            "linear_attn_config's kda_layers and full_attn_layers must together name each layer from 1 to "
            f"num_hidden_layers ({self.num_hidden_layers}) once",
        )

    def _check_choices(self) -> None:
        for key, allowed in CHOICES.items():
            value = getattr(self, key)
            require(value in allowed, f"{key} is {value!r}, and must be one of {allowed}")
        for key in SWITCHES:
            value = getattr(self, key)
            require(value in (True, False, None), f"{key} is {value!r}, not true or false")
        require(self.mla_use_nope, "mla_use_nope must be true: rotary positions are not implemented")

    def _check_real_numbers(self) -> None:
        given_limits = [key for key in SITU_LIMITS if getattr(self, key)]
        for key in ("rms_norm_eps", "routed_scaling_factor", *given_limits):
            value = getattr(self, key)
            is_positive = isinstance(value, int | float) and 0 < value < math.inf
            require(is_positive, f"{key} is {value!r}, and must be a positive, finite number")
        lower_bound = self.linear_attn_config.get("gate_lower_bound")
        require(
            lower_bound is None or (isinstance(lower_bound, int | float) and lower_bound < 0),
            f"linear_attn_config.gate_lower_bound is {lower_bound!r}, and must be a negative number",
        )

    def _check_uneven_experts(self, counts: list[int]) -> None:
        key = "n_routed_experts_per_layer"
        is_list = isinstance(counts, list | tuple) and len(counts) == self.num_hidden_layers
        require(is_list, f"{key} must be a list with an entry for each of the {self.num_hidden_layers} layers")
        require(self.num_experts, f"{key} needs num_experts too")
        for layer_idx in filter(self.is_moe_layer, range(self.num_hidden_layers)):
            count = counts[layer_idx]
            require(
                type(count) is int and count > 0, f"{key}[{layer_idx}] is {count!r}, and must be a positive integer"
            )
            self._check_routing(count, f"{key}[{layer_idx}]")

    def _check_routing(self, num_experts: int, key: str) -> None:
        """Check that a token has enough experts to choose from, once all but its best groups are ruled out."""
        num_groups = self.num_expert_group
        num_candidates = num_experts
        if num_groups > self.topk_group:
            # A group is ranked by the sum of its two best scores, so it needs two experts.
            require(
                num_experts % num_groups == 0 and num_experts >= 2 * num_groups,
                f"num_expert_group ({num_groups}) must divide {key} ({num_experts}) into groups of two or more",
            )
            num_candidates = num_experts // num_groups * self.topk_group
        require(
            self.num_experts_per_token <= num_candidates,
            f"num_experts_per_token is {self.num_experts_per_token}, but {key} and topk_group leave {num_candidates}",
        )

    def _check_indexer(self, dsa_config: dict[str, Any]) -> None:
        require(isinstance(dsa_config, dict), f"dsa_config is {dsa_config!r}, and must be an object")
        for key in DSA_SIZES:
            size = dsa_config.get(key)
            require(type(size) is int and size > 0, f"dsa_config.{key} is {size!r}, and must be a positive integer")
        for key, implemented in DSA_VARIANTS.items():
            value = dsa_config.get(key, implemented)
            require(
                type(value) is type(implemented) and value == implemented,
                f"dsa_config.{key} is {value!r}, and only {implemented!r} is implemented",
            )
        dsa_layers = dsa_config.get("dsa_layers")
        mla_layers = sorted(self.linear_attn_config["full_attn_layers"])
        is_list = isinstance(dsa_layers, list | tuple) and all(type(number) is int for number in dsa_layers)
        require(
            is_list and sorted(dsa_config["dsa_layers"]) == mla_layers,
            f"dsa_config.dsa_layers is {dsa_layers!r}, and must equal full_attn_layers, {mla_layers}",
        )
        for key in dsa_config:
            is_known = key in ("dsa_layers", *DSA_SIZES, *DSA_VARIANTS, *DSA_IGNORED)
            require(is_known, f"dsa_config.{key} is not a known key, and may change which tokens are picked")
        require(self.q_lora_rank, "dsa_config needs q_lora_rank, since the indexer reads the queries' latent")


class WholeModelType:
    """The `model_type` of `KimiK3Config`. It is K3's for the class, and K3.1's for a config that has an indexer."""

    def __get__(self, config: "KimiK3Config | None", owner: type) -> str:
        return K3_TYPE if getattr(config, "dsa_config", None) is None else K31_TYPE


class KimiK3Config(PreTrainedConfig):
    """A whole checkpoint: the language model, and the vision tower if there is one.

    Keys:
        text_config: A `KimiK3TextConfig`, or a dict of its keys.
        vision_config: The keys of the vision tower and its projector. They are kept as they are, and checked when the
            tower is built.
        media_placeholder_token_id: The id of `<|media_pad|>`, whose embeddings the images' features replace.
            `image_token_id` is another name for it.

    The language model's keys, such as `hidden_size` and `dsa_config`, can be given, read and set here too. They are
    kept and saved in `text_config`.
    """

    model_type = WholeModelType()
    sub_configs = {"text_config": KimiK3TextConfig}
    attribute_map = {"image_token_id": "media_placeholder_token_id"}
    keys_to_ignore_at_inference = KimiK3TextConfig.keys_to_ignore_at_inference

    text_config: Any = None  # It is always a `KimiK3TextConfig` once the config is built.
    vision_config: dict[str, Any] | None = None
    media_placeholder_token_id: int = 163605
    output_router_logits: bool = False
    tie_word_embeddings: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        repeated = {key: kwargs.pop(key) for key in (TEXT_KEYS - {"dsa_config"}) & kwargs.keys()}
        # transformers writes null for a setting that nobody chose.
        changes = {key: value for key, value in repeated.items() if value is not None or key not in OUTER_SETTINGS}
        if isinstance(self.text_config, PreTrainedConfig):
            self.text_config.update(changes)
        else:
            self.text_config = KimiK3TextConfig(**(self.text_config or {}) | changes)
        self.text_config.dsa_config = _choose_dsa_config(kwargs, getattr(self.text_config, "dsa_config", None))
        self.text_config.check()
        kwargs.pop("model_type", None)
        self.text_config.packed_format = _pop_packed_format(kwargs) or self.text_config.packed_format
        for key in repeated:  # The released files have the tokens' ids at both levels, and are saved so again.
            super().__setattr__(key, getattr(self.text_config, key))
        _check_dtype(self.dtype)
        super().__post_init__(**kwargs)
        fix_token_ids(self, self.text_config.vocab_size)
        _refuse_unimplemented_variants(self)

    @classmethod
    def get_config_dict(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Read the whole model's keys, from a whole or a text-only checkpoint."""
        _check_files(pretrained_model_name_or_path, kwargs)
        _download_code_together(pretrained_model_name_or_path, kwargs)
        config_dict, unused_kwargs = super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        if _is_text_only(config_dict):
            text_config = config_dict
            config_dict = dict(text_config.pop("outer_config", {}))
            config_dict["model_type"] = cls.model_type
            config_dict["text_config"] = text_config
            config_dict["dtype"] = text_config.get("dtype")
            _move_keys(LABEL_KEYS, text_config, config_dict)
        if config_dict.get("model_type") == K31_TYPE:
            nest_dsa_config(config_dict)
            config_dict["model_type"] = cls.model_type  # transformers would warn of a type that is not the class's.
        _check_model_type(config_dict, cls.model_type)
        require("text_config" in config_dict, "text_config is missing")
        return config_dict, unused_kwargs

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Build a stored config. Its `text_config` describes the weights, whatever the top level says of them."""
        text_config = config_dict.get("text_config")
        if isinstance(text_config, dict):
            architecture = TEXT_KEYS - {*OUTER_SETTINGS, "dsa_config"}
            config_dict = {
                key: value
                for key, value in config_dict.items()
                if key not in architecture or (key in text_config and text_config[key] == value)
            }
        return super().from_dict(config_dict, **kwargs)

    def __getattr__(self, key: str) -> Any:
        if key not in TEXT_KEYS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {key!r}")
        return getattr(self.text_config, key)

    def __setattr__(self, key: str, value: Any) -> None:
        if key in TEXT_KEYS:
            setattr(self.text_config, key, value)
        if key not in TEXT_KEYS or key in vars(self):
            super().__setattr__(key, value)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "model_type": self.model_type}  # transformers writes the class's type.

    def to_json_string(self, use_diff: bool = True) -> str:
        return _with_released_names(super().to_json_string(use_diff))


def _field_names(config_class: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config_class)}


# A whole model's config passes these on to its `text_config`. Only other libraries use the last two.
TEXT_KEYS = _field_names(KimiK3TextConfig) - _field_names(KimiK3Config) | {"num_key_value_heads", "num_experts_per_tok"}


def require(condition: object, message: str) -> None:
    """Raise a ValueError about the config unless the condition is true."""
    if not condition:
        raise ValueError(f"Kimi-K3 config: {message}")


def fix_token_ids(config: PreTrainedConfig | GenerationConfig, vocab_size: int) -> None:
    """Replace the wrong BOS, EOS and padding ids of the 0.40B checkpoints with the released ones."""
    if vocab_size != RELEASED_VOCAB_SIZE:
        return
    for key, wrong_id in WRONG_TOKEN_IDS.items():
        if getattr(config, key, None) in (wrong_id, [wrong_id]):
            setattr(config, key, RELEASED_TOKEN_IDS[key])


def _default_linear_attn_config(num_hidden_layers: int) -> dict[str, Any]:
    """Return the released sizes and pattern of layers, in which every fourth layer and the last one have MLA."""
    numbers = range(1, num_hidden_layers + 1)
    mla_layers = [number for number in numbers if number % RELEASED_MLA_INTERVAL == 0 or number == num_hidden_layers]
    kda_layers = [number for number in numbers if number not in mla_layers]
    return {**RELEASED_KDA_SIZES, "kda_layers": kda_layers, "full_attn_layers": mla_layers}


def is_flat(config_dict: dict[str, Any]) -> bool:
    """Tell whether a config.json has the language model's keys at its top level, whatever its `model_type` says."""
    return "text_config" not in config_dict and "num_hidden_layers" in config_dict


def _is_text_only(config_dict: dict[str, Any]) -> bool:
    """Tell whether these are the keys of our language model alone. Some writers give them a whole model's type."""
    model_type = config_dict.get("model_type")
    if model_type in WHOLE_TYPES and is_flat(config_dict):
        _check_has_indexer(model_type, config_dict.get("dsa_config"))
        return True
    return model_type in (NESTED_TEXT_TYPE, KimiK3TextConfig.model_type)


def _move_keys(keys: tuple[str, ...], source: dict[str, Any], target: dict[str, Any]) -> None:
    for key in keys:
        value = source.pop(key, None)
        if value is not None:
            target[key] = value


def _check_has_indexer(model_type: object, dsa_config: object) -> None:
    require(dsa_config is not None or model_type != K31_TYPE, f"model_type is {K31_TYPE!r}, and dsa_config is missing")


def _choose_dsa_config(outer_config: dict[str, Any], nested: Any) -> Any:
    """Return a whole model's `dsa_config`, given the one in its `text_config`. One at the top level is removed."""
    outer = outer_config.pop("dsa_config", None)
    require(None in (outer, nested) or outer == nested, "dsa_config differs between the top level and text_config")
    dsa_config = nested if outer is None else outer
    _check_has_indexer(outer_config.get("model_type"), dsa_config)
    return dsa_config


def nest_dsa_config(config_dict: dict[str, Any]) -> None:
    """Move the `dsa_config` of a whole checkpoint's keys into their `text_config`."""
    require(isinstance(config_dict.get("text_config"), dict), "text_config is missing")
    text_config = config_dict["text_config"]
    text_config["dsa_config"] = _choose_dsa_config(config_dict, text_config.get("dsa_config"))


def _pop_packed_format(kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Remove and return a `quantization_config` that describes MXFP4, and refuse one for any other packed format.

    Left in place, it would make transformers decode every expert. One for bitsandbytes stays, for transformers to use.
    """
    quantization = kwargs.get("quantization_config")
    if not isinstance(quantization, dict) or quantization.get("quant_method") == "bitsandbytes":
        return None
    method = quantization.get("quant_method")
    weight_format = quantization.get("format") or quantization.get("quant_algo")
    require(
        method == "compressed-tensors" and weight_format == "mxfp4-pack-quantized",
        f"quantization_config asks for {method} ({weight_format}). "
        "NVFP4, FP8 and other formats are not implemented, only MXFP4",
    )
    return kwargs.pop("quantization_config")


def _with_released_names(config_json: str) -> str:
    """Rewrite a config's JSON with the nested model type and the key for MXFP4 that the released files have."""
    config_dict = json.loads(config_json)
    if "text_config" in config_dict:
        text_config = config_dict["text_config"]
        text_config["model_type"] = NESTED_TEXT_TYPE
    else:
        text_config = config_dict
    for optional_key in "dsa_config", "n_routed_experts_per_layer":
        if text_config.get(optional_key) is None:
            text_config.pop(optional_key, None)
    packed_format = text_config.pop("packed_format", None)
    if packed_format:
        # If bitsandbytes quantized the other weights, it needs the usual key for itself.
        key = "packed_format" if "quantization_config" in text_config else "quantization_config"
        text_config[key] = packed_format
    return json.dumps(config_dict, indent=2, sort_keys=True) + "\n"


def _check_model_type(config_dict: dict[str, Any], expected: str) -> None:
    model_type = config_dict.get("model_type")
    require(model_type == expected, f"model_type is {model_type!r}, not Kimi-K3's")


def _check_dtype(dtype: object) -> None:
    if isinstance(dtype, str):
        require(dtype in DTYPE_NAMES, f"dtype is {dtype!r}, and must be one of {DTYPE_NAMES}")


def _refuse_unimplemented_variants(config: PreTrainedConfig) -> None:
    require(
        not getattr(config, "num_nextn_predict_layers", 0),
        "num_nextn_predict_layers is above 0, and multi-token prediction layers are not implemented",
    )


def _check_files(name_or_path: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """Raise an error that names config.json if it cannot be read, and do so for two more files for an Auto class.

    Before any other code of ours runs, `AutoTokenizer` fails on its config without naming it, and `AutoProcessor` takes
    a dangling link for a checkpoint without a processor. They also catch any ValueError or OSError from here.
    """
    fault = _find_fault(name_or_path, "config.json", options)
    if fault:
        raise OSError(fault)
    if not options.get("_from_auto"):
        return
    fault = _find_fault(name_or_path, "tokenizer_config.json", options)
    if fault:
        raise RuntimeError(fault)
    processor_config = Path(name_or_path, options.get("subfolder") or "", "preprocessor_config.json")
    if _is_present(processor_config) and not processor_config.exists():
        raise RuntimeError(f"Cannot read {processor_config}, which is a link to a missing file")


def _find_fault(name_or_path: str | os.PathLike[str], filename: str, options: dict[str, Any]) -> str | None:
    """Say why transformers could not read a checkpoint's JSON file, or return None if it can or there is none."""
    path = Path(name_or_path, options.get("subfolder") or "", filename)
    if not os.path.exists(name_or_path):
        try:
            path = Path(cached_file(name_or_path, filename, **{key: options.get(key) for key in HUB_OPTIONS}) or path)
        except OSError:  # transformers reports a failed download itself.
            return None
    if not _is_present(path):
        return None
    try:
        text = path.read_text(encoding="utf-8")
        if text.startswith("\ufeff"):
            return f"{path} starts with a byte order mark, which transformers cannot read. Save it without one"
        return None if isinstance(json.loads(text), dict) else f"{path} is not a JSON object"
    except (OSError, ValueError) as error:
        return f"Cannot read {path} as a JSON object: {error}"


def _is_present(path: Path) -> bool:
    """Count a broken link as a file, unless an unfinished save made it. This is `is_present` of files/staging.py.

    It is repeated here because this file must import nothing of ours.
    """
    if path.exists() or not path.is_symlink():
        return path.exists()
    scratch, _, _ = os.readlink(path).partition(f"{os.sep}current{os.sep}")
    return not (".kimi-k3-saving-" in scratch and (path.parent / scratch).is_dir())


def _download_code_together(repo_id: str | os.PathLike[str], hub_options: dict[str, Any]) -> None:
    """If this file came from the Hub, download the rest of the code now, in parallel. The config is loaded first.

    transformers would fetch a hundred files one after another, with a warning for each. It still warns once for each
    entry point, and lists the files there.
    """
    commit = Path(__file__).parent.name  # transformers keeps a Hub repository's code in a folder of that name.
    if not re.fullmatch("[0-9a-f]{40}", commit) or os.path.isdir(repo_id) or hub_options.get("local_files_only"):
        return
    cache_dir = hub_options.get("cache_dir")
    # Whatever fails here, transformers tries again and reports.
    with contextlib.suppress(Exception):
        if try_to_load_from_cache(str(repo_id), "modeling_kimi_k3.py", cache_dir, revision=commit) is None:
            token = hub_options.get("token")
            snapshot_download(str(repo_id), revision=commit, allow_patterns="*.py", cache_dir=cache_dir, token=token)
