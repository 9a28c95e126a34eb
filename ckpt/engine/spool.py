"""Computed tensors that wait on disk for their plan to be written, so that memory stays flat."""

from __future__ import annotations

import os
import tempfile
import threading

import numpy as np

from ckpt.errors import CkptError
from ckpt.formats import dtypes
from ckpt.formats.tensor import LazyTensor
from ckpt.formats.values import Floats
from ckpt.store import disk


class Spool:
    """A temporary file without a name, which is gone however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (see `close`)
        self._lock = threading.Lock()

    def keep(self, numbers: Floats) -> LazyTensor:
        """Store an array. The tensor can be read until the spool is closed."""
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            try:
                disk.write(self._file.fileno(), memoryview(np.asarray(numbers, "<f4").tobytes()))
            except OSError as error:
                message = f"A file in {tempfile.gettempdir()} cannot be written: {error.strerror}."
                fix = "Set TMPDIR to a folder with room for the adapter."
                raise CkptError("write-failed", message, fix) from None

        def read(buffer: memoryview, start: int) -> None:
            with self._lock:
                self._file.seek(offset + start)
                while len(buffer):
                    buffer = buffer[self._file.readinto(buffer) :]

        return LazyTensor(dtypes.F32, numbers.shape, reader=read)

    def close(self) -> None:
        self._file.close()
