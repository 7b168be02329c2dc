"""Scoring the routed experts by REAP: the mean of `weight · ‖output‖₂` over the tokens that chose an expert."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from ..cache.fingerprint import identify
from ..chat.settings_files import read_settings
from ..files.staging import staged_file
from ..network.expert_modules import DOWN
from ..network.moe import LatentMoE
from ..network.watched_experts import Adapters
from ..weights.waves import RoutedTokens, Wave
from .batches import Batch, check_samples, count_tokens, counting_layers, evaluating, pack_rows, rows_per_batch
from .samples import Sample


@dataclass
class ExpertScores:
    """What the experts did on some text. Each table has a tensor `[experts]` for each MoE layer, by its index."""

    sums: dict[int, Tensor]  # These add up `weight · ‖output‖₂`, in float64.
    counts: dict[int, Tensor]  # So many tokens chose each expert.

    @property
    def means(self) -> dict[int, Tensor]:
        """The REAP scores. An expert that no token chose has 0."""
        return {layer_idx: sums / self.counts[layer_idx].clamp(min=1) for layer_idx, sums in self.sums.items()}

    def save(self, path: str | PathLike[str], **notes: object) -> None:
        """Write a JSON file in one step, with any `notes` as further keys."""
        layers = {
            layer_idx: {"sums": sums.tolist(), "counts": self.counts[layer_idx].tolist()}
            for layer_idx, sums in self.sums.items()
        }
        with staged_file(Path(path)) as scratch:
            scratch.write_text(json.dumps({**notes, "layers": layers}) + "\n")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "ExpertScores":
        contents = read_settings(Path(path))
        scores = cls({}, {})
        try:
            for key, layer in contents["layers"].items():
                sums, counts = torch.tensor([layer["sums"], layer["counts"]], dtype=torch.float64)
                scores.sums[int(key)] = sums
                scores.counts[int(key)] = counts.long()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a file of experts' scores ({error!r})") from None
        return scores


def score_experts(
    model: PreTrainedModel,
    samples: Sequence[Sample],
    progress_file: str | PathLike[str] | None = None,
    batch_tokens: int | None = None,
) -> ExpertScores:
    """Run the samples through a model, and score its experts on all their tokens.

    Args:
        samples: Each has `input_ids`, as those of `read_samples` do.
        progress_file: The sums are saved here after each batch, and a later call goes on from them. A file that was
            begun with other samples or another model is refused.
        batch_tokens: A batch has at most this many tokens, unless one sample is longer. By default the budget decides.
    """
    decoder = model.get_decoder()
    moes = {index: layer.block_sparse_moe for index, layer in enumerate(decoder.layers) if layer.is_moe}
    if not moes:
        raise ValueError("This model has no routed experts")
    if any(moe.find_watchers() is not None for moe in moes.values()):
        raise ValueError("Experts with hooks cannot be scored. Remove the hooks first")
    check_samples(samples, decoder.config.vocab_size)
    rows = pack_rows(samples)
    batch_size = rows_per_batch(model, rows, batch_tokens)

    scores = ExpertScores(
        sums={index: torch.zeros(moe.num_experts, dtype=torch.float64) for index, moe in moes.items()},
        counts={index: torch.zeros(moe.num_experts, dtype=torch.long) for index, moe in moes.items()},
    )
    rows_done = 0
    inputs = {}
    if progress_file is not None:
        inputs = {"samples": hash_samples(samples), "model": identify(model, has_images=False)}
        if Path(progress_file).exists():
            progress = read_progress(Path(progress_file), inputs)
            scores = ExpertScores.load(progress_file)
            rows_done = progress["rows_done"]
            batch_size = min(batch_size, progress["batch_size"])  # Other batches could round differently.

    starts = range(rows_done, len(rows), batch_size)
    title = f"Calibrating in {len(starts):,} x {batch_size:,} rows"
    tokens_done = sum(map(count_tokens, rows[:rows_done]))
    bar = tqdm(desc=title, total=count_tokens(samples), initial=tokens_done, unit=" tokens", delay=1, smoothing=0)
    with bar, evaluating(model), tallying(moes, scores):
        for start in starts:
            own_rows = rows[start : start + batch_size]
            with counting_layers(model, bar, sum(map(count_tokens, own_rows))):
                Batch.of(own_rows).run(model)
            check_finite(scores)
            if progress_file is not None:
                scores.save(progress_file, **inputs, rows_done=start + len(own_rows), batch_size=batch_size)
    return scores


def hash_samples(samples: Sequence[Sample]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(np.array([len(sample["input_ids"]), *sample["input_ids"]], dtype="<i8").tobytes())
    return digest.hexdigest()


def read_progress(path: Path, inputs: Mapping[str, object]) -> dict[str, Any]:
    progress = read_settings(path)
    if progress.get("samples") != inputs["samples"]:
        raise ValueError(f"{path} was not begun with these samples. To start again, delete it")
    if progress.get("model") != inputs["model"]:
        raise ValueError(f"{path} was begun with other weights, settings or dtype. To start again, delete it")
    return progress


def check_finite(scores: ExpertScores) -> None:
    for layer_idx, sums in scores.sums.items():
        if not sums.isfinite().all():
            raise ValueError(f"The scores of layer {layer_idx}'s experts are not all finite")


@contextlib.contextmanager
def tallying(moes: Mapping[int, LatentMoE], scores: ExpertScores) -> Iterator[None]:
    """Add to the scores whatever these layers' experts compute meanwhile.

    Hooks would need a module for each of the full model's 82,432 experts, and would run them one at a time. So this
    stands in for `LatentMoE.multiply`, which has each wave's outputs and choices, whichever device computes them.
    """
    for layer_idx, moe in moes.items():
        vars(moe)["multiply"] = functools.partial(
            multiply_and_tally, moe.multiply, scores.sums[layer_idx], scores.counts[layer_idx]
        )
    try:
        yield
    finally:
        for moe in moes.values():
            del vars(moe)["multiply"]


def multiply_and_tally(
    multiply: Callable[..., Tensor],
    sums: Tensor,
    counts: Tensor,
    matrix: str,
    x: Tensor,
    token_ids: Tensor | None,
    adapters: Adapters,
    routed: RoutedTokens,
    wave: Wave,
) -> Tensor:
    outputs = multiply(matrix, x, token_ids, adapters, routed, wave)
    if matrix == DOWN:
        choices = routed.choices.select(wave.span)
        norms = torch.linalg.vector_norm(outputs.float(), dim=-1)
        terms = routed.weights.flatten()[choices.order] * norms
        expert_ids = choices.expert_ids.cpu().long()
        sums.index_add_(0, expert_ids, terms.cpu().double())
        counts += expert_ids.bincount(minlength=len(counts))
    return outputs
