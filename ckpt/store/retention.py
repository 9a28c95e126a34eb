"""Who may write to a run, and which of its checkpoints may go."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

from ckpt.errors import CkptError
from ckpt.store import atomic, disk
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.runs import Run

LOCK = ".ckpt-lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The one writer of a run. It starts by clearing what killed writers left."""
    (folder / LOCK).touch()
    with contextlib.closing(disk.Lock(folder / LOCK)) as lock:
        if lock.busy:
            message = f"Another process is training in {folder}, or pruning it."
            raise CkptError(
                "run-locked", message, "Wait for it or stop it, or use another output_dir."
            )
        atomic.clear_all_leftovers(folder)
        yield


def own_checkpoints(run: Run) -> list[Checkpoint]:
    """Oldest first: those that are whole and provably belong to the run of the newest."""
    ours = [save.checkpoint for save in run.saves if save.is_whole and save.checkpoint.training]
    ids = [each.training.run for each in ours if each.training]
    return [each for each, run_id in zip(ours, ids, strict=True) if run_id == ids[-1]]


def is_untouched(checkpoint: Checkpoint) -> bool:
    """A link, or a folder that somebody has added files to, is not ours to delete."""
    if checkpoint.manifest is None or checkpoint.folder.is_symlink():
        return False
    return not atomic.added_files(checkpoint.folder, checkpoint.manifest)


def surplus(checkpoints: list[Checkpoint], keep: int) -> list[Checkpoint]:
    """All but the last `keep` and the one with the lowest evaluation loss."""

    def eval_loss(checkpoint: Checkpoint) -> float:
        return (
            checkpoint.training.metrics.get("eval_loss", math.inf)
            if checkpoint.training
            else math.inf
        )

    best = min(
        (each for each in checkpoints if eval_loss(each) < math.inf), key=eval_loss, default=None
    )
    return [each for each in checkpoints[:-keep] if each is not best and is_untouched(each)]
