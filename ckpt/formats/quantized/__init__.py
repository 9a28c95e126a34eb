"""bitsandbytes and FP8 weights as the plain floats that they stand for, made as they are read."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt.errors import damaged
from ckpt.formats import dtypes, jsonfile, values
from ckpt.formats.dtypes import DType
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import LazyTensor, Tensors, built, main_dtype
from ckpt.formats.values import Floats

_STATE_4_BIT = re.compile(r"(?P<weight>.+)\.quant_state\.bitsandbytes__(?P<type>nf4|fp4)")
_PARTS_4_BIT = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_FP8_SCALE = "_scale_inv"  # despite its name, the weight is multiplied by it
_BOOKKEEPING = re.compile(r"absmax|quant_map|quant_state|SCB|_scale")

Run = Callable[[int, int], Floats]  # the flat values from one index up to another


@dataclass(frozen=True)
class Dense:
    tensors: dict[str, LazyTensor]
    dtype: DType
    schemes: tuple[str, ...]  # such as "NF4". Empty if nothing was quantized in a known way.


def dequantize(where: str, tensors: Tensors, settings: Json) -> Dense:
    """Decode the tensors that we recognise. `settings` is the model's `quantization_config`."""
    states = {m["weight"]: m for m in map(_STATE_4_BIT.fullmatch, tensors) if m}
    dtype = main_dtype(
        {n: t for n, t in tensors.items() if n not in states and not _BOOKKEEPING.search(n)}
    )
    dense, schemes = dict(tensors), set()
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        try:
            if name in states:
                shape, run = _four_bits(where, name, tensors, tensors[states[name][0]], dtype)
                scheme = states[name]["type"].upper()
                used = [states[name][0], *(f"{name}.{part}" for part in _PARTS_4_BIT)]
            elif tensor.dtype.code == "I8" and f"{module}.SCB" in tensors:
                scheme, used = "int8", [f"{module}.SCB", f"{module}.weight_format"]
                shape, run = tensor.shape, _int8(tensor, *(tensors.get(each) for each in used))
            elif tensor.dtype.code.startswith("F8_") and name + _FP8_SCALE in tensors:
                scheme = "FP8"
                used = [name + _FP8_SCALE, f"{module}.activation_scale", f"{name}_activation_scale"]
                shape = tensor.shape
                run = _fp8(tensor, tensors[used[0]], settings.get("weight_block_size"))
            else:
                continue
        except (LookupError, TypeError, ValueError) as error:
            raise damaged(where, f"the quantized {name} cannot be read ({error!r:.100})") from None
        dense[name] = _tensor(dtype, shape, run)
        schemes.add(scheme)
        for each in used:
            dense.pop(each, None)
    return Dense(dense, dtype, tuple(sorted(schemes)))


def transposed(matrix: LazyTensor) -> LazyTensor:
    def build() -> bytes:
        stored = np.frombuffer(matrix.read(), f"u{matrix.dtype.bits // 8}")
        return stored.reshape(matrix.shape).T.tobytes()

    return LazyTensor(matrix.dtype, matrix.shape[::-1], reader=built(build))


def _tensor(dtype: DType, shape: tuple[int, ...], run: Run) -> LazyTensor:
    width = dtype.bits // 8

    def read(buffer: memoryview, start: int) -> None:
        assert start % width == len(buffer) % width == 0
        for done, length in values.spans(len(buffer) // width):
            first = start // width + done
            with np.errstate(all="ignore"):  # a damaged scale is reported as the NaN that it gives
                numbers = run(first, first + length)
            values.encode(numbers, dtype, buffer[done * width : (done + length) * width])

    return LazyTensor(dtype, shape, reader=read)


def _four_bits(
    where: str, name: str, tensors: Tensors, described: LazyTensor, dtype: DType
) -> tuple[tuple[int, ...], Run]:
    state = jsonfile.parse(f"{name} in {where}", described.read())
    packed, scales, codes = (tensors[name + part] for part in ("", ".absmax", ".quant_map"))
    shape, block = tuple(map(_positive, state["shape"])), _positive(state["blocksize"])
    elements, trained_as = math.prod(shape), dtypes.OUTPUT_DTYPES[state["dtype"]]
    _expect(packed.size_bytes, -(-elements // 2), "bytes")
    _expect(scales.elements, -(-elements // block), "scales")
    _expect(codes.elements, 16, "codes")

    def scale(first: int, stop: int) -> Floats:
        return values.floats(scales, first, stop - first)

    if f"{name}.nested_absmax" in tensors or not scales.dtype.is_plain_float:
        scale = _nested_scales(name, tensors, state)  # type: ignore[assignment]

    def run(first: int, stop: int) -> Floats:
        table = values.floats(codes)
        # Both values of a byte in one look-up. The high half comes first.
        pairs = np.stack([table.repeat(16), np.tile(table, 16)], axis=1).view(np.uint64).ravel()
        stored = _bytes(packed, first // 2, (stop + 1) // 2)
        numbers = pairs.take(stored).view(np.float32)[first % 2 :][: stop - first]
        numbers *= _spread(scale, block, first, stop)
        return numbers if trained_as in (dtype, dtypes.F32) else values.rounded(numbers, trained_as)

    return shape, run


def _nested_scales(name: str, tensors: Tensors, state: Json) -> Run:
    """Decode doubly quantized scales, which are 8-bit codes with scales of their own."""
    stored, outer, codes = (
        tensors[f"{name}.{part}"] for part in ("absmax", "nested_absmax", "nested_quant_map")
    )
    block, offset = _positive(state["nested_blocksize"]), np.float32(float(state["nested_offset"]))
    _expect(stored.size_bytes, stored.elements, "bytes of scales")
    _expect(outer.elements, -(-stored.elements // block), "scales of scales")
    _expect(codes.elements, 256, "codes")

    def run(first: int, stop: int) -> Floats:
        factors = _spread(lambda a, b: values.floats(outer, a, b - a), block, first, stop)
        return values.floats(codes).take(_bytes(stored, first, stop)) * factors + offset

    return run


def _int8(weight: LazyTensor, scales: Any, layout: LazyTensor | None) -> Run:
    rows, columns = weight.shape
    _expect(scales.elements, rows, "scales")
    if layout is not None and any(layout.read()):
        raise ValueError("it is in one GPU's tiled layout, and not by rows")

    def run(first: int, stop: int) -> Floats:
        factors = _spread(lambda a, b: values.floats(scales, a, b - a), columns, first, stop)
        return values.floats(weight, first, stop - first) * factors * np.float32(1 / 127)

    return run


def _fp8(weight: LazyTensor, scales: LazyTensor, block: Any) -> Run:
    """Decode FP8 with a scale for each block. Fused experts are a stack of matrices."""
    *stack, rows, columns = weight.shape
    matrices = math.prod(stack)
    is_per_matrix = not block or scales.elements == matrices
    height, width = (rows, columns) if is_per_matrix else map(_positive, block)
    down, across = -(-rows // _positive(height)), -(-columns // _positive(width))
    _expect(scales.elements, matrices * down * across, "scales")
    if not is_per_matrix:
        _expect(scales.shape[-1], across, "scales across")

    def run(first: int, stop: int) -> Floats:
        row = np.arange(first // columns, (stop - 1) // columns + 1)
        band = row // rows * down + row % rows // height
        span = int(band[0]) * across, (int(band[-1]) + 1) * across
        if scales.dtype.bits == 8:  # exponents
            factors = np.ldexp(np.float32(1), _bytes(scales, *span).astype(np.int32) - 127)
        else:
            factors = values.floats(scales, span[0], span[1] - span[0])
        by_band = factors.reshape(-1, across).repeat(min(width, columns), axis=1)[:, :columns]
        table = values.decode(memoryview(bytes(range(256))), weight.dtype)
        numbers = table.take(_bytes(weight, first, stop))
        numbers *= by_band[band - band[0]].reshape(-1)[first % columns :][: stop - first]
        return numbers

    return run


def _spread(scales: Run, block: int, first: int, stop: int) -> Floats:
    """The scale of each value, where a block of values shares one."""
    low, high = first // block, (stop - 1) // block + 1
    edges = np.clip(np.arange(low, high + 1) * block, first, stop)
    return scales(low, high).repeat(np.diff(edges))


def _bytes(tensor: LazyTensor, first: int, stop: int) -> NDArray[np.uint8]:
    return np.frombuffer(tensor.read(first, stop - first), np.uint8)


def _positive(number: Any) -> int:
    if type(number) is not int or not 0 < number < 2**40:
        raise ValueError(f"{number!r} is no size")
    return number


def _expect(found: int, wanted: int, what: str) -> None:
    if found != wanted:
        raise ValueError(f"it has {found:,} {what}, and needs {wanted:,}")
