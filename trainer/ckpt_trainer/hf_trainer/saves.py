"""Whether a Trainer's checkpoint is sound."""

from __future__ import annotations

from pathlib import Path

from ckpt.checks import suites
from ckpt.checks.finding import Finding
from ckpt.checks.subject import Subject
from ckpt.formats import filenames, scan
from ckpt.store.checkpoint import Checkpoint


def files_in(folder: Path) -> list[Path]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [path for path in found if path != folder / filenames.MANIFEST]


def verify(checkpoint: Checkpoint, *, with_state: bool = True) -> list[Finding]:
    """Read every byte once, and compare the hashes if our callback recorded any."""
    paths = [p for p in files_in(checkpoint.home) if with_state or p.name != "optimizer.pt"]
    scans = scan.scan_all(paths, hashed=set(paths))
    return suites.for_trainer_save(Subject(checkpoint), scans, with_state)
