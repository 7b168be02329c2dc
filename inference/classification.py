"""The heads that give labels to whole sequences or to single tokens. Each is one matrix, `score`."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput, can_return_tuple

from ..network.linear import projection
from .head import input_device
from .outputs import KimiK3SequenceClassifierOutput, KimiK3TokenClassifierOutput


class Classifier(PreTrainedModel):
    """Adds `score` to the next base class, which is a model that returns hidden states."""

    loss_name: str
    output_class: type[ModelOutput]
    accepts_loss_kwargs = False  # The loss is one batch's mean, which Trainer must divide by the batches in a step.

    def __init__(self, config: PreTrainedConfig, backend: str = "auto") -> None:
        super().__init__(config, backend)
        self.num_labels = self.config.num_labels
        self.score = projection(config.get_text_config().hidden_size, self.num_labels)
        self.loss_type = self.loss_name
        self.post_init()

    @can_return_tuple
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
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Return the `logits` of the labels, and the loss if there are `labels`."""
        outputs = super().forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=past_key_values,
            inputs_embeds=inputs_embeds,
            use_cache=bool(use_cache),  # A classifier seldom goes on from a call, so it makes a cache only if asked to.
            cache=cache,
            pixel_values=pixel_values,
            grid_thws=grid_thws,
            return_dict=True,
            **kwargs,
        )
        logits = self.score(self.pool(outputs.last_hidden_state, input_ids, attention_mask))
        logits = logits.to(input_device(input_ids, inputs_embeds))
        loss = None
        if labels is not None:
            # transformers' loss for sequences reads `pooled_logits`, and the one for tokens reads `logits`.
            scores = logits.float()
            loss = self.loss_function(
                logits=scores, pooled_logits=scores, labels=labels.contiguous(), config=self.config
            )
        others = {field.name: outputs[field.name] for field in fields(self.output_class) if field.name in outputs}
        return self.output_class(loss=loss, logits=logits, **others)

    def pool(self, hidden_states: Tensor, input_ids: Tensor | None, attention_mask: Tensor | None) -> Tensor:
        """Pick the hidden states that get a score."""
        return hidden_states


class SequenceClassifier(Classifier):
    """Scores the last token of each row, which is the only one that has seen the whole row.

    The logits are `[batch, num_labels]`, and the loss is that of the config's `problem_type`.
    """

    loss_name = "ForSequenceClassification"
    output_class = KimiK3SequenceClassifierOutput

    def pool(self, hidden_states: Tensor, input_ids: Tensor | None, attention_mask: Tensor | None) -> Tensor:
        pad_token_id = self.config.get_text_config().pad_token_id
        if attention_mask is None and input_ids is not None and pad_token_id is not None:
            attention_mask = input_ids != pad_token_id
        return last_tokens(hidden_states, attention_mask)


class TokenClassifier(Classifier):
    """Scores every token, from what it and those before it say.

    The logits are `[batch, tokens, num_labels]`, and the loss is the mean over the labels that are not -100.
    """

    loss_name = "ForTokenClassification"
    output_class = KimiK3TokenClassifierOutput


def last_tokens(hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Pick `[batch, hidden]` at each row's last position that is not padding. The mask may cover cached tokens too."""
    if attention_mask is None:
        return hidden_states[:, -1]
    rows, tokens, _ = hidden_states.shape
    device = hidden_states.device
    is_token = attention_mask[:, -tokens:].to(device).bool()
    positions = (torch.arange(tokens, device=device) * is_token).argmax(dim=1)
    return hidden_states[torch.arange(rows, device=device), positions]
