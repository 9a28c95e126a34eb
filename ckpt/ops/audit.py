"""`ckpt diff --with`: whether a model that anyone merged is base + adapter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ckpt import wording
from ckpt.adapters import embedded
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine import devices, executor
from ckpt.engine.measures import Measures
from ckpt.engine.recipes import Recipe, Rescale, Round
from ckpt.errors import CkptError
from ckpt.formats import dtypes, values
from ckpt.formats.tensor import LazyTensor
from ckpt.model import modelconfig, parameter_map, ties
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import ParameterMap
from ckpt.planning import adapter_repair, base_model, qlora
from ckpt.planning.base_model import BaseModel
from ckpt.planning.options import ReadOptions
from ckpt.store.checkpoint import Checkpoint

_STEP = {dtypes.BF16: 2.0**-7, dtypes.F16: 2.0**-10}  # from 1 to the next number
_FP32_STEP = 2.0**-20  # a few steps of fp32, whose sums each tool orders differently


@dataclass(frozen=True)
class Fault:
    name: str
    problem: str


@dataclass(frozen=True)
class Audit:
    ok: bool
    tensors: int
    adapted: int  # those among them that the adapters change
    faults: tuple[Fault, ...]
    survived_rounding: float | None = None  # the share of the update, as `merge` reports it


def audit(
    base: Checkpoint, merged: Checkpoint, sources: Sequence[Checkpoint], adapter_name: str | None
) -> Audit:
    for model in (base, merged):
        if model.kind == "adapter":
            message = f"{model.name} is an adapter. An audit takes the base, then the merged model."
            raise CkptError("wrong-kind", message, "ckpt diff BASE MERGED --with ADAPTER")
    read = ReadOptions(adapter_name=adapter_name)
    opened = base_model.open_base_model(base, ReadOptions(read.guard))
    usable = [adapter_repair.usable_source(source, read) for source in sources]
    loaded = opened.stages(usable, read)
    result = _audit(opened, loaded, merged)
    if not result.ok and any(each.stage.quantization for each in loaded):
        # Other tools merge a QLoRA into the unrounded weights, as --unrounded-base does.
        unrounded = _audit(opened, qlora.settle(loaded, read.guard, rounds_base=False), merged)
        return min(unrounded, result, key=_disorder)
    return result


def _disorder(each: Audit) -> tuple[int, int]:
    """Against the weights that were really meant, one mistake gives one kind of fault."""
    return len(each.faults), len({fault.problem for fault in each.faults})


def _audit(opened: BaseModel, loaded: Sequence[LoadedAdapter], merged: Checkpoint) -> Audit:
    applied = opened.with_stages(loaded)
    draft, untied = applied.draft, applied.untied
    found, faults = _line_up(draft, embedded.plain_tensors(merged), applied.parameters)
    config = merged.config or {}
    scales = config.get("model_type") in ties.FLAG_SCALES_OUTPUT
    if untied and not scales and modelconfig.lookup(config, "tie_word_embeddings") is True:
        faults.append(
            Fault("config.json", f"it still ties {wording.some(untied)}, which must differ")
        )

    recipes = draft.recipes
    suspects = {
        n: recipes[n]
        for n in found
        if recipes[n].updates or not values.same_values(recipes[n].source, found[n])
    }
    faults += [Fault(n, "it differs") for n, r in suspects.items() if not r.dtype.is_plain_float]
    exact = {n: replace(r, dtype=dtypes.F32) for n, r in suspects.items() if r.dtype.is_plain_float}
    tallies = {name: _Tally(recipes[name], found[name]) for name in exact}
    for name, data in executor.stream(exact, devices.Cpu()):
        tallies[name].add(np.frombuffer(data, np.float32))
    faults += [
        Fault(name, problem) for name, tally in tallies.items() if (problem := tally.problem())
    ]
    faults.sort(key=lambda fault: wording.natural_order(fault.name))
    adapted = len(draft.changed(opened.tensors))
    measures = sum((tally.measures for tally in tallies.values()), Measures())
    survived = None if faults else measures.survived
    return Audit(not faults, len(recipes), adapted, tuple(faults), survived)


def _line_up(
    draft: Draft, merged: dict[str, LazyTensor], parameters: ParameterMap
) -> tuple[dict[str, LazyTensor], list[Fault]]:
    """The merged model's tensor for each of ours, which another writer may spell differently."""
    in_memory = {parameters.translate(key): key for key in merged if key not in draft.recipes}
    embeddings = parameter_map.input_embeddings(draft.shapes())
    if len(embeddings) == 1 and not any(map(parameter_map.is_head, draft.recipes)):
        for head in filter(parameter_map.is_head, merged):  # a tied head that was written out
            draft.recipes[head] = draft.recipes[embeddings[0]]
    found, faults = {}, []
    for name, recipe in draft.recipes.items():
        tensor = merged.get(
            name if name in merged else in_memory.get(parameters.translate(name), "")
        )
        packed = (f"{name}_packed", f"{name}_blocks", f"{name.removesuffix('weight')}qweight")
        if tensor is None and any(key in merged for key in packed):
            faults.append(Fault(name, "it is quantized, so it cannot be compared"))
        elif tensor is None:
            needed = parameters.expected.keys() - parameters.optional
            is_unused = needed and parameters.translate(name) not in needed
            owners = [group[0] for group in parameters.ties if name in group[1:]]
            is_tied = owners and recipe == draft.recipes.get(owners[0])
            if recipe.updates or not (is_unused or is_tied or name.endswith("inv_freq")):
                faults.append(Fault(name, "it is missing"))
        elif tensor.shape != recipe.shape:
            faults.append(
                Fault(
                    name, f"it is {wording.shape(tensor.shape)}, not {wording.shape(recipe.shape)}"
                )
            )
        elif recipe.dtype.is_plain_float and not tensor.dtype.is_plain_float:
            faults.append(
                Fault(name, f"it is quantized ({tensor.dtype.name}), so it cannot be compared")
            )
        else:
            found[name] = tensor
    return found, faults


class _Tally:
    """One tensor against its exact value.

    A limit on each element alone would pass a model with no merge at all, since a typical update
    is less than one step of bf16. So the norm of the error is also held to that of ideal rounding.
    """

    def __init__(self, recipe: Recipe, found: LazyTensor) -> None:
        self._recipe, self._found, self._done = recipe, found, 0
        self._grid = max(recipe.dtype, found.dtype, key=lambda dtype: _STEP.get(dtype, 0))
        self._step = _STEP.get(self._grid, _FP32_STEP)
        self._error = self._ideal = self._update = self._applied = self._size = 0.0
        self._largest_excess = self._largest_update = 0.0

    def add(self, exact: values.Floats) -> None:
        got, before = (
            values.floats(t, self._done, len(exact)) for t in (self._found, self._recipe.source)
        )
        self._done += len(exact)
        finite = np.isfinite(exact) | (got != exact)  # a mask's -inf may stay as it is
        if not finite.all():
            exact, got, before = exact[finite], got[finite], before[finite]
        error, update = got - exact, exact - before
        self._error += _dot(error, error)
        ideal_error = values.rounded(exact, self._grid) - exact
        self._ideal += _dot(ideal_error, ideal_error)
        self._update += _dot(update, update)
        self._applied += _dot(got - before, update)
        self._size += _dot(exact, exact)
        excess = np.abs(error) - 4 * self._step * np.maximum(np.abs(exact), np.abs(before))
        self._largest_excess = max(self._largest_excess, float(excess.max(initial=0)))
        self._largest_update = max(self._largest_update, float(np.abs(update).max(initial=0)))

    @property
    def measures(self) -> Measures:
        return Measures(update=self._update, rounding=self._error if self._update else 0)

    def problem(self) -> str | None:
        error, ideal, update, size = map(
            math.sqrt, (self._error, self._ideal, self._update, self._size)
        )
        steps = self._recipe.updates
        # A tool may also round the base as it loads, the update before adding it, and DoRA's norms.
        margin = 1.05 if self._recipe.source.dtype == self._grid else 1.5
        margin += sum(0.5 for step in steps if isinstance(step, Round))
        if any(isinstance(step, Rescale) for step in steps):
            margin += 3
        allowed = margin * ideal + self._step * update + _FP32_STEP * size
        if (
            error <= allowed
            and self._largest_excess <= 4 * self._step * self._largest_update + 2.0**-24
        ):
            return None
        if not math.isfinite(error):
            return "it holds NaN or infinity"
        if not steps:
            is_stored = self._recipe.source.reader is None  # and not another method's merge
            where = ", where no LoRA applies" if is_stored else ""
            return f"it is {error / (size or 1):.2%} off{where}"
        share = self._applied / self._update if self._update else 1.0
        if abs(share) < 0.05:
            return "the update was not applied"
        if abs(share - 1) > 0.05:
            return f"the update was applied {share:.2f} times"
        return f"it is off by {error / (update or 1):.1%} of the update"


def _dot(first: values.Floats, second: values.Floats) -> float:
    return float(np.einsum("i,i", first, second))
