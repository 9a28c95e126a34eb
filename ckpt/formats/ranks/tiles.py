"""A tensor that ranks cut into boxes, along any of its axes, read as if it were stored whole."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckpt import wording
from ckpt.formats import limits
from ckpt.formats.ranks import shards
from ckpt.formats.tensor import LazyTensor, joined
from ckpt.formats.torch import unpickle

Shape = tuple[int, ...]


class Tile(NamedTuple):
    """A box of a tensor: the index of its first value, and the values that fill it."""

    offsets: Shape
    values: LazyTensor

    def span(self, axis: int) -> range:
        return range(self.offsets[axis], self.offsets[axis] + self.values.shape[axis])


def sizes(numbers: Sequence[int]) -> Shape:
    """A shape or offsets from a file. Raises ValueError if they are impossible."""
    if len(numbers) > limits.DIMENSIONS or not all(map(unpickle.is_size, numbers)):
        raise ValueError("impossible sizes")
    return tuple(numbers)


def tiled(label: str, shape: Shape, tiles: Sequence[Tile]) -> LazyTensor:
    """Join tiles, which must hold each value exactly once. `label` names the tensor in errors."""
    if len({tile.values.dtype for tile in tiles}) != 1:
        raise shards.inconsistent(f"the pieces of {label} do not have one dtype")
    dtype = tiles[0].values.dtype
    filled = sorted((tile for tile in tiles if tile.values.elements), key=lambda t: t.offsets)
    if not _cover(shape, filled):
        described = f"{label}, which is {wording.shape(shape)},"
        raise shards.inconsistent(f"the pieces of {described} leave a gap, overlap or reach beyond")
    if not filled:
        return LazyTensor(dtype, shape)
    if len(filled) == 1:
        return filled[0].values
    if all(tile.values.shape[1:] == shape[1:] and not tile.values.reader for tile in filled):
        return joined([tile.values for tile in filled], shape)
    if dtype.bits % 8:
        raise ValueError(f"{label} is cut inside its bytes")
    return LazyTensor(dtype, shape, reader=_Reader(shape, filled).read)


def _cover(shape: Shape, tiles: list[Tile]) -> bool:
    if any(len({len(shape), len(t.offsets), len(t.values.shape)}) > 1 for t in tiles):
        return False
    if sum(tile.values.elements for tile in tiles) != math.prod(shape):
        return False
    return not tiles or _cover_from(0, shape, tiles)


def _cover_from(axis: int, shape: Shape, tiles: list[Tile]) -> bool:
    if axis == len(shape) or not tiles:
        return len(tiles) == 1
    cuts, bands = _bands(axis, tiles)
    is_spanned = (cuts[0], cuts[-1]) == (0, shape[axis])
    return is_spanned and all(_cover_from(axis + 1, shape, band) for band in bands)


def _bands(axis: int, tiles: list[Tile]) -> tuple[list[int], list[list[Tile]]]:
    """Every index on an axis at which a tile starts or ends, and the tiles between each two."""
    spans = [tile.span(axis) for tile in tiles]
    cuts = sorted({index for span in spans for index in (span.start, span.stop)})
    bands: list[list[Tile]] = [[] for _ in cuts[1:]]
    for tile, span in zip(tiles, spans, strict=True):
        for band in bands[
            bisect.bisect_left(cuts, span.start) : bisect.bisect_left(cuts, span.stop)
        ]:
            band.append(tile)
    return cuts, bands


class _Reader:
    """Reads any run of values in no more memory than the run itself, however the tiles are cut."""

    def __init__(self, shape: Shape, tiles: list[Tile]) -> None:
        self._shape, self._width = shape, tiles[0].values.dtype.bits // 8
        self._cuts, self._bands = _bands(0, tiles)

    def read(self, buffer: memoryview, start: int) -> None:
        first, skipped = divmod(start, self._width)
        stop = -(-(start + len(buffer)) // self._width)
        if skipped or len(buffer) % self._width:
            whole_values = memoryview(bytearray((stop - first) * self._width))
            self.read(whole_values, first * self._width)
            buffer[:] = whole_values[skipped : skipped + len(buffer)]
            return
        for outer, along in _slabs(self._shape, first, stop):
            length = len(along) * math.prod(self._shape[len(outer) + 1 :]) * self._width
            rows = range(outer[0], outer[0] + 1) if outer else along
            near = slice(
                bisect.bisect_right(self._cuts, rows.start) - 1,
                bisect.bisect_left(self._cuts, rows.stop),
            )
            for tile in {t.offsets: t for t in itertools.chain(*self._bands[near])}.values():
                self._copy(tile, outer, along, buffer[:length])
            buffer = buffer[length:]

    def _copy(self, tile: Tile, outer: Shape, along: range, slab: memoryview) -> None:
        """Copy what a tile has of a slab. That part is one run of the tile's bytes."""
        axis, own = len(outer), tile.values.shape
        span = tile.span(axis)
        shared = range(max(along.start, span.start), min(along.stop, span.stop))
        if not shared or any(index not in tile.span(a) for a, index in enumerate(outer)):
            return
        start = self._width * sum(
            (index - tile.offsets[a]) * math.prod(own[a + 1 :])
            for a, index in enumerate((*outer, shared.start))
        )
        inner, step = self._shape[axis + 1 :], len(slab) // len(along)
        part = slab[(shared.start - along.start) * step : (shared.stop - along.start) * step]
        if own[axis + 1 :] == inner:
            tile.values.read_into(part, start)
            return
        import numpy as np  # only here, because `inspect` does not wait for it

        piece = np.empty((len(shared), *own[axis + 1 :]), f"u{self._width}")
        tile.values.read_into(piece.reshape(-1).view(np.uint8).data, start)
        box = [slice(s.start, s.stop) for s in map(tile.span, range(axis + 1, len(own)))]
        np.frombuffer(part, piece.dtype).reshape(-1, *inner)[(slice(None), *box)] = piece


def _slabs(shape: Shape, first: int, stop: int) -> Iterator[tuple[Shape, range]]:
    """Cut a run of values into boxes: an index on the outer axes, a range on the next, all else."""
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while first < stop:
        index = [first // step % length for step, length in zip(steps, shape, strict=True)]
        axis = next(a for a, step in enumerate(steps) if first % step == 0 and step <= stop - first)
        count = min((stop - first) // steps[axis], shape[axis] - index[axis])
        yield tuple(index[:axis]), range(index[axis], index[axis] + count)
        first += count * steps[axis]
