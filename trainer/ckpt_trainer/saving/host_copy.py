"""The copy of the training state in host memory, from which a save is written."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, TypeVar

import torch

from ckpt_trainer import failures

Key = TypeVar("Key", bound=Hashable)
_LARGEST_SLAB, _SMALLEST_SLAB = 1 << 28, 1 << 14  # in fp32 values: 1 GiB and 64 KiB


class HostCopy(Generic[Key]):
    """Flat fp32 tensors, end to end in slabs.

    torch rounds each pinned allocation up to a power of two. So the slabs have such sizes, and a
    tensor may lie in several.
    """

    def __init__(self, live: Mapping[Key, torch.Tensor], *, pinned: bool) -> None:
        self._live = live
        self.is_pinned = pinned
        self.pieces: dict[Key, list[torch.Tensor]] = {}
        slabs, free = map(self._slab, _slab_sizes(sum(map(len, live.values())))), torch.zeros(0)
        for key, tensor in live.items():
            pieces, needed = self.pieces.setdefault(key, []), len(tensor)
            while needed or not pieces:
                free = free if len(free) or not needed else next(slabs)
                pieces.append(free[:needed])
                free, needed = free[needed:], needed - len(pieces[-1])

    def update(self) -> None:
        """Start copying. From a GPU, the copy is whole once that has been synchronised."""
        for key, pieces in self.pieces.items():
            parts = self._live[key].split([len(piece) for piece in pieces])
            for piece, part in zip(pieces, parts, strict=True):
                piece.copy_(part, non_blocking=True)

    def _slab(self, size: int) -> torch.Tensor:
        # Zeros touch the pages now, so that the first save does not wait for them.
        if self.is_pinned:
            try:
                return torch.zeros(size, pin_memory=True)
            except RuntimeError as error:
                if not failures.is_out_of_memory(error):
                    raise
                self.is_pinned = False  # ordinary memory is only slower
        return torch.zeros(size)


def _slab_sizes(total: int) -> Iterator[int]:
    while total > 0:
        size = min(_LARGEST_SLAB, max(_SMALLEST_SLAB, 1 << total.bit_length() - 1))
        yield size
        total -= size
