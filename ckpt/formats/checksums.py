"""Hashes and CRCs of files, computed from reads that happen anyway where there are any."""

from __future__ import annotations

import functools
import threading
import zlib
from pathlib import Path

import xxhash

from ckpt.formats.source import Source

HASH_ALGORITHM = "xxh3_128"
new_hash = xxhash.xxh3_128
_BLOCK_BYTES = 1 << 20
_EARLY_BYTES = 64 << 20  # how much may arrive ahead of its turn


class Crc:
    """CRC-32, with the interface of a hash."""

    def __init__(self, value: int = 0) -> None:
        self._value = value

    def update(self, data: bytes | memoryview) -> None:
        self._value = zlib.crc32(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:08x}"


class Checksum:
    """The checksum of one stretch of a file, from pieces that threads offer in any order.

    What is never offered, or comes too late, is read here.
    """

    def __init__(self, source: Source, span: range, algorithm: Crc | xxhash.xxh3_128) -> None:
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
        for start in range(self._position, min(offset, self._end), _BLOCK_BYTES):
            with self._source.open() as file:
                file.seek(start)
                self._add(start, memoryview(file.read(min(_BLOCK_BYTES, offset - start))))

    def _add(self, offset: int, data: memoryview) -> None:
        new = data[self._position - offset : max(0, self._end - offset)]
        self._algorithm.update(new)
        self._position += len(new)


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
