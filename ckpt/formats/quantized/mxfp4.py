"""gpt-oss's MXFP4 experts: 4-bit floats, and a power of two for each block of 32."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ckpt.formats import dtypes
from ckpt.formats.jsonfile import Json
from ckpt.formats.quantized import decoding
from ckpt.formats.quantized.decoding import Words
from ckpt.formats.quantized.scheme import Matrix, part, positive
from ckpt.formats.tensor import Tensors
from ckpt.formats.values import Floats

_BLOCK = 32
_WORDS = _BLOCK // 8  # in a block


def find(name: str, tensors: Tensors, _settings: Json) -> Matrix | None:
    if not name.endswith("_blocks"):
        return None
    stem = name.removesuffix("_blocks")
    experts, outputs, blocks, _ = map(positive, tensors[name].shape)
    packed = part(tensors, name, (experts, outputs, blocks, _BLOCK // 2), "U8")
    scales = part(tensors, f"{stem}_scales", (experts, outputs, blocks), "U8", "F8_E8M0")
    words = replace(packed, dtype=dtypes.BY_CODE["U32"], shape=(packed.elements // 4,))

    # The dense experts are transposed, as (in, out). A row here is 32 of theirs, and a band is one
    # expert.
    def load(rows: range) -> tuple[Words, Floats]:
        own_words = words.part(rows.start * outputs * _WORDS, outputs, blocks * _WORDS)
        own_scales = scales.part(rows.start * outputs, outputs, blocks)
        return (
            decoding.read_columns(own_words, range(blocks * _WORDS)),
            decoding.as_floats(decoding.read_columns(own_scales, range(blocks)), scales.dtype),
        )

    def decode(rows: range) -> Iterator[Floats]:
        for (stored, factors), share, start in decoding.bands(load, rows, experts * blocks, blocks):
            for tile in decoding.tiles(share, _BLOCK * outputs, start):
                own = stored[_WORDS * tile.start : _WORDS * tile.stop]
                codes = decoding.nibble_rows(own, tuple(range(8)))
                numbers = decoding.E2M1.take(codes, mode="wrap").reshape(-1, _BLOCK, outputs)
                numbers *= factors[tile, None]
                yield numbers

    shape, parts = (experts, blocks * _BLOCK, outputs), (name, f"{stem}_scales")
    return Matrix(stem, "MXFP4", shape, parts, _BLOCK * outputs, decode)
