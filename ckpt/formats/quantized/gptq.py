"""GPTQ, as AutoGPTQ and GPTQModel pack it: each output's codes run down a column of words."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ckpt.formats.jsonfile import Json
from ckpt.formats.quantized import decoding
from ckpt.formats.quantized.decoding import Bytes, Words
from ckpt.formats.quantized.scheme import Matrix, ceil_div, part, positive
from ckpt.formats.tensor import LazyTensor, Tensors
from ckpt.formats.values import Floats

BITS = (2, 3, 4, 8)
LAYOUTS = {"gptq", "gptq_v2"}
_PARTS = ("qweight", "qzeros", "scales", "g_idx")


def layouts(settings: Json) -> set[str]:
    """The layouts that the settings name, under any of the keys that were used for that."""
    named = {str(settings[k]).lower() for k in ("checkpoint_format", "format") if settings.get(k)}
    return {"marlin"} if settings.get("is_marlin_format") else named or {"gptq"}


def find(name: str, tensors: Tensors, settings: Json) -> Matrix | None:
    module, _, leaf = name.rpartition(".")
    if leaf != "qweight":
        return None
    if len(named := layouts(settings)) > 1:
        raise ValueError("its settings say both gptq and gptq_v2")
    count, height = map(positive, tensors[f"{module}.scales"].shape)
    words, indices = positive(tensors[name].shape[0]), tensors.get(f"{module}.g_idx")
    bits = positive(settings["bits"])
    if indices is None and (settings.get("desc_act") or settings.get("dynamic")):
        raise KeyError(f"{module}.g_idx")
    width = positive(indices.elements) if indices else words * 32 // bits
    if settings.get("dynamic"):  # which gives some layers other bits
        bits = words * 32 // width
    if bits not in BITS:
        raise ValueError(f"it has {bits} bits")
    packed = part(tensors, name, (ceil_div(width * bits, 32), height), "I32")
    zeros = part(tensors, f"{module}.qzeros", (count, ceil_div(height * bits, 32)), "I32")
    scales = part(tensors, f"{module}.scales", (count, height))
    if indices:
        part(tensors, f"{module}.g_idx", (width,), "I32", "I64")
        groups = decoding.read_groups(indices, count)
    else:  # the oldest files, whose groups are in order
        groups = group_size(settings, width, count)

    def load(rows: range) -> tuple[Words, Bytes, Floats]:
        return (
            decoding.read_columns(packed, rows),
            _zero_points(zeros, bits, height, "gptq" in named)[:, rows.start : rows.stop].T.copy(),
            decoding.as_floats(decoding.read_columns(scales, rows), scales.dtype),
        )

    def decode(rows: range) -> Iterator[Floats]:
        step = max(1, decoding.BAND_BYTES // (4 * words))
        for (stored, points, factors), share, start in decoding.bands(load, rows, height, step):
            for tile in decoding.tiles(share, width, start):
                codes = decoding.fields(stored[tile], bits, width)
                yield decoding.affine(codes, points[tile], factors[tile], groups, bits)

    parts = tuple(f"{module}.{each}" for each in _PARTS)
    return Matrix(f"{module}.weight", "GPTQ", (height, width), parts, width, decode)


def group_size(settings: Json, width: int, count: int) -> int:
    """The size that the settings give, where -1 is a whole row. It must make `count` groups."""
    size = width if settings["group_size"] == -1 else positive(settings["group_size"])
    if ceil_div(width, size) != count:
        raise ValueError(f"it has {count:,} groups, and {width:,} inputs in groups of {size:,}")
    return size


def _zero_points(stored: LazyTensor, bits: int, height: int, is_less_one: bool) -> Bytes:
    words = decoding.read_rows(stored, range(stored.shape[0])).view(np.uint32)
    if is_less_one and bits == 3:
        return (decoding.fields(words, bits, height) + np.uint8(1)) & np.uint8(7)
    if is_less_one:
        # The ones came off the whole word, so a zero point of 0 borrowed from the next field.
        words += np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    return decoding.fields(words, bits, height)
