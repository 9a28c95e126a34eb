"""Carrying out a recipe on a block of rows: in fp32, with the same torch code on every device."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ckpt.engine.devices import Device
from ckpt.engine.measures import Measures
from ckpt.errors import CkptError
from ckpt.formats import dtypes, values
from ckpt.formats.tensor import LazyTensor
from ckpt.lora import updates as u
from ckpt.lora.updates import Factor, Recipe


@contextlib.contextmanager
def exact_matmul() -> Iterator[None]:
    """Switch off TF32 and its CPU counterpart, which a calling program may have switched on."""
    cuda = torch.backends.cuda.matmul
    settings: list[tuple[Any, str, Any]] = [(cuda, "allow_tf32", False)]
    if hasattr(torch.backends, "fp32_precision"):  # since 2.9, and not to be mixed with the above
        backends = (cuda, getattr(torch.backends.mkldnn, "matmul"))  # noqa: B009
        settings = [(backend, "fp32_precision", "ieee") for backend in backends]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in settings]
    threads = torch.get_num_threads()
    try:
        for owner, name, value in settings:
            setattr(owner, name, value)
        yield
    finally:
        torch.set_num_threads(threads)
        for owner, name, value in before:
            setattr(owner, name, value)


class Arithmetic:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._threads = threading.local()
        self._load = functools.lru_cache(maxsize=16)(self._load_uncached)

    def compute(
        self, name: str, recipe: Recipe, rows: range, source: memoryview, output: memoryview
    ) -> Measures:
        """Fill `output`, which may be the same memory as `source`."""
        if not hasattr(self._threads, "scratch"):
            torch.set_num_threads(1)  # the workers are the parallelism
            self._threads.scratch = None
        before = _matrix(source, recipe.source.dtype, recipe.columns)
        after = _matrix(output, recipe.dtype, recipe.columns)
        updates = [update for update in recipe.updates if _overlap(update.rows, rows)]
        step = max(1, self._device.tile_elements // recipe.columns)
        if any(isinstance(update, u.Rescale) and update.by_column for update in updates):
            step = len(rows)

        # Measuring costs more than merging, so the first tile stands for the block.
        measured = any(isinstance(update, u.AddProduct) for update in updates)
        measures = Measures()
        with torch.no_grad(), self._device.stream():
            for start in range(0, len(rows), step):
                part = slice(start, start + step)
                sample = measures if measured and start == 0 else None
                self._tile(name, recipe, updates, rows[part], before[part], after[part], sample)
        return measures.times(len(rows) / min(step, len(rows)))

    def _tile(
        self,
        name: str,
        recipe: Recipe,
        updates: list[u.Update],
        rows: range,
        before: torch.Tensor,
        after: torch.Tensor,
        measures: Measures | None,
    ) -> None:
        stored = before.to(self._device.name, non_blocking=True)
        weights, spare = self._scratch(stored, recipe)
        weights.copy_(stored)
        for update in updates:
            if shared := _overlap(update.rows, rows):
                local = slice(shared.start - rows.start, shared.stop - rows.start)
                if measures is not None and isinstance(update, u.Round):
                    measures.rounding += _rounding(weights[local], update.dtype, spare[local])
                self._update(update, shared, weights[local], spare[local])
        if updates or recipe.dtype == dtypes.F16:
            _check_range(name, weights, recipe)
        if measures is not None:
            measures.weight += _squares(spare.copy_(stored))
            measures.update += _squares(spare.sub_(weights))
            measures.rounding += _rounding(weights, recipe.dtype, spare)
        # A GPU rounds first, so that half as much crosses the bus.
        after.copy_(weights if weights.is_cpu else weights.to(after.dtype), non_blocking=True)

    def _update(
        self, update: u.Update, rows: range, weights: torch.Tensor, spare: torch.Tensor
    ) -> None:
        own = slice(rows.start - update.rows.start, rows.stop - update.rows.start)

        def loaded(factor: Factor) -> torch.Tensor:
            return factor.view(self._load(factor.tensor)).to(weights.dtype)

        match update:
            case u.AddProduct():
                # Three steps and not one addmm, to round exactly where PEFT's merge does.
                torch.mm(loaded(update.left)[own], loaded(update.right), out=spare)
                weights.add_(spare.mul_(update.scale))
            case u.Add():
                weights.add_(loaded(update.values)[own] * update.scale)
            case u.Assign():
                weights.copy_(loaded(update.values)[own])
            case u.AssignTokens():
                inside = [n for n, index in enumerate(update.indices) if index in rows]
                targets = [update.indices[n] - rows.start for n in inside]
                weights[targets] = loaded(update.values)[inside]
            case u.Rescale(by_column=True):
                weights.mul_(loaded(update.magnitudes).T / weights.norm(dim=0, keepdim=True))
            case u.Rescale():
                weights.mul_(loaded(update.magnitudes)[own] / weights.norm(dim=1, keepdim=True))
            case u.Round():
                weights.copy_(weights.to(_torch_dtype(update.dtype)))

    def _scratch(self, like: torch.Tensor, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
        dtype = torch.float64 if recipe.dtype == dtypes.F64 else torch.float32
        held, needed = self._threads.scratch, like.numel()
        if held is None or held.dtype != dtype or held.shape[1] < needed:
            held = self._threads.scratch = torch.empty((2, needed), dtype=dtype, device=like.device)
        return held[0, :needed].view(like.shape), held[1, :needed].view(like.shape)

    def _load_uncached(self, tensor: LazyTensor) -> torch.Tensor:
        # A blocking copy, so that the result is safe to use from any stream.
        return torch.from_numpy(values.floats(tensor)).view(tensor.shape).to(self._device.name)


def _check_range(name: str, weights: torch.Tensor, recipe: Recipe) -> None:
    largest = max(abs(bound.item()) for bound in torch.aminmax(weights))
    if not math.isfinite(largest) and not recipe.updates:  # a mask may hold -inf
        largest = weights.nan_to_num(0, 0, 0).abs().max().item()
    if not math.isfinite(largest):
        message = f"{name} comes out with NaN or infinite values, from the base or the adapter."
        raise CkptError("tensor-nonfinite", message, "Find the source with `ckpt validate`.")
    if torch.tensor(largest, dtype=torch.float64).to(_torch_dtype(recipe.dtype)).isinf():
        message = f"{name} reaches {largest:.3g}, which {recipe.dtype.name} cannot hold."
        raise CkptError("tensor-nonfinite", message, "Use --dtype bfloat16 or --dtype float32.")


def _rounding(weights: torch.Tensor, dtype: dtypes.DType, spare: torch.Tensor) -> float:
    return _squares(spare.copy_(weights.to(_torch_dtype(dtype))).sub_(weights))


def _squares(tensor: torch.Tensor) -> float:
    return torch.dot(tensor.view(-1), tensor.view(-1)).item()


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _matrix(buffer: memoryview, dtype: dtypes.DType, columns: int) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=_torch_dtype(dtype)).view(-1, columns)


def _torch_dtype(dtype: dtypes.DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found
