"""Who may write to a run, and which of its checkpoints may go."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ckpt.errors import CkptError
from ckpt.formats import filenames, paths
from ckpt.store import disk, ownership
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.runs import Run


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[list[str]]:
    """Be the one writer of a run. Clears what killed writers left, and yields notes on the rest."""
    lock_file = folder / filenames.RUN_LOCK
    with contextlib.suppress(FileExistsError):
        disk.write_file(lock_file, [])
    with contextlib.closing(disk.Lock(lock_file)) as lock:
        if lock.busy:
            message = f"Another process is training in {folder}, or pruning it."
            raise CkptError(
                "run-locked", message, "Wait for it or stop it, or use another output_dir."
            )
        inner = [*folder.glob("checkpoint-*"), folder / filenames.PARENTS]
        inner += [folder / filenames.TOKENIZED]
        places = [folder, *(each for each in inner if not each.is_symlink())]
        yield [note for place in places for note in ownership.clear_leftovers(place)]


def own_checkpoints(run: Run) -> list[Checkpoint]:
    """The whole checkpoints that the run wrote, oldest first. No link or renamed copy is one."""
    return [
        save.checkpoint
        for save in run.saves
        if run.is_identified and save.is_whole and save.checkpoint.training
        if save.checkpoint.folder.name == f"checkpoint-{save.step}"
        if not save.checkpoint.folder.is_symlink()
    ]


def surplus(checkpoints: list[Checkpoint], keep: int) -> list[Checkpoint]:
    """All but the last `keep` and the one with the lowest evaluation loss."""
    losses = {c: c.training.metrics.get("eval_loss", math.inf) for c in checkpoints if c.training}
    best = min((c for c in losses if losses[c] < math.inf), key=losses.__getitem__, default=None)
    return [each for each in checkpoints[:-keep] if each is not best]


@dataclass
class Deletable:
    checkpoints: list[Checkpoint] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why the others are not


def deletable(run: Run, candidates: list[Checkpoint], part: str = "") -> Deletable:
    """The checkpoints that are as we wrote them, and that no link in the run needs.

    `part` is the subfolder that would go, if not all of it.
    """
    found, links = Deletable(), paths.links_below(run.folder) if candidates else {}
    for each in candidates:
        assert each.manifest is not None
        doomed = paths.real(each.folder) / part
        link = next((path for path, to in links.items() if to.is_relative_to(doomed)), None)
        reason = f"{link} links to it" if link else ownership.changes(each.folder, each.manifest)
        if reason:
            found.notes.append(f"Left {each.name} alone: {reason}.")
        else:
            found.checkpoints.append(each)
    return found
