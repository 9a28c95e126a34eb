"""Summing gradients over the ranks while the backward pass still runs.

torch's DistributedDataParallel regroups its buckets after the first step. That changes the order of
a sum over three ranks or more, so the first step after a resume would differ. These never change.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from ckpt_trainer.distributed.ranks import Ranks

BUCKET_ELEMENTS = 1 << 24


class Reducer:
    """In a step's last pass, each bucket starts its sum once it and all later ones are complete.

    So every rank starts them in the same order, also one that had no batch or that splits a pass.
    """

    def __init__(self, parameters: Sequence[torch.nn.Parameter], ranks: Ranks) -> None:
        self._ranks = ranks
        parts = buckets([parameter.numel() for parameter in parameters])
        self._buckets = [parameters[part] for part in reversed(parts)]
        self._missing: list[int] | None = None  # by bucket, during the last pass
        self._started: list[tuple[torch.Tensor, Callable[[], None]]] = []
        for index, bucket in enumerate(self._buckets):
            for parameter in bucket:
                parameter.register_post_accumulate_grad_hook(
                    functools.partial(self._on_gradient, index)
                )

    def before_backward(self, *, is_last: bool) -> None:
        self._missing = [len(bucket) for bucket in self._buckets] if is_last else None

    def finish(self) -> None:
        """Wait until every parameter has the sum as its gradient."""
        while len(self._started) < len(self._buckets):
            self._start_next()
        started, self._started = self._started, []
        for bucket, (flat, wait) in zip(self._buckets, started, strict=True):
            wait()
            parts = flat.split([parameter.numel() for parameter in bucket])
            for parameter, summed in zip(bucket, parts, strict=True):
                parameter.grad = summed.view_as(parameter)

    def _on_gradient(self, index: int, parameter: torch.Tensor) -> None:
        if index < len(self._started):
            # The step is being redone in smaller passes, and this bucket was complete before.
            parameter.grad = None
        elif self._missing is not None:
            self._missing[index] -= 1
            while self._missing[len(self._started) :][:1] == [0]:
                self._start_next()

    def _start_next(self) -> None:
        bucket = self._buckets[len(self._started)]
        # A parameter has no gradient if this step did not use it, or this rank had no batch.
        parts = [(torch.zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in bucket]
        flat = torch.cat(parts) if len(parts) > 1 else parts[0]
        self._started.append((flat, self._ranks.start_sum(flat)))
        for parameter in bucket:
            parameter.grad = None


def buckets(sizes: Sequence[int]) -> list[slice]:
    parts, start, filled = [], 0, 0
    for end, size in enumerate(sizes, 1):
        filled += size
        if filled >= BUCKET_ELEMENTS or end == len(sizes):
            parts.append(slice(start, end))
            start, filled = end, 0
    return parts
