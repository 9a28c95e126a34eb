"""Fetching parts of remote files before they are read, since every request takes a round trip."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ckpt.formats.remote import CONNECTIONS, RemoteSource
from ckpt.formats.tensor import Extent

_REQUEST_BYTES = 8 << 20
_AHEAD_BYTES = 64 << 20
_BEHIND_BYTES = 8 << 20  # for a thread that is slower than the others


class _Request(NamedTuple):
    source: RemoteSource
    offset: int
    length: int


@contextlib.contextmanager
def reading_ahead(extents: Iterable[Extent], reread_bytes: int = 0) -> Iterator[None]:
    """Fetch the remote ones among these extents as the block gets near them, in this order.

    The block may go back by `reread_bytes`. A read that keeps to no order still gets its bytes,
    from a request of its own.
    """
    requests = list(_requests(extents))
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(CONNECTIONS, "ckpt-fetch")
        stack.callback(pool.shutdown, cancel_futures=True)
        window = _Window(requests, pool, _BEHIND_BYTES + reread_bytes)
        for source in {request.source for request in requests}:
            source.read_ahead = functools.partial(window.fill, source)
            stack.callback(setattr, source, "read_ahead", None)
        yield


def _requests(extents: Iterable[Extent]) -> Iterator[_Request]:
    """Join extents that follow each other, and cut them to the size of a request."""
    runs: list[_Request] = []
    for source, offset, length in dict.fromkeys(extents):
        if not isinstance(source, RemoteSource):
            continue
        if runs and (runs[-1].source, runs[-1].offset + runs[-1].length) == (source, offset):
            runs[-1] = runs[-1]._replace(length=runs[-1].length + length)
        else:
            runs.append(_Request(source, offset, length))
    for source, offset, length in runs:
        for done in range(0, length, _REQUEST_BYTES):
            yield _Request(source, offset + done, min(_REQUEST_BYTES, length - done))


class _Window:
    """The replies from a little behind the furthest read to a little ahead of it."""

    def __init__(
        self, requests: list[_Request], pool: ThreadPoolExecutor, behind_bytes: int
    ) -> None:
        self._behind_bytes = behind_bytes
        self._requests, self._pool, self._lock = requests, pool, threading.Lock()
        self._positions = [0, *itertools.accumulate(request.length for request in requests)]
        self._starts: dict[RemoteSource, list[tuple[int, int]]] = defaultdict(list)
        for index, request in sorted(enumerate(requests), key=lambda each: each[1].offset):
            self._starts[request.source].append((request.offset, index))
        self._replies: dict[int, Future[memoryview]] = {}
        self._oldest = self._next = 0
        self._advance(0)

    def fill(self, source: RemoteSource, buffer: memoryview, offset: int) -> bool:
        """Fill the buffer, or return False if some of it is outside the window."""
        starts = self._starts[source]
        while len(buffer):
            _, index = starts[bisect.bisect_right(starts, offset, key=lambda each: each[0]) - 1]
            skipped = offset - self._requests[index].offset
            with self._lock:
                reply = self._replies.get(index)
                if reply is None or not 0 <= skipped < self._requests[index].length:
                    return False
                self._advance(index)
            piece = reply.result()[skipped : skipped + len(buffer)]
            buffer[: len(piece)] = piece
            buffer, offset = buffer[len(piece) :], offset + len(piece)
        return True

    def _advance(self, index: int) -> None:
        here = self._positions[index]
        while (
            self._next < len(self._requests) and self._positions[self._next] < here + _AHEAD_BYTES
        ):
            source, offset, length = self._requests[self._next]
            self._replies[self._next] = self._pool.submit(source.fetch, offset, length)
            self._next += 1
        while (
            self._oldest < index and self._positions[self._oldest + 1] <= here - self._behind_bytes
        ):
            del self._replies[self._oldest]
            self._oldest += 1
