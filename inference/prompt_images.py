"""Where a prompt's images go among its tokens. Each is encoded once, when a pass first reaches it.

Here `model` is a `KimiK3Model`. TRL calls that class directly, so it is the one that takes the images.
"""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..cache.fingerprint import raw_bytes
from ..cache.snapshots import UNKNOWN_ID
from ..configuration_kimi_k3 import MERGE_SIZE, KimiK3Config
from ..network.vision import Grid, Projector, VisionTower

MAX_PATCHES_AT_ONCE = 16384  # A single image may have more.
NO_IMAGE = -1


@dataclass
class VisionModules:
    """A whole model's config and vision modules, as its `KimiK3Model` sees them without owning them."""

    config: KimiK3Config | None = None
    vision_tower: VisionTower | None = None
    mm_projector: Projector | None = None

    def modules(self) -> dict[str, nn.Module]:
        if self.vision_tower is None or self.mm_projector is None:
            return {}
        return {"vision_tower": self.vision_tower, "mm_projector": self.mm_projector}

    def parameters(self) -> list[nn.Parameter]:
        return [weight for module in self.modules().values() for weight in module.parameters()]


def encode_images(model: PreTrainedModel, patches: Tensor, grids: Sequence[Grid]) -> Tensor:
    """Map the `[patches, 3, size, size]` of some images to their features `[tokens, hidden]`."""
    vision = model.vision_modules
    model.runtime.check_weights()
    weight_bytes = sum(weight.nbytes for weight in vision.parameters() if weight.is_cpu)
    model.runtime.reserve_for_images(weight_bytes, len(patches) * vision.vision_tower.bytes_per_patch)
    return vision.mm_projector(vision.vision_tower(patches, grids))


def with_idle_tower(model: PreTrainedModel, embeds: Tensor) -> Tensor:
    """Add the zeroed features of a blank image, if DDP or FSDP needs the tower to get gradients on every rank."""
    is_distributed_training = (
        model.training and torch.is_grad_enabled() and dist.is_available() and dist.is_initialized()
    )
    if not (is_distributed_training and any(weight.requires_grad for weight in model.vision_modules.parameters())):
        return embeds
    size = model.vision_modules.vision_tower.patch_size
    blank = torch.zeros(MERGE_SIZE**2, 3, size, size)
    return embeds + 0 * encode_images(model, blank, [(MERGE_SIZE, MERGE_SIZE)]).to(embeds)


def read_grids(model: PreTrainedModel, pixel_values: Tensor, grid_thws: Tensor | None) -> list[Grid]:
    """Check a call's image arguments, and return each image's rows and columns of patches."""
    tower = model.vision_modules.vision_tower
    if tower is None:
        raise ValueError(
            "An image was passed, but this model has no vision tower. "
            "That needs KimiK3ForConditionalGeneration, and a checkpoint with vision tensors"
        )
    grids = torch.as_tensor([] if grid_thws is None else grid_thws)
    is_table = grids.ndim == 2 and grids.shape[1] == 3 and len(grids) and not grids.is_floating_point()
    if not is_table or (grids[:, 0] != 1).any() or (grids < 1).any() or (grids[:, 1:] % MERGE_SIZE).any():
        raise ValueError(
            f"pixel_values need grid_thws, with a row [1, rows, columns] of even sides for each image, not {grid_thws}"
        )
    shape = [int(grids.prod(1).sum()), 3, tower.patch_size, tower.patch_size]
    if list(getattr(pixel_values, "shape", ())) != shape or not pixel_values.is_floating_point():
        found = f"{pixel_values.dtype} of {list(pixel_values.shape)}" if torch.is_tensor(pixel_values) else "no tensor"
        raise ValueError(f"grid_thws needs float pixel_values of the shape {shape}, and they are {found}")
    return [(rows, columns) for _, rows, columns in grids.tolist()]


class PromptImages:
    """The images of one prompt. Their features, all images in turn, fill its placeholder tokens row by row.

    The methods take some of the prompt's `ids [batch, tokens]`, which begin at the position `start`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        pixel_values: Tensor,
        grid_thws: Tensor | None,
    ) -> None:
        self.model = model
        self.grids = read_grids(model, pixel_values, grid_thws)
        if input_ids is None:
            raise ValueError("pixel_values need input_ids, whose placeholders show where the images go")
        self.patches = pixel_values.split([rows * columns for rows, columns in self.grids])
        self.token_counts = [len(patches) // MERGE_SIZE**2 for patches in self.patches]
        self.first_rows = [0, *itertools.accumulate(self.token_counts)]
        self.features: dict[int, Tensor] = {}  # This has the images that are encoded so far.

        placeholder = model.vision_modules.config.media_placeholder_token_id
        is_placeholder = input_ids.cpu() == placeholder
        length = input_ids.shape[1]
        if attention_mask is not None and attention_mask.ndim == 2 and attention_mask.shape[1] >= length:
            is_placeholder &= attention_mask[:, -length:].cpu().bool()
        found = int(is_placeholder.sum())
        if found != self.first_rows[-1]:
            raise ValueError(
                f"The {len(self.grids)} images take {self.first_rows[-1]:,} tokens, and input_ids holds {found:,} "
                f"placeholders of the id {placeholder}. Use the processor, and do not truncate an image"
            )
        self.feature_rows = torch.full_like(is_placeholder, NO_IMAGE, dtype=torch.long)
        self.feature_rows.masked_scatter_(is_placeholder, torch.arange(found, device="cpu"))

    @functools.cached_property
    def stand_in_ids(self) -> Tensor:
        """What a cache keeps for each feature row in place of an id: a negative number from its image's hash."""
        stand_ins = []
        for grid, patches, count in zip(self.grids, self.patches, self.token_counts, strict=True):
            digest = hashlib.sha256(f"{grid} {patches.dtype}".encode())
            digest.update(raw_bytes(patches))
            hash_62_bits = int.from_bytes(digest.digest()[:8]) >> 2
            stand_ins.append(UNKNOWN_ID - 1 - hash_62_bits - torch.arange(count, device="cpu"))
        return torch.cat(stand_ins)

    def rows_for(self, ids: Tensor, start: int) -> Tensor:
        """Return each token's feature row. `generate` may have repeated the prompt, and what it has added is text."""
        rows = self.feature_rows[:, start : start + ids.shape[1]]
        rows = F.pad(rows, (0, ids.shape[1] - rows.shape[1]), value=NO_IMAGE)
        return rows.repeat_interleave(len(ids) // len(rows), dim=0)

    def tokens(self, ids: Tensor, start: int = 0) -> Tensor:
        """Return the ids as a cache keeps them, so that prompts with other images do not pass for the same."""
        rows = self.rows_for(ids, start)
        return torch.where((rows != NO_IMAGE).to(ids.device), self.stand_in_ids[rows].to(ids.device), ids)

    def inputs(self, ids: Tensor, start: int) -> dict[str, Any]:
        """Return the forward pass's arguments for these ids."""
        if start >= self.feature_rows.shape[1]:
            return {"input_ids": ids}
        return {"input_ids": None, "inputs_embeds": self.embed(ids, start), "tokens": self.tokens(ids, start)}

    def embed(self, ids: Tensor, start: int = 0) -> Tensor:
        """Return the embeddings `[batch, tokens, hidden]`, with features in place of the placeholders'."""
        embeds = self.model.get_input_embeddings()(ids)
        rows = self.rows_for(ids, start)
        is_image = rows != NO_IMAGE
        if not is_image.any():
            return embeds
        rows = rows[is_image]
        image_of_row = torch.bucketize(rows, torch.tensor(self.first_rows, device="cpu"), right=True) - 1
        images = image_of_row.unique().tolist()
        self.encode([image for image in images if image not in self.features])

        features = torch.cat([self.features[image] for image in images])
        row_ranges = [torch.arange(*self.first_rows[image : image + 2], device="cpu") for image in images]
        features = features[torch.searchsorted(torch.cat(row_ranges), rows)]
        return embeds.index_put((is_image.to(embeds.device),), features.to(embeds))

    def encode(self, images: list[int]) -> None:
        """Encode a few images at a time, which bounds the memory."""
        while images:
            if torch.is_grad_enabled():  # Sharded training needs each rank to run the tower just once.
                count = len(images)
            else:
                totals = itertools.accumulate(len(self.patches[image]) for image in images)
                count = max(1, len([total for total in totals if total <= MAX_PATCHES_AT_ONCE]))
            batch = images[:count]
            images = images[count:]
            patches = torch.cat([self.patches[image] for image in batch])
            features = encode_images(self.model, patches, [self.grids[image] for image in batch])
            by_image = features.split([self.token_counts[image] for image in batch])
            self.features.update(zip(batch, by_image, strict=True))
