"""Noticing that an input folder changed during a command, as a live run's checkpoints do.

`Source` pins each file that is read. This also covers the files whose absence would go unnoticed,
such as a tokenizer that was deleted before anybody looked for it.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from ckpt.errors import changed
from ckpt.formats import filenames, paths, source
from ckpt.formats.source import Source

_HELD_FILES = 32
_RECENT_SECONDS = 5
_PATIENCE_SECONDS = 0.3


@dataclass
class Watch:
    notes: list[str] = field(default_factory=list)  # on earlier attempts
    folders: dict[Path, list[Source]] = field(default_factory=dict)

    def first_change(self) -> tuple[Path, Path] | None:
        """A folder that is not as it was, and the file in it that shows that."""
        for folder, files in self.folders.items():
            if not folder.is_dir():
                return folder, folder
            if file := next((each for each in files if not each.is_unchanged), None):
                return folder, file.path
        return None

    def raise_if_changed(self) -> None:
        if change := self.first_change():
            raise changed(change[1])

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Keep a run's checkpoints readable while an output is written, even if the run goes on."""
        of_runs = [f for folder, files in self.folders.items() if rotates(folder) for f in files]
        # On Windows an open file would keep the trainer from deleting it.
        with source.held_open(of_runs[:_HELD_FILES] if os.name == "posix" else ()):
            self.raise_if_changed()
            yield


_current: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextlib.contextmanager
def watching(watch: Watch) -> Iterator[Watch]:
    token = _current.set(watch)
    try:
        yield watch
    finally:
        _current.reset(token)


def current() -> Watch:
    """The watch of the command under way. Outside of one, a watch that nobody looks at."""
    return _current.get() or Watch()


def add(folder: Path) -> None:
    watch = _current.get()
    if watch is not None and folder not in watch.folders:
        watch.folders[folder] = _files(folder)


def rotates(folder: Path) -> bool:
    return filenames.checkpoint_number(folder.name) is not None


def is_in_flux(folder: Path) -> bool:
    """Whether a trainer is writing or deleting this checkpoint right now, or has deleted it."""
    try:
        before = _files(folder)
        touched_ns = max([folder.stat().st_mtime_ns, *(each.mtime_ns for each in before)])
    except FileNotFoundError:
        return True
    if time.time() - touched_ns / 1e9 > _RECENT_SECONDS:
        return False
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        if not folder.is_dir() or _files(folder) != before:
            return True
        time.sleep(0.005)
    return False


def _files(folder: Path) -> list[Source]:
    """The files of a folder that must not change. Logs and results are free to."""
    found = []
    for path in paths.walk(folder) if rotates(folder) else folder.glob("*"):
        name = path.relative_to(folder).as_posix()
        if filenames.describes_model(name) or (
            rotates(folder) and filenames.is_training_state(name)
        ):
            with contextlib.suppress(OSError):
                if path.is_file():
                    found.append(Source.at(path))
    return found
