"""AWQ, in AutoAWQ's GEMM layout: a word holds one input's codes for eight outputs."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt.formats.jsonfile import Json
from ckpt.formats.quantized import decoding, gptq
from ckpt.formats.quantized.decoding import Bytes, Words
from ckpt.formats.quantized.scheme import Matrix, expect, part, positive
from ckpt.formats.tensor import Tensors
from ckpt.formats.values import Floats

_FIELD_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


def layouts(settings: Json) -> set[str]:
    """The layouts that the settings name, under any of the keys that were used for that."""
    keys = ("version", "format", "checkpoint_format")
    named = {str(settings[key]).lower() for key in keys if settings.get(key)}
    return {"llm-awq"} if settings.get("backend") == "llm-awq" else named or {"gemm"}


def find(name: str, tensors: Tensors, settings: Json) -> Matrix | None:
    module, _, leaf = name.rpartition(".")
    if leaf != "qweight":
        return None
    width, eights = map(positive, tensors[name].shape)
    count = positive(tensors[f"{module}.scales"].shape[0])
    packed = part(tensors, name, (width, eights), "I32")
    zeros = part(tensors, f"{module}.qzeros", (count, eights), "I32")
    scales = part(tensors, f"{module}.scales", (count, 8 * eights))
    size = gptq.group_size({"group_size": 128} | settings, width, count)
    expect(width, count * size, "inputs")

    # A row here is a column of words, which is eight rows of the matrix.
    def load(rows: range) -> tuple[Words, Bytes, Floats]:
        outputs = range(8 * rows.start, 8 * rows.stop)
        return (
            decoding.read_columns(packed, rows),
            decoding.nibble_rows(decoding.read_columns(zeros, rows), _FIELD_OF_OUTPUT),
            decoding.as_floats(decoding.read_columns(scales, outputs), scales.dtype),
        )

    def decode(rows: range) -> Iterator[Floats]:
        step = max(1, decoding.BAND_BYTES // (4 * width))
        for (words, points, factors), share, start in decoding.bands(load, rows, eights, step):
            for tile in decoding.tiles(share, 8 * width, start):
                codes = decoding.nibble_rows(words[tile], _FIELD_OF_OUTPUT)
                outputs = slice(8 * tile.start, 8 * tile.stop)
                yield decoding.affine(codes, points[outputs], factors[outputs], size, 4)

    parts = (name, f"{module}.qzeros", f"{module}.scales")
    return Matrix(f"{module}.weight", "AWQ", (8 * eights, width), parts, 8 * width, decode)
