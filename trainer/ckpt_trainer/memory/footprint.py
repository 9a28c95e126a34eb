"""The types that describe a device's memory and a model's size."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass, replace
from functools import cached_property

_NF4_BYTES = 1 / 2 + 4 / 64  # for a value, with its share of a scale


@dataclass(frozen=True)
class MemorySplit:
    """Bytes by use, at the moment when their sum is highest."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    logits: int = 0
    buffers: int = 0

    def __add__(self, other: MemorySplit) -> MemorySplit:
        return MemorySplit(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class ParameterCounts:
    """A model's size, in elements except where the name says bytes."""

    parameters: int
    largest: int
    frozen_bytes: int  # with the model's buffers
    trained_shapes: tuple[tuple[int, ...], ...]  # in the model's order
    spared_bytes: int = 0  # by a base in 4 bits, and taken off `frozen_bytes` already
    decoded_bytes: int = 0  # of its largest matrix, which a pass decodes for a moment

    def in_4_bits(self, sizes: list[int], width: int) -> ParameterCounts:
        """Return the counts with matrices of these sizes in NF4, and not in `width` bytes."""
        spared = round(sum(sizes) * (width - _NF4_BYTES))
        return replace(
            self,
            frozen_bytes=self.frozen_bytes - spared,
            spared_bytes=spared,
            decoded_bytes=width * max(sizes, default=0),
        )

    @cached_property
    def trained_sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.trained_shapes]

    @property
    def trained(self) -> int:
        return sum(self.trained_sizes)


def highest(splits: list[MemorySplit]) -> MemorySplit:
    return max(splits, key=lambda split: split.total)
