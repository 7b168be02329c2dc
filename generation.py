"""What `generate` needs to know about this model: its cache, how to feed a prompt, and how to undo a draft."""

import dataclasses
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode
from transformers.modeling_outputs import MoeModelOutputWithPast

from .cache import KimiK3Cache, check_cache
from .configuration_kimi_k3 import mend_token_ids
from .prefixes import PrefixStore
from .prompt_images import PromptImages
from .snapshots import PADDING, UNKNOWN

# transformers renamed `past_key_values` between the versions that we support.
CACHE_KEY = next(
    field.name for field in dataclasses.fields(MoeModelOutputWithPast) if field.name != "last_hidden_state"
)
CACHE_KEYS = ("cache", "past_key_values")
LONGEST_RESERVE = 4096  # tokens, unless the cache is static
LONGEST_RECORDED_PROMPT = 16


@dataclasses.dataclass
class Call:
    """What one `generate` keeps out of the keywords that transformers repeats for beams and hands to an assistant."""

    prefixes: PrefixStore | None = None
    images: PromptImages | None = None
    cache: KimiK3Cache | None = None
    unseen_from: int | None = None  # of the prompt, for the first pass that checks a draft


CALL: ContextVar[Call | None] = ContextVar("call", default=None)


class KimiK3GenerationMixin(GenerationMixin):
    def prefix_store(self, budget: int | str | None = None) -> PrefixStore:
        """For `generate(..., prefixes=store)`, which then feeds only what earlier calls have not."""
        return PrefixStore(self, budget)

    def generate(
        self,
        inputs: Tensor | None = None,
        *args: Any,
        prefixes: PrefixStore | None = None,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """transformers' method, which also takes images and a `prefix_store`."""
        call, ids = Call(prefixes), kwargs.get("input_ids") if inputs is None else inputs
        if prefixes is not None:
            is_given = any(kwargs.get(key) is not None for key in (*CACHE_KEYS, "inputs_embeds"))
            if ids is None or len(ids) > 1 or is_given or prefixes.model.base_model is not self.base_model:
                raise ValueError("prefixes must be this model's, and take one prompt of input_ids and no cache")
            if getattr(self.prepare_inputs_for_generation, "__self__", self) is not self:
                raise ValueError("prefixes cannot go with prompt tuning, whose virtual tokens a store does not see")
        if pixel_values is not None:
            given = ids if kwargs.get("inputs_embeds") is None else None
            call.images = PromptImages(self.base_model, given, kwargs.get("attention_mask"), pixel_values, grid_thws)
        token = CALL.set(call)
        try:
            output = super().generate(inputs, *args, **kwargs)
        finally:
            CALL.reset(token)
        if prefixes is not None and call.cache is not None:
            prefixes.keep(call.cache)
        return output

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
        if (kind := generation_config.cache_implementation) not in (None, "dynamic", "static"):
            raise ValueError(f"cache_implementation={kind!r} is not available: Kimi-K3 uses its own KimiK3Cache")
        call, given = CALL.get() or Call(), [model_kwargs.pop(key, None) for key in CACHE_KEYS]
        cache = next((cache for cache in given if cache is not None), None)
        if generation_config.use_cache is False:
            if cache is not None or call.prefixes is not None:
                raise ValueError("A cache or prefixes were passed together with use_cache=False")
        elif cache is None:
            call.cache = model_kwargs[CACHE_KEY] = KimiK3Cache(self.config)
            call.cache._is_user_defined = call.prefixes is not None
        else:
            check_cache(cache, self.config.get_text_config())
            model_kwargs[CACHE_KEY], cache._is_user_defined = cache, True  # or a GPU may run a step past the end

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        call = CALL.get() or Call()
        if call.unseen_from is not None:  # transformers would feed the whole prompt
            next_sequence_length, call.unseen_from = input_ids.shape[1] - call.unseen_from, None
        inputs = super().prepare_inputs_for_generation(
            input_ids, next_sequence_length=next_sequence_length, inputs_embeds=inputs_embeds, **kwargs
        )
        if call.images is not None:
            inputs |= call.images.inputs(inputs["input_ids"], input_ids.shape[1] - inputs["input_ids"].shape[1])
        return inputs

    def _prefill(
        self, input_ids: Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        """transformers feeds a cached prompt again when it is chunked (5.17) or when nothing in it is new."""
        cache = model_kwargs.get(CACHE_KEY)
        if cache is None:
            return super()._prefill(input_ids, generation_config, model_kwargs, **kwargs)
        unseen = self._open_prompt(input_ids, generation_config, model_kwargs)
        is_short = generation_config.is_assistant and len(unseen) <= LONGEST_RECORDED_PROMPT
        if is_short and ((mask := model_kwargs.get("attention_mask")) is None or mask[:, -len(unseen) :].all()):
            cache.activate_past_recording()
        outputs = self._feed(input_ids, unseen, generation_config, model_kwargs)
        if generation_config.is_assistant and not cache.is_croppable:
            cache.activate_past_recording()
        cache.is_draft = bool(generation_config.is_assistant)
        return outputs

    def _assisted_decoding(
        self, input_ids: Tensor, generation_config: GenerationConfig, inputs_tensor: Any = None, **kwargs: Any
    ) -> Any:
        """The prompt goes first, but for its last token, so that only drafts are recorded."""
        call, cache = CALL.get() or Call(), kwargs.get(CACHE_KEY)
        options = {"generation_config": generation_config, "inputs_tensor": inputs_tensor, **kwargs}
        if cache is None or len(input_ids) > 1:  # for transformers to refuse
            return super()._assisted_decoding(input_ids, **options)
        if kwargs.get("inputs_embeds") is not None:
            raise ValueError("Drafts are made from input_ids, so they cannot go with inputs_embeds")
        if generation_config.assistant_early_exit or generation_config.guidance_scale not in (None, 1):
            raise ValueError(
                "Kimi-K3 drafts with prompt_lookup_num_tokens or assistant_model, and without guidance_scale"
            )
        given = {key: kwargs[key] for key in (CACHE_KEY, "attention_mask", "position_ids") if key in kwargs}
        unseen = self._open_prompt(input_ids, generation_config, given)
        if len(unseen) > 1 and not is_recorded(generation_config):
            self._feed(input_ids, unseen[:-1], generation_config, given | {"logits_to_keep": 1})
            unseen = unseen[-1:]
        call.unseen_from = unseen.start
        try:
            return super()._assisted_decoding(input_ids, **options)
        finally:
            cache.stop_recording()

    def _open_prompt(self, input_ids: Tensor, config: GenerationConfig, model_kwargs: dict[str, Any]) -> range:
        """Make the cache ready, and return the positions of the prompt that it has not seen."""
        call, cache, mask = CALL.get() or Call(), model_kwargs[CACHE_KEY], model_kwargs.get("attention_mask")
        embeds = model_kwargs.get("inputs_embeds")
        rows, length = (input_ids if embeds is None else embeds).shape[:2]
        # The mask covers the cached tokens too, while the prompt may leave them out.
        total = mask.shape[1] if mask is not None else length
        if mask is None and not config.is_assistant:
            total = getattr(config, "_mask_length", length)
        tokens = input_ids if call.images is None else call.images.tokens(input_ids)
        if embeds is not None:
            tokens = torch.full((rows, length), UNKNOWN, device=input_ids.device)
        if mask is not None and total >= length:
            tokens = tokens.masked_fill(mask[:, -length:].to(tokens.device) == 0, PADDING)
        if call.prefixes is not None and not is_recorded(config):
            call.prefixes.resume(cache, tokens[0])
            if rows > 1:  # the copies of a search or of several samples leave nothing to keep
                cache.mark([])
        new = total - cache.get_seq_length()
        if not 0 < new <= length:
            raise ValueError(
                f"The cache holds {cache.get_seq_length()} tokens and the prompt {total}. "
                "Pass the tokens that the cache holds, followed by at least one more"
            )
        match_rows(cache, config, rows)
        if config.is_assistant and cache.rows:  # an assistant with another tokenizer may have its prompt rewritten
            if first_difference(cache, tokens[:, : length - new]) is not None:
                cache.reset()
                new = length
        elif (place := first_difference(cache, tokens[:, : length - new])) is not None:
            raise ValueError(f"The cache holds other tokens, images or padding than the prompt, from position {place}")
        if (config.num_beams or 1) == 1:  # each step of a search copies all that is reserved
            reply = config.max_length - input_ids.shape[1]
            cache.reserve(reply if config.cache_implementation == "static" else min(reply, LONGEST_RESERVE))
        cache.stop_recording()
        return range(length - new, length)

    def _feed(self, input_ids: Tensor, unseen: range, config: GenerationConfig, model_kwargs: dict[str, Any]) -> Any:
        """In chunks if asked, or if they would not fit the budget."""
        embeds, mask, positions = map(model_kwargs.get, ("inputs_embeds", "attention_mask", "position_ids"))
        rows, length = (input_ids if embeds is None else embeds).shape[:2]
        total = model_kwargs[CACHE_KEY].get_seq_length() + len(unseen)
        fitting = len(unseen) if is_recorded(config) else self.base_model.chunk_size(rows, len(unseen), total)
        size = config.prefill_chunk_size or fitting
        for start in unseen[::size]:
            stop = min(start + size, unseen.stop)
            end = stop - length or None
            step = model_kwargs | {
                "attention_mask": None if mask is None else mask[:, :end],
                "position_ids": None if positions is None else positions[:, start - length : end],
                "inputs_embeds": None if embeds is None else embeds[:, :end],
            }
            inputs = self.prepare_inputs_for_generation(
                input_ids[:, :end], next_sequence_length=stop - start, is_first_iteration=True, **step
            )
            outputs = self(**inputs, return_dict=True)
        return outputs


def is_recorded(config: GenerationConfig) -> bool:
    """Whether the caller gets outputs for the whole prompt."""
    return bool(config.output_hidden_states or config.output_attentions)


def first_difference(cache: KimiK3Cache, tokens: Tensor) -> int | None:
    """Between the last tokens of the cache and these, where both are known."""
    if not tokens.shape[1] or cache.rows != len(tokens):
        return None
    start = cache.get_seq_length() - tokens.shape[1]
    held = cache.tokens[:, start:].to(tokens.device)
    # A later call need not pass the pixels of the images that the cache holds.
    comparable = (held != UNKNOWN) & (tokens != UNKNOWN) & ((held >= PADDING) | (tokens < 0))
    places = ((held != tokens) & comparable).any(0).nonzero()
    return start + int(places[0]) if len(places) else None


def match_rows(cache: KimiK3Cache, generation_config: GenerationConfig, rows: int) -> None:
    """Repeat a given cache's rows as transformers has repeated the prompt's, and note if they become beams."""
    beams = generation_config.num_beams or 1
    if cache.holds_beams:
        raise ValueError("This cache holds the last beams of a search, not the sequences it returned. Use a new one")
    copies = max(beams, generation_config.num_return_sequences or 1)
    if copies > 1 and cache.rows * copies == rows:
        cache.batch_repeat_interleave(copies)
    cache.holds_beams = beams > 1
