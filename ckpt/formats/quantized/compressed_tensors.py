"""compressed-tensors, which llm-compressor writes: integers, FP8, NVFP4 and the MX formats."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ckpt.formats import values
from ckpt.formats.jsonfile import Json
from ckpt.formats.quantized import decoding
from ckpt.formats.quantized.decoding import Bytes, Groups
from ckpt.formats.quantized.scheme import Matrix, ceil_div, expect, part, positive
from ckpt.formats.tensor import LazyTensor, Tensors
from ckpt.formats.values import Floats

FORMATS = frozenset(
    """
    pack-quantized int-quantized float-quantized naive-quantized nvfp4-pack-quantized
    mxfp4-pack-quantized mxfp8-quantized mixed-precision
    """.split()
)
# They quantize activations and the KV cache, which a dense model does not do.
EXTRAS = tuple(
    f"{side}_{kind}"
    for side in ("input", "output", "q", "k", "v")
    for kind in ("scale", "zero_point", "global_scale")
)
_PARTS = ("", "_packed", "_shape", "_scale", "_zero_point", "_global_scale", "_g_idx")
_SCALE_DTYPES = ("F32", "F16", "BF16", "F8_E4M3", "F8_E8M0", "U8")


@dataclass(frozen=True)
class _Layout:
    """What a group of the config says of one matrix, once its tensors are known to fit that."""

    is_integer: bool
    bits: int
    shape: tuple[int, int]
    block: tuple[int, int]  # the rows and columns that share a scale

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.shape[0], self.block[0]), ceil_div(self.shape[1], self.block[1])


def formats(settings: Json) -> set[str]:
    """The formats of the weights, and of their sparsity."""
    groups = [group for group in _groups(settings) if group.get("format")]
    named = {str(each.get("format")) for each in (settings, *groups)}
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    return named if sparsity == "dense" else {str(sparsity)}


def find(name: str, tensors: Tensors, settings: Json) -> Matrix | None:
    weight, stored = name.removesuffix("_packed"), tensors[name]
    if not weight.endswith(".weight") or (weight == name and stored.dtype.is_plain_float):
        return None
    layout = _layout(name, tensors, settings)
    (height, width), (down, across) = layout.shape, layout.grid
    grid = tensors[f"{weight}_scale"].reshaped(down, across)
    overall = tensors.get(f"{weight}_global_scale")
    zeros = tensors.get(f"{weight}_zero_point") if layout.is_integer else None
    groups = _column_groups(tensors, f"{weight}_g_idx", layout)
    stored_bits = 8 if name == weight else layout.bits

    def decode(rows: range) -> Iterator[Floats]:
        owners = np.arange(rows.start, rows.stop) // layout.block[0]
        needed = range(int(owners[0]), int(owners[-1]) + 1)
        scales = decoding.as_floats(decoding.read_rows(grid, needed), grid.dtype)
        scales = (scales / values.floats(overall) if overall else scales)[owners - needed.start]
        points = _zero_points(zeros, layout, needed)[owners - needed.start]
        data = decoding.read_rows(stored, rows)
        for tile in decoding.tiles(rows, width, rows.start):
            if layout.is_integer:
                codes = decoding.fields(data[tile], stored_bits, width)
                codes = codes + _offset(layout) if name == weight else codes
                yield decoding.affine(codes, points[tile], scales[tile], groups, layout.bits)
                continue
            if layout.bits == 4:
                numbers = decoding.look_up(data[tile], decoding.E2M1, high_first=False)
            else:
                numbers = decoding.as_floats(data[tile], stored.dtype)
            numbers *= decoding.spread(scales[tile], groups, width)
            yield numbers

    parts = tuple(weight + each for each in _PARTS)
    label = f"compressed-tensors {_kind(layout, grid)}{layout.bits}"
    return Matrix(weight, label, (height, width), parts, width, decode)


def _kind(layout: _Layout, scales: LazyTensor) -> str:
    if layout.is_integer:
        return "int"
    if scales.dtype.code in ("U8", "F8_E8M0"):
        return "MXFP"
    return "NVFP" if layout.bits == 4 else "FP"


def _groups(settings: Json) -> list[Json]:
    return [group for group in settings["config_groups"].values() if group.get("weights")]


def _layout(name: str, tensors: Tensors, settings: Json) -> _Layout:
    """Find the group that fits the tensors. Its targets name classes, which no file shows."""
    fitting, errors = set(), list[Exception]()
    for group in _groups(settings):
        try:
            fitting.add(_fitted(name, tensors, group["weights"]))
        except (LookupError, ValueError) as error:
            errors.append(error)
    if len(fitting) == 1:
        return fitting.pop()
    if not fitting and len(errors) == 1:
        raise errors[0]
    raise ValueError(f"it fits {len(fitting) or 'none'} of the config_groups")


def _fitted(name: str, tensors: Tensors, group: Json) -> _Layout:
    weight, bits = name.removesuffix("_packed"), positive(group["num_bits"])
    is_integer = group.get("type", "int") == "int"
    height, width = map(positive, tensors[name].shape)
    if not (bits <= 8 if is_integer else bits == (8 if name == weight else 4)):
        raise ValueError(f"it is not of {bits} bits")
    if name == weight:
        part(tensors, name, (height, width), "I8" if is_integer else "F8_E4M3")
    elif is_integer:
        sizes = part(tensors, f"{weight}_shape", (2,), "I64", "I32")
        height, width = map(positive, np.frombuffer(sizes.read(), sizes.dtype.name).tolist())
        part(tensors, name, (height, ceil_div(width * bits, 32)), "I32")
    else:
        part(tensors, name, (height, width), "U8")
        width *= 2

    layout = _Layout(is_integer, bits, (height, width), _block(group, height, width))
    scales = tensors[f"{weight}_scale"]
    # One scale for the matrix, or for each row, is stored with fewer dimensions by some versions.
    is_flat = layout.grid[1] == 1 and scales.elements == layout.grid[0]
    part(tensors, f"{weight}_scale", scales.shape if is_flat else layout.grid, *_SCALE_DTYPES)
    if group.get("strategy") == "tensor_group" or f"{weight}_global_scale" in tensors:
        overall = tensors[f"{weight}_global_scale"]
        part(tensors, f"{weight}_global_scale", (1,) if overall.shape else ())
    if not group.get("symmetric", True) or f"{weight}_zero_point" in tensors:
        _check_zero_points(tensors, f"{weight}_zero_point", layout)
    if group.get("actorder") in ("group", "dynamic", True):
        part(tensors, f"{weight}_g_idx", (width,), "I32", "I64")
    return layout


def _block(group: Json, height: int, width: int) -> tuple[int, int]:
    match group.get("strategy"):
        case "tensor":
            return height, width
        case "channel":
            return 1, width
        case "group" | "tensor_group":
            return 1, min(width, positive(group["group_size"]))
        case "block":  # the shapes alone would suggest a wrong size where the last block is short
            rows, columns = map(positive, group["block_structure"])
            return min(height, rows), min(width, columns)
    raise ValueError(f"its strategy is {group.get('strategy')!r}")


def _column_groups(tensors: Tensors, name: str, layout: _Layout) -> Groups:
    if name not in tensors:
        return layout.block[1]
    indices = part(tensors, name, layout.shape[1:], "I32", "I64")
    is_unset = set(indices.read()) == {0xFF}  # all -1, as it is before calibration
    return layout.block[1] if is_unset else decoding.read_groups(indices, layout.grid[1])


def _check_zero_points(tensors: Tensors, name: str, layout: _Layout) -> None:
    stored, (down, across) = tensors[name], layout.grid
    if not layout.is_integer:
        if not values.is_zero(stored):
            raise ValueError("it is a float with zero points")
    elif stored.dtype.code == "I8":
        expect(stored.elements, down * across, "zero points")
    else:
        part(tensors, name, (ceil_div(down * layout.bits, 32), across), "I32")


def _offset(layout: _Layout) -> np.uint8:
    """What packing adds to a signed integer. It is not stored as a two's complement."""
    return np.uint8(1 << layout.bits - 1)


def _zero_points(stored: LazyTensor | None, layout: _Layout, rows: range) -> Bytes:
    """Some rows of the zero points, with the same offset as the codes."""
    if stored is None:
        return np.full((len(rows), 1), _offset(layout))
    if stored.dtype.code == "I8":
        return decoding.read_rows(stored.reshaped(*layout.grid), rows) + _offset(layout)
    # They are packed down the columns, and every 32 of them end with a word.
    first, words = rows.start // 32, min(ceil_div(rows.stop, 32) * layout.bits, stored.shape[0])
    packed = decoding.read_rows(stored, range(first * layout.bits, words)).view(np.uint32)
    points = decoding.fields(packed.T.copy(), layout.bits, rows.stop - 32 * first)
    return points.T[rows.start - 32 * first :]
