"""Standard output and error that cannot fail, so that a dead pipe never costs the work."""

from __future__ import annotations

import errno
import io
import os
import sys
from typing import Any


class _Forgiving(io.FileIO):
    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            return len(data)


def make_unfailing() -> None:
    """For a process of our own. What cannot be printed is dropped, and `lost_output` says so."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is None:  # it was closed, and the next file that we open would take its number
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            os.set_inheritable(descriptor, True)
        elif not isinstance(stream, io.TextIOWrapper):
            continue
        elif os.name != "posix" and stream.isatty():  # Windows' console has its own raw class
            stream.reconfigure(errors="backslashreplace")
            continue
        raw = io.BufferedWriter(_Forgiving(descriptor, "w", closefd=False))
        encoding = stream.encoding if stream else "utf-8"
        # A name that the locale cannot spell is escaped.
        setattr(sys, name, io.TextIOWrapper(raw, encoding, "backslashreplace", line_buffering=True))


def lost_output() -> OSError | None:
    """Why standard output is incomplete, unless its reader left on purpose, as `head` does."""
    sys.stdout.flush()
    error = getattr(getattr(getattr(sys.stdout, "buffer", None), "raw", None), "error", None)
    return error if error and error.errno != errno.EPIPE else None
