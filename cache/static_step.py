"""A *static step*: one new token for each sequence on a GPU, whose launches are the same whichever caches it serves.

All that depends on the caches, which is their addresses, lengths and masks, lies in one table on each GPU. So a CUDA
graph of the step serves every later step with as many sequences.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..configuration_kimi_k3 import KDA
from ..kernels.triton_addresses import Table, latent_table, state_table, upload
from .layers import KDALayer, KDAState
from .model_cache import CacheGroup, KimiK3Cache, caches_in

TOKEN_FLAGS = 0  # This row of a table is 1 for a token and 0 for padding, which leaves KDA's state as it is.

Tables = Mapping[torch.device, Tensor]


class LayerStep(NamedTuple):
    """What a layer gets in place of its cache."""

    tensors: Sequence[Any]  # For each cache, this is its `KDAState`, or its latents with room for the new token.
    addresses: Tensor  # These are the layer's rows of its GPU's table.
    token_mask: Tensor
    key_mask: Tensor | None


class LayerEntry(NamedTuple):
    device: torch.device
    table_rows: slice
    tensors: Sequence[Any]


class StaticStep:
    """Makes the caches ready for the step, and describes them. `devices` has the GPU of each layer that takes part."""

    def __init__(
        self, cache: KimiK3Cache | CacheGroup, devices: Mapping[int, torch.device], key_mask: Tensor | None
    ) -> None:
        self.cache = cache
        self.members = caches_in(cache)
        self.num_sequences = sum(member.rows for member in self.members)
        gpus = list(dict.fromkeys(devices.values()))
        self.key_masks = {gpu: None if key_mask is None else key_mask.to(gpu).contiguous() for gpu in gpus}

        # The kernels check their tensors only when launched from Python, so a graph holds only for these layouts.
        self.layouts: set[object] = set()
        tables: dict[torch.device, Table] = {gpu: [[1] * self.num_sequences] for gpu in gpus}
        self.entries = {index: self.add_layer(index, gpu, tables[gpu]) for index, gpu in devices.items()}
        self.tables = {gpu: upload(table, gpu) for gpu, table in tables.items()}
        for gpu, own_mask in self.key_masks.items():
            if own_mask is not None:
                self.tables[gpu][TOKEN_FLAGS] = own_mask[:, -1]

    def add_layer(self, layer_idx: int, device: torch.device, table: Table) -> LayerEntry:
        layers = [member.layers[layer_idx] for member in self.members]
        first_row = len(table)
        tensors: Sequence[Any]
        if self.members[0].layer_kinds[layer_idx] == KDA:
            tensors = [state_in_place(layer) for layer in layers]
            table += state_table(tensors)
            self.layouts.update((device, x.device, x.shape[1:]) for *_, x in tensors)
        else:
            tensors = [latents for layer in layers for latents in layer.make_room(1)]
            table += latent_table(tensors, self.key_masks[device])
            self.layouts.update((device, x.device, x.dtype, x.shape[2], x.stride()[1:]) for x in tensors)
        return LayerEntry(device, slice(first_row, len(table)), tensors)

    @property
    def is_whole(self) -> bool:
        """Whether every layer takes part."""
        return len(self.entries) == len(self.cache.layers)

    def dry_tables(self) -> Tables:
        """Return tables with which the step gives the same output, and changes nothing that the caches count."""
        tables = {gpu: table.clone() for gpu, table in self.tables.items()}
        for table in tables.values():
            table[TOKEN_FLAGS].zero_()
        return tables

    def as_group(self, tables: Tables) -> CacheGroup:
        """Return what the layers get in place of the cache. One that takes no part in the step keeps its own."""
        layers: list[Any] = list(self.cache.layers)
        for layer_idx, (gpu, table_rows, tensors) in self.entries.items():
            token_mask = tables[gpu][TOKEN_FLAGS, :, None]
            layers[layer_idx] = LayerStep(tensors, tables[gpu][table_rows], token_mask, self.key_masks[gpu])
        group = object.__new__(CacheGroup)
        group.layers = layers
        return group

    def begin(self) -> None:
        """Flag the first layer, which `finish` counts last, so that an interruption anywhere shows in the caches."""
        for member in self.members:
            member.layers[min(self.entries)].is_changing = True

    def finish(self) -> None:
        for member in self.members:
            for layer_idx in reversed(self.entries):
                member.layers[layer_idx].advance(1)


def state_in_place(layer: KDALayer) -> KDAState:
    """Return a layer's state, once it is in a form that a kernel may write over. Autograd may need the old tensors."""
    state = KDAState(*layer.make_room(1))
    if not all(map(is_plain, state)):
        state = state.map(lambda part: part.detach().float().clone(memory_format=torch.contiguous_format))
        layer.state = state
    return state


def is_plain(part: Tensor) -> bool:
    starts_storage = torch.compiler.is_compiling() or not part.storage_offset()
    return starts_storage and part.is_contiguous() and part.dtype == torch.float32 and not part.requires_grad
