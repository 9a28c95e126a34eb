"""A file that stays on the Hub, and is read in HTTP ranges."""

from __future__ import annotations

import contextlib
import io
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from ckpt import wording
from ckpt.errors import CkptError, changed
from ckpt.formats.source import Source

_WAITS_SECONDS = (0, 1, 2, 4, 8, 15)  # between attempts that bring no new byte
_LONGEST_WAIT_SECONDS = 300
_HEAD_BYTES = 8192
_PIECE_BYTES = 1 << 16
_CONTENT_RANGE = re.compile(r"bytes ([0-9]+)-[0-9]+/([0-9]+|\*)")
CONNECTIONS = 8
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

Sink = Callable[[int, memoryview], None]  # an offset in the file, and the bytes there


class _RangesIgnored(Exception):
    """The server sends only whole files."""


class RemoteSource(Source):
    """A file of one commit, which pins its bytes. `path` is where the cache would keep it."""

    is_remote = True

    def __init__(self, path: Path, size: int, url: str) -> None:
        super().__init__(path, size, 0, 0)
        self._url, self._lock = url, threading.Lock()
        self._head = b""
        self._copy: IO[bytes] | None = None
        # While something reads ahead, this fills a buffer if it has those bytes.
        self.read_ahead: Callable[[memoryview, int], bool] | None = None

    @property
    def is_unchanged(self) -> bool:
        return True

    @property
    def is_copied(self) -> bool:
        """Whether the server ignored ranges, so that the file had to be kept for a while."""
        return self._copy is not None

    @contextlib.contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        yield io.BufferedReader(_Cursor(self), _HEAD_BYTES)

    def fill(self, buffer: memoryview, offset: int) -> None:
        if offset + len(buffer) > self.size:
            raise changed(self._url)
        if offset + len(buffer) <= _HEAD_BYTES:  # which every reader looks at first
            self._head = self._head or bytes(self.fetch(0, min(self.size, _HEAD_BYTES)))
            buffer[:] = self._head[offset : offset + len(buffer)]
        elif not (self.read_ahead and self.read_ahead(buffer, offset)):
            buffer[:] = self.fetch(offset, len(buffer))

    def fetch(self, offset: int, length: int) -> memoryview:
        """Get these bytes from the server. Safe to call from several threads."""
        data = memoryview(bytearray(length))

        def keep(position: int, piece: memoryview) -> None:
            data[position - offset : position - offset + len(piece)] = piece

        if self._copy is None:
            with contextlib.suppress(_RangesIgnored):
                self._transfer(range(offset, offset + length), keep)
                return data
        with self._lock:
            self._copy = self._copy or self._copied_whole()
            self._copy.seek(offset)
            data[:] = self._copy.read(length)
        return data

    def _copied_whole(self) -> IO[bytes]:
        """Keep the file without a name, so that it is gone however the process ends."""
        folder = self.path.parent  # and not /tmp, which is often memory
        try:
            copy = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise self._no_room(error) from None

        def append(_: int, piece: memoryview) -> None:
            try:
                copy.write(piece)
                copy.flush()
            except OSError as error:
                raise self._no_room(error) from None

        self._transfer(range(self.size), append)
        return copy

    def _no_room(self, error: OSError) -> CkptError:
        return CkptError(
            "disk-full",
            f"The server of {self._url} sends only whole files, and its {wording.size(self.size)} "
            f"could not be kept in {self.path.parent}: {error.strerror}.",
            "Set HF_HUB_CACHE to a folder on a larger disk, or HF_ENDPOINT to another server.",
        )

    def _transfer(self, span: range, sink: Sink) -> None:
        """Hand each byte to `sink` once and in order, going on from wherever a reply was cut."""
        position, waits = span.start, iter(_WAITS_SECONDS)
        while position < span.stop:
            try:
                for piece in self._reply(range(position, span.stop), span.start <= _HEAD_BYTES):
                    sink(position, piece)
                    position, waits = position + len(piece), iter(_WAITS_SECONDS)
            except (CkptError, _RangesIgnored):
                raise
            except Exception as error:  # the HTTP library, and so its errors, differ by version
                seconds = next(waits, None)
                if seconds is None or status_of(error) not in (None, *PASSING_STATUSES):
                    raise self._unavailable(error) from None
                time.sleep(max(seconds, _asked_wait_seconds(error)))

    def _reply(self, span: range, may_skip: bool) -> Iterator[memoryview]:
        with _get(self._url, span) as (response, pieces):
            position = 0
            if response.status_code == 206:
                sent = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
                if sent is None or int(sent[1]) > span.start:
                    raise ValueError("the server sent another range")
                position, size = int(sent[1]), sent[2]
            elif may_skip:
                size = response.headers.get("Content-Length", "*")
            else:
                raise _RangesIgnored
            if size not in ("*", str(self.size)):
                raise changed(self._url)
            for piece in pieces:
                wanted = memoryview(piece)[max(0, span.start - position) : span.stop - position]
                position += len(piece)
                if len(wanted):
                    yield wanted
                # A range is read to its end, so that the connection can be used again.
                if position >= span.stop + (response.status_code == 206):
                    return
        if position < span.stop:
            raise EOFError("the reply was cut off")

    def _unavailable(self, error: Exception) -> CkptError:
        return CkptError(
            "hub-unavailable",
            f"{self._url} could not be read ({reason_of(error)}).",
            "Check the connection and `hf auth whoami`, and try again.",
        )


class _Cursor(io.RawIOBase):
    """A remote source as a file."""

    def __init__(self, source: RemoteSource) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, (0, self._position, self._source.size)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = memoryview(buffer)[: max(0, self._source.size - self._position)]
        if len(part):
            self._source.fill(part, self._position)
        self._position += len(part)
        return len(part)


@contextlib.contextmanager
def _get(url: str, span: range) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """A reply and its body in pieces, through huggingface-hub's session and with its token."""
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers()  # both libraries drop the token on the way to a CDN
    headers |= {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
    options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    session: Any = get_session()
    if callable(session.stream):  # httpx, since huggingface-hub 1.0
        with session.stream("GET", url, follow_redirects=True, **options) as response:
            response.raise_for_status()
            yield response, response.iter_bytes()
    else:
        with session.get(url, stream=True, **options) as response:
            response.raise_for_status()
            yield response, response.iter_content(_PIECE_BYTES)


def status_of(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def reason_of(error: Exception) -> str:
    """An HTTP library's error in a line, without the query of a signed address."""
    line = re.sub(r"\?\S+", "", str(error).strip().partition("\n")[0])
    return line[:200] or type(error).__name__


def _asked_wait_seconds(error: Exception) -> int:
    asked = getattr(getattr(error, "response", None), "headers", {}).get("Retry-After", "")
    return min(int(asked), _LONGEST_WAIT_SECONDS) if asked.isdecimal() else 0
