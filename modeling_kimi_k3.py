"""Kimi-K3 and K3.1 as transformers models. `network/` has the layers, and docs/architecture.md follows a token."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.utils import can_return_tuple

from .cache.model_cache import CacheUpdate
from .configuration_kimi_k3 import KimiK3Config, KimiK3TextConfig
from .inference.chunks import CallInputs, ChunkedCall, may_need_gradients, needs_chunks
from .inference.classification import SequenceClassifier, TokenClassifier
from .inference.generation import KimiK3GenerationMixin
from .inference.head import compute_logits, compute_loss, count_logits_bytes, input_device
from .inference.outputs import KimiK3CausalLMOutput, KimiK3ModelOutput, OutputCollector, outer_options
from .inference.passes import is_last_layer_watched, prepare_pass
from .inference.prompt_images import PromptImages, VisionModules, encode_images, read_grids
from .inference.runtime import Runtime, in_one_read_scope
from .internals.torch import is_being_traced, is_hooked
from .internals.transformers import CACHE_KEY
from .network.decoder_layer import KimiK3DecoderLayer, call_layer, last_positions
from .network.layer_order import renumber_layers
from .network.layers import RMSNorm, mix_residuals, residual_scorer
from .network.linear import projection
from .network.sequences import PassContext
from .network.vision import Projector, VisionSizes, VisionTower
from .offload.graph_breaks import move_pass
from .pretrained import KimiK3PreTrainedModel
from .training.image_labels import refuse_counted_placeholders, without_placeholders


class KimiK3Model(KimiK3PreTrainedModel):
    """The language model without its head."""

    config_class = KimiK3TextConfig

    def __init__(self, config: KimiK3TextConfig, backend: str = "auto") -> None:
        config = config.get_text_config()
        super().__init__(config, backend)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(KimiK3DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.numbered_layers = list(self.layers)  # The config and the layers' own numbers describe these.
        self.output_attn_res_norm, self.output_attn_res_proj = residual_scorer(config)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.vision_modules = VisionModules()
        self.runtime = Runtime()
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple
    @in_one_read_scope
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
        logits_bytes: int = 0,
        **kwargs: Any,
    ) -> KimiK3ModelOutput:
        """Map `input_ids [batch, tokens]` or `inputs_embeds` to `last_hidden_state [batch, tokens, hidden]`.

        Args:
            position_ids: They only show where packed sequences begin, by starting again at 0.
            cache: This is the name that newer versions of transformers give to `past_key_values`.
            positions_needed: If it is not 0, `last_hidden_state` may hold only that many last positions.
            tokens: The ids that a cache should remember for `inputs_embeds`.
            logits_bytes: The size of what the caller's head will make of the result, which needs memory too.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds")
        self.runtime.check_weights()
        if not is_being_traced():
            self.follow_layers()
        images = None
        if pixel_values is not None:
            images = PromptImages(self, input_ids, attention_mask, pixel_values, grid_thws)
        inputs = CallInputs(input_ids, inputs_embeds, images)
        collector = OutputCollector(self.config, kwargs)
        cache = past_key_values if cache is None else cache
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training

        with torch.set_grad_enabled(may_need_gradients(self, inputs, cache)):
            is_chunked = needs_chunks(self, inputs, cache, use_cache, collector, logits_bytes)
            hidden_states = inputs.positions if is_chunked else inputs.embed(self)  # Each chunk is embedded by itself.
            cu_seq_lens = kwargs.get("cu_seq_lens_q")
            context, size = prepare_pass(
                self, hidden_states, attention_mask, position_ids, cu_seq_lens, cache, use_cache, positions_needed
            )
            with CacheUpdate(cache):
                if is_chunked:
                    output = ChunkedCall(self, inputs, context, collector, positions_needed).run()
                    self.runtime.host_memory.leave_room(size, logits_bytes)
                else:
                    self.runtime.reserve(self, size)
                    output = self.run_pass(hidden_states, context, collector, positions_needed)
                if context.cache is not None and not torch.compiler.is_compiling():
                    context.cache.append_tokens(inputs.cache_tokens(tokens).long(), context.sequences.token_mask)
        other_outputs: dict[str, Any] = {CACHE_KEY: context.cache, **collector.as_tuples()}
        return KimiK3ModelOutput(last_hidden_state=output, **other_outputs)

    def follow_layers(self) -> None:
        """Bring the config and the layers' numbers up to date, if layers have been deleted, added or moved."""
        layers = list(self.layers)
        if layers != self.numbered_layers:
            renumber_layers(self.config, layers)
            self.numbered_layers = layers
            self.runtime.follow_config(self)
        elif self.config.num_hidden_layers != len(layers):
            raise ValueError(
                f"config.num_hidden_layers is {self.config.num_hidden_layers}, and the model has {len(layers)} layers. "
                "To run fewer, delete them from its list of layers"
            )

    def run_pass(
        self, hidden_states: Tensor, context: PassContext, collector: OutputCollector, positions_needed: int
    ) -> Tensor:
        """Do `run_layers` in the cheapest way that gives what was asked for."""
        if collector.outputs:
            return self.run_layers(hidden_states, context, collector)
        if 0 < positions_needed < hidden_states.shape[1] and not is_last_layer_watched(self):
            return self.run_layers(hidden_states, context, num_kept=positions_needed)
        return self.runtime.run_layers(self, hidden_states, context)

    def run_layers(
        self, hidden_states: Tensor, context: PassContext, collector: OutputCollector | None = None, num_kept: int = 0
    ) -> Tensor:
        """Take the embeddings through every layer and the final norm.

        With `num_kept`, the last layer computes only that many last positions, since nothing reads the others.
        """
        residual_blocks: list[Tensor] = []
        layers = cast("Sequence[KimiK3DecoderLayer]", self.layers)
        last_layer = layers[-1]
        if collector is not None and collector.looks_inside_layers:
            context = PassContext(context.sequences, context.cache, report=collector.add)
        for layer in layers:
            if self.runtime.on_layer is not None:
                self.runtime.on_layer(layer.layer_idx, hidden_states.shape[1], context)
            layer_context = context
            if self.runtime.spans_devices:
                *residual_blocks, hidden_states = move_pass([*residual_blocks, hidden_states], layer.device)
                layer_context = context.to(layer.device)

            own_kept = num_kept if layer is last_layer else 0
            streams = hidden_states, *residual_blocks
            layer_input, hidden_states = call_layer(layer, streams, context=layer_context, num_kept=own_kept)
            if layer.opens_block:  # The layer has added this block only to its own list.
                residual_blocks.append(layer_input)
            if is_hooked(layer.residual_state):
                state = layer.residual_state(torch.stack([*residual_blocks, hidden_states], dim=2))
                *residual_blocks, hidden_states = state.unbind(2)
            if collector is not None:
                collector.add(hidden_states=layer_input)

        candidates = last_positions((*residual_blocks, hidden_states), num_kept)
        if self.runtime.spans_devices:
            candidates = move_pass(candidates, self.norm.weight.device)
        output = self.read_out(candidates)
        if collector is not None:
            collector.add(hidden_states=output)
        return output

    def read_out(self, state: Tensor | Sequence[Tensor]) -> Tensor:
        """Return the head's input for a `ResidualState`, or for a list of its parts, as a logit lens needs."""
        candidates = state.unbind(2) if isinstance(state, Tensor) else state
        return self.norm(mix_residuals(candidates, self.output_attn_res_norm, self.output_attn_res_proj))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        self.runtime.invalidate()
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        self.runtime.host_memory.prepare_for_copy()  # `deepcopy` and `pickle` call this before they copy a weight.
        return super().__getstate__()


class KimiK3ForCausalLM(KimiK3GenerationMixin, KimiK3PreTrainedModel):
    """The language model with its head, for text alone."""

    config_class = KimiK3TextConfig
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: KimiK3TextConfig, backend: str = "auto") -> None:
        config = config.get_text_config()
        super().__init__(config, backend)
        self.model = KimiK3Model(config, backend)
        self.lm_head = projection(config.hidden_size, config.vocab_size)
        self.post_init()

    @can_return_tuple
    @in_one_read_scope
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
    ) -> KimiK3CausalLMOutput:
        """Return `logits [batch, tokens, vocab_size]`, and the loss if there are `labels`. K3 has no auxiliary loss.

        `logits_to_keep` is a number of last positions, or a tensor of positions. 0 keeps them all.
        """
        kwargs = outer_options(self, use_cache=use_cache, output_router_logits=output_router_logits, **kwargs)
        kwargs["return_dict"] = True
        ids_or_embeds = inputs_embeds if input_ids is None else input_ids
        with CacheUpdate(past_key_values if cache is None else cache):
            outputs = self.base_model(
                input_ids=input_ids,
                attention_mask=attention_mask,
                position_ids=position_ids,
                past_key_values=past_key_values,
                inputs_embeds=inputs_embeds,
                cache=cache,
                positions_needed=logits_to_keep if isinstance(logits_to_keep, int) else 0,
                pixel_values=pixel_values,
                grid_thws=grid_thws,
                # With labels, logits of any size worth counting are computed only if something uses them.
                logits_bytes=count_logits_bytes(self, ids_or_embeds, logits_to_keep) if labels is None else 0,
                **kwargs,
            )
            kept_positions = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            hidden_states = outputs.last_hidden_state[:, kept_positions]
            device = input_device(input_ids, inputs_embeds)
            loss = None
            if labels is None:
                logits = compute_logits(self, hidden_states).to(device)
            else:
                if pixel_values is not None:
                    placeholder_id = self.base_model.vision_modules.config.media_placeholder_token_id
                    labels = without_placeholders(labels, placeholder_id)
                    if kwargs.get("shift_labels") is not None:
                        kwargs["shift_labels"] = without_placeholders(kwargs["shift_labels"], placeholder_id)
                loss, logits = compute_loss(self, hidden_states, labels, device, kwargs)
        other_outputs = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
        return KimiK3CausalLMOutput(loss=loss, logits=logits, **other_outputs)


class KimiK3HeadlessLM(KimiK3PreTrainedModel):
    """`KimiK3ForCausalLM` without `lm_head`. Unlike in `KimiK3Model`, the other weights keep their names."""

    config_class = KimiK3TextConfig

    def __init__(self, config: KimiK3TextConfig, backend: str = "auto") -> None:
        config = config.get_text_config()
        super().__init__(config, backend)
        self.model = KimiK3Model(config, backend)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        **kwargs: Any,
    ) -> KimiK3ModelOutput:
        """Return `last_hidden_state [batch, tokens, hidden]`, as `KimiK3Model` does."""
        return self.base_model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=past_key_values,
            inputs_embeds=inputs_embeds,
            pixel_values=pixel_values,
            grid_thws=grid_thws,
            **outer_options(self, **kwargs),
        )


class KimiK3WholeModel(KimiK3PreTrainedModel):
    """The released layout. `vision_tower` and `mm_projector` are None for a checkpoint without vision tensors."""

    config_class = KimiK3Config
    base_model_prefix = "language_model"
    input_modalities = ("image", "text")
    language_model_class: type[KimiK3ForCausalLM | KimiK3HeadlessLM]

    def __init__(self, config: KimiK3Config, backend: str = "auto") -> None:
        super().__init__(config, backend)
        self.language_model = self.language_model_class(config.text_config, backend)
        self.base_model.vision_modules.config = config
        sizes = None if config.vision_config is None else VisionSizes.from_config(config.vision_config)
        self.vision_tower = None if sizes is None else VisionTower(sizes)
        self.mm_projector = None if sizes is None else Projector(sizes, config.text_config.hidden_size)
        self.post_init()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "model":  # If these two were also set here, they would be saved under two names.
            self.set_decoder(value)
        elif name == "lm_head":
            self.language_model.lm_head = value
        else:
            super().__setattr__(name, value)
        if name in ("vision_tower", "mm_projector"):  # The loader or PEFT may replace one of these later.
            setattr(self.base_model.vision_modules, name, value)

    def get_image_features(self, pixel_values: Tensor, grid_thws: Tensor) -> Tensor:
        """Return the features `[tokens, hidden]` of all the images in turn."""
        grids = read_grids(self.base_model, pixel_values, grid_thws)
        return encode_images(self.base_model, pixel_values, grids)

    @property
    def base_model(self) -> KimiK3Model:
        return self.language_model.model

    model = base_model

    def get_decoder(self) -> KimiK3Model:
        return self.base_model

    def set_decoder(self, decoder: KimiK3Model) -> None:
        decoder.vision_modules = self.base_model.vision_modules
        self.language_model.model = decoder


class KimiK3ForConditionalGeneration(KimiK3GenerationMixin, KimiK3WholeModel):
    """The released checkpoint's class, which writes text about text and images."""

    language_model_class = KimiK3ForCausalLM
    forward = KimiK3ForCausalLM.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # TRL replaces `forward`, so a check in there would miss its calls.
        refuse_counted_placeholders(kwargs, self.config.media_placeholder_token_id)
        return super().__call__(*args, **kwargs)

    @property
    def lm_head(self) -> nn.Module:
        return self.language_model.lm_head


class KimiK3MultimodalModel(KimiK3WholeModel):
    """The hidden states of text and images. This is a whole checkpoint's `AutoModel`."""

    language_model_class = KimiK3HeadlessLM
    forward = KimiK3HeadlessLM.forward


# An Auto class takes only a model with the checkpoint's own class of config, so each head has two classes.


class KimiK3ForSequenceClassification(SequenceClassifier, KimiK3MultimodalModel):
    """Labels or a reward for each sequence of text and images."""

    config_class = KimiK3Config


class KimiK3TextForSequenceClassification(SequenceClassifier, KimiK3HeadlessLM):
    """Labels or a reward for each sequence of text."""

    config_class = KimiK3TextConfig


class KimiK3ForTokenClassification(TokenClassifier, KimiK3MultimodalModel):
    """Labels for each token of text and images."""

    config_class = KimiK3Config


class KimiK3TextForTokenClassification(TokenClassifier, KimiK3HeadlessLM):
    """Labels for each token of text."""

    config_class = KimiK3TextConfig
