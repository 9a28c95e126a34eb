"""A base model and its stages as the files that transformers loads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckpt.checks import tokens
from ckpt.checks.finding import Finding, finding
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine.measures import Measures
from ckpt.engine.plan import Plan
from ckpt.formats import dtypes
from ckpt.model import modelconfig
from ckpt.model.companions import Companions
from ckpt.model.draft import Draft
from ckpt.model.tokenizer import Tokenizer
from ckpt.planning.base_model import BaseModel
from ckpt.planning.options import OutputOptions
from ckpt.store import manifest

_LITTLE_SURVIVED = 0.7


def plan_model(
    opened: BaseModel, loaded: Sequence[LoadedAdapter], guard: Guard, output: OutputOptions
) -> tuple[Plan, Draft]:
    base, lineage, dtype = opened.checkpoint, opened.lineage, output.dtype
    draft, companions = opened.with_stages(loaded, guard).draft, Companions(base)
    for each in loaded:
        companions.take_changes_from(each.checkpoint.home)
    if dtype is not None:
        for name, recipe in draft.recipes.items():
            if recipe.dtype.is_plain_float:
                draft.recipes[name] = replace(recipe, dtype=dtype)
        if draft.config:
            modelconfig.set_dtype(draft.config, dtype)
    companions.set_config(draft.config)
    if opened.code_folder:
        companions.take_code_from(opened.code_folder)
    if companions.tokenizer.folder != base.home:
        rows = modelconfig.vocabulary_size(draft.config)
        guard.raise_if_blocking(tokens.new_tokens(companions.tokenizer, Tokenizer(base.home), rows))
    guard.raise_if_blocking(tokens.not_cached(base, companions.files))
    guard.report.changed += [*draft.notes, *companions.notes]

    lineage = lineage.then(*(each.stage for each in loaded))
    plan = Plan(manifest.Manifest("model", lineage, versions=manifest.library_versions(["torch"])))
    plan.other_files.update(companions.files)
    plan.add_weights(
        "model", draft.recipes, output.shard_bytes, in_source_order=base.manifest is not None
    )
    return plan, draft


def rounding_findings(measures: Measures, dtype: dtypes.DType) -> list[Finding]:
    survived = measures.survived
    if survived is None or survived >= _LITTLE_SURVIVED or dtype.bits > 16:
        return []
    remedy = "--dtype float32"
    if dtype == dtypes.BF16:
        remedy = "--dtype float16, which is 8 times finer at the same size, or with " + remedy
    return [
        finding(
            "rounding-loss",
            f"The update is so small beside the weights that only {survived:.0%} of it survived "
            f"rounding to {dtype.name}. The merged model may do worse than base + adapter.",
            f"Run this again with {remedy}, and load the result in that dtype.",
        )
    ]
