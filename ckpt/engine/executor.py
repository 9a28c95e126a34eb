"""Streams a plan to disk: workers read and compute blocks, and one thread writes them in order."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ckpt.engine import blocks
from ckpt.engine.blocks import Buffers
from ckpt.engine.devices import Cpu, Device
from ckpt.engine.measures import Measures
from ckpt.engine.plan import Plan
from ckpt.engine.recipes import AddProduct, Recipe
from ckpt.errors import CkptError
from ckpt.formats import dtypes, safetensors, values
from ckpt.formats.source import Source
from ckpt.formats.tensor import Extent
from ckpt.store import atomic, disk
from ckpt.store.atomic import Staging

if TYPE_CHECKING:
    from ckpt.engine.arithmetic import Arithmetic

Progress = Callable[[int, int], None]  # bytes done, bytes in all
_SAMPLE_EVERY = 8
_WORTH_CLONING = 1 << 20


@dataclass(frozen=True)
class Written:
    staging: Staging
    measures: Measures

    def add(self, plan: Plan) -> None:
        """Write more files, which may be made from those that are there already."""
        _execute(plan, self.staging, Cpu(), None)


@contextlib.contextmanager
def writing(
    plan: Plan,
    target: Path,
    *,
    force: bool = False,
    device: Device | None = None,
    progress: Progress | None = None,
) -> Iterator[Written]:
    """Write a plan, and commit it after the block, which may raise or change the manifest."""
    with atomic.staged(target, size_bytes=plan.size_bytes, force=force) as staging:
        yield Written(staging, _execute(plan, staging, device or Cpu(), progress))
        staging.commit(plan.manifest)


def write(plan: Plan, target: Path) -> None:
    with writing(plan, target):
        pass


def _execute(plan: Plan, staging: Staging, device: Device, progress: Progress | None) -> Measures:
    measures, done, total = Measures(), 0, plan.weight_bytes
    with contextlib.ExitStack() as stack:
        pipeline = _Pipeline(device, stack, needs_torch=any(r.updates for r in plan.recipes))
        for file, recipes in plan.weight_files.items():
            with staging.create(file) as writer:
                entries = [(name, recipe.dtype, recipe.shape) for name, recipe in recipes.items()]
                phase = _phase_for_cloning(recipes, staging)
                writer.write(safetensors.encode_header(entries, phase))
                for block, data, measured in pipeline.run(recipes):
                    writer.write(data, None if phase is None else block.origin)
                    measures += measured
                    done += len(data)
                    if progress:
                        progress(done, total)
    for name, content in plan.other_files.items():
        staging.put(name, content)
    staging.sync()
    return measures


def _phase_for_cloning(recipes: dict[str, Recipe], staging: Staging) -> int | None:
    """Where in a disk block the data must start, for most copies to line up with their source."""
    gains: Counter[tuple[Source, int]] = Counter()
    position = 0
    for recipe in recipes.values():
        if (origin := _stored_whole(recipe)) and origin.source:
            gains[origin.source, (origin.offset - position) % disk.CLONE_BLOCK_BYTES] += (
                origin.length
            )
        position += recipe.size_bytes
    for (source, phase), size_bytes in gains.most_common(1):
        if size_bytes >= _WORTH_CLONING and phase % 8 == 0 and staging.can_clone_from(source):
            return phase
    return None


def _stored_whole(recipe: Recipe) -> Extent | None:
    source = recipe.source
    is_plain = recipe.is_copy and source.reader is None and len(source.extents) == 1
    return source.extents[0] if is_plain else None


def stream(recipes: dict[str, Recipe], device: Device) -> Iterator[tuple[str, memoryview]]:
    """The bytes that `write` would write, by tensor. Each piece is valid until the next."""
    with contextlib.ExitStack() as stack:
        pipeline = _Pipeline(device, stack, any(r.updates for r in recipes.values()))
        for block, data, _ in pipeline.run(recipes):
            yield block.name, data


@dataclass(frozen=True)
class _Block:
    name: str
    recipe: Recipe
    span: range  # bytes of a copy, rows of anything else
    stands_for: int  # the rows that it is measured on behalf of, or 0

    @property
    def origin(self) -> Extent | None:
        whole = _stored_whole(self.recipe)
        return whole and Extent(whole.source, whole.offset + self.span.start, len(self.span))


class _Pipeline:
    def __init__(self, device: Device, stack: contextlib.ExitStack, needs_torch: bool) -> None:
        self._device = device
        self._free = [Buffers(device) for _ in range(2 * device.workers + 2)]
        settings = stack.enter_context(contextlib.ExitStack())
        self._arithmetic: Future[Arithmetic] = Future()
        if needs_torch:  # which takes seconds to import, so the copies go ahead meanwhile
            importer = stack.enter_context(ThreadPoolExecutor(1))
            self._arithmetic = importer.submit(blocks.start_torch, device, settings)
        self._pool = ThreadPoolExecutor(device.workers, "ckpt-block")
        stack.callback(self._pool.shutdown, cancel_futures=True)

    def run(self, recipes: dict[str, Recipe]) -> Iterator[tuple[_Block, memoryview, Measures]]:
        """The bytes of these tensors in order. Each piece is valid until the next is asked for."""
        pending: deque[tuple[_Block, Future[tuple[memoryview, Measures]], Buffers]] = deque()
        upcoming = (
            block for name, recipe in recipes.items() for block in self._split(name, recipe)
        )
        while True:
            while self._free and (block := next(upcoming, None)):
                buffers = self._free.pop()
                pending.append((block, self._pool.submit(self._produce, block, buffers), buffers))
            if not pending:
                return
            oldest, result, buffers = pending.popleft()
            yield oldest, *result.result()
            self._free.append(buffers)

    def _split(self, name: str, recipe: Recipe) -> Iterator[_Block]:
        length, step = recipe.size_bytes, self._device.block_bytes
        if not recipe.is_copy:
            length, step = recipe.rows, blocks.rows_in_one(recipe, self._device)
        has_lora = any(isinstance(update, AddProduct) for update in recipe.updates)
        for index, (start, size) in enumerate(values.spans(length, step)):
            is_sample = has_lora and index % _SAMPLE_EVERY == 0
            stands_for = min(_SAMPLE_EVERY * step, length - start) if is_sample else 0
            yield _Block(name, recipe, range(start, start + size), stands_for)

    def _produce(self, block: _Block, buffers: Buffers) -> tuple[memoryview, Measures]:
        recipe, span = block.recipe, block.span
        if recipe.is_copy:
            data = buffers.get("source", len(span))
            recipe.source.read_into(data, span.start)
            return data, Measures()
        output, per_row = blocks.compute(
            recipe, span, buffers, self._arithmetic.result, block.stands_for > 0
        )
        if not values.is_finite(output, recipe.dtype):
            _explain_nonfinite(block, output)
        return output, per_row.times(block.stands_for)


def _explain_nonfinite(block: _Block, output: memoryview) -> None:
    """Raise, unless a cast or a sum has only passed on what was there, as in a mask."""
    recipe, span = block.recipe, block.span
    where = span.start * recipe.columns, len(span) * recipe.columns
    before, after = values.floats(recipe.source, *where), values.decode(output, recipe.dtype)
    for number, operand in enumerate(recipe.operands, 1):
        theirs = values.floats(operand.tensor, *where)
        if not (np.isfinite(theirs) | ((theirs == before) & (theirs == after))).all():
            message = f"{block.name} holds NaN or infinity in input number {number}."
            raise CkptError("tensor-nonfinite", message, "Use a checkpoint from before that.")
    if recipe.updates and not np.isfinite(before).all():
        message = f"{block.name} holds NaN or infinity before any update is added."
        raise CkptError("tensor-nonfinite", message, "Use a sound copy of the base.")
    if (np.isfinite(before) & ~np.isfinite(after)).any():
        message = f"{block.name} comes out with values that {recipe.dtype.name} cannot hold."
        fix = (
            "Use --dtype bfloat16 or float32."
            if recipe.dtype == dtypes.F16
            else "Check the inputs with `ckpt validate`."
        )
        raise CkptError("tensor-nonfinite", message, fix)
