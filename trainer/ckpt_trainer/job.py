"""What is asked of the trainer, what it tells on the way, and what comes of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from ckpt.store import locate
from ckpt.store.checkpoint import Checkpoint
from ckpt_trainer.config.settings import TrainConfig


@dataclass(frozen=True)
class Takeover:
    folder: str
    step: int
    step_samples: int | None  # over all of its ranks
    notes: tuple[str, ...]

    @property
    def checkpoint(self) -> Checkpoint:
        return locate.checkpoint(self.folder, "resume-train", prefer_adapter=True)


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    resume: bool = False  # whether the run may have started already
    checkpoint: str | None = None  # the name of the one to resume from, if not the newest
    weights_only: bool = False
    trust_remote_code: bool = False
    allow: tuple[str, ...] = ()
    takeover: Takeover | None = None


@dataclass(frozen=True)
class Event:
    """A "step" has `metrics`, and the others a `message`. A "warning" comes before step 1."""

    kind: Literal["note", "warning", "step", "evaluated", "saved"]
    message: str = ""
    step: int = 0
    total_steps: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    is_logged: bool = False  # a step that `logging_steps` picks


@dataclass(frozen=True)
class TrainResult:
    output_dir: str
    checkpoint: str | None
    kind: Literal["adapter", "model"]
    finished: bool  # False if a signal stopped it
    step: int
    total_steps: int
    samples: int
    tokens: int
    loss: float | None
    eval_loss: float | None
    resumed_from: str | None


OnEvent = Callable[[Event], None]
Note = Callable[[str], None]
