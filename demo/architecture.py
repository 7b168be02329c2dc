"""The demo's configuration, which has every feature of the released model at about a millionth of its size."""

from transformers import GenerationConfig

from ..chat.chat_format import END_OF_MESSAGE
from ..configuration_kimi_k3 import KimiK3TextConfig
from ..modeling_kimi_k3 import KimiK3ForCausalLM
from ..tokenization_kimi import TikTokenTokenizer
from .initialization import initialise

MODEL_CONFIG = {
    "hidden_size": 192,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "attn_res_block_size": 2,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "linear_attn_config": {
        "kda_layers": [1, 3],
        "full_attn_layers": [2, 4],
        "num_heads": 2,
        "head_dim": 64,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "mla_use_output_gate": True,
    "num_experts": 16,
    "num_experts_per_token": 3,
    "num_shared_experts": 2,
    "moe_intermediate_size": 64,
    "routed_expert_hidden_size": 128,
    "latent_moe_use_norm": True,
    "max_position_embeddings": 4096,
}
# Greedy decoding goes round in circles on plain text. top_p keeps sampling from breaking a marker or a copied name.
GENERATION_CONFIG = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}


def new_model(tokenizer: TikTokenTokenizer) -> KimiK3ForCausalLM:
    """Return an untrained model for this tokenizer, with its starting weights."""
    special_ids = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.convert_tokens_to_ids(END_OF_MESSAGE),
        "pad_token_id": tokenizer.pad_token_id,
    }
    config = KimiK3TextConfig(vocab_size=len(tokenizer), **MODEL_CONFIG, **special_ids)
    model = KimiK3ForCausalLM(config)
    model.generation_config = GenerationConfig(**GENERATION_CONFIG, **special_ids)
    initialise(model)
    return model
