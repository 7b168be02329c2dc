"""Kimi-K3 as transformers models."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.utils import can_return_tuple

from .budget import AMPLE_CHUNK
from .configuration_kimi_k3 import KimiK3Config, KimiK3TextConfig
from .decoder_layer import KimiK3DecoderLayer, last_positions
from .generation import CACHE_KEY, KimiK3GenerationMixin
from .gpu_placement import Cards
from .layers import RMSNorm, attend_to_residuals, is_hooked, projection, residual_scorer
from .loss import chunked_loss, is_long, lazy_logits
from .matching import VISION
from .placement import Placement, in_one_turn
from .pretrained import KimiK3PreTrainedModel
from .prompt_images import PromptImages, Sight, encode, read_grids, with_idle_tower
from .replay import Replayer, is_decoding, replay
from .snapshots import UNKNOWN
from .steps import Step, plan_step
from .vision import Projector, VisionSizes, VisionTower

RECORDS = ("hidden_states", "attentions", "router_logits")


class KimiK3Model(KimiK3PreTrainedModel):
    """The language model without its head."""

    config_class = KimiK3TextConfig

    def __init__(self, config: KimiK3TextConfig, backend: str = "auto") -> None:
        config = config.get_text_config()
        super().__init__(config, backend)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(KimiK3DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.output_attn_res_norm, self.output_attn_res_proj = residual_scorer(config)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.replayer, self.placement, self.cards = Replayer(), Placement(), Cards()
        self.sight = Sight()
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple
    @in_one_turn
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        positions_needed: int = 0,
        tokens: Tensor | None = None,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """`position_ids` only mark packed sequences, by starting again at 0. `cache` means `past_key_values`.

        With `positions_needed`, `last_hidden_state` may hold only that many last positions. `tokens` are what a
        cache notes for `inputs_embeds`.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds")
        if self.is_closed:
            raise ValueError("This model is closed. Load it again with from_pretrained")
        self.placement.check_files()
        images = None
        if pixel_values is not None:
            images = PromptImages(self, input_ids, attention_mask, pixel_values, grid_thws)
            running = images.embed(input_ids)
        else:
            running = with_idle_tower(self, self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds)
        cache = past_key_values if cache is None else cache
        boundaries = kwargs.get("cu_seq_lens_q")
        step = plan_step(self, running, attention_mask, position_ids, boundaries, cache, use_cache, positions_needed)
        asked = {name: kwargs.get(f"output_{name}") for name in RECORDS}
        records: dict[str, list[Tensor]] = {
            name: []
            for name, flag in asked.items()
            if (getattr(self.config, f"output_{name}") if flag is None else flag)
        }
        # Nothing reads the last layer's other positions, unless the caller records them or has hooks there.
        spare = 0 < positions_needed < running.shape[1] and not records
        spare = spare and not (
            is_hooked(self) or is_hooked(self.norm) or any(map(is_hooked, self.layers[-1].modules()))
        )
        if records or spare or not is_decoding(self, running, step):
            output = self.run_layers(running, step, records, positions_needed if spare else 0)
        else:
            output = replay(self, running, step)
        if step.cache is not None and not torch.compiler.is_compiling():
            if input_ids is not None:
                tokens = input_ids if images is None else images.tokens(input_ids)
            elif tokens is None:
                tokens = torch.full(running.shape[:2], UNKNOWN, device=running.device)
            step.cache.note(tokens.long(), step.sequences.real)
        recorded = {name: tuple(kept) for name, kept in records.items()}
        return MoeModelOutputWithPast(last_hidden_state=output, **{CACHE_KEY: step.cache}, **recorded)

    def run_layers(self, running: Tensor, step: Step, records: dict[str, list[Tensor]], keep: int) -> Tensor:
        def record(**values: Tensor | None) -> None:
            for name, kept in records.items():
                if (value := values.get(name)) is not None:
                    kept.append(value)

        blocks: list[Tensor] = []
        last, plan = self.layers[-1], step
        for layer in self.layers:
            if self.cards.is_spread:
                device: Any = layer.device
                sequences = plan.sequences.to(device, self.ops.is_on_card(device))
                step, (running, *blocks) = Step(sequences, plan.cache), (x.to(device) for x in (running, *blocks))
            before = running
            running, weights, router_logits = layer(before, *blocks, step=step, keep=keep if layer is last else 0)
            if layer.opens_block:
                blocks.append(before)
            record(hidden_states=before, attentions=weights, router_logits=router_logits)
        candidates = last_positions((*blocks, running), keep)
        if self.cards.is_spread:
            candidates = [x.to(self.norm.weight.device) for x in candidates]
        output = self.norm(attend_to_residuals(candidates, self.output_attn_res_norm, self.output_attn_res_proj))
        record(hidden_states=output)
        return output

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        self.replayer.forget()  # or its tapes would keep the old weights in memory
        self.cards.forget()
        return super()._apply(fn, recurse)

    def chunk_size(self, rows: int, tokens: int, context: int) -> int:
        """The tokens of each row of a prompt that go through the layers together."""
        size = self.placement.chunk_size(rows, tokens, context)
        return min(size, max(1, AMPLE_CHUNK // rows)) if self.device.type == "cuda" else size


class KimiK3ForCausalLM(KimiK3GenerationMixin, KimiK3PreTrainedModel):
    config_class = KimiK3TextConfig
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: KimiK3TextConfig, backend: str = "auto") -> None:
        config = config.get_text_config()
        super().__init__(config, backend)
        self.model = KimiK3Model(config, backend)
        self.lm_head = projection(config.hidden_size, config.vocab_size)
        self.post_init()

    @can_return_tuple
    @in_one_turn
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        logits_to_keep: int | Tensor = 0,
        output_router_logits: bool | None = None,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        """`logits_to_keep` is a number of last positions, or a tensor of positions. K3 has no auxiliary loss."""
        kwargs["output_router_logits"] = output_router_logits
        if self.config is not self.base_model.config:  # what is set on a whole model's config counts too
            for flag in (f"output_{name}" for name in RECORDS):
                if kwargs.get(flag) is None and getattr(self.config, flag, False):
                    kwargs[flag] = True
            if use_cache is None and getattr(self.config, "use_cache", None) is False:
                use_cache = False
        outputs = self.base_model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=past_key_values,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            cache=cache,
            positions_needed=logits_to_keep if isinstance(logits_to_keep, int) else 0,
            pixel_values=pixel_values,
            grid_thws=grid_thws,
            return_dict=True,
            **kwargs,
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        hidden, head = outputs.last_hidden_state[:, kept], self.get_output_embeddings()
        if labels is not None and is_long(hidden, head, words := self.config.get_text_config().vocab_size):
            loss: Tensor | None = chunked_loss(hidden, labels, head, self.loss_function, words, **kwargs)
            logits = lazy_logits(hidden, head, words)
        else:
            logits = head(hidden)
            loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        passed_on = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
        return MoeCausalLMOutputWithPast(loss=loss, logits=logits, **passed_on)


class KimiK3ForConditionalGeneration(KimiK3GenerationMixin, KimiK3PreTrainedModel):
    """The released checkpoint's class. `vision_tower` and `mm_projector` are None for one without vision tensors."""

    config_class = KimiK3Config
    base_model_prefix = "language_model"
    input_modalities = ("image", "text")

    def __init__(self, config: KimiK3Config, backend: str = "auto") -> None:
        super().__init__(config, backend)
        self.language_model = KimiK3ForCausalLM(config.text_config, backend)
        self.base_model.sight.config = config
        sizes = None if config.vision_config is None else VisionSizes.read(config.vision_config)
        self.vision_tower = None if sizes is None else VisionTower(sizes)
        self.mm_projector = None if sizes is None else Projector(sizes, config.text_config.hidden_size)
        self.post_init()

    forward = KimiK3ForCausalLM.forward

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if f"{name}." in VISION:  # PEFT may replace one
            setattr(self.base_model.sight, name, value)

    def get_image_features(self, pixel_values: Tensor, grid_thws: Tensor) -> Tensor:
        """`[tokens, hidden]`, for all the images in turn."""
        return encode(self.base_model, pixel_values, read_grids(self.base_model, pixel_values, grid_thws))

    @property
    def base_model(self) -> KimiK3Model:
        return self.language_model.model

    def get_output_embeddings(self) -> nn.Module:
        return self.language_model.lm_head

    def set_output_embeddings(self, head: nn.Linear) -> None:
        self.language_model.lm_head = head
