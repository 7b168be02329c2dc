"""What `generate` needs to know about a model whose state cannot be trimmed."""

import dataclasses
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode
from transformers.modeling_outputs import MoeModelOutputWithPast

from .cache import NO_ROLLBACK, KimiK3Cache, adopt_cache, cached_rows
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
            adopt_cache(cache, self.config.get_text_config())
            model_kwargs[CACHE_KEY] = cache
            super()._prepare_cache_for_generation(generation_config, model_kwargs, mode, *args)
        elif generation_config.use_cache is not False:
            model_kwargs[CACHE_KEY] = KimiK3Cache(self.config)

    def _prefill(
        self, input_ids: Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        """Feed only the tokens that the cache has not seen, in chunks if asked.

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
        copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
        if copies > 1 and cached_rows(cache) * copies == len(prompt):  # transformers has repeated only the prompt
            cache.batch_repeat_interleave(copies)
        for chunk in prompt[:, -new:].split(generation_config.prefill_chunk_size or new, dim=1):
            step = model_kwargs | {"position_ids": None}
            if mask is not None:
                step["attention_mask"] = mask[:, : cache.get_seq_length() + chunk.shape[1]]
            if embeds is not None:
                step["inputs_embeds"] = chunk
            inputs = self.prepare_inputs_for_generation(
                chunk if embeds is None else input_ids, is_first_iteration=True, **step
            )
            outputs = self(**inputs, return_dict=True)
        return outputs
