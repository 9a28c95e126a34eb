"""FP8 with a scale for each block, as DeepSeek and transformers save it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ckpt.formats.jsonfile import Json
from ckpt.formats.quantized import decoding
from ckpt.formats.quantized.scheme import Matrix, ceil_div, expect, positive
from ckpt.formats.tensor import Tensors
from ckpt.formats.values import Floats


def find(name: str, tensors: Tensors, settings: Json) -> Matrix | None:
    weight, scale_name = tensors[name], f"{name}_scale_inv"  # which multiplies, despite its name
    if not weight.dtype.code.startswith("F8_") or scale_name not in tensors:
        return None
    *stack, rows, columns = map(positive, weight.shape)  # fused experts are a stack of matrices
    stored, block, matrices = (
        tensors[scale_name],
        settings.get("weight_block_size"),
        math.prod(stack),
    )
    is_per_matrix = not block or stored.elements == matrices
    height, width = (rows, columns) if not block or is_per_matrix else map(positive, block)
    down, across = ceil_div(rows, height), ceil_div(columns, width)
    expect(stored.elements, matrices * down * across, "scales")
    if not is_per_matrix:
        expect(stored.shape[-1], across, "scales across")
    if stored.dtype.bits < 8:
        raise ValueError(f"its scales are {stored.dtype.name}")
    grid = stored.reshaped(matrices * down, across)

    def decode(wanted: range) -> Iterator[Floats]:
        row = np.arange(wanted.start, wanted.stop)
        owners = row // rows * down + row % rows // height
        read = decoding.read_rows(grid, range(int(owners[0]), int(owners[-1]) + 1))
        scales = decoding.as_floats(read, grid.dtype)[owners - owners[0]]
        codes = decoding.read_rows(weight, wanted)
        for tile in decoding.tiles(wanted, columns, wanted.start):
            numbers = decoding.as_floats(codes[tile], weight.dtype)
            numbers *= decoding.spread(scales[tile], width, columns)
            yield numbers

    of_inputs = (f"{name.removesuffix('.weight')}.activation_scale", f"{name}_activation_scale")
    return Matrix(name, "FP8", weight.shape, (name, scale_name, *of_inputs), columns, decode)
