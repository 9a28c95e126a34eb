"""A trainer whose checkpoints describe themselves and resume bit for bit.

The names in `__all__` are the public API. Everything else may change.
"""

from ckpt_trainer.api import resume, train
from ckpt_trainer.config import TrainConfig
from ckpt_trainer.job import Event, TrainResult

__all__ = ["Event", "TrainConfig", "TrainResult", "resume", "train"]
