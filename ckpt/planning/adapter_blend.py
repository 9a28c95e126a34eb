"""The weighted sum of adapters, checked against each other and against their base."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckpt.adapters import blending, matching
from ckpt.adapters.adapter import Adapter
from ckpt.adapters.stacking import Stacked
from ckpt.checks import blending as blend_checks
from ckpt.checks import stages
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine.plan import Plan
from ckpt.engine.results import unrounded
from ckpt.formats.tensor import LazyTensor
from ckpt.model.draft import Draft
from ckpt.model.ties import Ties
from ckpt.planning import adapter_files, adapter_repair, base_model, bases
from ckpt.planning.apply import apply_stages, check_stages
from ckpt.planning.options import OutputOptions, ReadOptions
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage, Root, Stage


@dataclass(frozen=True)
class AdapterBlend:
    plan: Plan
    summed: Stacked
    base_name: str | None
    ancestry: Lineage
    stage: Stage  # but for its id and name, which only the writing gives


def plan(
    sources: Sequence[Checkpoint],
    weights: Sequence[float],
    rank: int | None,
    base: Checkpoint | None,
    read: ReadOptions,
    output: OutputOptions,
) -> AdapterBlend:
    guard, draft = read.guard, base_model.draft_for_checks(base)
    loaded = [adapter_repair.read_stages([source], draft, read)[0] for source in sources]
    adapters = [each.adapter for each in loaded]
    guard.raise_if_blocking(blend_checks.same_base(loaded, base_is_given=read.base is not None))
    guard.raise_if_blocking(blend_checks.same_vocabulary(sources))
    _check_labels(sources, guard)
    draft, rows = _checked_on_base(loaded, base, draft, guard)

    originals = _originals(draft, adapters) if draft else None
    summed = blending.blend(adapters, weights, rank, originals, guard.report.changed)
    is_given = base is not None and read.base is not None
    name = base.lasting_name if base and is_given else bases.recorded_name(sources[0])
    revision = None if is_given else adapters[0].config.raw.get("revision")
    config = {**summed.config, "base_model_name_or_path": name, "revision": revision}
    recipes = {
        key: replace(recipe, dtype=output.dtype)
        if output.dtype and recipe.dtype.is_plain_float
        else recipe
        for key, recipe in summed.recipes.items()
    }
    members = tuple(replace(each.stage, weight=w) for each, w in zip(loaded, weights, strict=True))
    # Merging it on top of a member would count that training twice.
    held = tuple(member.id for member in members if member.weight and member.weight > 0)
    stage = Stage("", "", None, held, members, quantization=members[0].quantization)
    ancestry = loaded[0].ancestry or Lineage(Root(name))
    made = adapter_files.plan_files(config, recipes, ancestry.then(*members))
    companions = adapter_files.add_companions(made, loaded, base, guard, output.overrides)
    guard.warn(companions.lost_tokens(rows))
    return AdapterBlend(made, summed, name, ancestry, stage)


def _checked_on_base(
    loaded: Sequence[LoadedAdapter], base: Checkpoint | None, draft: Draft | None, guard: Guard
) -> tuple[Draft | None, int | None]:
    """Check each adapter alone. Returns what they were trained on, and the size of vocabulary."""
    held = stages.lineage_of(base) if base else None
    earlier, rows = list[Adapter](), None
    for each in loaded:
        complete = stages.with_ancestors([each], held)
        guard.raise_if_blocking(stages.check(complete, base, held))
        earlier = [stage.adapter for stage in complete[:-1]]
        applied = check_stages(draft, [*earlier, each.adapter], guard)
        rows = applied.vocabulary_size if applied else None
    return draft and apply_stages(draft, earlier).draft, rows


def _originals(base: Draft, adapters: Sequence[Adapter]) -> blending.Originals:
    found: dict[str, LazyTensor] = {}
    spread: set[str] = set()
    for adapter in (each for each in adapters if each.saved or each.tokens):
        draft = base.copy()
        parameters = matching.match(draft, adapter)
        Ties(draft, parameters)  # which gives a tied head a recipe
        for target in adapter.targets:
            stored_as = parameters.find(target)
            if stored_as and stored_as.key is None:
                spread.add(target)
            elif stored_as and stored_as.key in draft.recipes:
                found[target] = unrounded(draft.recipes[stored_as.key])

    def original(target: str) -> LazyTensor | None:
        if target in spread:
            raise blending.inexact(f"{target} was saved whole, and the base has it in pieces")
        return found.get(target)

    return original


def _check_labels(sources: Sequence[Checkpoint], guard: Guard) -> None:
    named = [(s.name, labels) for s in sources if (labels := (s.config or {}).get("id2label"))]
    for name, labels in named[1:]:
        if labels != named[0][1]:
            guard.refuse(
                "setting-conflict",
                f"{named[0][0]} and {name} were trained with other labels, so the rows of their "
                "heads do not mean the same.",
                "Blend only adapters for the same labels, in the same order.",
            )
