"""Adapters on one base, as one adapter whose update is the weighted sum of theirs.

LoRAs add up by their ranks standing side by side. The update of a tensor that was saved whole is
its difference from the base's, so the base makes up what its savers' weights lack of 1.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ckpt import wording
from ckpt.adapters import stacking
from ckpt.adapters.adapter import Adapter, FullTensor, TokenRows
from ckpt.adapters.config import LoraConfig
from ckpt.engine.recipes import Operand, Recipe
from ckpt.errors import CkptError
from ckpt.formats import dtypes, values
from ckpt.formats.tensor import LazyTensor, concatenated
from ckpt.model import parameter_map

# The base's tensor for a name in memory: None if it has none.
Originals = Callable[[str], LazyTensor | None]


@dataclass(frozen=True)
class _Saver:
    adapter: Adapter
    weight: float
    saved: FullTensor


def blend(
    adapters: Sequence[Adapter],
    weights: Sequence[float],
    rank: int | None,
    originals: Originals | None,
    notes: list[str],
) -> stacking.Stacked:
    """Blend adapters at no more than `rank`. `originals` is None where the base is not at hand."""
    savers: dict[str, list[_Saver]] = defaultdict(list)
    for adapter, weight in zip(adapters, weights, strict=True):
        for saved in adapter.saved:
            savers[saved.target].append(_Saver(adapter, weight, saved))
    whole = _WholeTensors(len(adapters), originals)
    for target, group in savers.items():
        whole.add(target, group)
    notes += whole.notes()

    modules = sorted({module for each in adapters for module in each.config.modules_to_save})
    config = LoraConfig({"modules_to_save": modules}, "the blend")
    tokens = _token_rows(adapters, weights, originals)
    # A LoRA goes on top of what any of them saved whole, so those come first.
    stages = [Adapter("the blend", config, (), tuple(whole.saved), tokens)]
    for adapter, weight in zip(adapters, weights, strict=True):
        if weight:
            layers = tuple(replace(each, scale=each.scale * weight) for each in adapter.layers)
            stages.append(replace(adapter, layers=layers, saved=(), tokens=()))
    return stacking.stack(stages, rank, inexact, whole.recipes)


def inexact(reason: str) -> CkptError:
    message = f"No single adapter has the weighted sum of these updates: {reason}."
    return CkptError("blend-inexact", message, "Merge each into the base, and blend the models.")


class _WholeTensors:
    def __init__(self, adapters: int, originals: Originals | None) -> None:
        self._adapters, self._originals = adapters, originals
        self.saved: list[FullTensor] = []
        self.recipes: dict[str, Recipe] = {}
        self._with_base: list[str] = []
        self._new: list[str] = []
        self._integers: list[str] = []
        self._taken_as_frozen: list[str] = []

    def add(self, target: str, savers: list[_Saver]) -> None:
        savers = self._without_frozen(target, savers)
        first = savers[0].saved
        for other in savers[1:]:
            if other.saved.tensor.shape != first.tensor.shape:
                raise _mismatch(target, savers[0].adapter.name, first.tensor.shape, other)
        self.saved.append(first)
        if not first.tensor.dtype.is_plain_float:  # such as a count, which has no mean
            if not all(values.same_values(first.tensor, each.saved.tensor) for each in savers):
                self._integers.append(target)
            return
        operands = [Operand(saver.saved.tensor, saver.weight) for saver in savers]
        rest = _rest([saver.weight for saver in savers])
        if rest and self._originals is None and _may_be_frozen(savers):
            self._taken_as_frozen.append(target)
            return
        if rest:
            operands += self._from_base(target, savers, rest)
        self.recipes[target] = Recipe.weighted_sum(operands, dtypes.F32)

    def notes(self) -> list[str]:
        summed = [name for name in self.recipes if name not in (*self._with_base, *self._new)]
        said = {
            "Saved whole, and blended with the same weights": summed,
            "Saved whole, and blended as a difference from the base": self._with_base,
            "Not in the base, and so a weighted mean (of an embedding, only its new rows)": (
                self._new
            ),
            "As in the first adapter, since integers are never averaged": self._integers,
            "Assumed to be the base's own, which PEFT saves along": self._taken_as_frozen,
        }
        return [f"{text}: {wording.some(names)}." for text, names in said.items() if names]

    def _without_frozen(self, target: str, savers: list[_Saver]) -> list[_Saver]:
        """Keep one kind of an embedding or a head: a private copy, or the weight that is tied."""
        private = [saver for saver in savers if saver.saved.is_private]
        if not private or not parameter_map.is_embedding_or_head(target):
            return sorted(savers, key=lambda saver: not saver.saved.is_private)
        for saver in savers:
            if saver not in private:
                original = _original(self._originals, target)
                if not (original and values.same_values(original, saver.saved.tensor)):
                    raise inexact(
                        f"{private[0].adapter.name} trained a copy of {target}, and "
                        f"{saver.adapter.name} the weight itself"
                    )
        return private

    def _from_base(self, target: str, savers: list[_Saver], rest: float) -> list[Operand]:
        """The terms that give the base's tensor the weight `rest`."""
        shape, is_head = savers[0].saved.tensor.shape, savers[0].saved in savers[0].adapter.head
        is_new_head = is_head and self._originals is None
        original = None if is_new_head else _original(self._originals, target)
        if original and original.shape == shape:
            self._with_base.append(target)
            return [Operand(original, rest)]
        if len(savers) < self._adapters:
            has = f"is {wording.shape(original.shape)}" if original else "is absent"
            message = (
                f"{savers[0].adapter.name} brings its own {target}, {wording.shape(shape)}. For "
                f"another of the adapters it {has}."
            )
            raise CkptError("blend-mismatch", message, "Blend only adapters for the same outputs.")
        if abs(1 - rest) < 1e-9:
            raise inexact(f"the base has no {target} of that shape to measure its update from")
        # Where the base has nothing, the savers' weighted mean stands in for it.
        self._new.append(target)
        is_resized = original is not None and not is_head and original.shape[1:] == shape[1:]
        old = original if is_resized else None
        operands = [Operand(old.resized(*shape), rest)] if old else []
        for saver in savers:
            new_rows = _zeroed_up_to(saver.saved.tensor, old.elements if old else 0)
            operands.append(Operand(new_rows, rest * saver.weight / (1 - rest)))
        return operands


def _token_rows(
    adapters: Sequence[Adapter], weights: Sequence[float], originals: Originals | None
) -> tuple[TokenRows, ...]:
    """Blend single rows of an embedding, each of which is a small tensor that was saved whole."""
    trained: dict[str, dict[int, list[tuple[float, LazyTensor]]]] = defaultdict(dict)
    for adapter, weight in zip(adapters, weights, strict=True):
        for tokens in adapter.tokens:
            width = tokens.rows.shape[1]
            for number, index in enumerate(tokens.indices):
                row = tokens.rows.part(number * width, width)
                trained[tokens.module].setdefault(index, []).append((weight, row))
    for module, rows in trained.items():
        for index, terms in rows.items():
            if rest := _rest([weight for weight, _ in terms]):
                original, width = _original(originals, f"{module}.weight"), terms[0][1].elements
                if original is None or index >= original.shape[0]:
                    raise inexact(f"the base has no row {index:,} of {module} to blend it with")
                terms.append((rest, original.part(index * width, width)))

    def summed(rows: Sequence[list[tuple[float, LazyTensor]]]) -> values.Floats:
        return np.array([sum(w * values.floats(row) for w, row in terms) for terms in rows])

    blended = []
    for module, rows in trained.items():
        every = list(rows.values())
        shape = len(every), every[0][0][1].elements
        tensor = values.computed(shape, functools.partial(summed, every))
        blended.append(TokenRows(module, tuple(rows), tensor))
    return tuple(blended)


def _rest(weights: Sequence[float]) -> float:
    """What the weights lack of 1, beyond the rounding of a third or a seventh."""
    rest = 1 - math.fsum(weights)
    return rest if abs(rest) > 1e-9 else 0


def _may_be_frozen(savers: Sequence[_Saver]) -> bool:
    """Whether it is an embedding under a LoRA, which PEFT saves though it never trained."""
    first = savers[0].saved
    return parameter_map.is_embedding_or_head(first.target) and all(
        not each.saved.is_private
        and each.saved.side_file is None
        and values.same_values(each.saved.tensor, first.tensor)
        for each in savers
    )


def _original(originals: Originals | None, target: str) -> LazyTensor | None:
    if originals is None:
        message = (
            f"{target} was saved in place of the base's, so its update is its difference from "
            "that. With these weights the sum needs the base, which is not on this machine."
        )
        raise CkptError("base-unresolved", message, "Give it with --base.")
    return originals(target)


def _zeroed_up_to(tensor: LazyTensor, elements: int) -> LazyTensor:
    elements = min(elements, tensor.elements)
    zeros = LazyTensor(tensor.dtype, (0,)).resized(elements)
    return concatenated([zeros, tensor.part(elements, tensor.elements - elements)], tensor.shape)


def _mismatch(target: str, first: str, shape: tuple[int, ...], other: _Saver) -> CkptError:
    message = (
        f"{target} is {wording.shape(shape)} in {first}, and "
        f"{wording.shape(other.saved.tensor.shape)} in {other.adapter.name}."
    )
    return CkptError("blend-mismatch", message, "Blend only adapters for the same outputs.")
