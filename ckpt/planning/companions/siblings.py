"""The files of a blend's later inputs. The output has the first's, and the ledger says so."""

from __future__ import annotations

from pathlib import Path

from ckpt import wording
from ckpt.checks.guard import Guard
from ckpt.engine.ledger import LedgerEntry
from ckpt.formats import filenames
from ckpt.model import settings
from ckpt.planning.companions.collect import Companions
from ckpt.store.checkpoint import Checkpoint


def enter(companions: Companions, sibling: Checkpoint) -> None:
    """Enter a sibling's files. Stops at a config that describes another model, and at weights."""
    output, first = companions.output, companions.base
    assert first is not None
    if sibling.home == first.home:
        return
    # Laying it over the first, as if it were a stage, shows in what it differs by meaning.
    trial = Companions(first, Guard(["setting-conflict", "side-weights"]), {})
    trial.take(sibling)
    read = {sibling.weights, *sibling.weight_files, sibling.folder / filenames.MANIFEST}
    differing, unblended = [], list[Path]()
    for entry in trial.output.ledger.entries:
        folder, state, reason = Path(entry.input), entry.state, entry.reason
        if folder not in {sibling.home, *(path.parent for path in read if path)}:
            continue
        if folder / entry.file not in read:
            if state == "used":
                state, reason = "unused", f"the output has that of {first.name}"
                differing += [] if entry.setting else [entry.file]
            _check_setting(companions, trial, sibling, entry)
            if entry.state == "used" and filenames.may_hold_tensors(entry.file):
                unblended.append(folder / entry.file)
        reason = reason.replace("the base", "the first input")
        output.ledger.record(folder, entry.file, state, reason, entry.setting)
    if unblended or any(each.code == "side-weights" for each in trial.output.guard.warnings):
        output.guard.refuse(
            "side-weights",
            f"{wording.some(unblended) or sibling.name} holds weights beside the model's, which "
            f"{first.name} does not have alike. They would not be blended.",
            "Going on keeps only those of the first input.",
        )
    if differing:
        output.note(
            f"{sibling.name} differs in {wording.some(differing, 5)}. The output has those of "
            f"{first.name}."
        )


def _check_setting(
    companions: Companions, trial: Companions, sibling: Checkpoint, entry: LedgerEntry
) -> None:
    output, key = companions.output, entry.setting
    first = companions.base.name if companions.base else None
    if entry.file == filenames.CONFIG and key and entry.state == "used":
        is_settled = companions.config.is_overridden(key)
        if not (is_settled or key.endswith("_token_id") or key == "label2id"):
            output.guard.refuse(
                "setting-conflict",
                f"{key} is {settings.spelled(trial.config.changes.get(key))} in {sibling.name}, "
                f"and {settings.spelled(companions.config.value(key))} in {first}. A model has "
                "only one.",
                f"Choose with --set {key}=VALUE. Going on takes the first input's.",
            )
