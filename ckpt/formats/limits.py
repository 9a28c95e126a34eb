"""Caps on what a file can make us hold in memory. Each is far above any real file."""

from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError

HEADER_BYTES = 100_000_000  # the limit of the safetensors library itself
PICKLE_BYTES = 256_000_000  # the object graph alone: tensor data is never unpickled
JSON_BYTES = 512_000_000
DIMENSIONS = 32


def check(path: Path, what: str, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise CkptError(
            "file-corrupt",
            f"{path} has {what} of {wording.size(size_bytes)}, and the limit is "
            f"{wording.size(limit_bytes)}. No real checkpoint comes near that.",
            "Download or copy the file again.",
        )
