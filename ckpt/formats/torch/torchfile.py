"""Files written by `torch.save`, in the zip format and the older one, as lazy tensors."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import struct
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from zlib_ng import zlib_ng

from ckpt import wording
from ckpt.errors import CkptError, damaged, truncated
from ckpt.formats import limits, sniff
from ckpt.formats.ranks.shards import Member
from ckpt.formats.source import Source
from ckpt.formats.tensor import Extent, LazyTensor, built
from ckpt.formats.torch import unpickle
from ckpt.formats.torch.unpickle import Inert, Storage, TensorView

_MAX_NESTING = 32
_MAX_BROADCAST_BYTES = 1 << 30  # how far a view with zero strides may outgrow its storage


@dataclass(frozen=True)
class TorchFile:
    path: Path
    root: Any  # the saved object, as inert data with a TensorView for each tensor
    storages: dict[str, Extent]
    crcs: dict[Extent, int]  # of each zip member; the older format has none

    def tensors(self) -> dict[str, LazyTensor]:
        """Every tensor in the file. The keys of nested containers are joined with dots."""
        return {name: self.tensor(name, view) for name, view in self.views(self.root).items()}

    def views(self, saved: Any) -> dict[str, TensorView]:
        """The tensors in a part of the saved object."""
        found: dict[str, TensorView] = {}
        for name, value in _leaves(saved, "", set(), 0):
            if isinstance(value, TensorView):
                if name in found:
                    raise damaged(self.path, f"two of its tensors are named {name}")
                found[name] = value
            elif unpickle.tensor_subclass(value) in ("DTensor", "ShardedTensor"):
                raise CkptError(
                    "pickle-unsafe",
                    f"{self.path} holds only one rank's piece of {name}, in a pickled "
                    f"{unpickle.tensor_subclass(value)}.",
                    "If verl saved it, give the folder with every rank's file. Otherwise save "
                    "the model again, with its full state dict.",
                )
            elif isinstance(value, Inert) and _holds_tensors(value):
                maker = value.maker if isinstance(value.maker, unpickle.Global) else "its class"
                raise CkptError(
                    "pickle-unsafe",
                    f"{self.path} keeps {name or 'its weights'} inside a pickled {maker}, "
                    "which cannot be read without running that code. Nothing was run.",
                    "If you trust the file, load it yourself and save its state_dict() as plain "
                    "tensors.",
                )
        return found

    def members(self, saved: Iterable[Any]) -> list[Member]:
        """The stored bytes behind those of these objects that are tensors."""
        views = {view.storage.key: view for view in saved if isinstance(view, TensorView)}
        stored = ((self.storages[key], view.dtype) for key, view in views.items())
        return [Member(extent, dtype, self.crcs.get(extent, 0)) for extent, dtype in stored]

    def number(self, saved: Any) -> float:
        """A count, which optimizers keep as a number or as a tensor."""
        return (
            self.tensor("a step", saved).number() if isinstance(saved, TensorView) else float(saved)
        )

    def tensor(self, name: str, view: Any) -> LazyTensor:
        if not isinstance(view, TensorView):
            raise damaged(self.path, f"{name} is not a tensor")
        storage, width = self.storages[view.storage.key], view.dtype.bits // 8
        if 0 in view.shape:
            return LazyTensor(view.dtype, view.shape, (storage._replace(length=0),))
        reach = 1 + sum((n - 1) * step for n, step in zip(view.shape, view.strides, strict=True))
        spare = (math.prod(view.shape) - reach) * width
        if (
            not width
            or (view.offset + reach) * width > storage.length
            or spare > _MAX_BROADCAST_BYTES
        ):
            raise damaged(self.path, f"{name} reaches beyond its storage")
        span = Extent(storage.source, storage.offset + view.offset * width, reach * width)
        if _is_row_major(view):
            return LazyTensor(view.dtype, view.shape, (span,))
        gather = built(functools.partial(_gather, span, view))
        return LazyTensor(view.dtype, view.shape, (span,), gather)


def read(path: Path) -> TorchFile:
    return read_from(Source.at(path))


def read_from(source: Source) -> TorchFile:
    with source.open() as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        return _read_zip(source, file) if is_zip else _read_legacy(source, file)


def read_weights(path: Path) -> TorchFile:
    """Like `read`, but it names what lies in the file's place, such as an LFS pointer."""
    sniff.identify(path)
    return read(path)


def read_inside(stored: Extent) -> TorchFile:
    """Read a `torch.save` zip that is one of many in a file."""
    assert stored.source is not None
    with stored.source.open() as file:
        return _read_zip(stored.source, io.BufferedReader(_Window(file, stored)), stored.offset)


class _Window(io.RawIOBase):
    """Part of a file, as a file."""

    def __init__(self, file: io.BufferedReader, part: Extent) -> None:
        self._file, self._start, self._end = file, part.offset, part.offset + part.length
        file.seek(self._start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origin = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(max(self._start, origin + offset)) - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(0, self._end - self._file.tell())]) or 0


def _read_zip(source: Source, file: IO[bytes], start: int = 0) -> TorchFile:
    path = source.path
    with _zip_errors(path):
        archive = zipfile.ZipFile(file)
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in members:
            held = wording.some(archive.namelist())
            message = f"{path} is a zip archive ({held}), not a file that torch saved."
            raise CkptError("wrong-format", message, "Unpack it and use what is inside.")
        if any(info.compress_type != zipfile.ZIP_STORED for info in members.values()):
            message = f"{path} was zipped again with compression, so it cannot be read in place."
            raise CkptError("wrong-format", message, "Load it with torch and save it again.")
        extents = {name: _member_extent(source, file, info) for name, info in members.items()}
    if "byteorder" in extents:
        file.seek(extents["byteorder"].offset)
        if file.read(3) == b"big":
            message = f"{path} was saved on a big-endian machine."
            raise CkptError("wrong-format", message, "Load it with torch here and save it again.")

    limits.check(path, "bytes in a pickle", extents["data.pkl"].length, limits.PICKLE_BYTES)
    file.seek(extents["data.pkl"].offset)
    recorded = members["data.pkl"].CRC  # 0 where torch was told not to compute it
    if recorded and zlib_ng.crc32(file.read(extents["data.pkl"].length)) != recorded:
        raise damaged(path, "its list of tensors does not match its CRC")
    file.seek(extents["data.pkl"].offset)
    storages: dict[str, Storage] = {}
    root = unpickle.load(path, file, storages)
    if absent := [key for key in storages if f"data/{key}" not in extents]:
        raise damaged(path, f"the data of storage {absent[0]} is missing")
    extents = {name: Extent(source, start + e.offset, e.length) for name, e in extents.items()}
    crcs = {extents[name]: info.CRC for name, info in members.items() if info.CRC}
    return TorchFile(path, root, {key: extents[f"data/{key}"] for key in storages}, crcs)


@contextlib.contextmanager
def _zip_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, ValueError, OSError, NotImplementedError, struct.error) as error:
        if "not a zip file" not in str(error):
            raise damaged(path, f"its zip directory cannot be read ({error})") from None
        raise truncated(path, "lacks the directory that ends a zip file") from None


def _member_extent(source: Source, file: IO[bytes], info: zipfile.ZipInfo) -> Extent:
    # torch pads the local header, so the directory alone does not say where the data starts.
    file.seek(info.header_offset)
    magic, name_bytes, extra_bytes = struct.unpack("<4s22xHH", file.read(30))
    start = info.header_offset + 30 + name_bytes + extra_bytes
    if magic != b"PK\x03\x04" or start + info.file_size > file.seek(0, 2):
        raise damaged(source.path, f"its entry {info.filename} is not where the zip directory says")
    return Extent(source, start, info.file_size)


def _read_legacy(source: Source, file: IO[bytes]) -> TorchFile:
    """Five pickles (magic, version, system, object, storage keys), then each storage."""
    path = source.path
    storages: dict[str, Storage] = {}
    if unpickle.load(path, file, storages) != 0x1950A86A20F9469CFC6C:
        message = f"{path} is a plain pickle, not a file that torch saved."
        raise CkptError("wrong-format", message, "Save the weights with torch.save or safetensors.")
    _, _, root, keys = (unpickle.load(path, file, storages) for _ in range(4))
    listed = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not listed or set(keys) != set(storages):
        raise damaged(path, "its list of storages does not match its tensors")
    extents, end = {}, file.tell()
    for key in keys:
        length = storages[key].dtype.size_bytes(storages[key].elements)
        extents[key] = Extent(source, end + 8, length)  # after the storage's element count
        end += 8 + length
    if (missing := end - source.size) > 0:
        raise truncated(path, f"is {missing:,} bytes too short")
    return TorchFile(path, root, extents, {})


def _leaves(value: Any, name: str, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list | tuple):
        yield name, value
    elif id(value) not in seen and depth < _MAX_NESTING:  # a pickle can hold cycles
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            label = str(key) if isinstance(key, str | int) else "?"
            yield from _leaves(item, f"{name}.{label}" if name else label, seen, depth + 1)


def _holds_tensors(value: Inert) -> bool:
    pending: list[Any] = [value]
    seen = set()
    while pending:
        item = pending.pop()
        if isinstance(item, TensorView | Storage):
            return True
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Inert):
            if isinstance(item.maker, unpickle.Global) and "_rebuild_" in item.maker.name:
                return True  # a meta, sparse or quantized tensor
            pending += [item.arguments, item.state, item.items]
        elif isinstance(item, dict | list | tuple):
            pending += item.values() if isinstance(item, dict) else item
    return False


def _is_row_major(view: TensorView) -> bool:
    expected = 1
    for length, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        if length != 1 and stride != expected:
            return False
        expected *= length
    return True


def _gather(span: Extent, view: TensorView) -> bytes:
    import numpy as np

    width = view.dtype.bits // 8
    data = LazyTensor(view.dtype, (span.length // width,), (span,)).read()
    strides = [
        step * width if n > 1 else 0 for n, step in zip(view.shape, view.strides, strict=True)
    ]
    return np.ndarray(view.shape, f"u{width}", data, strides=strides).tobytes()
