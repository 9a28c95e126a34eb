"""The types that describe a device's memory and a model's size."""

from __future__ import annotations

from dataclasses import astuple, dataclass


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
    trained: int
    largest: int
    largest_trained: int
    frozen_bytes: int  # with the model's buffers


@dataclass(frozen=True)
class Footprint:
    """What the passes allocate. The weights and the optimizer are there before."""

    peak: MemorySplit
    peak_without_gradients: MemorySplit  # for ZeRO-2 and 3, which send them away at once


def highest(splits: list[MemorySplit]) -> MemorySplit:
    return max(splits, key=lambda split: split.total)
