"""Plain weights as bitsandbytes rounds them to NF4 when it loads them for a QLoRA."""

from __future__ import annotations

import numpy as np

from ckpt.formats import values
from ckpt.formats.dtypes import DType
from ckpt.formats.tensor import LazyTensor
from ckpt.formats.values import Floats

# fmt: off
NF4 = np.array([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
], np.float32)
# fmt: on
_MIDPOINTS = (NF4[:-1] + NF4[1:]) / np.float32(2)
_LEAST_SCALE = np.float32(1e-38)


def rounded_to_nf4(matrix: LazyTensor, block_size: int, dtype: DType) -> LazyTensor:
    """The matrix after it is cast to `dtype`, quantized in blocks, and decoded to `dtype` again."""
    width, stored = dtype.bits // 8, matrix.dtype
    tile = max(1, values.CHUNK_ELEMENTS // block_size) * block_size

    def read(buffer: memoryview, start: int) -> None:
        first, stop = start // width, (start + len(buffer)) // width
        low = first - first % block_size
        count = min(stop + -stop % block_size, matrix.elements) - low
        # In one read, since the matrix may itself be the merge of earlier stages.
        raw = np.empty(stored.size_bytes(count), np.uint8).data
        matrix.read_into(raw, stored.size_bytes(low))
        for at, length in values.spans(count, tile):
            part = raw[stored.size_bytes(at) : stored.size_bytes(at + length)]
            numbers = values.decode(part, stored)
            with np.errstate(all="ignore"):  # a NaN stays one, and is reported when it is written
                numbers = _round(
                    numbers if stored == dtype else values.rounded(numbers, dtype), block_size
                )
            wanted = numbers[max(0, first - low - at) : stop - low - at]
            values.encode(wanted, dtype, buffer[: len(wanted) * width])
            buffer = buffer[len(wanted) * width :]

    return LazyTensor(dtype, matrix.shape, reader=read)


def _round(numbers: Floats, block_size: int) -> Floats:
    """Follow bitsandbytes step by step: `x * (1 / scale)` and `x / scale` can give other codes."""
    whole = len(numbers) - len(numbers) % block_size
    blocks, rest = numbers[:whole].reshape(-1, block_size), numbers[whole:]
    # The sizes of floats are ordered as their bits are, and integers compare faster.
    scales = np.abs(blocks).view(np.uint32).max(axis=1, keepdims=True).view(np.float32)
    result = _nearest(blocks * (np.float32(1) / np.maximum(scales, _LEAST_SCALE)))
    result *= scales
    if not len(rest):
        return result.reshape(-1)
    scale = np.maximum(np.abs(rest).max(), _LEAST_SCALE)
    return np.concatenate([result.reshape(-1), _nearest(rest / scale) * scale])


def _nearest(scaled: Floats) -> Floats:
    # Fifteen passes in SIMD are several times faster than np.searchsorted.
    codes = np.zeros(scaled.shape, np.uint8)
    for midpoint in _MIDPOINTS:
        codes += (scaled > midpoint).view(np.uint8)
    return NF4.take(codes)
