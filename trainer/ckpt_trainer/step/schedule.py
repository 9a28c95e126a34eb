"""Where a run stands. It counts samples, so that the batch size can change on a resume."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers

from ckpt.errors import CkptError
from ckpt.store.manifest import Training
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.failures import blamed_on

_LENGTH_KEYS = ("max_steps", "num_train_epochs")
_WARMUP_KEYS = ("warmup_steps", "warmup_ratio")


@dataclass
class Progress:
    step_samples: int  # over all ranks and forward passes
    total_samples: int
    warmup_samples: int
    step: int = 0
    samples: int = 0
    tokens: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # of the last step

    @classmethod
    def of(
        cls, config: TrainConfig, world_size: int, epoch_samples: int, saved: Training | None
    ) -> Progress:
        size = config.per_device_train_batch_size * config.gradient_accumulation_steps * world_size
        step, samples = (saved.step, saved.samples) if saved else (0, 0)
        total = math.ceil(config.num_train_epochs * epoch_samples)
        if config.max_steps:
            total = samples + (config.max_steps - step) * size
        if saved and not is_changed(config, saved, _LENGTH_KEYS):
            total = saved.total_samples
        warmup = size * (
            config.warmup_steps or math.ceil(config.warmup_ratio * math.ceil(total / size))
        )
        if saved is None:
            return cls(size, total, warmup)
        if not is_changed(config, saved, _WARMUP_KEYS):
            warmup = saved.warmup_samples
        return cls(
            size, max(total, samples), warmup, step, samples, saved.tokens, dict(saved.metrics)
        )

    def skip_to(self, step: int) -> None:
        """Move to the step that another trainer had reached."""
        total_steps, self.step, self.samples = self.total_steps, step, step * self.step_samples
        if self.is_finished:
            message = f"The checkpoint is at step {step:,}, and the run has {total_steps:,} steps."
            raise CkptError("config-invalid", message, "Raise max_steps to train on.")

    @property
    def is_finished(self) -> bool:
        return self.samples >= self.total_samples

    @property
    def total_steps(self) -> int:
        return self.step + math.ceil((self.total_samples - self.samples) / self.step_samples)

    @property
    def next_positions(self) -> range:
        return range(self.samples, min(self.samples + self.step_samples, self.total_samples))


def is_changed(config: TrainConfig, saved: Training, keys: tuple[str, ...] = _LENGTH_KEYS) -> bool:
    return any(getattr(config, key) != saved.config.get(key) for key in keys)


def learning_rate(config: TrainConfig, progress: Progress) -> Callable[[int], float]:
    """Return the learning rate as a function of samples seen, on transformers' own curve."""
    options = dict(config.lr_scheduler_kwargs)
    for key, value in options.items():
        if value is None:  # which most of them take for "not set"
            continue
        is_word = key.endswith("_type")
        if not (isinstance(value, str) if is_word else _is_number(value)):
            wanted = "text" if is_word else "a number"
            message = (
                f"In the config, lr_scheduler_kwargs.{key} is {value!r}, and must be {wanted}."
            )
            raise CkptError("config-invalid", message, "Correct it, or leave it out.")
        if key.endswith("_steps") or key == "timescale":
            options[key] = value * progress.step_samples
    peak, warmup, total = config.peak_learning_rate, progress.warmup_samples, progress.total_samples
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=peak)
    what = (
        f"The {config.lr_scheduler_type} schedule cannot be built with the lr_scheduler_kwargs "
        f"{config.lr_scheduler_kwargs}"
    )
    with blamed_on("config-invalid", what, "Correct lr_scheduler_kwargs."):
        name = config.lr_scheduler_type
        factor = transformers.get_scheduler(name, stand_in, warmup, total, options).lr_lambdas[0]
        for samples in (min(warmup, total - 1), total - 1):  # some are read only after the warm-up
            float(factor(max(0, samples)))
    return lambda samples: peak * float(factor(samples))


def _is_number(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
