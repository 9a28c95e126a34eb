"""Caps on what a file can make us hold in memory, or spend time on. Real files are far below."""

from __future__ import annotations

from ckpt.errors import CkptError

HEADER_BYTES = 100_000_000  # the limit of the safetensors library itself
TENSORS = 1_000_000  # in a file or an index
DIMENSIONS = 32
RANKS = 100_000
JSON_BYTES = 200_000_000
JSON_VALUES = 10_000_000
NESTING = 64
NESTED_TUPLES = 10_000
PICKLE_BYTES = 256_000_000  # the object graph alone: tensor data is never unpickled
PICKLE_READS = 10_000_000  # of instructions and their arguments. A tensor takes about 50.
DCP_READS = 200_000_000  # its metadata lists every rank's chunk of every tensor
# What a model's config may count. transformers builds an object for each.
LAYERS = 2_000
REPEATS = 100_000  # of experts, heads, codebooks and the like
EXPERTS = 1_000_000  # in all layers together
LABELS = 10_000_000


def check(where: object, unit: str, found: int, limit: int) -> None:
    if found > limit:
        raise CkptError(
            "file-corrupt",
            f"{where} is over the limit of {limit:,} {unit}. No real checkpoint comes near that.",
            "Download or copy the file again.",
        )
