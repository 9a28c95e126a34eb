"""The steps that the schemes share: reading rows or columns, unpacking codes, and scaling them.

Each step is a few whole-array NumPy calls, which run in SIMD and release the GIL.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ckpt.errors import CkptError
from ckpt.formats import values
from ckpt.formats.dtypes import DType
from ckpt.formats.quantized.scheme import Matrix, ceil_div
from ckpt.formats.tensor import LazyTensor
from ckpt.formats.values import Floats

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]
Groups = int | NDArray[np.intp]  # how many neighbours share a scale, or each column's group
Band = TypeVar("Band")

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
TILE_ELEMENTS = 1 << 17
BAND_BYTES = 16 << 20
_READ_BYTES = 1 << 19  # which stays in the cache while it is transposed
_loading_band = threading.Lock()


def lazy(matrix: Matrix, dtype: DType) -> LazyTensor:
    """The matrix in a plain dtype. A read decodes only the rows that it touches."""
    width, length = dtype.bits // 8, matrix.row_length

    def read(buffer: memoryview, start: int) -> None:
        assert start % width == len(buffer) % width == 0
        first, skipped = divmod(start // width, length)
        stop = ceil_div((start + len(buffer)) // width, length)
        with np.errstate(all="ignore"):  # what a damaged scale gives is reported below
            for tile in matrix.decode(range(first, stop)) if len(buffer) else ():
                numbers = tile.reshape(-1)[skipped : skipped + len(buffer) // width]
                if matrix.rounded_to and matrix.rounded_to != dtype:
                    numbers = values.rounded(numbers, matrix.rounded_to)
                filled = buffer[: len(numbers) * width]
                buffer, skipped = buffer[len(filled) :], 0
                values.encode(numbers, dtype, filled)
                if not values.is_finite(filled, dtype):
                    message = (
                        f"The quantized {matrix.name} decodes to NaN or infinity in {dtype.name}."
                    )
                    raise CkptError("tensor-nonfinite", message, "Use a sound copy of the model.")
        assert not len(buffer), "read past the end of a tensor"

    return LazyTensor(dtype, matrix.shape, reader=read)


def tiles(rows: range, row_length: int, origin: int) -> Iterator[slice]:
    """Cut rows into tiles, as slices of an array whose first row is number `origin`."""
    for start, count in values.spans(len(rows), max(1, TILE_ELEMENTS // row_length)):
        yield slice(rows.start - origin + start, rows.start - origin + start + count)


def read_bytes(tensor: LazyTensor, first: int, stop: int) -> Bytes:
    stored = np.empty(stop - first, np.uint8)
    tensor.read_into(stored.data, first)
    return stored


def read_rows(tensor: LazyTensor, rows: range) -> Bytes:
    """The stored bytes of some rows of a matrix."""
    size = tensor.dtype.size_bytes(tensor.shape[-1])
    return read_bytes(tensor, rows.start * size, rows.stop * size).reshape(len(rows), size)


def read_columns(tensor: LazyTensor, columns: range) -> NDArray[Any]:
    """Some columns of a matrix, each as a row of unsigned integers of the stored width."""
    (height, width), item = tensor.shape, tensor.dtype.bits // 8
    result = np.empty((len(columns), height), f"u{item}")
    for start, count in values.spans(height, max(16, _READ_BYTES // (width * item))):
        stored = read_rows(tensor, range(start, start + count)).view(result.dtype)
        result[:, start : start + count] = stored[:, columns.start : columns.stop].T
    return result


def as_floats(stored: NDArray[Any], dtype: DType) -> Floats:
    """Decode stored rows. Unsigned bytes are exponents, as the MX formats keep their scales."""
    if dtype.bits == 8:
        return _values_of_bytes(dtype).take(stored)
    return values.decode(stored.reshape(-1).view(np.uint8).data, dtype).reshape(len(stored), -1)


@functools.cache
def _values_of_bytes(dtype: DType) -> Floats:
    if dtype.code in ("U8", "F8_E8M0"):
        return np.append(np.ldexp(np.float32(1), np.arange(-127, 128)), np.float32("nan"))
    return values.decode(memoryview(bytes(range(256))), dtype)


def bands(
    load: Callable[[range], Band], rows: range, height: int, step: int
) -> Iterator[tuple[Band, range, int]]:
    """For a matrix that is stored by columns: each loaded band, its share of `rows`, and its start.

    Any row of such a matrix takes a pass over all of it, so rows are loaded `step` at a time.
    """
    for start in range(rows.start - rows.start % step, rows.stop, step):
        with _loading_band:  # or workers on neighbouring blocks would each load it
            band: Any = _load_band(load, range(start, min(start + step, height)))
        yield band, range(max(start, rows.start), min(start + step, rows.stop)), start


@functools.lru_cache(maxsize=3)
def _load_band(load: Callable[[range], object], rows: range) -> object:
    return load(rows)


def fields(packed: NDArray[Any], bits: int, count: int) -> Bytes:
    """The first `count` fields of each row, whose bytes are one stream, lowest bit first."""
    stored: Bytes = packed.view(np.uint8)
    if bits == 8:
        return stored[:, :count]
    if bits == 4:
        pairs = stored.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)[:, :count]
    # Eight fields fill `bits` bytes, and each then moves to a byte of its own.
    padded = np.pad(stored, ((0, 0), (0, -stored.shape[1] % bits)))
    eights = np.zeros((len(stored), padded.shape[1] // bits, 8), np.uint8)
    eights[:, :, :bits] = padded.reshape(len(stored), -1, bits)
    stream = eights.view(np.uint64)[:, :, 0]
    result = np.zeros_like(stream)
    for index in range(8):
        moved = stream << np.uint64(index * (8 - bits))
        result |= moved & np.uint64(((1 << bits) - 1) << 8 * index)
    return result.view(np.uint8)[:, :count]


def nibble_rows(words: Words, order: tuple[int, ...]) -> Bytes:
    """Make eight rows of each row of words: its 4-bit fields, in this order."""
    shifts = 4 * np.array(order, np.uint32)[:, None]
    codes = (words[:, None, :] >> shifts).astype(np.uint8)
    codes &= 15
    return codes.reshape(-1, words.shape[1])


def look_up(packed: Bytes, table: Floats, *, high_first: bool) -> Floats:
    """The values of 4-bit codes. Each look-up gives several, since its cost is in the index."""
    size = 2 if packed.shape[-1] % 2 == 0 else 1
    found = _expanded(table.tobytes(), high_first, size).take(packed.view(f"u{size}"), mode="wrap")
    numbers: Floats = found.view(np.float32)
    return numbers


@functools.lru_cache(maxsize=4)
def _expanded(table: bytes, high_first: bool, size: int) -> NDArray[Any]:
    stored = np.arange(256**size, dtype=f"u{size}").view(np.uint8)
    codes = np.stack([stored >> 4, stored & 15] if high_first else [stored & 15, stored >> 4], 1)
    return np.frombuffer(table, np.float32)[codes].reshape(-1).view(f"V{8 * size}")


def read_groups(indices: LazyTensor, count: int) -> Groups:
    """Read each column's group. For groups that are in order, give their size, which is faster."""
    groups = np.frombuffer(indices.read(), indices.dtype.name).astype(np.intp)
    if groups.min() < 0 or groups.max() >= count:
        raise ValueError(f"its g_idx names a group outside the {count:,} that it has")
    size = max(1, int(np.count_nonzero(groups == 0)))
    return size if np.array_equal(groups, np.arange(len(groups)) // size) else groups


def spread(by_group: NDArray[Any], groups: Groups, columns: int) -> NDArray[Any]:
    """Give each value its group's number. NumPy is slow to broadcast over short groups."""
    if by_group.shape[1] == 1:
        return by_group
    if isinstance(groups, int):
        return by_group.repeat(groups, axis=1)[:, :columns]
    return by_group.take(groups, axis=1, mode="wrap")


def affine(codes: Bytes, zeros: Bytes, scales: Floats, groups: Groups, bits: int) -> Floats:
    """(code - zero) * scale, where rows of codes have a zero and a scale for each group."""
    columns = codes.shape[1]
    if bits < 8:  # then the difference fits a signed byte
        steps = (codes - spread(zeros, groups, columns)).view(np.int8)
    else:
        steps = np.subtract(codes, spread(zeros, groups, columns), dtype=np.int16)
    numbers: Floats = steps.astype(np.float32)
    numbers *= spread(scales, groups, columns)
    return numbers
