"""Keeping matrices on disk in memory after all, once another model has given memory back.

A model that is loaded beside another may have to leave its trunk on disk. Without this, it would read that for every
token even after the other was gone, as when a variable is loaded again from other files.
"""

from collections.abc import Iterable

from .disk_matrix import DiskMatrix, slot_size
from .disk_slots import Block, Slot


class SlabCache:
    """Gives the first slabs of some matrices slots of their own. It takes only what is spare beyond `kept_free`."""

    def __init__(self, matrices: Iterable[DiskMatrix], kept_free: int) -> None:
        self.kept_free = kept_free
        self.slabs: list[tuple[Block, int]] = []  # These are the slabs as they were loaded, with their slots' sizes.
        # A model's copies share these lists, so they are changed in place. Each comes with its blocks as loaded.
        self.block_lists: list[tuple[list[Block], list[Block]]] = []
        for matrix in matrices:
            size = slot_size(matrix.entries)
            self.slabs += [(block, size) for block in matrix.blocks if block.own_slot is None]
            self.block_lists += [(blocks, list(blocks)) for blocks in (matrix.blocks, matrix.next_blocks)]
        self.slots: list[Slot] = []
        self.capacity = 0

    @property
    def nbytes(self) -> int:
        """The memory that it has taken. A slot takes none until a pass has read into it."""
        return sum(slot.size for slot in self.slots if slot.memory is not None)

    def resize(self, spare_bytes: int) -> None:
        slots: list[Slot] = []
        capacity = 0
        for index, (_, size) in enumerate(self.slabs):
            if capacity + size > spare_bytes - self.kept_free:
                break
            slots.append(self.slots[index] if index < len(self.slots) else Slot(size))
            capacity += size

        kept = {id(block): Block(block.extents, slot) for (block, _), slot in zip(self.slabs, slots, strict=False)}
        for blocks, as_loaded in self.block_lists:
            blocks[:] = [kept.get(id(block), block) for block in as_loaded]
        self.slots = slots
        self.capacity = capacity
