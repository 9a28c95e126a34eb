"""bitsandbytes: NF4 and FP4 in blocks, and int8 with a scale for each row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from ckpt.formats import dtypes, jsonfile, values
from ckpt.formats.jsonfile import Json
from ckpt.formats.quantized import decoding
from ckpt.formats.quantized.scheme import Matrix, ceil_div, expect, positive
from ckpt.formats.tensor import Tensors
from ckpt.formats.values import Floats

_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_BLOCK_SIZES = [1 << power for power in range(5, 13)]


def find(name: str, tensors: Tensors, _settings: Json) -> Matrix | None:
    for kind in ("nf4", "fp4"):
        if (state := f"{name}.quant_state.bitsandbytes__{kind}") in tensors:
            return _four_bits(name, tensors, state, kind.upper())
    if tensors[name].dtype.code == "I8" and f"{name.removesuffix('.weight')}.SCB" in tensors:
        return _int8(name, tensors)
    return None


def _four_bits(name: str, tensors: Tensors, state_name: str, label: str) -> Matrix:
    state = jsonfile.parse(state_name, tensors[state_name].read())
    packed, stored, codes = (tensors[name + part] for part in ("", ".absmax", ".quant_map"))
    shape, block = tuple(map(positive, state["shape"])), positive(state["blocksize"])
    if block not in _BLOCK_SIZES:
        raise ValueError(f"bitsandbytes has no blocks of {block:,}")
    expect(packed.size_bytes, ceil_div(math.prod(shape), 2), "bytes")
    expect(stored.elements, ceil_div(math.prod(shape), block), "scales")
    expect(codes.elements, 16, "codes")
    is_nested = f"{name}.nested_absmax" in tensors or not stored.dtype.is_plain_float
    nested = _nested_scales(name, tensors, state) if is_nested else None

    def decode(blocks: range) -> Iterator[Floats]:
        # Blocks ignore the matrix's rows, and the last may be short.
        data = np.zeros((len(blocks), block // 2), np.uint8)
        first = blocks.start * block // 2
        packed.read_into(data.reshape(-1).data[: packed.size_bytes - first], first)
        scales = nested(blocks) if nested else values.floats(stored, blocks.start, len(blocks))
        table = values.floats(codes)
        for tile in decoding.tiles(blocks, block, blocks.start):
            numbers = decoding.look_up(data[tile].reshape(-1), table, high_first=True)
            numbers *= scales[tile].repeat(block)
            yield numbers

    parts = (name, state_name, *(f"{name}.{part}" for part in _PARTS))
    dtype = dtypes.OUTPUT_DTYPES[state["dtype"]]
    return Matrix(name, label, shape, parts, block, decode, None if dtype == dtypes.F32 else dtype)


def _nested_scales(name: str, tensors: Tensors, state: Json) -> Callable[[range], Floats]:
    """Decode doubly quantized scales, which are 8-bit codes with scales of their own."""
    stored, outer, codes = (
        tensors[f"{name}.{part}"] for part in ("absmax", "nested_absmax", "nested_quant_map")
    )
    block, offset = positive(state["nested_blocksize"]), np.float32(float(state["nested_offset"]))
    expect(stored.size_bytes, stored.elements, "bytes of scales")
    expect(outer.elements, ceil_div(stored.elements, block), "scales of scales")
    expect(codes.elements, 256, "codes")

    def scales(blocks: range) -> Floats:
        owners = np.arange(blocks.start, blocks.stop) // block
        first, count = int(owners[0]), int(owners[-1] - owners[0]) + 1
        numbers = values.floats(codes).take(decoding.read_bytes(stored, blocks.start, blocks.stop))
        numbers *= values.floats(outer, first, count).take(owners - first)
        return numbers + offset

    return scales


def _int8(name: str, tensors: Tensors) -> Matrix:
    module = name.removesuffix(".weight")
    weight, scales, layout = tensors[name], tensors[f"{module}.SCB"], f"{module}.weight_format"
    height, width = map(positive, weight.shape)
    expect(scales.elements, height, "scales")
    if layout in tensors and any(tensors[layout].read()):
        raise ValueError("it is in one GPU's tiled layout, and not by rows")

    def decode(rows: range) -> Iterator[Floats]:
        codes = decoding.read_rows(weight, rows).view(np.int8)
        factors = values.floats(scales, rows.start, len(rows))[:, None]
        for tile in decoding.tiles(rows, width, rows.start):
            yield codes[tile] * factors[tile] * np.float32(1 / 127)

    return Matrix(name, "int8", weight.shape, (name, f"{module}.SCB", layout), width, decode)
