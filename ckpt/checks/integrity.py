"""Whether a checkpoint of ours still holds the bytes that its manifest records."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt.checks import contents, files, finding
from ckpt.checks.finding import Finding
from ckpt.checks.subject import Subject
from ckpt.formats import filenames, scan
from ckpt.store.checkpoint import Checkpoint


def check(checkpoint: Checkpoint, *, with_state: bool = True) -> list[Finding]:
    def compare(_: Subject) -> Iterator[Finding]:
        if checkpoint.manifest is None:
            message = f"{checkpoint.name} has no {filenames.MANIFEST}: its save was cut off."
            yield finding.finding("save-incomplete", message, "Use an earlier checkpoint.")
            return
        records = {
            checkpoint.folder / name: record
            for name, record in checkpoint.manifest.files.items()
            if with_state or not filenames.is_our_state(name)
        }
        results = scan.scan_all([path for path in records if path.is_file()], hashed=records.keys())
        changed = [p for p, r in records.items() if p not in results or results[p].hash != r.hash]
        yield from files.changed_files(changed)
        yield from contents.scan_findings(results)

    return finding.run([compare], Subject(checkpoint))


def damage(checkpoint: Checkpoint, *, with_state: bool = True) -> Finding | None:
    return next(
        (f for f in check(checkpoint, with_state=with_state) if f.severity == "error"), None
    )
