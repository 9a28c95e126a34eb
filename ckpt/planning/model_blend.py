"""The weighted sum of models, under the names and with the files of the first."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Sequence

from ckpt import wording
from ckpt.checks import blending
from ckpt.checks.guard import Guard
from ckpt.engine.plan import Plan
from ckpt.engine.recipes import Operand, Recipe
from ckpt.engine.results import unrounded
from ckpt.errors import CkptError
from ckpt.formats import values
from ckpt.formats.checksums import new_hash
from ckpt.model import live_names
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import ParameterMap
from ckpt.model.ties import Ties
from ckpt.planning import whole_model
from ckpt.planning.companions import siblings
from ckpt.planning.options import OutputOptions
from ckpt.planning.whole_model import WholeModel
from ckpt.store import fingerprint
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage, Root, Stage


def plan(
    sources: Sequence[Checkpoint], weights: Sequence[float], guard: Guard, output: OutputOptions
) -> Plan:
    """Plan the blend. Its lineage is a new root, whose fingerprint only the writing gives."""
    first = whole_model.open_model(sources[0], guard, output.dtype)
    others = [whole_model.open_model(source, guard) for source in sources[1:]]
    models, draft = [first, *others], first.draft
    _check_kinds(first, others)
    is_spelled_alike = all(each.draft.recipes.keys() == draft.recipes.keys() for each in others)
    parameters = None if is_spelled_alike else live_names.parameters_of(draft)
    ties = Ties(draft, parameters) if parameters else None
    terms = [draft.recipes]
    for other in others:
        theirs = _respelled(other.draft, draft, parameters) if parameters else other.draft.recipes
        guard.raise_if_blocking(blending.same_tensors(draft, other.name, theirs))
        guard.raise_if_blocking(blending.related_weights(draft, other.name, theirs))
        terms.append(theirs)
    guard.raise_if_blocking(blending.same_roots({m.name: m.opened.lineage for m in models}))
    guard.raise_if_blocking(blending.same_vocabulary(sources))
    _check_integers(draft, terms, guard)
    draft.recipes = {key: _sum([each[key] for each in terms], weights) for key in draft.recipes}
    if ties:
        ties.settle()

    if output.dtype is None and any(each.draft.dtype != draft.dtype for each in others):
        draft.note(f"The inputs differ in dtype. The output has the first's, {draft.dtype.name}.")
    if not math.isclose(total := math.fsum(weights), 1, abs_tol=1e-4):
        draft.note(f"The weights add up to {total:g} and not to 1, which scales the whole model.")
    companions = first.companions(guard, output)
    for other in others:
        siblings.enter(companions, other.checkpoint)
    members = tuple(map(_member, models, weights))
    return first.plan(companions, Lineage(Root(members=members)), output)


def _check_kinds(first: WholeModel, others: Sequence[WholeModel]) -> None:
    ours = first.draft.config.get("model_type")
    for other in others:
        if ours and (theirs := other.draft.config.get("model_type") or ours) != ours:
            message = f"{first.name} is a {ours} model, and {other.name} is a {theirs} model."
            raise CkptError("blend-mismatch", message, blending.SAME_BASE)


def _respelled(other: Draft, first: Draft, ours: ParameterMap) -> dict[str, Recipe]:
    """Another save's recipes under the first's keys, where loading makes them the same."""
    theirs = live_names.parameters_of(other, ours.model_class)
    Ties(other, theirs)  # which gives each tied name a recipe
    keys = {
        stored_as.key: ours.stored_parameters[name].key
        for name, stored_as in theirs.stored_parameters.items()
        if name in ours.stored_parameters
    }
    recipes = {keys.get(key) or key: recipe for key, recipe in other.recipes.items()}
    if ours.model_class is None:
        return recipes
    # Older saves hold buffers that the class has dropped since, and some hold a second head.
    if extra := [k for k in other.recipes.keys() - theirs.used_keys() if k not in first.recipes]:
        first.note(f"Left out of {other.name}, as the model ignores it: {_some(extra)}.")
    if lacking := first.recipes.keys() - recipes.keys() - ours.used_keys():
        first.note(f"As in {first.name}, since the model ignores it: {_some(lacking)}.")
    kept = {key: recipe for key, recipe in recipes.items() if key not in extra}
    return kept | {key: first.recipes[key] for key in lacking}


def _some(keys: Collection[str]) -> str:
    return wording.some(sorted(keys, key=wording.natural_order))


def _check_integers(draft: Draft, terms: Sequence[dict[str, Recipe]], guard: Guard) -> None:
    """Integers are ids, masks and counts, which have no mean."""
    differing = [
        key
        for key, recipe in draft.recipes.items()
        if not recipe.dtype.is_plain_float
        and not all(values.same_values(recipe.source, each[key].source) for each in terms)
    ]
    if tables := [key for key in differing if draft.recipes[key].source.elements > 1]:
        guard.refuse(
            "setting-conflict",
            f"The inputs differ in {_some(tables)}, which is stored as "
            f"{draft.recipes[tables[0]].dtype.name} and cannot be averaged.",
            "Going on takes the first input's.",
        )
    if differing:
        draft.note(f"As in {draft.name}, since integers are never averaged: {_some(differing)}.")


def _sum(recipes: Sequence[Recipe], weights: Sequence[float]) -> Recipe:
    first = recipes[0]
    if not first.dtype.is_plain_float:
        return first
    return Recipe.weighted_sum(list(map(Operand, map(unrounded, recipes), weights)), first.dtype)


def _member(model: WholeModel, weight: float) -> Stage:
    source, sample = model.checkpoint, fingerprint.take(model.opened.tensors)
    identity = new_hash(json.dumps(sample, sort_keys=True).encode()).hexdigest()
    step = source.training.step if source.training else None
    merged = model.opened.lineage.adapters
    return Stage(identity, source.lasting_name, step, members=merged, weight=weight)
