"""The heads that give labels to whole sequences or to single tokens. Each is one matrix, `score`."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutputWithPast, TokenClassifierOutput
from transformers.utils import can_return_tuple

from ..internals.transformers import CACHE_KEY
from ..network.linear import projection
from .head import input_device
from .outputs import KimiK3ModelOutput


class Classifier(PreTrainedModel):
    """Adds `score` to the next base class, which is a model that returns hidden states."""

    loss_name: str
    accepts_loss_kwargs = False  # The loss is one batch's mean, which Trainer must divide by the batches in a step.

    def __init__(self, config: PreTrainedConfig, backend: str = "auto") -> None:
        super().__init__(config, backend)
        self.num_labels = self.config.num_labels
        self.score = projection(config.get_text_config().hidden_size, self.num_labels)
        self.loss_type = self.loss_name
        self.post_init()

    def run_body(self, use_cache: bool | None = None, **kwargs: Any) -> KimiK3ModelOutput:
        """Run all but the head. A classifier seldom goes on from a call, so it makes a cache only if asked to."""
        return super().forward(use_cache=bool(use_cache), return_dict=True, **kwargs)


class SequenceClassifier(Classifier):
    """Scores the last token of each row, which is the only one that has seen the whole row."""

    loss_name = "ForSequenceClassification"

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutputWithPast:
        """Return `logits [batch, num_labels]`, and the loss of the config's `problem_type` if there are `labels`."""
        outputs = self.run_body(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            pixel_values=pixel_values,
            grid_thws=grid_thws,
            **kwargs,
        )
        pad_token_id = self.config.get_text_config().pad_token_id
        if attention_mask is None and input_ids is not None and pad_token_id is not None:
            attention_mask = input_ids != pad_token_id
        logits = self.score(last_tokens(outputs.last_hidden_state, attention_mask))
        logits = logits.to(input_device(input_ids, inputs_embeds))
        loss = None
        if labels is not None:
            loss = self.loss_function(labels=labels, pooled_logits=logits.float(), config=self.config)
        return SequenceClassifierOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            **{CACHE_KEY: outputs.get(CACHE_KEY)},
        )


class TokenClassifier(Classifier):
    """Scores every token, from what it and those before it say."""

    loss_name = "ForTokenClassification"

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        **kwargs: Any,
    ) -> TokenClassifierOutput:
        """Return `logits [batch, tokens, num_labels]`, and the mean loss over the `labels` that are not -100."""
        outputs = self.run_body(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            pixel_values=pixel_values,
            grid_thws=grid_thws,
            **kwargs,
        )
        logits = self.score(outputs.last_hidden_state).to(input_device(input_ids, inputs_embeds))
        loss = None if labels is None else self.loss_function(logits, labels.contiguous(), self.config)
        return TokenClassifierOutput(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, attentions=outputs.attentions
        )


def last_tokens(hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Pick `[batch, hidden]` at each row's last position that is not padding. The mask may cover cached tokens too."""
    if attention_mask is None:
        return hidden_states[:, -1]
    rows, tokens, _ = hidden_states.shape
    device = hidden_states.device
    is_token = attention_mask[:, -tokens:].to(device).bool()
    positions = (torch.arange(tokens, device=device) * is_token).argmax(dim=1)
    return hidden_states[torch.arange(rows, device=device), positions]
