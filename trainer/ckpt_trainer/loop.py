"""The training loop."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from ckpt import wording
from ckpt.engine import devices
from ckpt.errors import CkptError
from ckpt.store.manifest import Training
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data import order
from ckpt_trainer.data.store import Dataset
from ckpt_trainer.distributed import signals
from ckpt_trainer.distributed.ranks import Ranks
from ckpt_trainer.job import Event, OnEvent
from ckpt_trainer.saving.metrics import MetricsLog
from ckpt_trainer.saving.saver import Saver
from ckpt_trainer.step import schedule
from ckpt_trainer.step.micro_batches import MicroBatchRunner
from ckpt_trainer.step.schedule import Progress
from ckpt_trainer.strategies.strategy import Strategy


@dataclass
class Loop:
    config: TrainConfig
    ranks: Ranks
    strategy: Strategy
    micro_batches: MicroBatchRunner
    progress: Progress
    data: Dataset
    eval_data: Dataset | None
    saver: Saver
    record: Callable[[Progress], Training]
    log: MetricsLog | None  # on the first rank
    emit: OnEvent
    last_saved: Path | None
    _notes_told: int = 0

    def run(self) -> None:
        config, progress = self.config, self.progress
        learning_rate = schedule.learning_rate(config, progress)
        received: list[int] = []
        started = saved_at = time.monotonic()
        first_sample = progress.samples
        with signals.handled(received.append):
            while not progress.is_finished:
                before = progress.samples
                self._step(learning_rate(before))

                now = time.monotonic()
                overdue = bool(config.save_minutes and now - saved_at > 60 * config.save_minutes)
                votes = (len(received), overdue, self.saver.has_failed, self.saver.is_done)
                stop, save, failed, done = self.ranks.sum(*votes)
                if failed or done == self.ranks.size:
                    self._finish_save()

                if self.eval_data and not stop and self._is_time_to_evaluate(before):
                    self._evaluate(self.eval_data)
                rate = (now - started) / (progress.samples - first_sample)
                self._report(rate * (progress.total_samples - progress.samples))
                if stop or save or self._is_time_to_save(before):
                    self._finish_save()
                    self.saver.start(self.record(progress))
                    saved_at = time.monotonic()
                if stop:
                    break
            self._finish_save()

    def save_now(self) -> None:
        self.saver.start(self.record(self.progress))
        self._finish_save()

    def _step(self, learning_rate: float) -> None:
        config, progress, started = self.config, self.progress, time.perf_counter()
        numbers = self._next_samples(progress)
        after = replace(progress, samples=progress.samples + len(numbers))
        following = self._next_samples(after) if self.data.images else []
        # Every target token of the step weighs the same, whichever rank or pass it falls to.
        tokens, targets = self.data.measure(numbers)
        splits = self.micro_batches.splits
        own_loss = self.micro_batches.train(self.data, numbers, 1 / targets, following)
        (loss,) = self.ranks.sum(own_loss)
        self.saver.release_state()
        norm = self.strategy.update(learning_rate) if math.isfinite(loss) else math.nan
        # Under fp16 the gradient overflows now and then by design, and that update is skipped.
        if not math.isfinite(loss if config.fp16 else norm):
            raise self._diverged("gradient" if math.isfinite(loss) else "loss")

        progress.step += 1
        progress.samples += len(numbers)
        progress.tokens += tokens
        progress.metrics = {
            "loss": loss,
            **({"grad_norm": norm} if math.isfinite(norm) else {}),
            "learning_rate": learning_rate,
            "epoch": progress.samples / self.data.size,
            "tokens_per_second": tokens / (time.perf_counter() - started),
            **self._memory_metrics(self.micro_batches.splits - splits),
        }

    def _next_samples(self, progress: Progress) -> list[int]:
        seed = self.config.seed if self.config.shuffle else None
        return [order.sample_at(each, self.data.size, seed) for each in progress.next_positions]

    def _memory_metrics(self, splits: int) -> dict[str, float]:
        device, peaks = self.ranks.device, [0] * self.ranks.size
        peaks[self.ranks.rank] = (
            torch.cuda.max_memory_allocated(device)
            if device.type == "cuda"
            else devices.peak_memory_bytes()
        )
        all_splits, *all_peaks = map(int, self.ranks.sum(splits, *peaks))
        metrics: dict[str, float] = {"split_passes": all_splits} if all_splits else {}
        return metrics | {f"peak_memory_bytes/{rank}": peak for rank, peak in enumerate(all_peaks)}

    def _evaluate(self, data: Dataset) -> None:
        (summed,) = self.ranks.sum(self.micro_batches.evaluate(data))
        loss = summed / data.targets
        if not math.isfinite(loss):
            raise self._diverged("evaluation loss")
        self.progress.metrics["eval_loss"] = loss
        self._tell("evaluated", f"Evaluation loss at step {self.progress.step:,}: {loss:.4f}")

    def _is_time_to_save(self, samples_before: int) -> bool:
        if self.config.save_strategy == "epoch":
            return self._has_ended_epoch(samples_before)
        return self._is_due(self.config.save_steps)

    def _is_time_to_evaluate(self, samples_before: int) -> bool:
        config = self.config
        usual = "steps" if config.eval_steps else config.save_strategy
        if (config.eval_strategy or usual) == "epoch":
            return self._has_ended_epoch(samples_before)
        return self._is_due(config.eval_steps or config.save_steps)

    def _has_ended_epoch(self, samples_before: int) -> bool:
        progress, size = self.progress, self.data.size
        return progress.is_finished or progress.samples // size > samples_before // size

    def _is_due(self, interval: int | None) -> bool:
        return self.progress.is_finished or bool(interval and self.progress.step % interval == 0)

    def _report(self, seconds_left: float) -> None:
        progress = self.progress
        if self.log:
            self.log.append(progress.step, progress.metrics)
        metrics = {**progress.metrics, "seconds_left": seconds_left}
        is_logged = self._is_due(self.config.logging_steps)
        self.emit(Event("step", "", progress.step, progress.total_steps, metrics, is_logged))

    def _finish_save(self) -> None:
        if saved := self.saver.finish():
            self.last_saved = saved
            self._tell("saved", f"Saved {saved}")
            for text in self.saver.notes[self._notes_told :]:
                self._notes_told += 1
                self._tell("note", text)

    def _tell(self, kind: Literal["note", "evaluated", "saved"], message: str) -> None:
        self.emit(Event(kind, message, self.progress.step, self.progress.total_steps))

    def _diverged(self, what: str) -> CkptError:
        self._finish_save()
        lower = f"learning_rate={self.config.peak_learning_rate / 3:.2g}"
        command = wording.command("resume-train", self.config.output_dir, lower)
        intact = f"{self.last_saved} is intact" if self.last_saved else "it has no checkpoint yet"
        return CkptError(
            "loss-nonfinite",
            f"The {what} is not finite after step {self.progress.step:,}. The run stops without "
            f"saving, and {intact}.",
            f"Try a lower learning rate{', or bf16 for fp16' if self.config.fp16 else ''}: "
            f"{command}",
        )
