"""Comparing two models' predictions on the same text, with only a few positions' logits in memory at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from ..checkpoint.memory_report import matrix_on_disk
from ..offload.budget import FLOAT32_BYTES
from ..training.loss import IGNORE_INDEX
from .batches import (
    Batch,
    check_samples,
    count_tokens,
    counting_layers,
    evaluating,
    labels_of,
    pack_rows,
    rows_per_batch,
)
from .samples import Sample

LOGITS_AT_A_TIME = 1 << 22
POSITIONS_FROM_DISK = 2048  # A head on disk is read again for each slice, so it takes up to this many positions.
LOGITS_COPIES = 4  # Each model has its log-probabilities, and making the second takes two more of that size.


class Comparison(NamedTuple):
    """How two models, A and B, predict the same tokens. Each figure is a mean over those tokens."""

    num_tokens: int
    perplexity_a: float
    perplexity_b: float
    kl_divergence: float  # This is KL(A ‖ B) over the whole vocabulary, in nats.
    top_token_agreement: float  # At this share of the positions, both find the same token the likeliest.


def compare_models(
    model_a: PreTrainedModel, model_b: PreTrainedModel, samples: Sequence[Sample], batch_tokens: int | None = None
) -> Comparison:
    """Compare two models that have the same tokenizer, on each token that has a label and is not its sample's first.

    Args:
        samples: Each has `input_ids`, and may have `labels`, as those of `read_samples` do.
        batch_tokens: A batch has at most this many tokens, unless one sample is longer. By default the budgets decide.
    """
    models = model_a, model_b
    vocab_size = shared_vocab_size(*(model.config.get_text_config().vocab_size for model in models))
    check_samples(samples, vocab_size)
    num_tokens = count_targets(samples)
    rows = pack_rows(samples)
    batch_size = min(rows_per_batch(model, rows, batch_tokens) for model in models)

    totals = torch.zeros(4, dtype=torch.float64)
    bar = tqdm(desc="Comparing", total=2 * count_tokens(samples), unit=" tokens", delay=1, smoothing=0)
    with bar, evaluating(*models):
        for start in range(0, len(rows), batch_size):
            totals += compare_batch(models, Batch.of(rows[start : start + batch_size]), bar)
    means = totals / num_tokens
    perplexity_a, perplexity_b = means[:2].exp().tolist()
    kl_divergence, agreement = means[2:].tolist()
    return Comparison(num_tokens, perplexity_a, perplexity_b, kl_divergence, agreement)


def shared_vocab_size(size_a: int, size_b: int) -> int:
    if size_a != size_b:
        raise ValueError(f"The models cannot be compared, since their vocab_size is {size_a:,} and {size_b:,}")
    return size_a


def count_targets(samples: Sequence[Sample]) -> int:
    count = sum(int(label != IGNORE_INDEX) for sample in samples for label in labels_of(sample)[1:])
    if not count:
        raise ValueError("There is no token to predict, since a sample's first token does not count")
    return count


@torch.no_grad()
def compare_batch(models: Sequence[PreTrainedModel], batch: Batch, bar: tqdm) -> Tensor:
    """Return a batch's sums of A's loss, of B's loss, of the divergence and of the agreements."""
    is_target = batch.targets != IGNORE_INDEX
    totals = torch.zeros(4, dtype=torch.float64)
    states = []
    for model in models:
        with counting_layers(model, bar, int(batch.attention_mask.sum())):
            hidden_states = batch.run(model)
        states.append(hidden_states[is_target.to(hidden_states.device)])
        del hidden_states  # The next model would otherwise need room beside it.

    targets = batch.targets[is_target]
    slice_size = min(map(positions_at_a_time, models, states))
    for start in range(0, len(targets), slice_size):
        span = slice(start, start + slice_size)
        totals += compare_positions(models, [state[span] for state in states], targets[span])
    return totals


def positions_at_a_time(model: PreTrainedModel, hidden_states: Tensor) -> int:
    """Make room in a model's budget for some positions' logits, and return their number."""
    vocab_size = model.config.get_text_config().vocab_size
    wanted = max(1, LOGITS_AT_A_TIME // vocab_size)
    memory = model.get_decoder().runtime.host_memory
    if memory.activations is None:
        return wanted
    if matrix_on_disk(model.get_output_embeddings()) is not None:
        wanted = max(wanted, POSITIONS_FROM_DISK)
    per_position = LOGITS_COPIES * FLOAT32_BYTES * vocab_size
    return max(1, memory.reserve_for_head(wanted * per_position, hidden_states.nbytes) // per_position)


def compare_positions(models: Sequence[PreTrainedModel], states: Sequence[Tensor], targets: Tensor) -> Tensor:
    device = states[0].device
    log_a, log_b = (
        model.get_output_embeddings()(state).to(device).log_softmax(-1, dtype=torch.float32)
        for model, state in zip(models, states, strict=True)
    )
    loss_a = F.nll_loss(log_a, targets.to(device), reduction="none")
    loss_b = F.nll_loss(log_b, targets.to(device), reduction="none")
    agreements = (log_a.argmax(-1) == log_b.argmax(-1)).float()
    log_ratios = log_b.neg_().add_(log_a)  # These steps are in place, so that they need no more copies.
    divergences = log_a.exp_().mul_(log_ratios).sum(-1)
    return torch.stack([loss_a, loss_b, divergences, agreements]).cpu().double().sum(1)
