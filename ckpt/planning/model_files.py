"""A base model and its stages as the files that transformers loads."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from ckpt import wording
from ckpt.checks import fit, tokens
from ckpt.checks.finding import Finding, finding
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine.measures import Measures
from ckpt.engine.plan import Plan
from ckpt.formats import dtypes, filenames
from ckpt.model import architecture, modelconfig, precision, settings
from ckpt.model.draft import Draft
from ckpt.planning.base_model import BaseModel
from ckpt.planning.companions import card
from ckpt.planning.companions.collect import Companions
from ckpt.planning.options import OutputOptions
from ckpt.store import manifest

_LITTLE_SURVIVED = 0.7


def plan_model(
    opened: BaseModel, loaded: Sequence[LoadedAdapter], guard: Guard, output: OutputOptions
) -> tuple[Plan, Draft]:
    base = opened.checkpoint
    draft = opened.with_stages(loaded, guard).draft
    companions = Companions(base, guard, output.overrides)
    for each in loaded:
        companions.take_stage(each)
    if opened.code_folder:
        companions.take_code(opened.code_folder)
    if output.dtype is not None:
        precision.cast(draft, output.dtype)
    if any(each.adapter.head for each in loaded):
        _note_unnamed_labels(draft, companions)
    lineage = opened.lineage.then(*(each.stage for each in loaded))
    named = [each.adapter.config.base for each in loaded[:1]]
    plan = plan_files(draft, companions, lineage, named, is_trained=bool(loaded))
    guard.raise_if_blocking(tokens.not_cached(base, plan.other_files))
    plan.add_weights(
        "model", draft.recipes, output.shard_bytes, in_source_order=base.manifest is not None
    )
    return plan, draft


def plan_files(
    draft: Draft,
    companions: Companions,
    lineage: manifest.Lineage,
    base_names: Sequence[str | None] = (),
    *,
    is_trained: bool = True,
) -> Plan:
    """Settle the draft's config, and plan every file of a model but its weights."""
    output, base = companions.output, companions.base
    guard, by_tensors = output.guard, copy.deepcopy(draft.config)
    assert base is not None
    companions.change_config(draft.config)
    if companions.config.changes or filenames.CONFIG in output.overrides:
        guard.raise_if_blocking(fit.after_change(by_tensors, draft.config, draft.shapes()))
    if is_trained and architecture.scores_last_token(draft.config):
        _set_pad_token(draft, companions)
    companions.finish(draft.config)
    rows = modelconfig.vocabulary_size(draft.config)
    guard.raise_if_blocking(companions.lost_tokens(rows))
    if companions.tokenizer.current and companions.tokenizer.current.folder == base.home:
        guard.warn(tokens.carried_over(companions.tokenizer.current, rows))
    card.write(output, lineage, base.home, base_names, is_adapter=False, is_trained=is_trained)
    guard.report.changed += draft.notes
    made = manifest.Manifest("model", lineage, versions=manifest.library_versions(["torch"]))
    return Plan(made, other_files=output.files, ledger=output.ledger.entries)


def _note_unnamed_labels(draft: Draft, companions: Companions) -> None:
    labels = draft.config.get("id2label") or {}
    given = [*companions.config.changes, *companions.output.overrides.get(filenames.CONFIG, {})]
    if len(labels) > 1 and labels.get("0") == "LABEL_0" and not any("id2label" in k for k in given):
        draft.note(
            f"The head has {wording.count(len(labels), 'label')}, whose names the adapter does "
            "not store. To name them: --set id2label.0=NAME, and so on."
        )


def _set_pad_token(draft: Draft, companions: Companions) -> None:
    """Make the config's padding the tokenizer's, or a padded row is scored at the wrong token."""
    current, sections = companions.tokenizer.current, modelconfig.text_sections(draft.config)
    given = companions.output.overrides.get(filenames.CONFIG, {})
    if any(key.endswith("pad_token_id") for key in given):
        return
    before, pad = sections[-1].get("pad_token_id"), current and current.special_id("pad_token")
    if pad is not None and pad != before:
        for section in sections:
            section["pad_token_id"] = pad
        companions.output.ledger.overrule(filenames.CONFIG, "pad_token_id", "the tokenizer's wins")
        draft.note(
            f"pad_token_id is {pad} (was {settings.spelled(before)}), as in the tokenizer: the "
            "classifier finds the end of a padded row by it."
        )
    elif before is None:
        draft.note(
            "Nothing records a padding token, so this classifier takes only one row at a time. "
            "If training padded, give that token with --set pad_token_id=ID."
        )


def rounding_findings(measures: Measures, dtype: dtypes.DType) -> list[Finding]:
    survived = measures.survived
    if survived is None or survived >= _LITTLE_SURVIVED or dtype.bits > 16:
        return []
    remedy = "--dtype float32"
    if dtype == dtypes.BF16:
        remedy = "--dtype float16, which is 8 times finer at the same size, or " + remedy
    return [
        finding(
            "rounding-loss",
            f"The update is so small beside the weights that only {survived:.0%} of it survived "
            f"rounding to {dtype.name}. The merged model has lost much of the training.",
            f"Run this again with --force and {remedy}, and load the result in that dtype.",
        )
    ]
