"""Whether another trainer's checkpoint is sound, without building a model.

This runs inside training processes, where under ZeRO-3 one rank cannot build a model alone.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path

from ckpt.checks import contents, files, finding, headers, resuming, sharding
from ckpt.checks.finding import Finding
from ckpt.checks.subject import Check, Subject
from ckpt.formats import filenames, scan
from ckpt.store.checkpoint import Checkpoint


def files_in(folder: Path) -> list[Path]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [path for path in found if path != folder / filenames.MANIFEST]


def verify(checkpoint: Checkpoint, *, with_state: bool = True) -> list[Finding]:
    """Reads every byte once, and compares the hashes if our callback recorded any."""
    paths = [
        path for path in files_in(checkpoint.home) if with_state or path.name != "optimizer.pt"
    ]
    return check(checkpoint, scan.scan_all(paths, hashed=paths), with_state=with_state)


def check(
    checkpoint: Checkpoint, scans: dict[Path, scan.Scan], *, with_state: bool = True
) -> list[Finding]:
    def stored_bytes(_: Subject) -> Iterator[Finding]:
        recorded = checkpoint.manifest.files if checkpoint.manifest else {}
        hashes = {checkpoint.folder / name: record.hash for name, record in recorded.items()}
        yield from files.changed_files(
            [p for p, s in scans.items() if hashes.get(p, s.hash) != s.hash]
        )
        yield from contents.scan_findings(scans)

    subject = Subject(checkpoint)
    checks: list[Check] = [stored_bytes, sharding.state_readable]
    checks += [resuming.missing_state, resuming.state_readable] if with_state else []
    found = headers.check(subject)
    if subject.is_readable and fault(found) is None:
        checks += [contents.zero_body] + [contents.untrained] * (checkpoint.kind == "adapter")
    return found + finding.run(checks, subject)


def fault(findings: list[Finding], excused: Collection[str] = ()) -> Finding | None:
    """The first error, except those that a trainer resumes through."""
    harmless = {*resuming.RESUMABLE_DESPITE, "lora-embedded", "key-double-wrap"}
    harmless = (harmless - {"adapter-untrained"}) | set(excused)
    return next((f for f in findings if f.severity == "error" and f.code not in harmless), None)
