"""One block of rows of a recipe: how many they are, and their way from the inputs to bytes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from ckpt.engine import sums
from ckpt.engine.devices import Device
from ckpt.engine.measures import Measures
from ckpt.engine.recipes import Recipe
from ckpt.formats import values
from ckpt.formats.tensor import LazyTensor

if TYPE_CHECKING:
    from ckpt.engine.arithmetic import Arithmetic

_BUFFER_STEP_BYTES = 1 << 18


class Buffers:
    """The memory for one block on its way through. It is reused, and grows if it must."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._held: dict[str, memoryview] = {}

    def get(self, use: str, size_bytes: int) -> memoryview:
        if use not in self._held or len(self._held[use]) < size_bytes:
            # Rounded up, or it would grow again for each tensor whose rows fill a little more.
            self._held[use] = self._device.allocate(size_bytes + -size_bytes % _BUFFER_STEP_BYTES)
        return self._held[use][:size_bytes]


def rows_in_one(recipe: Recipe, device: Device) -> int:
    if recipe.needs_all_rows:
        return recipe.rows
    block_bytes = device.block_bytes // max(1, len(recipe.operands))  # many need no more memory
    widest = max(recipe.dtype.bits, recipe.source.dtype.bits) // 8
    return max(1, block_bytes // (widest * recipe.columns))


def start_torch(device: Device, settings: contextlib.ExitStack) -> Arithmetic:
    """Import torch and set it up. Closing `settings` gives the calling program its own back."""
    from ckpt.engine import arithmetic

    settings.enter_context(arithmetic.exact_matmul)
    return arithmetic.Arithmetic(device)


def compute(
    recipe: Recipe,
    rows: range,
    buffers: Buffers,
    arithmetic: Callable[[], Arithmetic],
    measure: bool = False,
) -> tuple[memoryview, Measures]:
    """Give the stored bytes of these rows. `arithmetic` is called only where torch is needed."""
    first, elements = rows.start * recipe.columns, len(rows) * recipe.columns

    def read(tensor: LazyTensor, use: str) -> memoryview:
        block = buffers.get(use, tensor.dtype.size_bytes(elements))
        tensor.read_into(block, tensor.dtype.size_bytes(first))
        return block

    if recipe.operands:
        terms = [(read(o.tensor, f"operand {n}"), o) for n, o in enumerate(recipe.operands)]
        source = output = buffers.get("source", recipe.dtype.size_bytes(elements))
        sums.add_up(terms, source, recipe.dtype)
    else:
        source = output = read(recipe.source, "source")
    if recipe.dtype != recipe.start_dtype:
        output = buffers.get("output", recipe.dtype.size_bytes(elements))
    if recipe.updates:
        return output, arithmetic().compute(recipe, rows, source, output, measure)
    if recipe.dtype != recipe.start_dtype:
        values.cast(source, recipe.start_dtype, output, recipe.dtype)
    return output, Measures()
