"""What may be deleted or replaced: only what a manifest of ours lists, as we left it."""

from __future__ import annotations

import itertools
import os
import re
import secrets
from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import checksums, filenames, paths
from ckpt.formats.source import Source
from ckpt.store import disk, manifest, scratch
from ckpt.store.manifest import Manifest

ELSEWHERE = "Choose another folder with -o."
_LEFTOVER = re.compile(
    r"(?:\.(?P<name>.+))?\.ckpt-(?P<state>writing|removing|replaced)-[0-9a-f]{8}", re.DOTALL
)


def contents(folder: Path) -> list[Path]:
    """The entries of a folder, without our scratch folders and the file system's own."""
    return [
        entry
        for entry in sorted(folder.iterdir())
        if not scratch.is_scratch(entry)
        and not (entry.name == "lost+found" and os.path.ismount(folder))
    ]


def changes(folder: Path, recorded: Manifest) -> str | None:
    """What somebody did to a folder after we wrote it. A removed file leaves nothing to lose."""
    files = {folder / name: record for name, record in recorded.files.items()}
    folders = {folder / parent for name in recorded.files for parent in Path(name).parents}
    present = contents(folder)
    present += [path for top in present if top in folders for path in paths.walk(top)]

    def was_written_by_us(path: Path) -> bool:
        if path.is_dir():
            return path in folders and not path.is_symlink()
        return (path in files or path == folder / filenames.MANIFEST) and not path.is_symlink()

    def names(found: list[Path]) -> str:
        return wording.some(path.relative_to(folder).as_posix() for path in found)

    if added := [path for path in present if not was_written_by_us(path)]:
        return f"{names(added)} was added to it"
    sources = [Source.at(path) for path in present if path in files]
    edited = [each.path for each in sources if each.size != files[each.path].size]
    edited = edited or recorded.differing(folder, {s.path: checksums.file_hash(s) for s in sources})
    return f"{names(edited)} was changed" if edited else None


def is_as_written(folder: Path) -> bool:
    recorded = manifest.read_if_intact(folder) if folder.is_dir() else None
    return recorded is not None and not folder.is_symlink() and not changes(folder, recorded)


def check_replaceable(target: Path, *, force: bool) -> None:
    """Raise unless writing to `target` loses nothing but, with `force`, an output of ours."""
    real = paths.real(target)
    if not os.path.lexists(real) or (real.is_dir() and not contents(real)):
        return
    recorded = manifest.read_if_intact(real) if real.is_dir() else None
    if recorded is None or recorded.foreign:
        message = f"{target} already exists, and ckpt did not write it, so it is never replaced."
        raise CkptError("output-exists", message, ELSEWHERE)
    if target.is_symlink():
        message = f"{target} is a link to {real}, and nothing is replaced through a link."
        raise CkptError("output-exists", message, "Remove the link, or give another -o.")
    if not force:
        fix = "Add --force to replace it, or choose another folder with -o."
        raise CkptError("output-exists", f"{target} already exists.", fix)
    if change := changes(real, recorded):
        message = f"{target} is not as ckpt wrote it: {change}. --force would delete that."
        raise CkptError("output-exists", message, f"Move or delete it yourself. {ELSEWHERE}")


def discard(folder: Path) -> None:
    """Delete a folder that is as written. It needs no free space.

    It is hidden first, so that a kill cannot leave half of a checkpoint under its name.
    """
    hidden = folder.with_name(f".{folder.name}.ckpt-removing-{secrets.token_hex(4)}")
    disk.rename(folder, hidden)
    disk.sync_folder(folder.parent)
    _remove_listed(hidden)


def set_aside(path: Path, label: str) -> str:
    """Free a name without deleting anything. Returns a sentence that says so."""
    names = (path.with_name(f"set-aside-{number}-{label}") for number in itertools.count(1))
    new = next(name for name in names if not os.path.lexists(name))
    disk.rename(path, new)
    return f"Moved {path} to {new}."


def clear_leftovers(folder: Path, name: str | None = None) -> list[str]:
    """Tidy up after killed writers of `name` in `folder`. Returns notes on what it left.

    Without a name it tidies up after all, for a caller that holds the lock on that run.
    """
    notes = []
    for path in sorted(folder.glob(".*ckpt-*")):
        match = _LEFTOVER.fullmatch(path.name)
        wanted = name if name is None else name[: scratch.LONGEST_LABEL]
        if match is None or wanted not in (None, (match["name"] or "")[: scratch.LONGEST_LABEL]):
            continue
        if scratch.is_scratch(path):
            scratch.clear(path, without_lock=name is None)
        elif match["state"] == "writing" or not match["name"] or not is_as_written(path):
            notes.append(f"Left {path} alone: nothing proves that it holds only ckpt's leftovers.")
        elif match["state"] == "replaced" and not os.path.lexists(folder / match["name"]):
            disk.rename(path, folder / match["name"])  # ckpt 0.1 was killed between two renames
        else:
            _remove_listed(path)
    return notes


def _remove_listed(folder: Path) -> None:
    """Delete what the manifest lists, and then itself, as the proof for what a kill leaves."""
    recorded = manifest.read(folder)
    assert recorded is not None
    for path in sorted(paths.walk(folder), reverse=True):
        if path.relative_to(folder).as_posix() in recorded.files:
            disk.remove(path)
        elif path.name != filenames.MANIFEST:
            disk.remove_empty_folder(path)
    disk.remove(folder / filenames.MANIFEST)
    disk.remove_empty_folder(folder)
