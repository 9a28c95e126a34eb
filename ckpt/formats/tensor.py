"""A tensor that stays on disk until someone asks for a piece of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ckpt.errors import CkptError
from ckpt.formats.dtypes import DType


class Extent(NamedTuple):
    """A run of bytes in a file, or of zeros where `path` is None."""

    path: Path | None
    offset: int
    length: int


@dataclass(frozen=True)
class LazyTensor:
    """A dtype, a shape and the bytes that hold the values, row-major and little-endian.

    Two are equal when they name the same bytes, which is how tied weights show in a `.bin`.
    """

    dtype: DType
    shape: tuple[int, ...]
    extents: tuple[Extent, ...] = ()
    # For values that no file holds in row-major order. They are built whole, and briefly cached.
    build: Callable[[], bytes | memoryview] | None = None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.dtype.size_bytes(self.elements)

    def reshaped(self, *shape: int) -> LazyTensor:
        assert math.prod(shape) == self.elements
        return replace(self, shape=shape)

    def resized(self, *shape: int) -> LazyTensor:
        """The same leading values in another shape: cut short, or continued with zeros."""
        length = self.dtype.size_bytes(math.prod(shape))
        if self.build is not None:
            return LazyTensor(
                self.dtype, shape, (), lambda: self.read()[:length].ljust(length, b"\0")
            )
        kept = min(length, self.size_bytes)
        zeros = (Extent(None, 0, length - kept),) if length > kept else ()
        return LazyTensor(self.dtype, shape, (*self._extents_of(0, kept), *zeros))

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        buffer = bytearray(self.size_bytes - start if length is None else length)
        self.read_into(memoryview(buffer), start)
        return bytes(buffer)

    def read_into(self, buffer: memoryview, start: int = 0) -> None:
        """Fill `buffer` with the bytes from `start` on. Safe to call from several threads."""
        if self.build is not None:
            buffer[:] = memoryview(_built(self.build))[start : start + len(buffer)]
            return
        filled = 0
        for extent in self._extents_of(start, len(buffer)):
            read_extent(extent, buffer[filled : filled + extent.length])
            filled += extent.length
        assert filled == len(buffer), "read past the end of a tensor"

    def _extents_of(self, start: int, length: int) -> Iterator[Extent]:
        for path, offset, available in self.extents:
            taken = min(length, available - start)
            if taken > 0:
                yield Extent(path, offset + start, taken)
                length -= taken
            start = max(0, start - available)


Tensors = Mapping[str, LazyTensor]


@functools.lru_cache(maxsize=2)
def _built(build: Callable[[], bytes | memoryview]) -> bytes | memoryview:
    return build()


def read_extent(extent: Extent, buffer: memoryview) -> None:
    if extent.path is None:
        buffer[:] = bytes(extent.length)
        return
    # Opened for each read, so that thousands of shards need no more than one descriptor a thread.
    with extent.path.open("rb") as file:
        file.seek(extent.offset)
        if file.readinto(buffer) != extent.length:
            raise CkptError(
                "file-truncated",
                f"{extent.path} became shorter while it was being read.",
                "Wait until nothing writes to it, then try again.",
            )


def distinct(tensors: Tensors) -> list[LazyTensor]:
    """The tensors, with names that share their bytes counted once."""
    return list(dict.fromkeys(tensors.values()))
