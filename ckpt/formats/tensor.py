"""A tensor that stays on disk until someone asks for a piece of it."""

from __future__ import annotations

import functools
import math
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ckpt.formats.dtypes import F32, DType
from ckpt.formats.source import Source


class Extent(NamedTuple):
    """A run of bytes in a file, or of zeros where `source` is None."""

    source: Source | None
    offset: int
    length: int

    @property
    def path(self) -> Path | None:
        return self.source.path if self.source else None

    @property
    def is_remote(self) -> bool:
        return self.source is not None and self.source.is_remote

    @property
    def span(self) -> range:
        return range(self.offset, self.offset + self.length)


# Fills a buffer with a tensor's bytes from an offset on.
Reader = Callable[[memoryview, int], None]
_SCALAR_FORMATS = {"F32": "<f", "F64": "<d", "I32": "<i", "I64": "<q"}


@dataclass(frozen=True)
class LazyTensor:
    """A dtype, a shape and the bytes that hold the values, row-major and little-endian.

    Two are equal when they name the same bytes, which is how tied weights show in a `.bin`.
    """

    dtype: DType
    shape: tuple[int, ...]
    extents: tuple[Extent, ...] = ()
    reader: Reader | None = None  # for values that no file holds as they are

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
        kept = min(length, self.size_bytes)

        def read(buffer: memoryview, start: int) -> None:
            held = max(0, min(len(buffer), kept - start))
            self.read_into(buffer[:held], min(start, kept))
            buffer[held:] = bytes(len(buffer) - held)

        if self.reader is not None:
            return LazyTensor(self.dtype, shape, reader=read)
        zeros = (Extent(None, 0, length - kept),) if length > kept else ()
        return LazyTensor(self.dtype, shape, (*self._extents_of(0, kept), *zeros))

    def part(self, first: int, *shape: int) -> LazyTensor:
        """The flat values from index `first` on, as many as fill `shape`."""
        skipped, length = (self.dtype.size_bytes(n) for n in (first, math.prod(shape)))
        if self.reader is not None:
            return LazyTensor(
                self.dtype, shape, (), lambda to, at: self.read_into(to, skipped + at)
            )
        return LazyTensor(self.dtype, shape, tuple(self._extents_of(skipped, length)))

    def number(self) -> float:
        """The value of a scalar, without the wait for NumPy to import."""
        if self.dtype.code == "BF16":
            return float(struct.unpack("<f", b"\0\0" + self.read(0, 2))[0])
        layout = _SCALAR_FORMATS.get(self.dtype.code, "<e")
        return float(struct.unpack(layout, self.read(0, struct.calcsize(layout)))[0])

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        buffer = bytearray(self.size_bytes - start if length is None else length)
        self.read_into(memoryview(buffer), start)
        return bytes(buffer)

    def read_into(self, buffer: memoryview, start: int = 0) -> None:
        """Fill `buffer` with the bytes from `start` on. Safe to call from several threads."""
        if self.reader is not None:
            self.reader(buffer, start)
            return
        filled = 0
        for extent in self._extents_of(start, len(buffer)):
            read_extent(extent, buffer[filled : filled + extent.length])
            filled += extent.length
        assert filled == len(buffer), "read past the end of a tensor"

    def _extents_of(self, start: int, length: int) -> Iterator[Extent]:
        for source, offset, available in self.extents:
            if not length:
                return
            taken = min(length, available - start)
            if taken > 0:
                yield Extent(source, offset + start, taken)
                length -= taken
            start = max(0, start - available)


Tensors = Mapping[str, LazyTensor]


def joined(pieces: Sequence[LazyTensor], shape: tuple[int, ...]) -> LazyTensor:
    """Stored pieces end to end. What `shape` has no room for is padding."""
    if any(piece.reader for piece in pieces):
        raise ValueError("a flat piece is not contiguous")
    extents = tuple(extent for piece in pieces for extent in piece.extents)
    return LazyTensor(pieces[0].dtype, shape, extents).part(0, *shape)


def concatenated(parts: Sequence[LazyTensor], shape: tuple[int, ...]) -> LazyTensor:
    """Tensors of any origin end to end, which fill `shape`."""
    if len(parts) == 1:
        return parts[0].reshaped(*shape)

    def read(buffer: memoryview, start: int) -> None:
        for part in parts:
            taken = min(len(buffer), max(0, part.size_bytes - start))
            if taken:
                part.read_into(buffer[:taken], start)
            buffer, start = buffer[taken:], max(0, start - part.size_bytes)

    return LazyTensor(parts[0].dtype, shape, reader=read)


def transposed(matrix: LazyTensor) -> LazyTensor:
    def build() -> bytes:
        import numpy as np

        stored = np.frombuffer(matrix.read(), f"u{matrix.dtype.bits // 8}")
        return stored.reshape(matrix.shape).T.tobytes()

    return LazyTensor(matrix.dtype, matrix.shape[::-1], reader=built(build))


def built(build: Callable[[], bytes | memoryview]) -> Reader:
    """A reader of values that can only be worked out whole. They are briefly cached."""

    def read(buffer: memoryview, start: int) -> None:
        buffer[:] = memoryview(_built(build))[start : start + len(buffer)]

    return read


@functools.lru_cache(maxsize=2)
def _built(build: Callable[[], bytes | memoryview]) -> bytes | memoryview:
    return build()


def read_extent(extent: Extent, buffer: memoryview) -> None:
    if extent.source is None:
        buffer[:] = bytes(extent.length)
    else:
        extent.source.read_into(buffer, extent.offset)


def distinct(tensors: Tensors) -> list[LazyTensor]:
    """The tensors, with names that share their bytes counted once."""
    return list(dict.fromkeys(tensors.values()))


def main_dtype(tensors: Tensors) -> DType:
    """The float dtype that most of the values have."""
    elements: Counter[DType] = Counter()
    for tensor in tensors.values():
        if tensor.dtype.is_plain_float:
            elements[tensor.dtype] += tensor.elements
    return elements.most_common(1)[0][0] if elements else F32
