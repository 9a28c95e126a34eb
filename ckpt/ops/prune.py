"""`ckpt prune`: fewer checkpoints in a run of our trainer, or smaller ones."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ckpt.checks import finding, integrity
from ckpt.errors import CkptError, plain_errors
from ckpt.formats import filenames
from ckpt.formats.paths import PathLike
from ckpt.formats.source import Source
from ckpt.store import atomic, locate, ownership, retention
from ckpt.store.checkpoint import Checkpoint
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
    folder = locate.run_folder(path, "prune")
    _open(folder)  # before the lock, which would leave a file in a stranger's folder
    with contextlib.ExitStack() as stack:
        leftover_notes = [] if dry_run else stack.enter_context(retention.locked(folder))
        run = _open(folder)  # as it is now that no trainer can change it
        ours = retention.own_checkpoints(run)
        # Whatever stands in for the deleted ones has to be sound.
        while ours and finding.first_error(integrity.check(ours[-1])):
            ours.pop()
        removed = retention.deletable(run, retention.surplus(ours, keep) if keep else [])
        with_state = [
            each for each in _without_use_for_state(ours) if each not in removed.checkpoints
        ]
        stripped = retention.deletable(run, with_state if strip_state else [], filenames.STATE)
        freed = sum(_size_bytes(each, lambda _: True) for each in removed.checkpoints)
        freed += sum(_size_bytes(each, filenames.is_our_state) for each in stripped.checkpoints)
        if not dry_run:
            _carry_out(folder, removed.checkpoints, stripped.checkpoints)
    notes = [*run.notes, *leftover_notes, *removed.notes, *stripped.notes]
    notes += [
        f"Left {save.checkpoint.name} alone: it is damaged, or not as this run wrote it."
        for save in run.saves
        if save.checkpoint not in ours
    ]
    return PruneResult(
        path=str(folder),
        dry_run=dry_run,
        removed=tuple(each.name for each in removed.checkpoints),
        stripped=tuple(each.name for each in stripped.checkpoints),
        kept=tuple(s.checkpoint.name for s in run.saves if s.checkpoint not in removed.checkpoints),
        freed_bytes=freed,
        notes=tuple(dict.fromkeys(notes)),
    )


def _open(folder: Path) -> Run:
    run = Run.at(folder)
    if run is None or not retention.own_checkpoints(run):
        message = (
            f"{folder} has no checkpoint that ckpt train provably wrote there, and no others are "
            "ever deleted."
        )
        raise CkptError("wrong-kind", message, "Give the folder of one run of `ckpt train`.")
    return run


def _without_use_for_state(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    return [
        each
        for each in checkpoints
        if _size_bytes(each, filenames.is_our_state)
        if each is not checkpoints[-1] or (each.training and each.training.is_finished)
    ]


def _carry_out(folder: Path, removed: list[Checkpoint], stripped: list[Checkpoint]) -> None:
    try:
        for each in removed:
            ownership.discard(each.folder)
    except OSError as error:
        raise atomic.write_failure(folder, error) from error
    for each in stripped:
        _strip(each)


def _size_bytes(checkpoint: Checkpoint, counts: Callable[[str], bool]) -> int:
    files = checkpoint.manifest.files if checkpoint.manifest else {}
    return sum(record.size for name, record in files.items() if counts(name))


def _strip(checkpoint: Checkpoint) -> None:
    """Replace it with a copy that has no state, so that a kill leaves one or the other whole."""
    assert checkpoint.manifest is not None
    kept = {
        n: record
        for n, record in checkpoint.manifest.files.items()
        if not filenames.is_our_state(n)
    }
    size_bytes = sum(record.size for record in kept.values())
    with atomic.staged(checkpoint.folder, size_bytes=size_bytes, force=True) as staging:
        for name in kept:
            if (checkpoint.folder / name).exists():
                staging.put(name, Source.at(checkpoint.folder / name))
        staging.files.update(kept)  # the old hashes, so that damage is not made to look sound
        staging.commit(checkpoint.manifest)
