"""One rank's forward and backward passes over some samples, split where memory runs out."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ckpt import wording
from ckpt_trainer import failures
from ckpt_trainer.config import model_parts
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data import batches
from ckpt_trainer.data.store import Dataset
from ckpt_trainer.distributed.ranks import Ranks
from ckpt_trainer.failures import BatchTooLarge
from ckpt_trainer.job import Note
from ckpt_trainer.step import rng
from ckpt_trainer.step.prefetch import Prefetcher
from ckpt_trainer.strategies.strategy import Strategy, compute_dtype


@dataclass
class MicroBatchRunner:
    config: TrainConfig
    ranks: Ranks
    strategy: Strategy
    pad_id: int
    note: Note
    images: Prefetcher | None = None
    splits: int = 0

    def train(
        self, data: Dataset, numbers: Sequence[int], weight: float, following: Sequence[int] = ()
    ) -> float:
        """Adds up the gradient of `weight` times the summed loss, and returns this rank's part.

        `following` are the samples of the next step, whose images are prepared meanwhile.
        """
        size, passes = (
            self.config.per_device_train_batch_size,
            self.config.gradient_accumulation_steps,
        )
        own = self._own(numbers, size, passes)
        self._expect(data, [*own, *(self._own(following, size, passes) if following else ())])
        return self._run(data, own, weight)

    def evaluate(self, data: Dataset) -> float:
        """Return this rank's part of the summed evaluation loss."""
        size = self.config.per_device_eval_batch_size or self.config.per_device_train_batch_size
        own = self._own(range(data.size), size, -(-data.size // (size * self.ranks.size)))
        self._expect(data, own)
        self.strategy.model.eval()
        with torch.no_grad():
            loss = self._run(data, own, 1.0)
        self.strategy.model.train()
        return loss

    def try_longest(self, data: Dataset) -> None:
        """Try a step on the longest batch, and on that with the most of images.

        It changes nothing while Adam's moments are zero. A second pass runs beside the gradients of
        the first, and later ones need no more.
        """
        config, strategy = self.config, self.strategy
        passes = min(2, config.gradient_accumulation_steps)
        samples = passes * config.per_device_train_batch_size * self.ranks.size
        random_state, scalars = rng.capture(self.ranks.device), strategy.scalars()
        saved = strategy.model.state_dict(keep_vars=True)
        buffers = {
            b: b.to("cpu", copy=True) for n, b in strategy.model.named_buffers() if n in saved
        }
        for number in dict.fromkeys(
            [data.longest, *([data.images.heaviest] if data.images else [])]
        ):
            self.train(data, [number] * samples, 0.0)
            strategy.update(0.0)
        with torch.no_grad():
            self._one(
                data, [], 0.0, True
            )  # a short pass takes a dynamic RoPE back to its own scale
        strategy.restore_scalars(scalars)
        rng.restore(random_state, self.ranks.device)
        for buffer, before in buffers.items():
            buffer.copy_(before)

    def _own(self, numbers: Sequence[int], size: int, passes: int) -> list[Sequence[int]]:
        """Return this rank's samples for each pass. In lockstep, empty passes are kept."""
        stride = self.ranks.size * size
        starts = range(self.ranks.rank * size, passes * stride, stride)
        own = [numbers[start : start + size] for start in starts]
        return own if self.strategy.in_lockstep else [each for each in own if each]

    def _expect(self, data: Dataset, passes: list[Sequence[int]]) -> None:
        if self.images:
            self.images.expect(data, ([*each, *self._stand_in(data, each)] for each in passes))

    def _stand_in(self, data: Dataset, numbers: Sequence[int]) -> list[int]:
        """Give a batch of text a sample with an image, if other ranks wait for it in the tower."""
        if not (data.images and self._must_run_tower) or any(map(data.images.has_any, numbers)):
            return []
        return [data.images.shortest]

    @cached_property
    def _must_run_tower(self) -> bool:
        """ZeRO-3 gathers its weights on all ranks together, and all stages reduce in one order."""
        has_gradients = model_parts.trained(self.strategy.model) != {model_parts.LANGUAGE_MODEL}
        return self.strategy.in_lockstep and (self.config.stage == 3 or has_gradients)

    def _run(self, data: Dataset, own: list[Sequence[int]], weight: float) -> float:
        losses: list[torch.Tensor] = []
        while len(losses) < len(own):
            numbers = own[len(losses)]
            try:
                losses.append(self._one(data, numbers, weight, len(losses) + 1 == len(own)))
                continue
            except (RuntimeError, MemoryError) as error:
                if not failures.is_out_of_memory(error):
                    raise
            # Out here, where the error no longer holds the pass's tensors.
            gc.collect()
            if len(numbers) < 2 or self.strategy.in_lockstep:
                samples = [data.describe(number) for number in dict.fromkeys(numbers)]
                raise BatchTooLarge(samples or ["an empty pass"], len(data.tokens(data.longest)))
            half = len(numbers) // 2
            own[len(losses) : len(losses) + 1] = [numbers[:half], numbers[half:]]
            if torch.is_grad_enabled():  # part of its gradient may have been added already
                self.strategy.model.zero_grad()
                losses.clear()
            if not self.splits:
                self.note(
                    f"A pass of {wording.count(len(numbers), 'sample')} ran out of memory. Such "
                    "passes are split, which gives the same step and takes longer."
                )
            self.splits += 1
        return torch.stack(losses).double().sum().item() if losses else 0.0

    def _one(
        self, data: Dataset, numbers: Sequence[int], weight: float, is_last: bool
    ) -> torch.Tensor:
        untrained = self._stand_in(data, numbers)
        batch = batches.of(data, numbers, self.pad_id, self.ranks.device, untrained)
        if self.images and (images := self.images.take(data, [*numbers, *untrained])):
            batch = batch.with_images(images, compute_dtype(self.config))
        loss = self.strategy.summed_loss(batch) * weight
        if loss.requires_grad:  # not in evaluation, nor on text if only a tower or projector trains
            self.strategy.backward(loss, is_last=is_last)
        return loss.detach()
