"""Hashes and CRCs of files, computed from reads that happen anyway where there are any."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from pathlib import Path

import xxhash
from zlib_ng import zlib_ng

from ckpt.formats.source import Listener, Source

HASH_ALGORITHM = "xxh3_128"
new_hash = xxhash.xxh3_128
_BLOCK_BYTES = 1 << 20
_EARLY_BYTES = 64 << 20  # how much may arrive ahead of its turn


class Crc:
    """The CRC-32 of one stretch of a file, from pieces that threads offer in any order.

    Unlike hashes, the pieces' CRCs can be joined afterwards, so no bytes have to wait.
    """

    def __init__(self, source: Source, span: range) -> None:
        self._source, self._span = source, span
        self._pieces: dict[int, tuple[int, int]] = {}  # by offset: where it ends, and its CRC

    def offer(self, offset: int, data: memoryview) -> None:
        if offset in self._span and len(data):
            inside = data[: self._span.stop - offset]
            self._pieces[offset] = offset + len(inside), zlib_ng.crc32(inside)

    def finish(self, on_read: Listener | None = None) -> int:
        """Read what was not offered, and show that to `on_read` too."""
        value, position, end = 0, self._span.start, self._span.stop
        for start, (stop, crc) in (*sorted(self._pieces.items()), (end, (end, 0))):
            if start < position:  # it overlaps an earlier piece
                continue
            for offset, block in _blocks(self._source, range(position, start)):
                value = zlib_ng.crc32(block, value)
                if on_read:
                    on_read(offset, block)
            value, position = zlib_ng.crc32_combine(value, crc, stop - start), stop
        return value


class Checksum:
    """The hash of one stretch of a file, from pieces that threads offer in any order.

    What is never offered, or comes too late, is read here.
    """

    def __init__(self, source: Source, span: range, algorithm: xxhash.xxh3_128) -> None:
        self._source, self._algorithm = source, algorithm
        self._position, self._end = span.start, span.stop
        self._early: dict[int, bytes] = {}
        self._lock = threading.Lock()

    def offer(self, offset: int, data: memoryview) -> None:
        with self._lock:
            if offset >= self._end:
                return
            if offset > self._position:
                self._early[offset] = bytes(data)
            else:
                self._add(offset, data)
            self._catch_up(_EARLY_BYTES)

    def finish(self) -> str:
        with self._lock:
            self._catch_up(0)
            self._read_up_to(self._end)
            return self._algorithm.hexdigest()

    def _catch_up(self, may_wait_bytes: int) -> None:
        while self._early:
            first = min(self._early)
            if first > self._position and sum(map(len, self._early.values())) <= may_wait_bytes:
                return
            self._read_up_to(first)
            self._add(first, memoryview(self._early.pop(first)))

    def _read_up_to(self, offset: int) -> None:
        for start, block in _blocks(self._source, range(self._position, min(offset, self._end))):
            self._add(start, block)

    def _add(self, offset: int, data: memoryview) -> None:
        new = data[self._position - offset : max(0, self._end - offset)]
        self._algorithm.update(new)
        self._position += len(new)


def _blocks(source: Source, span: range) -> Iterator[tuple[int, memoryview]]:
    """Read a stretch past any listeners. Each block is valid until the next."""
    buffer = memoryview(bytearray(min(_BLOCK_BYTES, len(span))))
    for start in span[::_BLOCK_BYTES]:
        block = buffer[: span.stop - start]
        source.fill(block, start)
        yield start, block


def file_hash(source: Source) -> str:
    # A small file can be written twice within one tick of the clock, so it is always read.
    return (_remembered_hash if source.size > _BLOCK_BYTES else _hash)(source)


def _hash(source: Source) -> str:
    return Checksum(source, range(source.size), new_hash()).finish()


_remembered_hash = functools.lru_cache(maxsize=4096)(_hash)


def same_bytes(first: Path, second: Path) -> bool:
    """Whether two files are equal, or both absent."""
    if not (first.is_file() and second.is_file()):
        return first.is_file() == second.is_file()
    one, other = Source.at(first), Source.at(second)
    return one.size == other.size and file_hash(one) == file_hash(other)
