"""Hidden folders for unfinished work. A marker inside proves that one is ours to delete."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path

from ckpt.formats import filenames
from ckpt.formats.source import Source
from ckpt.store import disk

_NAME = re.compile(r"(?:\.(?P<label>.+))?\.ckpt-writing-(?P<token>[0-9a-f]{8})", re.DOTALL)
_MARKER = "ckpt-scratch"
_LOCK = "lock"  # apart from the marker, since Windows lets nobody read a locked file
# While a folder's contents are replaced, these two are its journal. See `_settle`.
_LEAVING, _ARRIVING = "leaving", "arriving"
LONGEST_LABEL = 50  # characters, which leaves room in a name of 255 bytes


class Scratch:
    """A locked folder that is removed on `close`, or by `clear` after its process was killed.

    Its label is the name of the folder that it lies beside. With none, it lies inside that folder.
    """

    def __init__(self, parent: Path, label: str = "") -> None:
        self._token = secrets.token_hex(4)
        self.path = parent / self._name(label)
        try:
            disk.make_folder(self.path)
            # In this order, so that no other process finds it marked and unlocked.
            self._lock = disk.Lock(self.path / _LOCK)
            disk.write_file(self.path / _MARKER, [_marker_text(self._token)])
        except BaseException:
            with contextlib.suppress(OSError):
                disk.remove(self.path)
            raise

    def move_out(self) -> bool:
        """Move from inside a folder to beside it. False on a mount point, or without permission."""
        folder = self.path.parent
        beside = folder.with_name(self._name(folder.name))
        try:
            disk.rename(self.path, beside)
        except OSError:
            return False
        self.path = beside
        return True

    def replace_contents(self, old: Iterable[Path], new: Path) -> None:
        """Move `old` out of the folder that this belongs to, and the entries of `new` into it."""
        disk.make_folder(self.path / _LEAVING)
        for entry in sorted(old, key=_arrival_order, reverse=True):
            disk.rename(entry, self.path / _LEAVING / entry.name)
        disk.rename(new, self.path / _ARRIVING)
        disk.sync_folder(self.path)
        _settle(self.path)

    def close(self) -> None:
        _remove(self.path, self._lock.close)

    def _name(self, label: str) -> str:
        prefix = f".{label[:LONGEST_LABEL]}" if label else ""
        return f"{prefix}.ckpt-writing-{self._token}"


def is_scratch(path: Path) -> bool:
    match, marker = _NAME.fullmatch(path.name), path / _MARKER
    if match is None or path.is_symlink() or not os.path.isfile(marker):  # noqa: PTH113
        return False
    return Source.at(marker).read_bytes(100) == _marker_text(match["token"])


def clear(path: Path, *, without_lock: bool) -> None:
    """Remove a scratch folder whose process is gone.

    On a file system without locks that cannot be known, unless the caller knows it otherwise.
    """
    with contextlib.closing(disk.Lock(path / _LOCK)) as lock:
        if lock.held or (without_lock and not lock.busy):
            _remove(path, lock.close)


def _remove(path: Path, unlock: Callable[[], None]) -> None:
    """Delete a scratch folder, its marker last, so that a kill leaves it provably ours."""
    try:
        _settle(path)
        for entry in sorted(path.iterdir(), reverse=True):  # _LEAVING before _ARRIVING
            if entry.name not in (_MARKER, _LOCK):
                disk.remove(entry)
    finally:
        unlock()  # NFS and Windows keep a file that is still open
    if os.path.lexists(path / _LOCK):
        disk.remove(path / _LOCK)
    disk.remove(path)


def _settle(path: Path) -> None:
    """Finish a replacement whose old entries have all left, and undo one that got less far."""
    match = _NAME.fullmatch(path.name)
    assert match is not None
    target = path.parent / (match["label"] or "")
    journal = next((path / name for name in (_ARRIVING, _LEAVING) if (path / name).is_dir()), None)
    if journal is None:
        return
    disk.make_folder(target)
    for entry in sorted(journal.iterdir(), key=_arrival_order):
        if not os.path.lexists(target / entry.name):
            disk.rename(entry, target / entry.name)
    disk.sync_folder(target)


def _arrival_order(entry: Path) -> tuple[bool, bool, str]:
    """Sort the manifest first, to show what is missing, and weights last, so nothing loads."""
    is_weights = filenames.is_model_weights(entry.name) or entry.name.startswith("adapter_model")
    return entry.name != filenames.MANIFEST, is_weights, entry.name


def _marker_text(token: str) -> bytes:
    return f"Unfinished work of ckpt ({token}). The next write here removes it.\n".encode()
