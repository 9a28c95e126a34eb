"""The values of lazy tensors as NumPy arrays, a bounded piece at a time."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ckpt.formats.dtypes import DType
from ckpt.formats.tensor import LazyTensor

Floats = NDArray[np.float32]
CHUNK_ELEMENTS = 1 << 18


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, dtype.name, dtype.name))


def stored(tensor: LazyTensor, start: int = 0, elements: int | None = None) -> NDArray[Any]:
    """A flat run of values in their stored dtype, which must be at least a byte wide."""
    length = tensor.elements - start if elements is None else elements
    raw = np.empty(tensor.dtype.size_bytes(length), np.uint8)
    tensor.read_into(raw.data, tensor.dtype.size_bytes(start))
    return raw.view(numpy_dtype(tensor.dtype))


def floats(tensor: LazyTensor, start: int = 0, elements: int | None = None) -> Floats:
    with np.errstate(invalid="ignore", over="ignore"):
        return stored(tensor, start, elements).astype(np.float32, copy=False)


def spans(elements: int, step: int = CHUNK_ELEMENTS) -> Iterator[tuple[int, int]]:
    """(start, length) pairs that cover `elements`."""
    for start in range(0, elements, step):
        yield start, min(step, elements - start)


def chunks(tensor: LazyTensor) -> Iterator[Floats]:
    for start, length in spans(tensor.elements):
        yield floats(tensor, start, length)


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors hold equal numbers, whatever their dtypes. Stops at a difference."""
    if first == second:
        return True
    if first.shape != second.shape:
        return False
    if first.dtype == second.dtype:
        return all(first.read(*span) == second.read(*span) for span in spans(first.size_bytes))
    comparable = min(first.dtype.bits, second.dtype.bits) >= 8
    return comparable and all(map(np.array_equal, chunks(first), chunks(second)))


def is_zero(tensor: LazyTensor) -> bool:
    """Whether every stored byte is zero. Stops at the first that is not."""
    head = min(tensor.size_bytes, 64)
    pieces = [(0, head), *spans(tensor.size_bytes)]
    return not any(np.frombuffer(tensor.read(*span), np.uint8).any() for span in pieces)
