"""The vision tower, which encodes images, and the projector, which turns its features into token embeddings.

Images of any sizes go through them together. Their patches are the rows of one tensor, image after image and row by
row within an image, and a `Grid` for each image says where it ends.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration_kimi_k3 import MERGE_SIZE, require
from ..internals.user_code import runs_user_code
from .layers import RMSNorm
from .linear import project, projection

Grid = tuple[int, int]  # An image's rows and columns of patches.

TOWER_NORM_EPS = torch.finfo(torch.float32).eps
ROTARY_BASE = 10000.0
PATCHES_AT_A_TIME = 1024  # Only attention needs a whole image. The rest of a block takes this many patches at a time.
# These keys of `vision_config` choose among architectures, of which only the released one is implemented.
IMPLEMENTED_OPTIONS = {
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "linear_bias": False,
    "merge_kernel_size": [MERGE_SIZE, MERGE_SIZE],
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "patch_embed_proj_bias": False,
    "pos_emb_interpolation_mode": "bilinear",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}


@dataclass(frozen=True)
class VisionSizes:
    """The numbers in `vision_config`, under its own names. They default to the released values."""

    vt_hidden_size: int = 1024
    vt_intermediate_size: int = 4096
    vt_num_hidden_layers: int = 27
    vt_num_attention_heads: int = 12
    qkv_hidden_size: int = 1536
    init_pos_emb_height: int = 64
    init_pos_emb_width: int = 64
    patch_size: int = 14
    projector_ln_eps: float = 1e-5

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "VisionSizes":
        """Take the sizes from `vision_config`. Raise if one is invalid, or if an option is not implemented."""
        for key, implemented in IMPLEMENTED_OPTIONS.items():
            given = config.get(key, implemented)
            if isinstance(given, tuple):
                given = list(given)
            require(given == implemented, f"vision_config.{key} is {given!r}, and only {implemented!r} is implemented")

        sizes = {}
        for field in fields(cls):
            if field.name not in config:
                continue
            size = config[field.name]
            is_valid = isinstance(size, type(getattr(cls, field.name))) and size > 0
            require(is_valid, f"vision_config.{field.name} is {size!r}, and must be a positive number")
            sizes[field.name] = size
        return cls(**sizes)


def count_patches(grids: Sequence[Grid]) -> list[int]:
    return [rows * columns for rows, columns in grids]


class PositionTable(nn.Module):
    """Learned position embeddings for one grid of patches, which are resized to the grid of each image."""

    def __init__(self, sizes: VisionSizes) -> None:
        super().__init__()
        shape = (sizes.init_pos_emb_height, sizes.init_pos_emb_width, sizes.vt_hidden_size)
        self.weight = nn.Parameter(torch.empty(shape))

    def forward(self, grids: Sequence[Grid]) -> Tensor:
        """Return the embeddings `[patches, hidden]` of all the images."""
        table = self.weight.permute(2, 0, 1)[None].float()
        embeddings = {}
        for grid in set(grids):
            resized = F.interpolate(table, grid, mode="bilinear")[0]
            embeddings[grid] = resized.flatten(1).T
        return torch.cat([embeddings[grid] for grid in grids]).to(self.weight.dtype)


class PatchProjection(nn.Conv2d):
    """A convolution whose kernel covers a whole patch.

    It runs as a matrix product, which is faster, and which avoids cuDNN's rounding of float32.
    """

    def forward(self, patches: Tensor) -> Tensor:
        """Map `[patches, 3, size, size]` to `[patches, hidden, 1, 1]`."""
        return F.linear(patches.flatten(1), self.weight.flatten(1))[..., None, None]


class PatchEmbedding(nn.Module):
    """Projects each patch's pixels to a vector, and adds the embedding of its position."""

    def __init__(self, sizes: VisionSizes) -> None:
        super().__init__()
        self.proj = PatchProjection(
            3, sizes.vt_hidden_size, kernel_size=sizes.patch_size, stride=sizes.patch_size, bias=False
        )
        self.pos_emb = PositionTable(sizes)

    def forward(self, patches: Tensor, grids: Sequence[Grid]) -> Tensor:
        """Map `[patches, 3, size, size]`, of any dtype and device, to `[patches, hidden]`."""
        position_embeddings = self.pos_emb(grids)
        patches = patches.to(position_embeddings)
        return self.proj(patches).flatten(1) + position_embeddings


def rotary_factors(grids: Sequence[Grid], head_dim: int, device: torch.device) -> Tensor:
    """Return the two-dimensional rotary embedding, as complex factors `[patches, 1, 1, head_dim / 2]`.

    Each factor rotates two adjacent channels of a head. Pair `2i` turns by the patch's column times frequency `i`, and
    pair `2i + 1` by its row times the same frequency.
    """
    frequencies = ROTARY_BASE ** -(torch.arange(0, head_dim, 4, device=device) / head_dim)
    coordinates = [
        torch.cartesian_prod(torch.arange(rows, device=device), torch.arange(columns, device=device))
        for rows, columns in grids
    ]
    column_and_row = torch.cat(coordinates).flip(1)
    angles = (column_and_row[:, None] * frequencies[:, None]).flatten(1)
    return torch.polar(torch.ones_like(angles), angles)[:, None, None]


def apply_rotary(x: Tensor, rotary: Tensor) -> Tensor:
    """Rotate `[patches, ..., head_dim]` by `rotary_factors`, in float32."""
    rotated = torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * rotary
    return torch.view_as_real(rotated).flatten(-2).to(x.dtype)


class VisionMLP(nn.Module):
    """Two projections with a GELU between them."""

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.fc0 = projection(hidden_size, intermediate_size)
        self.fc1 = projection(intermediate_size, hidden_size)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return project(self.fc1, F.gelu(project(self.fc0, hidden_states), approximate="tanh"))


class VisionBlock(GradientCheckpointingLayer):
    """A pre-norm transformer block in which each patch attends to all the patches of its own image."""

    def __init__(self, sizes: VisionSizes) -> None:
        super().__init__()
        hidden_size = sizes.vt_hidden_size
        self.num_heads = sizes.vt_num_attention_heads
        self.norm0 = RMSNorm(hidden_size, TOWER_NORM_EPS)
        self.wqkv = projection(hidden_size, 3 * sizes.qkv_hidden_size)
        self.wo = projection(sizes.qkv_hidden_size, hidden_size)
        self.norm1 = RMSNorm(hidden_size, TOWER_NORM_EPS)
        self.mlp = VisionMLP(hidden_size, sizes.vt_intermediate_size)

    def forward(self, hidden_states: Tensor, rotary: Tensor, patch_counts: list[int]) -> Tensor:
        """Map `[patches, hidden]` to the same shape. `patch_counts` has the number of patches in each image."""
        if not (len(hidden_states) > PATCHES_AT_A_TIME and can_take_slices(self)):
            attended = attend_within_images(self.project_qkv(hidden_states, rotary), patch_counts)
            return self.add_outputs(hidden_states, attended)
        attended = attend_within_images(map_slices(self.project_qkv, hidden_states, rotary), patch_counts)
        return map_slices(self.add_outputs, hidden_states, attended)

    def project_qkv(self, hidden_states: Tensor, rotary: Tensor) -> Tensor:
        """Return the rotated queries and keys, and the values, as `[patches, 3, heads, head_dim]`."""
        qkv = project(self.wqkv, self.norm0(hidden_states)).unflatten(-1, (3, self.num_heads, -1))
        query_and_key, value = qkv.split([2, 1], dim=1)
        return torch.cat([apply_rotary(query_and_key, rotary), value], dim=1)

    def add_outputs(self, hidden_states: Tensor, attended: Tensor) -> Tensor:
        """Add the attention's output to the residual stream, and then the MLP's."""
        hidden_states = hidden_states + project(self.wo, attended)
        return hidden_states + self.mlp(self.norm1(hidden_states))


def attend_within_images(qkv: Tensor, patch_counts: list[int]) -> Tensor:
    """Map `[patches, 3, heads, head_dim]` to `[patches, heads * head_dim]`."""
    outputs = []
    for image in qkv.split(patch_counts):
        query, key, value = image.permute(1, 2, 0, 3).split(1)
        outputs.append(F.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1))
    return torch.cat(outputs).flatten(1)


def can_take_slices(module: nn.Module) -> bool:
    """Tell whether working on slices of the patches would save memory on the host, and no user's code would see it."""
    is_on_host = all(weight.is_cpu for weight in module.parameters())
    return is_on_host and not torch.is_grad_enabled() and not runs_user_code(module)


def map_slices(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Apply a function that treats each row by itself to a few rows at a time."""
    num_rows = len(inputs[0])
    result = None
    for start in range(0, num_rows, PATCHES_AT_A_TIME):
        rows = slice(start, start + PATCHES_AT_A_TIME)
        part = function(*(tensor[rows] for tensor in inputs))
        if result is None:
            result = part.new_empty(num_rows, *part.shape[1:])
        result[rows] = part
    assert result is not None
    return result


class VisionEncoder(nn.Module):
    """The stack of blocks, and the norm after it."""

    def __init__(self, sizes: VisionSizes) -> None:
        super().__init__()
        self.head_dim = sizes.qkv_hidden_size // sizes.vt_num_attention_heads
        self.gradient_checkpointing = False
        self.blocks = nn.ModuleList(VisionBlock(sizes) for _ in range(sizes.vt_num_hidden_layers))
        self.final_layernorm = RMSNorm(sizes.vt_hidden_size, TOWER_NORM_EPS)

    def forward(self, hidden_states: Tensor, grids: Sequence[Grid]) -> Tensor:
        """Map `[patches, hidden]` to the same shape."""
        rotary = rotary_factors(grids, self.head_dim, hidden_states.device)
        patch_counts = count_patches(grids)
        if self.gradient_checkpointing and self.training and not hidden_states.requires_grad:
            # Without an input that needs gradients, reentrant checkpointing would leave the blocks' adapters untrained.
            hidden_states = hidden_states.detach().requires_grad_()
        for block in self.blocks:
            hidden_states = block(hidden_states, rotary, patch_counts)
        return self.final_layernorm(hidden_states)


def merge_patches(image: Tensor, grid: Grid) -> Tensor:
    """Put each square of `MERGE_SIZE²` patches side by side in one row, which becomes one token."""
    rows, columns = grid
    squares = image.view(rows // MERGE_SIZE, MERGE_SIZE, columns // MERGE_SIZE, MERGE_SIZE, -1).transpose(1, 2)
    return squares.flatten(2).flatten(0, 1)


class VisionTower(nn.Module):
    """A vision transformer, from the pixels of patches to the features of image tokens."""

    def __init__(self, sizes: VisionSizes) -> None:
        super().__init__()
        self.patch_size = sizes.patch_size
        self.qkv_hidden_size = sizes.qkv_hidden_size
        self.patch_embed = PatchEmbedding(sizes)
        self.encoder = VisionEncoder(sizes)

    @property
    def bytes_per_patch(self) -> int:
        """A bound on the activations at a block's peak."""
        num_tensors = 9 if can_take_slices(self) else 18
        return num_tensors * self.qkv_hidden_size * self.encoder.final_layernorm.weight.element_size()

    def forward(self, patches: Tensor, grids: Sequence[Grid]) -> Tensor:
        """Map `[patches, 3, size, size]` to `[tokens, MERGE_SIZE² * hidden]`."""
        hidden_states = self.encoder(self.patch_embed(patches, grids), grids)
        images = hidden_states.split(count_patches(grids))
        return torch.cat([merge_patches(image, grid) for image, grid in zip(images, grids, strict=True)])


class Projector(nn.Module):
    """An MLP and a norm, from the tower's features to the language model's embeddings."""

    def __init__(self, sizes: VisionSizes, text_hidden_size: int) -> None:
        super().__init__()
        merged_size = sizes.vt_hidden_size * MERGE_SIZE**2
        self.proj = nn.Sequential(
            projection(merged_size, merged_size), nn.GELU(), projection(merged_size, text_hidden_size)
        )
        self.post_norm = RMSNorm(text_hidden_size, sizes.projector_ln_eps)

    def forward(self, features: Tensor) -> Tensor:
        """Map `[tokens, MERGE_SIZE² * hidden]`, on any device, to `[tokens, text_hidden]`."""
        features = features.to(self.post_norm.weight.device)
        return self.post_norm(self.proj(features))
