"""`ckpt prune`: fewer checkpoints in a run of our trainer, or smaller ones."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from ckpt.checks import integrity
from ckpt.errors import CkptError, plain_errors
from ckpt.formats import filenames
from ckpt.store import atomic, locate, retention
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.locate import PathLike
from ckpt.store.runs import Run


@dataclass(frozen=True)
class PruneResult:
    path: str
    dry_run: bool
    removed: tuple[str, ...]
    stripped: tuple[str, ...]
    kept: tuple[str, ...]
    freed_bytes: int
    notes: tuple[str, ...]


@plain_errors()
def prune(
    path: PathLike | None = None,
    *,
    keep: int | None = None,
    strip_state: bool = False,
    dry_run: bool = False,
) -> PruneResult:
    """Keep the last `keep` checkpoints and the best, and with `strip_state` only their weights.

    An unfinished run keeps the state of its newest checkpoint, so that it can still resume.
    """
    if keep is not None and keep < 1:
        raise ValueError("keep must be at least 1")
    found = locate.run_folder(path, "prune")
    run = Run.at(found)
    if run is None or not retention.own_checkpoints(run):
        message = (
            f"{found} has no checkpoint that ckpt train wrote, and no others are ever deleted."
        )
        raise CkptError("wrong-kind", message, "Give the folder of a run of `ckpt train`.")
    with contextlib.nullcontext() if dry_run else retention.locked(found):
        run = Run.at(found) or run  # as it is now that no trainer can change it
        ours = retention.own_checkpoints(run)
        # Whatever stands in for the deleted ones has to be sound.
        while ours and integrity.damage(ours[-1]):
            ours.pop()
        removed = retention.surplus(ours, keep) if keep else []
        stripped = [
            each
            for each in ours
            if strip_state
            and each not in removed
            and _state_bytes(each)
            and retention.is_untouched(each)
            if each is not ours[-1] or (each.training and each.training.is_finished)
        ]
        freed = sum(
            r.size for each in removed if each.manifest for r in each.manifest.files.values()
        )
        freed += sum(map(_state_bytes, stripped))
        for each in () if dry_run else removed:
            atomic.discard(each.folder)
        for each in () if dry_run else stripped:
            _strip(each)
    others = [
        s.checkpoint
        for s in run.saves
        if s.checkpoint not in ours
        or not (s.checkpoint in removed or retention.is_untouched(s.checkpoint))
    ]
    return PruneResult(
        path=str(found),
        dry_run=dry_run,
        removed=tuple(each.name for each in removed),
        stripped=tuple(each.name for each in stripped),
        kept=tuple(save.checkpoint.name for save in run.saves if save.checkpoint not in removed),
        freed_bytes=freed,
        notes=tuple(
            f"Left {each.name} alone: it is damaged, or not as this run wrote it."
            for each in others
            if each not in stripped
        ),
    )


def _state_bytes(checkpoint: Checkpoint) -> int:
    files = checkpoint.manifest.files if checkpoint.manifest else {}
    return sum(record.size for name, record in files.items() if filenames.is_our_state(name))


def _strip(checkpoint: Checkpoint) -> None:
    """A new folder takes its place, so that a kill leaves one or the other whole."""
    assert checkpoint.manifest is not None
    kept = {
        n: record
        for n, record in checkpoint.manifest.files.items()
        if not filenames.is_our_state(n)
    }
    size_bytes = sum(record.size for record in kept.values())
    with atomic.staged(checkpoint.folder, size_bytes=size_bytes, force=True) as staging:
        for name in (name for name in kept if (checkpoint.folder / name).exists()):
            staging.put(name, checkpoint.folder / name)
        staging.files.update(kept)  # the old hashes, so that damage is not made to look sound
        staging.commit(checkpoint.manifest)
