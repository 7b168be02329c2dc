"""Kimi-K3 for transformers. The public names are imported on first use, so that the command line starts quickly."""

from importlib import import_module
from typing import Any

_DEFINING_MODULES = {
    "CacheGroup": "cache.model_cache",
    "choose_experts": "evaluation.expert_choice",
    "compare_models": "evaluation.comparison",
    "ExpertScores": "evaluation.expert_scores",
    "KimiK3Cache": "cache.model_cache",
    "KimiK3Config": "configuration_kimi_k3",
    "KimiK3TextConfig": "configuration_kimi_k3",
    "KimiK3ForCausalLM": "modeling_kimi_k3",
    "KimiK3ForConditionalGeneration": "modeling_kimi_k3",
    "KimiK3ForSequenceClassification": "modeling_kimi_k3",
    "KimiK3ForTokenClassification": "modeling_kimi_k3",
    "KimiK3Model": "modeling_kimi_k3",
    "KimiK3MultimodalModel": "modeling_kimi_k3",
    "KimiK3TextForSequenceClassification": "modeling_kimi_k3",
    "KimiK3TextForTokenClassification": "modeling_kimi_k3",
    "KimiK3Processor": "processing_kimi_k3",
    "QuantileBalancing": "training.balancing",
    "read_chats": "training.chat_data",
    "read_samples": "evaluation.samples",
    "score_experts": "evaluation.expert_scores",
    "TikTokenTokenizer": "tokenization_kimi",
    "write_pruned": "cli.prune",
}
__all__ = list(_DEFINING_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f".{_DEFINING_MODULES[name]}", __name__)
    return getattr(module, name)
