"""Whether files still hold the bytes that their hashes and CRCs record."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ckpt.adapters.adapter import side_files
from ckpt.checks import contents, files, finding
from ckpt.checks.finding import Finding
from ckpt.checks.subject import Subject
from ckpt.formats import filenames, scan
from ckpt.formats.source import Source
from ckpt.store.checkpoint import Checkpoint


def compare(subject: Subject, scans: scan.Scans) -> Iterator[Finding]:
    checkpoint = subject.checkpoint
    if checkpoint.manifest:
        hashes = {path: each.hash for path, each in scans.items() if each.hash}
        yield from files.changed_files(checkpoint.manifest.differing(checkpoint.folder, hashes))
    yield from contents.scan_findings(scans)


def weight_bytes(subject: Subject) -> Iterator[Finding]:
    """One pass over each file, for hashes, CRCs and non-finite values."""
    checkpoint = subject.checkpoint
    listed = _listed_at_their_size(checkpoint)
    paths = dict.fromkeys([*_whole_weight_files(checkpoint), *side_files(checkpoint), *listed])
    local = [path for path in paths if path not in _remote_files(checkpoint)]  # as in a dry run
    return compare(subject, scan.scan_all(local, hashed=set(listed)))


@contextlib.contextmanager
def during_reads(models: Sequence[Checkpoint]) -> Iterator[Callable[[], list[Finding]]]:
    """Check these models while the block reads them. The function gives the findings."""
    with contextlib.ExitStack() as stack:
        running = []
        for model in models:
            listed = _listed_at_their_size(model)
            paths = [p for p in listed if not filenames.is_training_state(_name_in(model, p))]
            paths += [path for path in _whole_weight_files(model) if path not in paths]
            remote = _remote_files(model)
            sources = [remote.get(path) or Source.at(path) for path in paths]
            sums = stack.enter_context(scan.during_reads(sources, with_hash=bool(listed)))
            running.append((Subject(model), sums))
        yield lambda: [each for subject, sums in running for each in compare(subject, sums())]


def check(checkpoint: Checkpoint, *, with_state: bool = True) -> list[Finding]:
    """Compare every file of a folder that we wrote with its manifest."""

    def every_file(subject: Subject) -> Iterator[Finding]:
        if checkpoint.manifest is None:
            message = f"{checkpoint.name} has no {filenames.MANIFEST}: its save was cut off."
            yield finding.finding("save-incomplete", message, "Use an earlier checkpoint.")
            return
        names = [
            n for n in checkpoint.manifest.files if with_state or not filenames.is_our_state(n)
        ]
        listed = [checkpoint.folder / name for name in names]
        present = [path for path in listed if path.is_file()]
        yield from files.changed_files([path for path in listed if path not in present])
        yield from compare(subject, scan.scan_all(present, hashed=set(present)))

    return finding.run([every_file], Subject(checkpoint))


def _listed_at_their_size(checkpoint: Checkpoint) -> list[Path]:
    """The manifest's files that have its size. The checks of headers report the others."""
    recorded = checkpoint.manifest.files if checkpoint.manifest else {}
    sizes = {checkpoint.folder / name: record.size for name, record in recorded.items()}
    return [path for path, size in sizes.items() if path.is_file() and path.stat().st_size == size]


def _whole_weight_files(checkpoint: Checkpoint) -> list[Path]:
    """The weight files, unless they are rank files, which `shard_contents` checks."""
    return [] if checkpoint.is_sharded else checkpoint.weight_files


def _remote_files(checkpoint: Checkpoint) -> Mapping[Path, Source]:
    return checkpoint.snapshot.remote_files if checkpoint.snapshot else {}


def _name_in(checkpoint: Checkpoint, path: Path) -> str:
    return path.relative_to(checkpoint.folder).as_posix()
