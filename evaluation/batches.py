"""Packing samples into rows, and the rows into batches that are as large as the budgets allow.

Each batch reads all the weights that are on disk, so a model that does not fit in memory should get few batches.
"""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from ..internals import peft
from ..network.sequences import PassContext
from ..offload.budget import AMPLE_CHUNK_TOKENS
from ..training.loss import IGNORE_INDEX
from .samples import Sample

# With this many tokens, computing takes far longer than reading the weights, and an interruption would only lose more.
MAX_BATCH_TOKENS = 65_536

Row = list[Sample]


class Batch(NamedTuple):
    """Rows of packed samples, padded on the right. Each tensor is `[rows, tokens]`."""

    input_ids: Tensor
    position_ids: Tensor
    attention_mask: Tensor
    targets: Tensor  # Each position is to predict this token, unless it is `IGNORE_INDEX`.

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Batch":
        shape = len(rows), max(map(count_tokens, rows))
        input_ids, position_ids, attention_mask = torch.zeros(3, *shape, dtype=torch.long)
        targets = torch.full(shape, IGNORE_INDEX)
        for index, row in enumerate(rows):
            start = 0
            for sample in row:
                end = start + len(sample["input_ids"])
                input_ids[index, start:end] = torch.as_tensor(sample["input_ids"])
                position_ids[index, start:end] = torch.arange(end - start)
                attention_mask[index, start:end] = 1
                targets[index, start : end - 1] = torch.as_tensor(labels_of(sample)[1:])
                start = end
        return cls(input_ids, position_ids, attention_mask, targets)

    @torch.no_grad()
    def run(self, model: PreTrainedModel) -> Tensor:
        """Return the input to the model's head, `[rows, tokens, hidden]`."""
        output = model.get_decoder()(
            input_ids=self.input_ids.to(model.device),
            position_ids=self.position_ids.to(model.device),
            attention_mask=self.attention_mask.to(model.device),
            use_cache=False,
            return_dict=True,
        )
        return output.last_hidden_state


@contextlib.contextmanager
def evaluating(*models: PreTrainedModel) -> Iterator[None]:
    """Turn dropout off for a while. Refuse a model whose adapter lies outside the layers that a batch runs."""
    for model in models:
        if peft.adds_virtual_tokens(model):
            raise ValueError("A model with prompt tuning or P-tuning cannot be evaluated, since samples are packed")
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for model in models:
            model.eval()
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def labels_of(sample: Sample) -> list[int]:
    return sample.get("labels", sample["input_ids"])


def count_tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sample["input_ids"]) for sample in samples)


def check_samples(samples: Sequence[Sample], vocab_size: int) -> None:
    if not samples:
        raise ValueError("There are no samples")
    for index, sample in enumerate(samples):
        token_ids = sample["input_ids"]
        if not len(token_ids) or len(labels_of(sample)) != len(token_ids):
            raise ValueError(f"Sample {index} must have one or more input_ids, and as many labels if it has any")
        if min(token_ids) < 0 or max(token_ids) >= vocab_size:
            raise ValueError(f"Sample {index} has ids that the model lacks, since its vocab_size is {vocab_size:,}")


def pack_rows(samples: Sequence[Sample]) -> list[Row]:
    """Fill rows as wide as the longest sample. The longest go first, each into the fullest row that has room."""
    ordered = sorted(samples, key=lambda sample: -len(sample["input_ids"]))
    width = len(ordered[0]["input_ids"])
    rows: list[Row] = []
    gaps: list[tuple[int, int]] = []  # Each row's free positions and its index are kept in ascending order.
    for sample in ordered:
        length = len(sample["input_ids"])
        place = bisect.bisect(gaps, (length, -1))
        if place < len(gaps):
            gap, index = gaps.pop(place)
        else:
            gap = width
            index = len(rows)
            rows.append([])
        rows[index].append(sample)
        bisect.insort(gaps, (gap - length, index))
    return rows


def rows_per_batch(model: PreTrainedModel, rows: Sequence[Row], batch_tokens: int | None) -> int:
    """Return how many rows fit the model's budgets together, within any limit of the user's, and at least one."""
    decoder = model.get_decoder()
    runtime = decoder.runtime
    runtime.check_weights()  # This also takes account of any other model that has been loaded.
    memory = runtime.host_memory
    device_types = {layer.device.type for layer in decoder.layers}
    width = count_tokens(rows[0])
    if batch_tokens is None:
        reads_weights = memory.activations is not None and runtime.reads_from_disk
        batch_tokens = MAX_BATCH_TOKENS if reads_weights or runtime.copies_experts(decoder) else AMPLE_CHUNK_TOKENS

    def is_too_many(num_rows: int) -> bool:
        if "cuda" in device_types and runtime.chunk_size(decoder, num_rows, width, width) < width:
            return True
        if "cpu" not in device_types or memory.activations is None:
            return False
        return memory.room_beside(memory.activations.for_layers(num_rows, width, width, has_cache=False)) < 0

    return max(1, bisect.bisect_left(range(1, batch_tokens // width + 1), True, key=is_too_many))


@contextlib.contextmanager
def counting_layers(model: PreTrainedModel, bar: tqdm, num_tokens: int) -> Iterator[None]:
    """Move a bar on by a batch's tokens. A batch may take hours, so each layer counts for a share of them."""
    decoder = model.get_decoder()
    start = bar.n

    def advance(layer_idx: int, _: int, context: PassContext) -> None:
        bar.update(max(0, start + num_tokens * layer_idx // len(decoder.layers) - bar.n))

    earlier = decoder.runtime.on_layer
    decoder.runtime.on_layer = advance
    try:
        yield
    finally:
        decoder.runtime.on_layer = earlier
    bar.update(start + num_tokens - bar.n)
