"""The weighted sum of a block of each operand. It needs no torch, and so no wait for its import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt.engine.recipes import Operand
from ckpt.formats import values
from ckpt.formats.dtypes import F64, DType

_TILE_ELEMENTS = 1 << 16  # stays in the cache between the passes


def add_up(terms: Sequence[tuple[memoryview, Operand]], output: memoryview, dtype: DType) -> None:
    """Fill `output` with the sum, which is taken in fp32, or in fp64 for an output in fp64."""
    wide = np.float64 if dtype == F64 else np.float32
    totals, products = np.empty((2, _TILE_ELEMENTS), wide)
    with np.errstate(over="ignore", invalid="ignore"):  # the executor looks at the result
        for start, length in values.spans(len(output) * 8 // dtype.bits, _TILE_ELEMENTS):
            total, product = totals[:length], products[:length]
            for number, (block, operand) in enumerate(terms):
                tile = _decoded(_part(block, operand.tensor.dtype, start, length), operand)
                np.multiply(tile, operand.weight, out=product if number else total, dtype=wide)
                if number:
                    total += product
            values.encode(total, dtype, _part(output, dtype, start, length))


def _part(block: memoryview, dtype: DType, start: int, length: int) -> memoryview:
    return block[dtype.size_bytes(start) : dtype.size_bytes(start + length)]


def _decoded(raw: memoryview, operand: Operand) -> NDArray[Any]:
    dtype = operand.tensor.dtype
    return np.frombuffer(raw, np.float64) if dtype == F64 else values.decode(raw, dtype)
