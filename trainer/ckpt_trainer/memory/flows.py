"""What becomes of each gradient during a backward pass, under each strategy.

The figures follow DeepSpeed's `stage_1_and_2.py` and `stage3.py`. The GPU tests hold them against
real runs.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from ckpt.formats.jsonfile import Json
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.memory.footprint import ParameterCounts
from ckpt_trainer.memory.timeline import Allocation, Timeline
from ckpt_trainer.strategies import reducer

NORM_BYTES = 8  # DeepSpeed takes a gradient's norm on a copy in fp64


@dataclass(frozen=True)
class Partition:
    """One rank's part of the trained weights under ZeRO, in elements."""

    touched: int  # the whole of every parameter of which it has a piece
    largest_piece: int


@dataclass(frozen=True)
class SetUp:
    config: TrainConfig
    ranks: int
    counts: ParameterCounts
    zero: Json  # DeepSpeed's `zero_optimization`

    @property
    def width(self) -> int:
        return self.config.bytes_per_value

    @property
    def is_offloaded(self) -> bool:
        return self.config.offloaded != "none"

    @property
    def bucket(self) -> int:
        return int(self.zero["reduce_bucket_size"])

    @property
    def share(self) -> int:
        return -(-self.counts.trained // self.ranks)

    @cached_property
    def partitions(self) -> set[Partition]:
        """Cut the weights as ZeRO does: each in stage 3, and else all of them end to end."""
        sizes = self.counts.trained_sizes
        if self.config.stage == 3:
            return {Partition(self.share, -(-max(sizes) // self.ranks))}
        matrices = [math.prod(shape) for shape in self.counts.trained_shapes if len(shape) > 1]
        spans = list(itertools.pairwise(itertools.accumulate(matrices or sizes, initial=0)))
        length = -(-spans[-1][1] // self.ranks)
        vectors = self.share - length  # they are a group of their own, and small
        found = set()
        for first in range(0, spans[-1][1], length):
            pieces = [(b - a, min(b, first + length) - max(a, first)) for a, b in spans]
            own = [(whole, piece) for whole, piece in pieces if piece > 0]
            found.add(Partition(sum(w for w, _ in own) + vectors, max(p for _, p in own)))
        return found


class Flow:
    """On one device, and until the pass is over under ZeRO-1, a gradient stays where it is."""

    takes_gradients = False  # whether the parameter loses its gradient, and this accounts for it

    def __init__(self, set_up: SetUp, timeline: Timeline) -> None:
        self._set_up, self._timeline = set_up, timeline

    def on_gradient(self, elements: int) -> None:
        """Called for each parameter in a step's last pass."""

    def after_backward(self) -> None:
        pass


class _Buckets(Flow):
    """DDP joins each bucket's gradients into one tensor, and then frees them."""

    def __init__(self, set_up: SetUp, timeline: Timeline) -> None:
        super().__init__(set_up, timeline)
        sizes = set_up.counts.trained_sizes
        self._waiting = [sizes[part] for part in reducer.buckets(sizes)]
        self._arrived = 0

    def on_gradient(self, elements: int) -> None:
        self._arrived += elements
        while len(self._waiting) > 1 and self._arrived >= sum(self._waiting[-1]):
            self._arrived -= sum(self._waiting[-1])
            self._join(self._waiting.pop())

    def after_backward(self) -> None:
        self._join(self._waiting[0])

    def _join(self, bucket: list[int]) -> None:
        if len(bucket) > 1:
            self._timeline.hold_briefly(4 * sum(bucket))


class _Scattered(Flow):
    """ZeRO-2 and 3 reduce a gradient that is larger than their bucket when the next one arrives."""

    takes_gradients = True

    def __init__(self, set_up: SetUp, timeline: Timeline) -> None:
        super().__init__(set_up, timeline)
        self._waiting: tuple[int, Allocation] | None = None
        self._filled, self._has_partition = 0, False

    def on_gradient(self, elements: int) -> None:
        set_up = self._set_up
        gradient = self._timeline.hold("gradients", set_up.width * elements)
        if self._filled + elements > set_up.bucket:
            self.after_backward()
        self._filled += elements
        if elements > set_up.bucket:
            self._waiting = elements, gradient
        else:
            self._timeline.free(gradient)  # it was copied into the bucket

    def after_backward(self) -> None:
        set_up, timeline = self._set_up, self._timeline
        elements, gradient = self._waiting or (self._filled, None)
        self._waiting, self._filled = None, 0
        if not elements:
            return
        if set_up.config.stage == 3:
            piece = -(-elements // set_up.ranks)
            timeline.hold_briefly((set_up.width + NORM_BYTES) * piece if set_up.is_offloaded else 0)
        else:
            piece = min(elements, max(each.largest_piece for each in set_up.partitions))
            is_cut = piece < elements or gradient is None  # its pieces are then joined in a copy
            timeline.hold_briefly(set_up.width * elements if is_cut else 0)
            if set_up.is_offloaded:
                timeline.hold_briefly(NORM_BYTES * piece)
            elif not self._has_partition:
                touched = max(each.touched for each in set_up.partitions)
                timeline.hold("gradients", set_up.width * touched)
                self._has_partition = True
        timeline.free(gradient)


def of(set_up: SetUp, timeline: Timeline) -> Flow:
    if set_up.config.stage >= 2:
        return _Scattered(set_up, timeline)
    is_ddp = set_up.ranks > 1 and not set_up.config.stage
    return (_Buckets if is_ddp else Flow)(set_up, timeline)
