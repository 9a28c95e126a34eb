"""Every write, sync, rename and delete. One seam, so that tests can fail each in turn."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import shutil
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ckpt.errors import CkptError
from ckpt.formats.source import Source

# What network and bucket mounts answer to calls that they lack.
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EACCES, errno.EPERM, errno.EBADF)
_START_WRITING = 2  # flags of sync_file_range
_WRITE_AND_WAIT = 7
CLONE_BLOCK_BYTES = 4096
_CLONE_RANGE = 0x4020940D  # Linux's FICLONERANGE
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def make_folder(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)


def create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o666)


def write(descriptor: int, data: memoryview) -> None:
    while len(data):
        data = data[os.write(descriptor, data) :]


def write_file(path: Path, pieces: Iterable[bytes]) -> None:
    """Create a file, fill it and sync it."""
    descriptor = create(path)
    try:
        for piece in pieces:
            write(descriptor, memoryview(piece))
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def clone(descriptor: int, source: Source, offset: int, length: int) -> bool:
    """Append whole blocks of another file by sharing them, as XFS and Btrfs can. False if not."""
    if sys.platform != "linux":
        return False
    import fcntl

    end = os.lseek(descriptor, 0, os.SEEK_CUR)
    try:
        with source.open() as file:
            fcntl.ioctl(
                descriptor, _CLONE_RANGE, struct.pack("qQQQ", file.fileno(), offset, length, end)
            )
    except (OSError, CkptError):
        return False  # and writing them instead reports whatever is really wrong
    os.lseek(descriptor, end + length, os.SEEK_SET)
    return True


def start_writeback(descriptor: int, offset: int, length: int) -> None:
    """Get the disk working now. Left alone, Linux waits, and the final fsync pays for it all."""
    _sync_range(descriptor, offset, length, _START_WRITING)


def release(descriptor: int, offset: int, length: int) -> None:
    """Wait for a written range and drop it from the page cache, where it would push out inputs."""
    if sys.platform == "linux":
        _sync_range(descriptor, offset, length, _WRITE_AND_WAIT)
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def _sync_range(descriptor: int, offset: int, length: int, flags: int) -> None:
    call = _linux_call("sync_file_range")
    failed = call and call(descriptor, ctypes.c_int64(offset), ctypes.c_int64(length), flags)
    # An error that is reported here is not reported again by fsync.
    if failed and (number := ctypes.get_errno()) not in (*_UNSUPPORTED, errno.ESPIPE):
        raise OSError(number, os.strerror(number))


def sync_file(descriptor: int) -> None:
    _sync(descriptor)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.ENOTTY):
                raise


def sync_folder(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def rename(source: Path, target: Path) -> None:
    source.replace(target)


def exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step. False where the system cannot."""
    call = _linux_call("renameat2")
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return call is not None and call(*paths, _RENAME_EXCHANGE) == 0


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def remove_empty_folder(path: Path) -> None:
    path.rmdir()


class Lock:
    """A claim on a file that ends when its process does, however that ends."""

    def __init__(self, path: Path) -> None:
        import filelock

        self.held = False
        self.busy = False  # neither held nor busy: this file system has no locks
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            self.held = filelock.lock_descriptor(self._descriptor, blocking=False)
            self.busy = not self.held

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


@functools.cache
def _linux_call(name: str) -> Any:
    return (
        getattr(ctypes.CDLL(None, use_errno=True), name, None) if sys.platform == "linux" else None
    )
