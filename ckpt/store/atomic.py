"""A folder that appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import filenames
from ckpt.formats.tensor import Extent
from ckpt.store import disk, manifest
from ckpt.store.manifest import FileRecord, Manifest

_WRITEBACK_BYTES = 8 << 20
_IN_FLIGHT_BYTES = 256 << 20  # how far the writer may run ahead of the disk
_OPEN_FILES = 8
_WRITING = ".ckpt-writing-"
_REPLACED = ".ckpt-replaced-"


class FileWriter:
    """Appends to one new file, hashing it on the way."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._hash = manifest.new_hash()
        self._size = self._flushed = self._released = 0

    def write(self, data: bytes | memoryview, origin: Extent | None = None) -> None:
        """`origin` is where these same bytes are in a file that they may be cloned from."""
        self._hash.update(data)
        rest, block = memoryview(data), disk.CLONE_BLOCK_BYTES
        head = -self._size % block
        whole = (len(data) - head) // block * block
        if origin and origin.path and whole > 0 and (origin.offset + head) % block == 0:
            disk.write(self._descriptor, rest[:head])
            is_cloned = disk.clone(self._descriptor, origin.path, origin.offset + head, whole)
            rest = rest[head + whole * is_cloned :]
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
    """A hidden folder beside the target, which becomes the target on `commit`."""

    def __init__(self, path: Path, target: Path, force: bool = False) -> None:
        self.path = path
        self.target = target
        self.files: dict[str, FileRecord] = {}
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

    def can_clone_from(self, source: Path) -> bool:
        with tempfile.TemporaryFile(dir=self.path) as probe:
            return disk.clone(probe.fileno(), source, 0, disk.CLONE_BLOCK_BYTES)

    def sync(self) -> None:
        """Wait until every file so far is on the disk."""
        while self._syncs:
            self._syncs.pop(0).result()

    def close(self) -> None:
        self._syncer.shutdown()

    def put(self, name: str, content: bytes | Path) -> None:
        """Write these bytes, or a copy of this file."""
        with self.create(name) as writer:
            if isinstance(content, bytes):
                writer.write(content)
                return
            with content.open("rb") as source:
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
        check_target(self.target, force=self._force)  # a long write gives others time to get there
        if not (self.target.exists() and any(self.target.iterdir())):
            if self.target.exists():  # Windows does not rename onto an empty folder
                self.target.rmdir()
            disk.rename(self.path, self.target)
        elif not disk.exchange(self.path, self.target):
            self._replace_in_two_steps()
        disk.sync_folder(self.target.parent)

    def _replace_in_two_steps(self) -> None:
        aside = self.path.with_name(self.path.name.replace(_WRITING, _REPLACED))
        disk.rename(self.target, aside)
        try:
            disk.rename(self.path, self.target)
        finally:
            _settle_replaced(aside, self.target)


@contextlib.contextmanager
def staged(target: Path, *, size_bytes: int = 0, force: bool = False) -> Iterator[Staging]:
    """Whatever is not committed by the end of the block is removed."""
    real = target.resolve()
    path = real.with_name(f".{real.name}{_WRITING}{secrets.token_hex(4)}")
    try:
        disk.make_folder(real.parent)
        clear_leftovers(real)
        check_target(target, force=force)
        _check_space(target, size_bytes)
        disk.make_folder(path)
        with (
            contextlib.closing(disk.Lock(path)),
            contextlib.closing(Staging(path, real, force)) as staging,
        ):
            yield staging
    except OSError as error:
        raise write_failure(target, error) from error
    finally:
        with contextlib.suppress(OSError):  # if this fails too, the next write clears it
            if path.exists():
                disk.remove(path)


def check_target(target: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise unless `target` may be written."""
    real, elsewhere = target.resolve(), "Choose another folder with -o."
    for source in inputs:
        if source.resolve().is_relative_to(real):
            message = f"Writing {target} would replace the input {source}."
            raise CkptError("output-exists", message, elsewhere)
    if not real.exists() or (real.is_dir() and not any(real.iterdir())):
        return
    ours = manifest.read(real) if real.is_dir() else None
    if ours is None or ours.foreign:
        message = f"{target} already exists, and ckpt did not write it, so it is never replaced."
        raise CkptError("output-exists", message, elsewhere)
    if not force:
        fix = "Add --force to replace it, or choose another folder with -o."
        raise CkptError("output-exists", f"{target} already exists.", fix)
    if added := added_files(real, ours):
        message = f"{target} also holds {wording.some(added)}, which --force would delete."
        raise CkptError(
            "output-exists", message, "Move that out, or choose another folder with -o."
        )


def clear_leftovers(target: Path) -> None:
    """Tidy up after writers of `target` that were killed."""
    for aside in target.parent.glob(glob.escape(f".{target.name}{_REPLACED}") + "*"):
        _settle_replaced(aside, target)
    for path in target.parent.glob(glob.escape(f".{target.name}{_WRITING}") + "*"):
        with contextlib.closing(disk.Lock(path)) as lock:
            if lock.held:
                disk.remove(path)


def clear_all_leftovers(folder: Path) -> None:
    """For whoever holds the lock on the run in `folder`, and so knows that no trainer is alive."""
    for aside in folder.glob(f".*{_REPLACED}*"):
        _settle_replaced(aside, folder / aside.name[1:].rpartition(_REPLACED)[0])
    for path in folder.glob(".*.ckpt-*"):
        with contextlib.closing(disk.Lock(path)) as lock:
            if not lock.busy:  # as it is while `ckpt merge` writes into the run folder
                disk.remove(path)


def discard(path: Path) -> None:
    """Hide it first, so that a kill cannot leave half of a checkpoint under its name."""
    hidden = path.with_name(f".{path.name}.ckpt-removing-{secrets.token_hex(4)}")
    disk.rename(path, hidden)
    disk.sync_folder(path.parent)
    disk.remove(hidden)


def replace_file(path: Path, content: bytes) -> None:
    new = path.with_name(f".{path.name}{_WRITING}{secrets.token_hex(4)}")
    descriptor = disk.create(new)
    try:
        disk.write(descriptor, memoryview(content))
    finally:
        _sync_and_close(descriptor)
    disk.rename(new, path)
    disk.sync_folder(path.parent)


def added_files(folder: Path, recorded: Manifest) -> list[str]:
    """What somebody else has put into a folder that we wrote."""
    present = {
        file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir()
    }
    return sorted(present - {filenames.MANIFEST, *recorded.files})


def write_failure(target: Path, error: OSError) -> CkptError:
    where = f" ({error.filename})" if error.filename and _WRITING not in str(error.filename) else ""
    message = f"{target} could not be written: {error.strerror or error}{where}. No input changed."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return CkptError("disk-full", message, "Free some space, or write to another disk.")
    return CkptError("write-failed", message, "Check the disk and its permissions, and try again.")


def _sync_and_close(descriptor: int) -> None:
    try:
        disk.sync_file(descriptor)
    finally:
        os.close(descriptor)


def _settle_replaced(aside: Path, target: Path) -> None:
    if target.exists():
        disk.remove(aside)
    else:
        disk.rename(aside, target)  # the replacement never arrived, so this is the only copy


def _check_space(target: Path, size_bytes: int) -> None:
    usage = shutil.disk_usage(target.resolve().parent)
    if usage.total and usage.free < size_bytes:  # some bucket mounts report zeros
        raise CkptError(
            "disk-full",
            f"{target} needs {wording.size(size_bytes)}, and its disk has "
            f"{wording.size(usage.free)} free. Nothing was written.",
            "Free some space, or write to another disk.",
        )
