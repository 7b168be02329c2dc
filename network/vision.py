"""The vision tower and the projector. Images of any sizes go through them together, as rows of patches."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration_kimi_k3 import MERGE_SIZE, require
from .layers import RMSNorm
from .linear import project, projection

Grid = tuple[int, int]  # rows and columns of patches

TOWER_EPS, ROTARY_BASE = torch.finfo(torch.float32).eps, 10000.0
IMPLEMENTED = {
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
    """Keys of `vision_config`, which default to the released values."""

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
    def read(cls, config: dict[str, Any]) -> "VisionSizes":
        for key, value in IMPLEMENTED.items():
            given = list(x) if isinstance(x := config.get(key, value), tuple) else x
            require(given == value, f"vision_config.{key} is {given!r}, and only {value!r} is implemented")
        sizes = {field.name: config[field.name] for field in fields(cls) if field.name in config}
        for key, size in sizes.items():
            is_valid = isinstance(size, type(getattr(cls, key))) and size > 0
            require(is_valid, f"vision_config.{key} is {size!r}, and must be a positive number")
        return cls(**sizes)


class PositionTable(nn.Module):
    def __init__(self, sizes: VisionSizes) -> None:
        super().__init__()
        self.weight = nn.Parameter(
            torch.empty(sizes.init_pos_emb_height, sizes.init_pos_emb_width, sizes.vt_hidden_size)
        )

    def forward(self, grids: Sequence[Grid]) -> Tensor:
        table = self.weight.permute(2, 0, 1)[None].float()
        resized = {grid: F.interpolate(table, grid, mode="bilinear")[0].flatten(1).T for grid in set(grids)}
        return torch.cat([resized[grid] for grid in grids]).to(self.weight.dtype)


class PatchProjection(nn.Conv2d):
    """Its kernel covers a whole patch, so it is a matrix product, which is faster and which cuDNN does not round."""

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches.flatten(1), self.weight.flatten(1))[..., None, None]


class PatchEmbedding(nn.Module):
    def __init__(self, sizes: VisionSizes) -> None:
        super().__init__()
        self.proj = PatchProjection(3, sizes.vt_hidden_size, sizes.patch_size, sizes.patch_size, bias=False)
        self.pos_emb = PositionTable(sizes)

    def forward(self, patches: Tensor, grids: Sequence[Grid]) -> Tensor:
        positions = self.pos_emb(grids)
        return self.proj(patches.to(positions)).flatten(1) + positions


def rotations(grids: Sequence[Grid], head_dim: int, device: torch.device) -> Tensor:
    """`[patches, 1, 1, head_dim / 2]` complex turns, by the column and by the row in turn."""
    rates = ROTARY_BASE ** -(torch.arange(0, head_dim, 4, device=device) / head_dim)
    places = torch.cat([torch.cartesian_prod(*(torch.arange(side, device=device) for side in grid)) for grid in grids])
    angles = (places.flip(1)[:, None] * rates[:, None]).flatten(1)
    return torch.polar(torch.ones_like(angles), angles)[:, None, None]


class VisionMLP(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.fc0, self.fc1 = projection(hidden, width), projection(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return project(self.fc1, F.gelu(project(self.fc0, x), approximate="tanh"))


class VisionBlock(GradientCheckpointingLayer):
    def __init__(self, sizes: VisionSizes) -> None:
        super().__init__()
        hidden, self.heads = sizes.vt_hidden_size, sizes.vt_num_attention_heads
        self.norm0, self.wqkv = RMSNorm(hidden, TOWER_EPS), projection(hidden, 3 * sizes.qkv_hidden_size)
        self.wo, self.norm1 = projection(sizes.qkv_hidden_size, hidden), RMSNorm(hidden, TOWER_EPS)
        self.mlp = VisionMLP(hidden, sizes.vt_intermediate_size)

    def forward(self, x: Tensor, turns: Tensor, counts: list[int]) -> Tensor:
        qk, v = project(self.wqkv, self.norm0(x)).unflatten(-1, (3, self.heads, -1)).split([2, 1], dim=1)
        turned = torch.view_as_complex(qk.float().unflatten(-1, (-1, 2))) * turns
        q, k = torch.view_as_real(turned).flatten(-2).to(v.dtype).split(1, dim=1)
        images = zip(*(part.permute(1, 2, 0, 3).split(counts, dim=2) for part in (q, k, v)), strict=True)
        mixed = torch.cat([F.scaled_dot_product_attention(*image)[0].transpose(0, 1) for image in images])
        x = x + project(self.wo, mixed.flatten(1))
        return x + self.mlp(self.norm1(x))


class VisionEncoder(nn.Module):
    def __init__(self, sizes: VisionSizes) -> None:
        super().__init__()
        self.head_dim, self.gradient_checkpointing = sizes.qkv_hidden_size // sizes.vt_num_attention_heads, False
        self.blocks = nn.ModuleList(VisionBlock(sizes) for _ in range(sizes.vt_num_hidden_layers))
        self.final_layernorm = RMSNorm(sizes.vt_hidden_size, TOWER_EPS)

    def forward(self, x: Tensor, grids: Sequence[Grid]) -> Tensor:
        turns, counts = rotations(grids, self.head_dim, x.device), [rows * columns for rows, columns in grids]
        if self.gradient_checkpointing and self.training and not x.requires_grad:
            x = x.detach().requires_grad_()  # or reentrant checkpointing would leave the blocks' adapters untrained
        for block in self.blocks:
            x = block(x, turns, counts)
        return self.final_layernorm(x)


class VisionTower(nn.Module):
    def __init__(self, sizes: VisionSizes) -> None:
        super().__init__()
        self.patch_size, self.patch_embed, self.encoder = sizes.patch_size, PatchEmbedding(sizes), VisionEncoder(sizes)
        self.bytes_per_patch = 36 * sizes.qkv_hidden_size  # at a block's peak, in bf16

    def forward(self, patches: Tensor, grids: Sequence[Grid]) -> Tensor:
        """From `[patches, 3, size, size]` to a row for each square of patches, which holds them side by side."""
        images = self.encoder(self.patch_embed(patches, grids), grids).split(
            [rows * columns for rows, columns in grids]
        )
        squares = (
            x.view(rows // MERGE_SIZE, MERGE_SIZE, columns // MERGE_SIZE, MERGE_SIZE, -1)
            .transpose(1, 2)
            .flatten(2)
            .flatten(0, 1)
            for x, (rows, columns) in zip(images, grids, strict=True)
        )
        return torch.cat(list(squares))


class Projector(nn.Module):
    def __init__(self, sizes: VisionSizes, text_hidden: int) -> None:
        super().__init__()
        merged = sizes.vt_hidden_size * MERGE_SIZE**2
        self.proj = nn.Sequential(projection(merged, merged), nn.GELU(), projection(merged, text_hidden))
        self.post_norm = RMSNorm(text_hidden, sizes.projector_ln_eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.post_norm(self.proj(x.to(self.post_norm.weight.device)))
