"""What `generate` needs to know about this model: its cache, how to feed a prompt, and how to undo a draft."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import ModelOutput

from ..cache.model_cache import KimiK3Cache, check_cache
from ..cache.prefixes import PrefixStore
from ..cache.snapshots import PADDING_ID, UNKNOWN_ID
from ..configuration_kimi_k3 import fix_token_ids
from ..internals.transformers import (
    CACHE_KEY,
    CACHE_KEYS,
    GenerationHooks,
    dropped_mask_length,
    set_outlives_generate,
)
from .chunks import is_sharded
from .prompt_images import PromptImages

MAX_RESERVED_TOKENS = 4096  # A cache that is not static reserves room for a reply up to this length.
MAX_CROPPABLE_PROMPT = 16  # A drafting model can take back a prompt up to this length.


@dataclasses.dataclass
class GenerateCall:
    """What one `generate` keeps out of the keywords, which transformers repeats for beams and hands to an assistant."""

    prefixes: PrefixStore | None = None
    images: PromptImages | None = None
    own_cache: KimiK3Cache | None = None  # This is the cache that we made, if the caller gave none.
    first_unseen: int | None = None  # The first pass that checks a draft starts at this position of the prompt.


CURRENT_CALL: ContextVar[GenerateCall | None] = ContextVar("current_call", default=None)


def current_call() -> GenerateCall:
    return CURRENT_CALL.get() or GenerateCall()


class KimiK3GenerationMixin(GenerationHooks):
    """transformers' `generate`, with our cache, prefixes, images and chunked prompts."""

    def prefix_store(self, budget: int | str | None = None) -> PrefixStore:
        """Make a store for `generate(..., prefixes=store)`, which then feeds only what earlier calls have not."""
        host_memory = self.base_model.runtime.host_memory
        host_memory.update_budget()
        return PrefixStore(self, host_memory, budget)

    def generate(
        self,
        inputs: Tensor | None = None,
        *args: Any,
        prefixes: PrefixStore | None = None,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run transformers' method, which here also takes images and a `prefix_store`."""
        self.base_model.follow_layers()
        self.base_model.runtime.host_memory.update_budget()
        call = GenerateCall(prefixes)
        input_ids = kwargs.get("input_ids") if inputs is None else inputs
        if prefixes is not None:
            self.check_prefixes(prefixes, input_ids, kwargs)
        if pixel_values is not None:
            ids = input_ids if kwargs.get("inputs_embeds") is None else None
            call.images = PromptImages(self.base_model, ids, kwargs.get("attention_mask"), pixel_values, grid_thws)

        token = CURRENT_CALL.set(call)
        try:
            output = super().generate(inputs, *args, **kwargs)
        finally:
            CURRENT_CALL.reset(token)
        if prefixes is not None and call.own_cache is not None:
            prefixes.keep(call.own_cache)
        return output

    def check_prefixes(self, prefixes: PrefixStore, input_ids: Tensor | None, kwargs: dict[str, Any]) -> None:
        has_other_start = any(kwargs.get(key) is not None for key in (*CACHE_KEYS, "inputs_embeds"))
        is_one_prompt = input_ids is not None and len(input_ids) <= 1
        if has_other_start or not is_one_prompt or prefixes.model.base_model is not self.base_model:
            raise ValueError("prefixes must be this model's, and take one prompt of input_ids and no cache")
        # For prompt tuning, PEFT puts a method of its own model in this one's place.
        if getattr(self.prepare_inputs_for_generation, "__self__", self) is not self:
            raise ValueError("prefixes cannot go with prompt tuning, whose virtual tokens a store does not see")

    def adjust_generation_fn(self, generation_config: GenerationConfig | None, *args: Any, **kwargs: Any) -> None:
        """Load the checkpoint's generation config, and mend what is wrong in the published ones."""
        kwargs.pop("backend", None)
        super().adjust_generation_fn(generation_config, *args, **kwargs)
        if generation_config is None:
            fix_token_ids(self.generation_config, self.config.get_text_config().vocab_size)
            # A stored `use_cache: false` is left over from training, and would only make decoding quadratic.
            self.generation_config.use_cache = True

    def complete_config(self, config: GenerationConfig, given: Mapping[str, Any]) -> None:
        """Where a message's end stops a reply, let the tokenizer's [EOS] stop it too. Grammars end with that one."""
        if "eos_token_id" in given or config.eos_token_id is None:
            return
        end_ids = torch.as_tensor(config.eos_token_id).flatten().tolist()
        text_config = self.config.get_text_config()
        eos_id = text_config.control_token_id("[EOS]")
        if text_config.control_token_id("<|end_of_msg|>") in end_ids and eos_id not in end_ids:
            config.eos_token_id = [*end_ids, eos_id]

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse `generate_batch` and all else that needs transformers' paged cache."""
        raise NotImplementedError(
            "transformers' continuous batching has no cache for Kimi-K3's linear attention. Run `kimi-k3 serve`, which "
            "batches requests as they come, or pass a left-padded batch to `generate`"
        )

    def prepare_cache(self, config: GenerationConfig, model_kwargs: dict[str, Any]) -> None:
        kind = config.cache_implementation
        if kind not in (None, "dynamic", "static"):
            raise ValueError(f"cache_implementation={kind!r} is not available: Kimi-K3 uses its own KimiK3Cache")
        mask = model_kwargs.get("attention_mask")
        if mask is not None and config.is_assistant:
            # transformers may take our padding id for padding, although the other model has just generated it.
            model_kwargs["attention_mask"] = mask.cummax(-1).values
        elif mask is not None and not mask[..., -1:].all():
            raise ValueError('A prompt ends in padding, and would be continued from there. Use padding_side="left"')
        call = current_call()
        given = [model_kwargs.pop(key, None) for key in CACHE_KEYS]
        cache = next((cache for cache in given if cache is not None), None)
        if config.use_cache is False:
            if cache is not None or call.prefixes is not None:
                raise ValueError("A cache or prefixes were passed together with use_cache=False")
            return

        if cache is None:
            cache = call.own_cache = KimiK3Cache(self.config)
            set_outlives_generate(cache, call.prefixes is not None)
        else:
            check_cache(cache, self.config.get_text_config())
            set_outlives_generate(cache, True)
        model_kwargs[CACHE_KEY] = cache

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        call = current_call()
        if call.first_unseen is not None:  # transformers would feed the whole prompt again.
            next_sequence_length = input_ids.shape[1] - call.first_unseen
            call.first_unseen = None
        inputs = super().prepare_inputs_for_generation(
            input_ids, next_sequence_length=next_sequence_length, inputs_embeds=inputs_embeds, **kwargs
        )
        if call.images is not None:
            new_ids = inputs["input_ids"]
            inputs |= call.images.inputs(new_ids, start=input_ids.shape[1] - new_ids.shape[1])
        return inputs

    def prefill(self, input_ids: Tensor, config: GenerationConfig, model_kwargs: dict[str, Any]) -> ModelOutput:
        """Feed only what the cache has not seen. transformers would feed a cached prompt again when it is chunked."""
        cache = model_kwargs[CACHE_KEY]
        unseen = open_prompt(input_ids, config, model_kwargs)
        if config.is_assistant and len(unseen) <= MAX_CROPPABLE_PROMPT:
            mask = model_kwargs.get("attention_mask")
            if mask is None or mask[:, -len(unseen) :].all():
                cache.activate_past_recording()
        outputs = self.feed_prompt(input_ids, unseen, config, model_kwargs)
        if config.is_assistant and not cache.is_croppable:
            cache.activate_past_recording()
        cache.is_draft = bool(config.is_assistant)
        return outputs

    @contextlib.contextmanager
    def checking_drafts(
        self, input_ids: Tensor, config: GenerationConfig, model_kwargs: dict[str, Any]
    ) -> Iterator[None]:
        """Feed all of the prompt but its last token first, so that the cache's journal holds only drafts."""
        cache = model_kwargs.get(CACHE_KEY)
        if cache is None or len(input_ids) > 1:  # transformers refuses these itself.
            yield
            return
        if model_kwargs.get("inputs_embeds") is not None:
            raise ValueError("Drafts are made from input_ids, so they cannot go with inputs_embeds")
        if config.assistant_early_exit or config.guidance_scale not in (None, 1):
            raise ValueError(
                "Kimi-K3 drafts with prompt_lookup_num_tokens or assistant_model, and without guidance_scale"
            )

        keys = CACHE_KEY, "attention_mask", "position_ids"
        prompt_kwargs = {key: model_kwargs[key] for key in keys if key in model_kwargs}
        unseen = open_prompt(input_ids, config, prompt_kwargs)
        if len(unseen) > 1 and not wants_prompt_outputs(config):
            self.feed_prompt(input_ids, unseen[:-1], config, prompt_kwargs | {"logits_to_keep": 1})
            unseen = unseen[-1:]
        current_call().first_unseen = unseen.start
        try:
            yield
        finally:
            cache.stop_recording()

    def feed_prompt(
        self, input_ids: Tensor, unseen: range, config: GenerationConfig, model_kwargs: dict[str, Any]
    ) -> ModelOutput:
        """Feed these positions, in chunks if the caller or the budget asks for it. Return the last chunk's outputs."""
        embeds = model_kwargs.get("inputs_embeds")
        mask = model_kwargs.get("attention_mask")
        position_ids = model_kwargs.get("position_ids")
        rows, length = (input_ids if embeds is None else embeds).shape[:2]
        if config.prefill_chunk_size:
            chunk_size = config.prefill_chunk_size
        elif wants_prompt_outputs(config):
            chunk_size = len(unseen)  # The call cuts itself if it must, and puts its outputs together.
        elif is_sharded(self.base_model):
            chunk_size = len(unseen)  # The ranks would not agree on the number of chunks, and wait for ever.
        else:
            num_cached = model_kwargs[CACHE_KEY].get_seq_length()
            runtime = self.base_model.runtime
            if self.base_model.device.type == "cpu":
                runtime.require_prompt(self.base_model, rows, len(unseen), num_cached)
            chunk_size = runtime.chunk_size(self.base_model, rows, len(unseen), num_cached + len(unseen))

        for start in unseen[::chunk_size]:
            stop = min(start + chunk_size, unseen.stop)
            # The mask may be longer than the prompt, so everything is cut by its distance from the end.
            end = stop - length if stop < length else None
            chunk_kwargs = model_kwargs | {
                "attention_mask": None if mask is None else mask[:, :end],
                "position_ids": None if position_ids is None else position_ids[:, start - length : end],
                "inputs_embeds": None if embeds is None else embeds[:, :end],
            }
            inputs = self.prepare_inputs_for_generation(
                input_ids[:, :end], next_sequence_length=stop - start, is_first_iteration=True, **chunk_kwargs
            )
            outputs = self(**inputs, return_dict=True)
        return outputs


def open_prompt(input_ids: Tensor, config: GenerationConfig, model_kwargs: dict[str, Any]) -> range:
    """Make the cache ready for a prompt, and return the positions of the prompt that it has not seen."""
    cache = model_kwargs[CACHE_KEY]
    mask = model_kwargs.get("attention_mask")
    tokens = prompt_tokens(input_ids, model_kwargs.get("inputs_embeds"), mask)
    rows, length = tokens.shape
    # The mask covers the cached tokens too, while the prompt may leave them out.
    if mask is not None:
        total = mask.shape[1]
    else:
        total = length if config.is_assistant else dropped_mask_length(config, default=length)

    prefixes = current_call().prefixes
    if prefixes is not None and not wants_prompt_outputs(config):
        prefixes.resume(cache, tokens[0])
        if rows > 1:  # The copies of a search or of several samples leave nothing to keep.
            cache.mark([])
    num_new = total - cache.get_seq_length()
    if not 0 < num_new <= length:
        raise ValueError(
            f"The cache holds {cache.get_seq_length()} tokens and the prompt {total}. "
            "Pass the tokens that the cache holds, followed by at least one more"
        )

    match_rows(cache, config, rows)
    difference = first_difference(cache, tokens[:, : length - num_new])
    if difference is not None:
        if not config.is_assistant:
            raise ValueError(
                f"The cache holds other tokens, images or padding than the prompt, from position {difference}"
            )
        # An assistant with another tokenizer may have had its prompt rewritten.
        cache.reset()
        num_new = length

    if (config.num_beams or 1) == 1:  # Each step of a search would copy all that is reserved.
        reply = config.max_length - input_ids.shape[1]
        cache.reserve(reply if config.cache_implementation == "static" else min(reply, MAX_RESERVED_TOKENS))
    cache.stop_recording()
    return range(length - num_new, length)


def prompt_tokens(input_ids: Tensor, embeds: Tensor | None, mask: Tensor | None) -> Tensor:
    """Return a prompt `[rows, length]` as `KimiK3Cache.tokens` would have it."""
    images = current_call().images
    if embeds is not None:
        tokens = torch.full(embeds.shape[:2], UNKNOWN_ID, device=input_ids.device)
    else:
        tokens = input_ids if images is None else images.tokens(input_ids)
    length = tokens.shape[1]
    if mask is None or mask.shape[1] < length:
        return tokens
    return tokens.masked_fill(mask[:, -length:].to(tokens.device) == 0, PADDING_ID)


def wants_prompt_outputs(config: GenerationConfig) -> bool:
    """Tell whether the caller gets outputs for every position of the prompt, which must then be fed whole."""
    return bool(config.output_hidden_states or config.output_attentions)


def first_difference(cache: KimiK3Cache, tokens: Tensor) -> int | None:
    """Find the first position at which the cache's last tokens differ from these, where both are known."""
    if not tokens.shape[1] or cache.rows != len(tokens):
        return None
    start = cache.get_seq_length() - tokens.shape[1]
    cached = cache.tokens[:, start:].to(tokens.device)
    # A later call need not pass the pixels of the images that the cache holds, so it may have placeholders there.
    is_omitted_image = (cached < UNKNOWN_ID) & (tokens >= 0)
    is_comparable = (cached != UNKNOWN_ID) & (tokens != UNKNOWN_ID) & ~is_omitted_image
    places = ((cached != tokens) & is_comparable).any(0).nonzero()
    return start + int(places[0]) if len(places) else None


def match_rows(cache: KimiK3Cache, config: GenerationConfig, rows: int) -> None:
    """Repeat a given cache's rows as transformers has repeated the prompt's, and note if they become beams."""
    if cache.holds_beams:
        raise ValueError("This cache holds the last beams of a search, not the sequences it returned. Use a new one")
    beams = config.num_beams or 1
    copies = max(beams, config.num_return_sequences or 1)
    if copies > 1 and cache.rows * copies == rows:
        cache.batch_repeat_interleave(copies)
    cache.holds_beams = beams > 1
