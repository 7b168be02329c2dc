"""A *static step*: one new token for each sequence on a GPU, whose launches are the same whichever caches it serves.

All that depends on the caches, which is their addresses, lengths and masks, lies in one table on each GPU. So a CUDA
graph of the step serves every later step with as many sequences. For K3.1, none may be longer than its `max_keys`.
"""

import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..configuration_kimi_k3 import KDA
from ..kernels.triton_addresses import MASK_ROW, POSITION_ROW, Table, latent_table, row_addresses, state_table, upload
from ..kernels.triton_scratch import key_limit_for
from .layers import KDALayer, KDAState, is_read_only
from .model_cache import CacheGroup, KimiK3Cache, caches_in

TOKEN_FLAGS = 0  # This row of a table is 1 for a token and 0 for padding, which leaves KDA's state as it is.

Devices = Mapping[int, torch.device]  # The GPU of each layer that takes part in the step.
Tables = Mapping[torch.device, Tensor]


class LayerStep(NamedTuple):
    """What a layer gets in place of its cache."""

    tensors: Sequence[Any]  # For each cache, this is its `KDAState`, or its latents with room for the new token.
    addresses: Tensor  # These are the layer's rows of its GPU's table.
    token_mask: Tensor
    key_mask: Tensor | None
    max_keys: int  # No cache is longer than this, with its new token.


class CacheColumns:
    """One cache's part of the tables. Making it gets the cache ready for a step, and it serves until a tensor moves."""

    def __init__(self, cache: KimiK3Cache, devices: Devices) -> None:
        self.devices = devices
        self.layer_rows: dict[int, slice] = {}
        # The kernels check their tensors only when launched from Python, so a graph holds only for the same layouts.
        self.layouts: set[object] = set()
        tables: dict[torch.device, Table] = {gpu: [[1] * cache.rows] for gpu in dict.fromkeys(devices.values())}
        latent_starts: dict[torch.device, list[int]] = {gpu: [] for gpu in tables}
        capacities = []
        for layer_idx, gpu in devices.items():
            layer = cache.layers[layer_idx]
            first_row = len(tables[gpu])
            if cache.layer_kinds[layer_idx] == KDA:
                state = state_in_place(layer)
                tables[gpu] += state_table([state])
                self.layouts.add((gpu, state.recurrent.device, state.recurrent.shape[1:]))
            else:
                (latents,) = layer.make_room(1)
                tables[gpu] += latent_table([latents], None)
                self.layouts.add((gpu, latents.device, latents.dtype, latents.shape[2], latents.stride()[1:]))
                latent_starts[gpu].append(first_row)
                capacities.append(layer.buffer.shape[2])
            self.layer_rows[layer_idx] = slice(first_row, len(tables[gpu]))

        self.tables = {gpu: np.array(table, dtype=np.int64) for gpu, table in tables.items()}
        self.latent_starts = {gpu: np.array(starts, dtype=np.int64) for gpu, starts in latent_starts.items()}
        self.capacity = min(capacities, default=np.inf)
        self.tensors = [weakref.ref(tensor) for tensor in stored_tensors(cache, devices)]

    def holds_for(self, cache: KimiK3Cache, devices: Devices) -> bool:
        if devices != self.devices or cache.get_seq_length() >= self.capacity:
            return False
        tensors = stored_tensors(cache, devices)
        return all(map(operator.is_, tensors, map(operator.call, self.tensors))) and not is_read_only(tensors[0])


# The server's step would otherwise spend a millisecond on each of its caches, while the GPU waits.
known_columns: weakref.WeakKeyDictionary[KimiK3Cache, CacheColumns] = weakref.WeakKeyDictionary()


def columns_of(cache: KimiK3Cache, devices: Devices) -> CacheColumns:
    columns = known_columns.get(cache)
    if columns is None or not columns.holds_for(cache, devices):
        columns = known_columns[cache] = CacheColumns(cache, devices)
    return columns


class StaticStep:
    """Makes the caches ready for the step, and describes them."""

    def __init__(self, cache: KimiK3Cache | CacheGroup, devices: Devices, key_mask: Tensor | None) -> None:
        self.cache = cache
        self.devices = devices
        self.members = caches_in(cache)
        all_columns = [columns_of(member, devices) for member in self.members]
        self.layouts = frozenset().union(*(columns.layouts for columns in all_columns))
        self.layer_rows = all_columns[0].layer_rows
        positions = [member.get_seq_length() for member in self.members for _ in range(member.rows)]
        self.max_keys = key_limit_for(max(positions) + 1)

        self.tables: dict[torch.device, Tensor] = {}
        self.key_masks: dict[torch.device, Tensor] = {}
        for gpu, latent_starts in all_columns[0].latent_starts.items():
            table = np.concatenate([columns.tables[gpu] for columns in all_columns], axis=1)
            table[latent_starts + POSITION_ROW] = positions
            if key_mask is not None:
                self.key_masks[gpu] = key_mask.to(gpu).contiguous()
                table[latent_starts + MASK_ROW] = row_addresses([self.key_masks[gpu]])
            self.tables[gpu] = upload(table, gpu)
        for gpu, own_mask in self.key_masks.items():
            self.tables[gpu][TOKEN_FLAGS] = own_mask[:, -1]

    @property
    def is_whole(self) -> bool:
        """Whether every layer takes part."""
        return len(self.devices) == len(self.cache.layers)

    def dry_tables(self) -> Tables:
        """Return tables with which the step gives the same output, and changes nothing that the caches count."""
        tables = {gpu: table.clone() for gpu, table in self.tables.items()}
        for table in tables.values():
            table[TOKEN_FLAGS].zero_()
        return tables

    def as_group(self, tables: Tables) -> CacheGroup:
        """Return what the layers get in place of the cache. One that takes no part in the step keeps its own."""
        layers: list[Any] = list(self.cache.layers)
        for layer_idx, gpu in self.devices.items():
            is_kda = self.members[0].layer_kinds[layer_idx] == KDA
            own_layers = [member.layers[layer_idx] for member in self.members]
            tensors = [layer.state if is_kda else layer.buffer[:, 0, : layer.length + 1] for layer in own_layers]
            addresses = tables[gpu][self.layer_rows[layer_idx]]
            token_mask = tables[gpu][TOKEN_FLAGS, :, None]
            layers[layer_idx] = LayerStep(tensors, addresses, token_mask, self.key_masks.get(gpu), self.max_keys)
        group = object.__new__(CacheGroup)
        group.layers = layers
        return group

    def begin(self) -> None:
        """Flag the first layer, which `finish` counts last, so that an interruption anywhere shows in the caches."""
        first_layer_idx = min(self.devices)
        for member in self.members:
            member.layers[first_layer_idx].is_changing = True

    def finish(self) -> None:
        last_first = sorted(self.devices, reverse=True)
        for member in self.members:
            for layer_idx in last_first:
                member.layers[layer_idx].advance(1)


def stored_tensors(cache: KimiK3Cache, devices: Devices) -> list[Tensor]:
    return [tensor for layer_idx in devices for tensor in cache.layers[layer_idx].tensors()]


def state_in_place(layer: KDALayer) -> KDAState:
    """Return a layer's state, once it is in a form that a kernel may write over. Autograd may need the old tensors."""
    state = KDAState(*layer.make_room(1))
    if not all(map(can_overwrite, state)):
        state = state.map(lambda part: part.detach().float().clone(memory_format=torch.contiguous_format))
        layer.state = state
    return state


def can_overwrite(part: Tensor) -> bool:
    starts_storage = torch.compiler.is_compiling() or not part.storage_offset()
    return starts_storage and part.is_contiguous() and part.dtype == torch.float32 and not part.requires_grad
