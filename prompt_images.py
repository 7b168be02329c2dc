"""Where a prompt's images go among its tokens. Each is encoded once, when a pass first reaches it."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_kimi_k3 import MERGE
from .fingerprint import raw
from .snapshots import UNKNOWN
from .vision import Grid

PATCHES_AT_ONCE = 16384  # unless one image has more


@dataclass
class Sight:
    """A whole model's vision modules and config, for its `KimiK3Model` (`model` below), which TRL calls."""

    config: Any = None
    vision_tower: Any = None
    mm_projector: Any = None

    def modules(self) -> dict[str, nn.Module]:
        return (
            {} if self.vision_tower is None else {"vision_tower": self.vision_tower, "mm_projector": self.mm_projector}
        )

    def parameters(self) -> list[nn.Parameter]:
        return [weight for module in self.modules().values() for weight in module.parameters()]


def encode(model: Any, patches: Tensor, grids: Sequence[Grid]) -> Tensor:
    placement, tower = model.placement, model.sight.vision_tower
    placement.check_files()
    placement.vision_bytes = sum(weight.nbytes for weight in model.sight.parameters() if weight.is_cpu)
    placement.lend(lambda _: len(patches) * tower.bytes_per_patch)
    return model.sight.mm_projector(tower(patches, grids))


def with_idle_tower(model: Any, embeds: Tensor) -> Tensor:
    """DDP and FSDP need the same parameters to get gradients on every rank, so there a blank image adds zeros."""
    is_shared = (
        model.training
        and torch.is_grad_enabled()
        and torch.distributed.is_available()
        and torch.distributed.is_initialized()
    )
    if not (is_shared and any(weight.requires_grad for weight in model.sight.parameters())):
        return embeds
    size = model.sight.vision_tower.patch_size
    return embeds + 0 * encode(model, torch.zeros(MERGE**2, 3, size, size), [(MERGE, MERGE)]).to(embeds)


def read_grids(model: Any, pixel_values: Tensor, grid_thws: Any) -> list[Grid]:
    if model.sight.vision_tower is None:
        raise ValueError(
            "An image was passed, but this model has no vision tower. "
            "That needs KimiK3ForConditionalGeneration, and a checkpoint with vision tensors"
        )
    grids, size = torch.as_tensor([] if grid_thws is None else grid_thws), model.sight.vision_tower.patch_size
    is_table = grids.ndim == 2 and grids.shape[1] == 3 and len(grids) and not grids.is_floating_point()
    if not is_table or (grids[:, 0] != 1).any() or (grids < 1).any() or (grids[:, 1:] % MERGE).any():
        raise ValueError(
            f"pixel_values need grid_thws, with a row [1, rows, columns] of even sides for each image, not {grid_thws}"
        )
    shape = [int(grids.prod(1).sum()), 3, size, size]
    if list(getattr(pixel_values, "shape", ())) != shape or not pixel_values.is_floating_point():
        found = f"{pixel_values.dtype} of {list(pixel_values.shape)}" if torch.is_tensor(pixel_values) else "no tensor"
        raise ValueError(f"grid_thws needs float pixel_values of the shape {shape}, and they are {found}")
    return [(rows, columns) for _, rows, columns in grids.tolist()]


class PromptImages:
    def __init__(
        self, model: Any, ids: Tensor | None, mask: Tensor | None, pixel_values: Tensor, grid_thws: Any
    ) -> None:
        self.model, self.grids = model, read_grids(model, pixel_values, grid_thws)
        if ids is None:
            raise ValueError("pixel_values need input_ids, whose placeholders show where the images go")
        self.patches = pixel_values.split([rows * columns for rows, columns in self.grids])
        self.counts = [len(patches) // MERGE**2 for patches in self.patches]
        self.starts = [0, *itertools.accumulate(self.counts)]
        places = ids.cpu() == (placeholder := model.sight.config.media_placeholder_token_id)
        if mask is not None and mask.ndim == 2 and mask.shape[1] >= ids.shape[1]:
            places &= mask[:, -ids.shape[1] :].cpu().bool()
        if (found := int(places.sum())) != self.starts[-1]:
            raise ValueError(
                f"The {len(self.grids)} images take {self.starts[-1]:,} tokens, and input_ids holds {found:,} "
                f"placeholders of the id {placeholder}. Use the processor, and do not truncate an image"
            )
        self.rows = torch.full_like(places, -1, dtype=torch.long).masked_scatter_(
            places, torch.arange(found, device="cpu")
        )
        self.features: dict[int, Tensor] = {}

    @functools.cached_property
    def marks(self) -> Tensor:
        """For each feature row, what a cache notes in place of an id: 62 bits of its image's hash."""
        marks = []
        for grid, patches, count in zip(self.grids, self.patches, self.counts, strict=True):
            digest = hashlib.sha256(f"{grid} {patches.dtype}".encode())
            digest.update(raw(patches))
            first = UNKNOWN - 1 - (int.from_bytes(digest.digest()[:8]) >> 2)
            marks.append(first - torch.arange(count, device="cpu"))
        return torch.cat(marks)

    def rows_for(self, ids: Tensor, start: int) -> Tensor:
        """`generate` may have repeated the prompt's rows, and what it has added is text."""
        rows = self.rows[:, start : start + ids.shape[1]]
        return F.pad(rows, (0, ids.shape[1] - rows.shape[1]), value=-1).repeat_interleave(len(ids) // len(rows), dim=0)

    def tokens(self, ids: Any, start: int = 0) -> Tensor:
        rows = self.rows_for(ids, start)
        return torch.where((rows >= 0).to(ids.device), self.marks[rows].to(ids.device), ids)

    def inputs(self, ids: Tensor, start: int) -> dict[str, Any]:
        """The forward pass's arguments for `ids`, which are the prompt's from this position on."""
        if start >= self.rows.shape[1]:
            return {"input_ids": ids}
        return {"input_ids": None, "inputs_embeds": self.embed(ids, start), "tokens": self.tokens(ids, start)}

    def embed(self, ids: Any, start: int = 0) -> Tensor:
        embeds, rows = self.model.get_input_embeddings()(ids), self.rows_for(ids, start)
        if not (places := rows >= 0).any():
            return embeds
        rows = rows[places]
        needed = (torch.bucketize(rows, torch.tensor(self.starts, device="cpu"), right=True) - 1).unique().tolist()
        self.fill([image for image in needed if image not in self.features])
        held = torch.cat([torch.arange(*self.starts[image : image + 2], device="cpu") for image in needed])
        features = torch.cat([self.features[image] for image in needed])[torch.searchsorted(held, rows)]
        return embeds.index_put((places.to(embeds.device),), features.to(embeds))

    def fill(self, images: list[int]) -> None:
        """A few at a time, which bounds the memory. Sharded training needs each rank to run the tower just once."""
        while images:
            sizes = itertools.accumulate(len(self.patches[image]) for image in images)
            count = len(images) if torch.is_grad_enabled() else max(1, sum(size <= PATCHES_AT_ONCE for size in sizes))
            now, images = images[:count], images[count:]
            features = encode(self.model, torch.cat([self.patches[x] for x in now]), [self.grids[x] for x in now])
            self.features.update(zip(now, features.split([self.counts[x] for x in now]), strict=True))
