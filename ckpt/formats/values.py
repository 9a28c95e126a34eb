"""The values of lazy tensors as NumPy arrays, a bounded piece at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt.formats.dtypes import BF16, F16, F32, DType
from ckpt.formats.tensor import LazyTensor, built

Floats = NDArray[np.float32]
CHUNK_ELEMENTS = 1 << 18
_TILE_ELEMENTS = 1 << 17  # stays in the cache between the passes of a cast
# With the sign cleared, the smallest bit pattern that is not a finite number.
_FIRST_NONFINITE = {
    "F64": 0x7FF << 52,
    "F32": 0xFF << 23,
    "BF16": 0xFF << 7,
    "F16": 0x1F << 10,
    "F8_E5M2": 0x1F << 2,
    "F8_E4M3": 0x7F,
}


def decode(raw: memoryview, dtype: DType) -> Floats:
    """Stored values, which must be at least a byte wide, as float32."""
    count = len(raw) * 8 // dtype.bits
    if dtype == BF16:  # the upper half of a float32
        return np.left_shift(np.frombuffer(raw, np.uint16, count), 16, dtype=np.uint32).view(
            np.float32
        )
    if dtype.name.startswith("float8"):
        import ml_dtypes  # only here, because it takes a second to import

        return np.frombuffer(raw, getattr(ml_dtypes, dtype.name)).astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.frombuffer(raw, dtype.name, count).real.astype(np.float32, copy=False)


def floats(tensor: LazyTensor, start: int = 0, elements: int | None = None) -> Floats:
    """A flat run of values."""
    length = tensor.elements - start if elements is None else elements
    raw = np.empty(tensor.dtype.size_bytes(length), np.uint8).data
    tensor.read_into(raw, tensor.dtype.size_bytes(start))
    return decode(raw, tensor.dtype)


def spans(elements: int, step: int = CHUNK_ELEMENTS) -> Iterator[tuple[int, int]]:
    """(start, length) pairs that cover `elements`."""
    for start in range(0, elements, step):
        yield start, min(step, elements - start)


def chunks(tensor: LazyTensor) -> Iterator[Floats]:
    for start, length in spans(tensor.elements):
        yield floats(tensor, start, length)


def exact_chunks(tensor: LazyTensor) -> Iterator[NDArray[Any]]:
    """Like `chunks`, but in the stored dtype wherever float32 cannot hold its values."""
    if tensor.dtype.bits < 32 or tensor.dtype == F32:
        return chunks(tensor)
    width = tensor.dtype.bits // 8
    pieces = (tensor.read(at * width, length * width) for at, length in spans(tensor.elements))
    return (np.frombuffer(piece, tensor.dtype.name) for piece in pieces)


def gap(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """`second - first`, which is zero only where they are equal, even for 64-bit integers."""
    if first.dtype.kind not in "iu" and second.dtype.kind not in "iu":
        return np.asarray(second - first)
    low = [v % (1 << 16) if v.dtype.kind in "iu" else v.dtype.type(0) for v in (first, second)]
    return np.asarray((second - low[1]) * 1.0 - (first - low[0]) * 1.0 + (low[1] * 1.0 - low[0]))


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors hold equal numbers, whatever their dtypes. Stops at a difference."""
    if first == second:
        return True
    if first.shape != second.shape:
        return False
    if first.dtype == second.dtype:
        return all(first.read(*span) == second.read(*span) for span in spans(first.size_bytes))
    if min(first.dtype.bits, second.dtype.bits) < 8:
        return False
    pieces = zip(exact_chunks(first), exact_chunks(second), strict=True)
    with np.errstate(invalid="ignore"):
        return all(
            (one == other).all() and not (abs(gap(one, other)) > 0).any() for one, other in pieces
        )


def is_zero(tensor: LazyTensor) -> bool:
    """Whether every stored byte is zero. Stops at the first that is not."""
    pieces = itertools.chain([(0, min(tensor.size_bytes, 64))], spans(tensor.size_bytes))
    return not any(np.frombuffer(tensor.read(*span), np.uint8).any() for span in pieces)


def is_finite(block: memoryview, dtype: DType) -> bool:
    width = dtype.bits // 8
    if dtype.code not in _FIRST_NONFINITE or len(block) < width:
        return bool(np.isfinite(decode(block, dtype)).all())
    # On the bits, this runs at the speed of memory. As signed integers the largest is the largest
    # positive value, and as unsigned ones it is the most negative.
    signed = np.frombuffer(block, f"i{width}", len(block) // width)
    first = _FIRST_NONFINITE[dtype.code]
    return int(signed.max()) < first and int(signed.view(f"u{width}").max()) < first + (
        1 << dtype.bits - 1
    )


def encode(numbers: NDArray[Any], dtype: DType, output: memoryview) -> None:
    """Store numbers in a plain float dtype, rounded as torch rounds: to nearest, ties to even."""
    if dtype == F16 and numbers.dtype == np.float32 and _encode_float16(numbers, output):
        return
    if dtype != BF16:
        with np.errstate(over="ignore", invalid="ignore"):
            np.frombuffer(output, dtype.name)[:] = numbers
        return
    bits = numbers.view(np.uint32)
    carried = bits >> 16
    carried &= 1
    carried += 0x7FFF
    carried += bits
    carried >>= 16
    stored = np.frombuffer(output, np.uint16)
    stored[:] = carried  # faster than a shift that also casts, which NumPy does through a buffer
    if len(numbers) and np.isnan(numbers.max()):  # whose carry can reach the sign
        stored[np.isnan(numbers)] = 0x7FC0


def _encode_float16(numbers: Floats, output: memoryview) -> bool:
    """Do NumPy's own cast, which has no SIMD, four times faster. False if a value is too large.

    Adding a power of two whose last place is float16's makes the processor round. The sum's low
    bits are then the mantissa, and the addend brings the exponent along in its own low bits.
    """
    sizes = np.abs(numbers)
    if not len(sizes) or not sizes.max() < 65520:
        return False
    addend = np.maximum(sizes, np.float32(2**-14)).view(np.uint32)  # the least normal float16
    addend >>= 23
    addend *= np.uint32((1 << 23) + (1 << 10))
    addend += np.uint32((13 << 23) - (113 << 10))
    sizes += addend.view(np.float32)
    signs = np.signbit(numbers).astype(np.uint16)
    signs <<= 15
    np.bitwise_or(sizes.view(np.uint32).astype(np.uint16), signs, np.frombuffer(output, np.uint16))
    return True


def cast(source: memoryview, stored: DType, output: memoryview, wanted: DType) -> None:
    """Convert stored values without torch, which takes longer to import than most casts do."""
    for start, length in spans(len(source) * 8 // stored.bits, _TILE_ELEMENTS):
        before, after = (
            buffer[dtype.size_bytes(start) : dtype.size_bytes(start + length)]
            for buffer, dtype in ((source, stored), (output, wanted))
        )
        encode(decode(before, stored), wanted, after)


def rounded(numbers: Floats, dtype: DType) -> Floats:
    """The values as they would be after being stored in `dtype`."""
    stored = np.empty(dtype.size_bytes(numbers.size), np.uint8).data
    encode(numbers.reshape(-1), dtype, stored)
    return decode(stored, dtype).reshape(numbers.shape)


def computed(shape: tuple[int, ...], compute: Callable[[], NDArray[Any]]) -> LazyTensor:
    """A float32 tensor whose values are worked out when they are first read."""
    return LazyTensor(F32, shape, reader=built(lambda: compute().astype("<f4").tobytes()))
