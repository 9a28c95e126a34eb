"""A trainer whose checkpoints describe themselves and resume bit for bit.

The names in `__all__` are the public API. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ckpt_trainer.api import resume, train
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.job import Event, TrainResult

if TYPE_CHECKING:
    from ckpt_trainer.dry_run import DryRun
    from ckpt_trainer.hf_trainer.callback import CheckpointCallback, newest_checkpoint
    from ckpt_trainer.memory.estimating import Estimate, estimate

__all__ = [
    "CheckpointCallback",
    "DryRun",
    "Estimate",
    "Event",
    "TrainConfig",
    "TrainResult",
    "estimate",
    "newest_checkpoint",
    "resume",
    "train",
]

# These import torch and transformers, which the process that only launches the ranks is spared.
_HOMES = {
    "CheckpointCallback": "hf_trainer.callback",
    "newest_checkpoint": "hf_trainer.callback",
    "DryRun": "dry_run",
    "Estimate": "memory.estimating",
    "estimate": "memory.estimating",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'ckpt_trainer' has no attribute {name!r}")
        return getattr(import_module(f"ckpt_trainer.{_HOMES[name]}"), name)
