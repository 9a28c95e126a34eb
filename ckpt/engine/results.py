"""What a recipe gives, as a lazy tensor that another recipe can start from."""

from __future__ import annotations

import contextlib
import functools

from ckpt.engine import blocks
from ckpt.engine.devices import Cpu
from ckpt.engine.recipes import Recipe
from ckpt.formats.tensor import LazyTensor


def result_of(recipe: Recipe) -> LazyTensor:
    """The tensor that writing the recipe would store. Each read computes the blocks it touches."""
    if recipe.is_copy:
        return recipe.source
    row_bytes = recipe.dtype.size_bytes(recipe.columns)
    # The executor's own blocks, since the last bit of a product can depend on its shape.
    step = blocks.rows_in_one(recipe, Cpu())

    def read(buffer: memoryview, start: int) -> None:
        buffers = blocks.Buffers(Cpu())
        while len(buffer):
            first = start // row_bytes // step * step
            rows = range(first, min(first + step, recipe.rows))
            with contextlib.ExitStack() as settings:
                arithmetic = functools.partial(blocks.start_torch, Cpu(), settings)
                output, _ = blocks.compute(recipe, rows, buffers, arithmetic)
            wanted = output[start - first * row_bytes :][: len(buffer)]
            buffer[: len(wanted)] = wanted
            buffer, start = buffer[len(wanted) :], start + len(wanted)

    return LazyTensor(recipe.dtype, recipe.shape, reader=read)


def unrounded(recipe: Recipe) -> LazyTensor:
    """The same, but without a mere cast, which would cost master weights their precision."""
    return result_of(recipe) if recipe.updates or recipe.operands else recipe.source
