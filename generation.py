"""What `generate` needs to know about a model whose state cannot be trimmed."""

import dataclasses
from typing import Any

from torch import Tensor
from transformers import Cache, GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode
from transformers.modeling_outputs import MoeModelOutputWithPast

from .cache import NO_ROLLBACK, KimiK3Cache, cached_rows, check_cache, reserve
from .configuration_kimi_k3 import mend_token_ids

# transformers renamed `past_key_values` between the versions that we support.
CACHE_KEY = next(
    field.name for field in dataclasses.fields(MoeModelOutputWithPast) if field.name != "last_hidden_state"
)


class KimiK3GenerationMixin(GenerationMixin):
    def adjust_generation_fn(self, generation_config: GenerationConfig | None, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("backend", None)
        super().adjust_generation_fn(generation_config, *args, **kwargs)
        if generation_config is None:
            mend_token_ids(self.generation_config, self.config.get_text_config().vocab_size)
            # A stored `use_cache: false` is left over from training, and would only make decoding quadratic.
            self.generation_config.use_cache = True

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], mode: GenerationMode, *args: Any
    ) -> None:
        if mode == GenerationMode.ASSISTED_GENERATION or generation_config.is_assistant:
            raise ValueError(NO_ROLLBACK)
        if (kind := generation_config.cache_implementation) not in (None, "dynamic"):
            raise ValueError(f"cache_implementation={kind!r} is not available: Kimi-K3 uses its own KimiK3Cache")
        given = [model_kwargs.pop(key, None) for key in ("cache", "past_key_values")]
        cache = next((cache for cache in given if cache is not None), None)
        if cache is not None:
            if generation_config.use_cache is False:
                raise ValueError("A cache was passed together with use_cache=False")
            check_cache(cache, self.config.get_text_config())
            model_kwargs[CACHE_KEY] = cache
            super()._prepare_cache_for_generation(generation_config, model_kwargs, mode, *args)
        elif generation_config.use_cache is not False:
            model_kwargs[CACHE_KEY] = KimiK3Cache(self.config)

    def _prefill(
        self, input_ids: Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        """Feed only the tokens that the cache has not seen, in chunks if asked or if they would not fit the budget.

        transformers feeds a cached prompt again when it is chunked (5.17) or when nothing in it is new.
        """
        cache = model_kwargs.get(CACHE_KEY)
        if cache is None:
            return super()._prefill(input_ids, generation_config, model_kwargs, **kwargs)
        embeds, mask = model_kwargs.get("inputs_embeds"), model_kwargs.get("attention_mask")
        prompt = input_ids if embeds is None else embeds
        # The mask covers the cached tokens too, while the prompt may leave them out.
        total = mask.shape[1] if mask is not None else getattr(generation_config, "_mask_length", prompt.shape[1])
        new = total - cache.get_seq_length()
        if not 0 < new <= prompt.shape[1]:
            raise ValueError(
                f"The cache holds {cache.get_seq_length()} tokens and the prompt {total}. "
                "Pass the tokens that the cache holds, followed by at least one more"
            )
        match_rows(cache, generation_config, len(prompt))
        if (generation_config.num_beams or 1) == 1:  # each step of a search copies all that is reserved
            reserve(cache, generation_config.max_length - input_ids.shape[1])
        records = generation_config.output_hidden_states or generation_config.output_attentions  # of the whole prompt
        fitting = new if records else self.base_model.placement.chunk_size(len(prompt), new, total)
        size = generation_config.prefill_chunk_size or fitting
        positions = model_kwargs.get("position_ids")
        for start in range(-new, 0, size):
            span = slice(start, start + size if start + size < 0 else None)
            step = model_kwargs | {
                "attention_mask": None if mask is None else mask[:, : span.stop],
                "position_ids": None if positions is None else positions[:, span],
                "inputs_embeds": None if embeds is None else embeds[:, span],
            }
            inputs = self.prepare_inputs_for_generation(input_ids[:, span], is_first_iteration=True, **step)
            outputs = self(**inputs, return_dict=True)
        return outputs


def match_rows(cache: Cache, generation_config: GenerationConfig, rows: int) -> None:
    """Repeat a given cache's rows as transformers has repeated the prompt's, and note if they become beams."""
    first, beams = cache.layers[0], generation_config.num_beams or 1
    if first.holds_beams:
        raise ValueError("This cache holds the last beams of a search, not the sequences it returned. Use a new one")
    copies = max(beams, generation_config.num_return_sequences or 1)
    if copies > 1 and cached_rows(cache) * copies == rows:
        cache.batch_repeat_interleave(copies)
    first.holds_beams = beams > 1
