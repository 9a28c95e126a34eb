"""What a recipe gives, as a lazy tensor that another recipe can start from."""

from __future__ import annotations

from ckpt.engine.devices import Cpu
from ckpt.engine.recipes import Recipe
from ckpt.formats.tensor import LazyTensor


def result_of(recipe: Recipe) -> LazyTensor:
    """The tensor that writing the recipe would store. Each read computes the blocks it touches."""
    if recipe.is_copy:
        return recipe.source
    stored, rows = recipe.source.dtype, recipe.source.elements // recipe.columns
    source_row, row = (dtype.size_bytes(recipe.columns) for dtype in (stored, recipe.dtype))
    # The executor's own blocks, since the last bit of a product can depend on its shape.
    step = rows if recipe.needs_all_rows else max(1, Cpu.block_bytes // max(source_row, row))

    def read(buffer: memoryview, start: int) -> None:
        from ckpt.engine.arithmetic import Arithmetic

        arithmetic = Arithmetic(Cpu())
        while len(buffer):
            first = start // row // step * step
            block = range(first, min(first + step, rows))
            source, output = (Cpu().allocate(len(block) * size) for size in (source_row, row))
            recipe.source.read_into(source, first * source_row)
            arithmetic.compute(recipe, block, source, output, measure=False)
            wanted = output[start - first * row :][: len(buffer)]
            buffer[: len(wanted)] = wanted
            buffer, start = buffer[len(wanted) :], start + len(wanted)

    return LazyTensor(recipe.dtype, recipe.shape, reader=read)
