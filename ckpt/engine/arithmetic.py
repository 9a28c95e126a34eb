"""Carrying out a recipe on a block of rows: in fp32, with the same torch code on every device."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable

import torch

from ckpt.engine import recipes as u
from ckpt.engine.devices import Device
from ckpt.engine.measures import Measures
from ckpt.engine.recipes import Factor, Recipe
from ckpt.formats import dtypes, values
from ckpt.formats.tensor import LazyTensor

# Changes some rows in place, given which of the update's own rows they are.
Step = Callable[[torch.Tensor, slice], object]


class _ExactMatmul:
    """Switches off TF32 and its CPU counterpart, which a calling program may have switched on.

    The settings belong to the process, so the last thread to leave gives the caller's back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._switch(self._undo)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    @staticmethod
    def _switch(undo: contextlib.ExitStack) -> None:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        if hasattr(torch.backends, "fp32_precision"):  # since 2.9, and not to be mixed with the old
            for backend in (torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul")):  # noqa: B009
                undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        else:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")


exact_matmul = _ExactMatmul()


class Arithmetic:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._threads = threading.local()
        self._load = functools.lru_cache(maxsize=16)(self._load_uncached)

    def compute(
        self, recipe: Recipe, rows: range, source: memoryview, output: memoryview, measure: bool
    ) -> Measures:
        """Fill `output`, which may be the same memory as `source`.

        Measuring costs more than merging, so the result is for an average row of the first tile.
        """
        if not hasattr(self._threads, "scratch"):
            torch.set_num_threads(1)  # the workers are the parallelism
            self._threads.scratch = None
        tile = min(len(rows), max(1, self._device.tile_elements // recipe.columns))
        tile = len(rows) if recipe.needs_all_rows else tile
        sources = _matrix(source, recipe.start_dtype, recipe.columns).split(tile)
        outputs = _matrix(output, recipe.dtype, recipe.columns).split(tile)
        measures = Measures()

        # Every torch call hands over the GIL, so all that can be is done once for the block.
        with torch.no_grad(), self._device.stream():
            weights = self._scratch(tile, recipe)
            steps = [
                (update, self._prepare(update, weights.dtype))
                for update in recipe.updates
                if _overlap(update.rows, rows)
            ]
            for start, before, after in zip(rows[::tile], sources, outputs, strict=True):
                if rows.stop - start < tile:
                    weights = weights[: rows.stop - start]
                # A GPU widens and rounds on its own side, so that half as much crosses the bus.
                stored = before if weights.is_cpu else before.to(weights.device, non_blocking=True)
                weights.copy_(stored)
                for update, step in steps:
                    _run(step, update.rows, weights, range(start, min(start + tile, rows.stop)))
                if measure and start == rows.start:
                    measures.weight = _squares(stored.float())
                    measures.update = _squares(weights - stored)
                    # The last rounding only: a later stage was trained on any before it.
                    measures.rounding = _squares(weights - weights.to(after.dtype))
                after.copy_(
                    weights if weights.is_cpu else weights.to(after.dtype), non_blocking=True
                )
        return measures.times(1 / tile)

    def _prepare(self, update: u.Update, dtype: torch.dtype) -> Step:
        def loaded(factor: Factor) -> torch.Tensor:
            return factor.view(self._load(factor.tensor)).to(dtype)

        match update:
            case u.AddProduct(scale=scale):
                left, right = loaded(update.left), loaded(update.right)
                return lambda weights, own: weights.addmm_(left[own], right, alpha=scale)
            case u.Add(scale=scale):
                addend = loaded(update.values)
                return lambda weights, own: weights.add_(addend[own], alpha=scale)
            case u.Assign():
                new = loaded(update.values)
                return lambda weights, own: weights.copy_(new[own])
            case u.AssignTokens():
                return functools.partial(_assign_tokens, update.indices, loaded(update.values))
            case u.Rescale(by_column=True):
                lengths = loaded(update.magnitudes).T
                return lambda weights, _: weights.mul_(lengths / weights.norm(dim=0, keepdim=True))
            case u.Rescale():
                lengths = loaded(update.magnitudes)
                return lambda weights, own: weights.mul_(
                    lengths[own] / weights.norm(dim=1, keepdim=True)
                )
            case u.Round():
                return lambda weights, _: weights.copy_(weights.to(_torch_dtype(update.dtype)))

    def _scratch(self, rows: int, recipe: Recipe) -> torch.Tensor:
        dtype = torch.float64 if recipe.dtype == dtypes.F64 else torch.float32
        held, needed = self._threads.scratch, rows * recipe.columns
        if held is None or held.dtype != dtype or len(held) < needed:
            held = self._threads.scratch = torch.empty(
                needed, dtype=dtype, device=self._device.name
            )
        scratch: torch.Tensor = held[:needed]
        return scratch.view(rows, recipe.columns)

    def _load_uncached(self, tensor: LazyTensor) -> torch.Tensor:
        # A blocking copy, so that the result is safe to use from any stream.
        return torch.from_numpy(values.floats(tensor)).view(tensor.shape).to(self._device.name)


def _run(step: Step, changes: range, weights: torch.Tensor, rows: range) -> None:
    """Apply a step to those of `rows` that it changes."""
    if shared := _overlap(changes, rows):
        if shared != rows:
            weights = weights[shared.start - rows.start : shared.stop - rows.start]
        step(weights, slice(shared.start - changes.start, shared.stop - changes.start))


def _assign_tokens(
    indices: tuple[int, ...], trained: torch.Tensor, weights: torch.Tensor, own: slice
) -> None:
    if inside := [n for n, index in enumerate(indices) if own.start <= index < own.stop]:
        weights[[indices[n] - own.start for n in inside]] = trained[inside]


def _squares(tensor: torch.Tensor) -> float:
    return torch.dot(tensor.view(-1), tensor.view(-1)).item()


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _matrix(buffer: memoryview, dtype: dtypes.DType, columns: int) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=_torch_dtype(dtype)).view(-1, columns)


def _torch_dtype(dtype: dtypes.DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found
