"""A folder that appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import filenames, paths
from ckpt.formats.checksums import new_hash
from ckpt.formats.source import Source
from ckpt.formats.tensor import Extent
from ckpt.store import disk, manifest, ownership
from ckpt.store.manifest import FileRecord, Manifest
from ckpt.store.scratch import LONGEST_LABEL, Scratch

_WRITEBACK_BYTES = 8 << 20
_IN_FLIGHT_BYTES = 256 << 20  # how far the writer may run ahead of the disk
_OPEN_FILES = 8


class FileWriter:
    """Appends to one new file, hashing it on the way."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._hash = new_hash()
        self._size = self._flushed = self._released = 0

    def write(self, data: bytes | memoryview, origin: Extent | None = None) -> None:
        """Append bytes. `origin` is where they are in a file that they may be cloned from."""
        self._hash.update(data)
        rest, block = memoryview(data), disk.CLONE_BLOCK_BYTES
        head = -self._size % block
        whole = (len(data) - head) // block * block
        if origin and origin.source and whole > 0 and (origin.offset + head) % block == 0:
            disk.write(self._descriptor, rest[:head])
            is_cloned = disk.clone(self._descriptor, origin.source, origin.offset + head, whole)
            rest = rest[head + whole :] if is_cloned else rest[head:]
        disk.write(self._descriptor, rest)
        self._size += len(data)
        if self._size - self._flushed >= _WRITEBACK_BYTES:
            disk.start_writeback(self._descriptor, self._flushed, self._size - self._flushed)
            self._flushed = self._size
            if (behind := self._size - _IN_FLIGHT_BYTES - self._released) > 0:
                disk.release(self._descriptor, self._released, behind)
                self._released += behind

    def record(self) -> FileRecord:
        return FileRecord(self._size, self._hash.hexdigest())


class Staging:
    """A hidden folder whose files become the target's on `commit`."""

    def __init__(self, work: Scratch, target: Path, force: bool) -> None:
        self.path = work.path / "new"
        self._work, self._target = work, target
        self.files: dict[str, FileRecord] = {}
        self.notes: list[str] = []  # on leftovers of earlier writes
        self._force = force
        # A sync can take seconds, in which the next file is already being written.
        self._syncer = ThreadPoolExecutor(1, "ckpt-sync")
        self._syncs: list[Future[None]] = []

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[FileWriter]:
        disk.make_folder((self.path / name).parent)
        descriptor = disk.create(self.path / name)
        try:
            writer = FileWriter(descriptor)
            yield writer
        except BaseException:
            os.close(descriptor)
            raise
        self._syncs.append(self._syncer.submit(_sync_and_close, descriptor))
        self.files[name] = writer.record()
        if len(self._syncs) > _OPEN_FILES:
            self._syncs.pop(0).result()

    def can_clone_from(self, source: Source) -> bool:
        with tempfile.TemporaryFile(dir=self.path) as probe:
            return disk.clone(probe.fileno(), source, 0, disk.CLONE_BLOCK_BYTES)

    def sync(self) -> None:
        """Wait until every file so far is on the disk."""
        while self._syncs:
            self._syncs.pop(0).result()

    def close(self) -> None:
        self._syncer.shutdown()

    def put(self, name: str, content: bytes | Source) -> None:
        """Write these bytes, or a copy of this file."""
        with self.create(name) as writer:
            if isinstance(content, bytes):
                writer.write(content)
                return
            with content.open() as source:
                while block := source.read(_WRITEBACK_BYTES):
                    writer.write(block)

    def adopt(self, folder: Path) -> None:
        """Take over the files of a committed folder, such as another rank's share of a save."""
        recorded = manifest.read(folder)
        assert recorded is not None
        for name, record in recorded.files.items():
            disk.make_folder((self.path / name).parent)
            disk.rename(folder / name, self.path / name)
            self.files[name] = record
        disk.remove(folder)

    def commit(self, description: Manifest) -> None:
        folders = {self.path / parent for name in self.files for parent in Path(name).parents}
        self.sync()  # a manifest on the disk vouches for the files that it lists
        self.put(filenames.MANIFEST, replace(description, files=dict(self.files)).encode())
        self.sync()
        for folder in sorted({self.path, *folders}, reverse=True):
            disk.sync_folder(folder)
        # A long write gives others time to get there.
        ownership.check_replaceable(self._target, force=self._force)
        target = paths.real(self._target)
        is_beside = self._work.path.parent != target
        if not target.exists():
            disk.rename(self.path, target)
        elif not (is_beside and ownership.contents(target) and disk.exchange(self.path, target)):
            self._work.replace_contents(ownership.contents(target), self.path)
        disk.sync_folder(target.parent)


@contextlib.contextmanager
def staged(target: Path, *, size_bytes: int = 0, force: bool = False) -> Iterator[Staging]:
    """Write a folder. Whatever is not committed by the end of the block is removed."""
    real, work = paths.real(target), None
    made = [folder for folder in real.parents if not os.path.lexists(folder)]
    try:
        disk.make_folder(real.parent)
        notes = clear_leftovers(real)
        ownership.check_replaceable(target, force=force)
        # A folder that exists stays the folder that it is: it may be a mount point, or private.
        work = Scratch(real) if real.exists() else Scratch(real.parent, real.name)
        _check_space(target, work.path, size_bytes)
        is_swapped = _can_be_swapped(real) and work.move_out()
        with contextlib.closing(Staging(work, target, force)) as staging:
            staging.notes = notes
            disk.make_folder(staging.path)
            if is_swapped:
                shutil.copystat(real, staging.path)
            yield staging
    except OSError as error:
        raise write_failure(target, error) from error
    finally:
        with contextlib.suppress(OSError):  # if this fails too, the next write clears it
            if work:
                work.close()
            for folder in made if not real.exists() else ():
                disk.remove_empty_folder(folder)


def clear_leftovers(target: Path) -> list[str]:
    """Tidy up after killed writers of `target`. Returns notes on what it left."""
    beside = ownership.clear_leftovers(target.parent, target.name)
    return beside + ownership.clear_leftovers(target, "")


def replace_file(path: Path, pieces: Iterable[bytes]) -> None:
    with contextlib.closing(Scratch(path.parent, path.name)) as work:
        disk.write_file(work.path / "new", pieces)
        disk.rename(work.path / "new", path)
    disk.sync_folder(path.parent)


def _can_be_swapped(folder: Path) -> bool:
    """Whether a new folder can take the place of an earlier output, which is one atomic step."""
    if not folder.exists() or not ownership.contents(folder) or folder.samefile(os.curdir):
        return False
    is_own = not hasattr(os, "geteuid") or folder.stat().st_uid == os.geteuid()
    return is_own and len(folder.name) <= LONGEST_LABEL


def write_failure(target: Path, error: OSError) -> CkptError:
    where = (
        f" ({error.filename})"
        if error.filename and ".ckpt-writing-" not in str(error.filename)
        else ""
    )
    message = f"{target} could not be written: {error.strerror or error}{where}. No input changed."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return CkptError("disk-full", message, "Free some space, or write to another disk.")
    return CkptError("write-failed", message, "Check the disk and its permissions, and try again.")


def _sync_and_close(descriptor: int) -> None:
    try:
        disk.sync_file(descriptor)
    finally:
        os.close(descriptor)


def _check_space(target: Path, folder: Path, size_bytes: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < size_bytes:  # some bucket mounts report zeros
        raise CkptError(
            "disk-full",
            f"{target} needs {wording.size(size_bytes)}, and its disk has "
            f"{wording.size(usage.free)} free. Nothing was written.",
            "Free some space, or write to another disk.",
        )
