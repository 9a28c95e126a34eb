"""The changes to a model's matrices as LoRA layers, one matrix at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ckpt.adapters import low_rank
from ckpt.adapters.adapter import LoraLayer
from ckpt.adapters.low_rank import Decomposition, Noise
from ckpt.engine import executor
from ckpt.engine.devices import Cpu
from ckpt.engine.executor import Progress
from ckpt.engine.recipes import Operand, Recipe
from ckpt.engine.spool import Spool
from ckpt.formats import dtypes
from ckpt.formats.tensor import LazyTensor
from ckpt.formats.values import Floats

SEARCHED_RANKS = (32, 256)  # tried in turn, where none is given
LISTED_RANKS = (4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Change:
    """A linear layer's weight, or a stack of experts' weights, before and after training."""

    name: str
    before: LazyTensor
    after: LazyTensor
    inputs_first: bool

    def matrices(self) -> Iterator[tuple[LazyTensor, LazyTensor]]:
        shape = self.after.shape[-2:]
        for start in range(0, self.after.elements, math.prod(shape)):
            yield self.before.part(start, *shape), self.after.part(start, *shape)


@dataclass
class Extracted:
    """One module's change. Without a layer, it is nothing but rounding, or not of low rank."""

    change: Change
    layer: LoraLayer | None = None
    is_low_rank: bool = True  # whether the layer leaves no more than rounding
    searched_rank: int = 0  # up to which its singular values are known
    squared_norm: float = 0.0
    squared_error: float = 0.0
    squared_errors: dict[int, float] = field(default_factory=dict)  # by rank, had it been given

    @property
    def module(self) -> str:
        """Its name as PEFT's config has it."""
        return self.change.name.removesuffix(".weight")


def extract(
    changes: Sequence[Change], rank: int | None, spool: Spool, progress: Progress | None
) -> list[Extracted]:
    """Factor each change at `rank`, or else at the rank that it has above the rounding noise."""
    search, results, done = _Search(rank), [], 0
    differences, total = _differences(changes), sum(c.after.size_bytes for c in changes)
    for change in changes:
        result, factors = Extracted(change), []
        for _, after in change.matrices():
            matrix, noise = next(differences), low_rank.rounding_noise(after)
            found, kept = search.decompose(matrix.T if change.inputs_first else matrix, noise)
            del matrix  # before the next one is read
            result.is_low_rank &= kept is not None and noise.explains(found, kept)
            result.searched_rank = max(result.searched_rank, len(found.squares))
            result.squared_norm += found.squared_error(0)
            result.squared_error += found.squared_error(kept or 0)
            for listed in (r for r in LISTED_RANKS if r <= (rank or r)):
                before = result.squared_errors.get(listed, 0)
                result.squared_errors[listed] = before + found.squared_error(listed)
            factors.append((found.left[:, : kept or 0].copy(), found.right[: kept or 0].copy()))
            done += after.size_bytes
            if progress:
                progress(done, total)
        if rank or result.is_low_rank:
            result.layer = _layer(change.name, factors, spool)
        results.append(result)
    return results


class _Search:
    def __init__(self, rank: int | None) -> None:
        self._rank = rank
        self._first = 0  # the modules of one model are alike, so each starts where the last ended

    def decompose(self, matrix: Floats, noise: Noise) -> tuple[Decomposition, int | None]:
        """Decompose it, and say how much to keep: None for a change that has no low rank."""
        if self._rank:
            return low_rank.decompose(matrix, self._rank), min(self._rank, *matrix.shape)
        for searched in SEARCHED_RANKS[self._first :]:
            found = low_rank.decompose(matrix, searched)
            kept = low_rank.rank_above(noise, found)
            if kept is not None and kept <= searched:
                break
        self._first = int(kept is None or kept > SEARCHED_RANKS[0])
        return found, kept


def _differences(changes: Sequence[Change]) -> Iterator[Floats]:
    """Each matrix after training less the same before. The next is read while this is in use."""
    recipes = {}
    for change in changes:
        for expert, (before, after) in enumerate(change.matrices()):
            name = f"{change.name}[{expert}]" if len(change.after.shape) > 2 else change.name
            terms = Operand(after, 1), Operand(before, -1)
            recipes[name] = Recipe.weighted_sum(terms, dtypes.F32)
    for name, blocks in itertools.groupby(executor.stream(recipes, Cpu()), lambda each: each[0]):
        yield _gathered((data for _, data in blocks), recipes[name].shape)


def _gathered(blocks: Iterator[memoryview], shape: tuple[int, ...]) -> Floats:
    matrix = np.empty(shape, np.float32)
    unfilled = matrix.data.cast("B")
    for data in blocks:
        unfilled[: len(data)] = data
        unfilled = unfilled[len(data) :]
    return matrix


def _layer(name: str, factors: Sequence[tuple[Floats, Floats]], spool: Spool) -> LoraLayer | None:
    """Lay out B and A as PEFT does: the experts' As stacked, and their Bs interleaved."""
    rank = max(len(a) for _, a in factors)
    if not rank:
        return None
    a = np.concatenate([np.pad(a, ((0, rank - len(a)), (0, 0))) for _, a in factors])
    b = np.stack([np.pad(b, ((0, 0), (0, rank - b.shape[1]))) for b, _ in factors], axis=2)
    module, _, parameter = name.rpartition(".")
    kept_a, kept_b = spool.keep(a), spool.keep(b.reshape(len(b), -1))
    return LoraLayer(module, module, parameter, kept_a, kept_b, rank, 1.0)
