"""safetensors headers. The library maps whole files, so the byte ranges are read here."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ckpt import wording
from ckpt.errors import damaged, truncated
from ckpt.formats import dtypes, jsonfile, limits
from ckpt.formats.source import Source
from ckpt.formats.tensor import Extent, LazyTensor


def read(path: Path) -> dict[str, LazyTensor]:
    """The file's tensors, in the order of their bytes."""
    return read_with_metadata(Source.at(path))[0]


def read_with_metadata(source: Source) -> tuple[dict[str, LazyTensor], Any]:
    path, file_bytes = source.path, source.size
    with source.open() as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        limits.check(path, "bytes in a header", header_bytes, limits.HEADER_BYTES)
        body_start = 8 + header_bytes
        if body_start > file_bytes:
            raise truncated(
                path, f"is at least {body_start - file_bytes:,} bytes shorter than its header says"
            )
        header = _parse(path, file.read(header_bytes))
    metadata = header.pop("__metadata__", None)
    entries = [(name, _entry(source, name, entry, body_start)) for name, entry in header.items()]
    entries.sort(key=lambda entry: entry[1].extents[0][1:])
    end = body_start
    for name, tensor in entries:
        if tensor.extents[0].offset != end:
            raise damaged(path, f"{name} overlaps another tensor or follows a gap")
        end += tensor.extents[0].length
    if end > file_bytes:
        raise truncated(path, f"is {end - file_bytes:,} bytes shorter than its header says")
    if end < file_bytes:
        raise damaged(path, f"{file_bytes - end:,} bytes follow the last tensor")
    return dict(entries), metadata


def encode_header(
    entries: Iterable[tuple[str, dtypes.DType, tuple[int, ...]]], phase: int | None = None
) -> bytes:
    """Everything that comes before the data of these tensors, laid end to end.

    With `phase`, it is padded until the data starts that far into a page.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, dtype, shape in entries:
        end = start + dtype.size_bytes(math.prod(shape))
        header[name] = {"dtype": dtype.code, "shape": shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8 if phase is None else (phase - 8 - len(text)) % 4096)
    return len(text).to_bytes(8, "little") + text


def _parse(path: Path, text: bytes) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries = dict(pairs)
        if len(entries) != len(pairs):
            raise ValueError("a name appears twice")
        return entries

    if text.startswith(b'{},"__metadata__"'):  # how safetensors 0.4 wrote no tensors at all
        return {}
    limits.check(path, "tensors", text.count(b'"data_offsets"'), limits.TENSORS)
    jsonfile.check_size(path, text)
    try:
        header = json.loads(text.decode(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its header cannot be read ({error})") from None
    if not isinstance(header, dict):
        raise damaged(path, "its header is not a JSON object")
    return header


def _entry(source: Source, name: str, entry: Any, body_start: int) -> LazyTensor:
    path = source.path
    try:
        dtype, shape = dtypes.BY_CODE[entry["dtype"]], tuple(entry["shape"])
        start, end = entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise damaged(path, f"{name} lacks a known dtype, a shape or offsets") from None
    numbers = (*shape, start, end)
    if len(shape) > limits.DIMENSIONS or not all(
        type(n) is int and 0 <= n < 2**63 for n in numbers
    ):
        raise damaged(path, f"{name} has an impossible shape or offsets")
    if math.prod(shape) * dtype.bits != (end - start) * 8:
        described = f"{dtype.name} {wording.shape(shape)}"
        raise damaged(path, f"{name} is {described}, which does not fill its {end - start:,} bytes")
    return LazyTensor(dtype, shape, (Extent(source, body_start + start, end - start),))
