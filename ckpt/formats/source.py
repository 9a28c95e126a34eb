"""An input file, pinned to what it was when it was opened. Every reader goes through it."""

from __future__ import annotations

import contextlib
import io
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ckpt.errors import CkptError, changed
from ckpt.formats import limits

Listener = Callable[[int, memoryview], None]  # an offset, and the bytes that were read there
_held: dict[Source, tuple[io.BufferedReader, threading.Lock]] = {}
_listeners: dict[Source, tuple[Listener, ...]] = {}


@dataclass(frozen=True)
class Source:
    """A path and the identity of its file. A read raises if the file is no longer that one.

    Inode numbers are left out: bucket and FUSE mounts hand out new ones for the same file.
    """

    is_remote: ClassVar[bool] = False  # if so, every read is a request

    path: Path
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def at(cls, path: Path) -> Source:
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def is_unchanged(self) -> bool:
        try:
            return self == Source.at(self.path)
        except OSError:
            return False

    @contextlib.contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Open it at its start. Checked afterwards, which also catches a write during the block."""
        with contextlib.ExitStack() as stack:
            if held := _held.get(self):
                file, lock = held
                stack.enter_context(lock)
                file.seek(0)
            else:  # opened for each read, so that thousands of shards need few descriptors
                try:
                    file = stack.enter_context(self.path.open("rb"))
                except (FileNotFoundError, NotADirectoryError):
                    raise changed(self.path) from None
            try:
                yield file
            finally:
                self._check(file)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.fill(buffer, offset)
        for listener in _listeners.get(self, ()):
            listener(offset, buffer)

    def read_bytes(self, length: int = -1) -> bytes:
        with self.open() as file:
            return file.read(length)

    def fill(self, buffer: memoryview, offset: int) -> None:
        """Like `read_into`, but no listener hears of it."""
        with self.open() as file:
            file.seek(offset)
            if file.readinto(buffer) != len(buffer):
                raise changed(self.path)

    def _check(self, file: io.BufferedReader) -> None:
        now = os.fstat(file.fileno())
        # Deleting a file that is held open changes its ctime, and none of its bytes.
        same_ctime = now.st_ctime_ns == self.ctime_ns or (not now.st_nlink and self in _held)
        if (now.st_size, now.st_mtime_ns) != (self.size, self.mtime_ns) or not same_ctime:
            raise changed(self.path)


@contextlib.contextmanager
def held_open(sources: Iterable[Source]) -> Iterator[None]:
    """Keep these files readable during the block, even if they are deleted."""
    with contextlib.ExitStack() as stack:
        for source in sources:
            if source not in _held:
                _held[source] = stack.enter_context(source.path.open("rb")), threading.Lock()
                stack.callback(_held.pop, source, None)
        yield


@contextlib.contextmanager
def listening(source: Source, listener: Listener) -> Iterator[None]:
    """Show `listener` every piece of the file that is read during the block."""
    _listeners[source] = (*_listeners.get(source, ()), listener)
    try:
        yield
    finally:
        if others := tuple(each for each in _listeners.pop(source, ()) if each is not listener):
            _listeners[source] = others


@contextlib.contextmanager
def open_text(path: Path, code: str = "file-corrupt") -> Iterator[io.TextIOWrapper]:
    """Open UTF-8 or UTF-16 text, with or without a byte order mark."""
    with Source.at(path).open() as raw:
        text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
        try:
            yield text
        except UnicodeError:
            fix = "Save it as UTF-8 (in Excel: CSV UTF-8)."
            raise CkptError(code, f"{path} is not UTF-8 text.", fix) from None
        finally:
            text.detach()


def read_text(path: Path, code: str = "file-corrupt") -> str:
    limits.check(path, "bytes of text", path.stat().st_size, limits.JSON_BYTES)
    with open_text(path, code) as file:
        return file.read()
