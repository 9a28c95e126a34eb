import random

import numpy as np
import pytest

from ckpt.formats import dtypes
from ckpt.formats.ranks.tiles import Tile, tiled
from ckpt.formats.tensor import LazyTensor
from tests.helpers import refused


def tile(whole, box, reads=None):
    data = whole[box].tobytes()

    def read(buffer, start):
        buffer[:] = data[start : start + len(buffer)]
        if reads is not None:
            reads.append(len(buffer))

    values = LazyTensor(dtypes.F32, whole[box].shape, reader=read)
    return Tile(tuple(each.start for each in box), values)


def boxes(box, draw, depth):
    """Cut in two, again and again, so that the cuts need not line up."""
    if not depth:
        return [box]
    axis = draw.randrange(len(box))
    start, stop = box[axis].start, box[axis].stop
    cut = draw.randint(start, stop)
    halves = [(*box[:axis], s, *box[axis + 1 :]) for s in (slice(start, cut), slice(cut, stop))]
    return [each for half in halves for each in boxes(half, draw, draw.randrange(depth))]


@pytest.mark.parametrize("seed", range(40))
def test_any_run_of_bytes_comes_back_and_nothing_else_is_read(seed):
    draw, reads = random.Random(seed), []
    shape = tuple(draw.choices(range(1, 7), k=draw.randint(1, 4)))
    whole = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    tiles = [tile(whole, box, reads) for box in boxes(tuple(slice(0, n) for n in shape), draw, 6)]
    joined = tiled("t", shape, draw.sample(tiles, len(tiles)))
    assert joined.read() == whole.tobytes()
    for _ in range(10):
        start = draw.randrange(whole.nbytes)
        length = draw.randint(0, whole.nbytes - start)
        reads.clear()
        assert joined.read(start, length) == whole.tobytes()[start : start + length]
        assert sum(reads) < length + 8


@pytest.mark.parametrize(
    "corners",
    [
        [(0, 0), (0, 2), (2, 0)],
        [(0, 0), (0, 2), (2, 0), (2, 0)],
        [(0, 0), (0, 2), (2, 0), (2, 1)],
        [(0, 0), (0, 2), (2, 0), (2, 3)],
        [(0, 0), (0, 2), (3, 0), (3, 2)],
    ],
)
def test_a_gap_or_an_overlap_is_refused(corners):
    whole = np.zeros((6, 6), "f4")
    with refused("zero-inconsistent", "gap"):
        tiled("t", (4, 4), [tile(whole, (slice(r, r + 2), slice(c, c + 2))) for r, c in corners])
