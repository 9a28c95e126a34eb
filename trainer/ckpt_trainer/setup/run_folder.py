"""Claiming a run folder, and choosing the checkpoint to go on from."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ckpt import wording
from ckpt.checks import finding, integrity
from ckpt.errors import CkptError
from ckpt.formats import filenames, paths
from ckpt.formats.ranks import training_state
from ckpt.store import atomic, disk, locate, ownership, retention, runs
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Training
from ckpt.store.scratch import Scratch
from ckpt_trainer.config import config_file
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.job import Job, Note

# A resume that changed these would no longer be the same run.
_FIXED = ("lora", "seed", "shuffle", "new_special_tokens", "train_parts")
_SETUP = (filenames.PARENTS, filenames.TOKENIZED)


@dataclass(frozen=True)
class Claim:
    scratch: Path  # for what lasts no longer than this process
    is_new: bool


@contextlib.contextmanager
def claimed(job: Job, note: Note) -> Iterator[Claim]:
    """Lock the run folder. If the run never gets to its first step, it is left as it was found."""
    folder = Path(job.config.output_dir)
    existed = os.path.lexists(folder)
    check_usable(folder, job.resume)
    with contextlib.ExitStack() as stack:
        try:
            disk.make_folder(folder)
            for text in stack.enter_context(retention.locked(folder)):
                note(text)
            stack.callback(_release, folder, existed)
            if not has_started(folder):
                _remove_setup(folder)  # of a start that was killed
                _refuse_taken(folder, _SETUP)
            scratch = stack.enter_context(contextlib.closing(Scratch(folder, "run")))
        except OSError as error:
            raise atomic.write_failure(folder, error) from error
        yield Claim(scratch.path, not has_started(folder))


def has_started(folder: Path) -> bool:
    return runs.is_ours(folder) or bool(runs.numbered_folders(folder))


def keep_config(config: TrainConfig, saved: Training | None, note: Note) -> None:
    """Write the config that `resume-train` reads. One with anybody's edits in it is set aside."""
    path, settings = Path(config.output_dir, filenames.RUN_CONFIG), config_file.as_json(config)
    if os.path.lexists(path):
        found = config_file.read(path) if runs.is_ours(path.parent) else {}
        if found == settings:
            return
        known = [settings, *([saved.config] if saved else [])]
        spellings = [
            config_file.encode({**each, "output_dir": found.get("output_dir")}) for each in known
        ]
        if path.is_symlink() or not found or path.read_bytes() not in spellings:
            note(ownership.set_aside(path, path.name))
    write_config(config)


def write_config(config: TrainConfig) -> None:
    path = Path(config.output_dir, filenames.RUN_CONFIG)
    atomic.replace_file(path, [config_file.encode(config_file.as_json(config))])


def choose_checkpoint(job: Job, note: Note) -> Checkpoint | None:
    """Find the newest checkpoint that verifies. None only for a run that never saved."""
    folder = Path(job.config.output_dir)
    run = runs.Run.at(folder)
    candidates = [save.checkpoint for save in reversed(run.saves)] if run else []
    for text in run.notes if run else ():
        note(text)
    if job.checkpoint:
        candidates = [each for each in candidates if each.folder.name == job.checkpoint]
    for checkpoint in candidates:
        findings = integrity.check(checkpoint, with_state=not job.weights_only)
        if damage := finding.first_error(findings):
            note(f"Skipping {checkpoint.name}. {damage.message}")
        elif checkpoint.training is None:
            note(f"Skipping {checkpoint.name}, which ckpt train did not write.")
        else:
            for each in findings:
                note(each.message)
            return checkpoint
    if job.checkpoint or runs.numbered_folders(folder):
        retry = wording.command("resume-train", folder, "--weights-only")
        raise CkptError(
            "file-corrupt",
            f"No checkpoint of {folder} verifies, and the run is never silently started again.",
            f"If only the optimizer state is damaged: {retry}\nOtherwise, start again in a new "
            "output_dir.",
        )
    return None


def check_has_state(checkpoint: Checkpoint) -> None:
    if checkpoint.manifest and training_state.INDEX not in checkpoint.manifest.files:
        command = wording.command("resume-train", checkpoint.name, "--weights-only")
        message = f"The optimizer state of {checkpoint.name} was stripped."
        raise CkptError("resume-weights-only", message, f"Go on with a new optimizer: {command}")


def reconciled(config: TrainConfig, saved: Training, note: Note) -> TrainConfig:
    """The config to resume with, its inputs found again if they moved together with the run."""
    folder, now = Path(config.output_dir), config_file.as_json(config)
    stages = [(len(each["after"]), bool(each["continue_from"])) for each in (now, saved.config)]
    # As it would be read today: an older run lacks the newer keys.
    then = config_file.overridden({"new_special_tokens": [], **saved.config}, ())
    if not config.train_parts:  # which `older_runs.as_started` says of a run without that key
        then["train_parts"] = []
    fixed = [key for key in _FIXED if now[key] != then[key]]
    if stages[0] != stages[1]:
        fixed.append("after or continue_from")
    if fixed:
        message = (
            f"A resume cannot change {', '.join(fixed)}: {folder} was trained with another value."
        )
        raise CkptError(
            "config-invalid",
            message,
            "Restore it, or start a new run with `after` or `continue_from`.",
        )
    # The stages were pinned at the start, and a base that is stored in 4 bits needs no setting.
    ignored = ("output_dir", "after", "continue_from", "load_in_4bit")
    for key, before in then.items():
        if key not in ignored and now.get(key, before) != before:
            note(f"{key} is now {now[key]!r}, and was {before!r}.")

    def found(name: str) -> str:
        return locate.after_move(name, saved.folder, folder)

    return replace(
        config,
        model_name_or_path=found(config.model_name_or_path),
        train_file=tuple(map(found, config.train_file)),
        eval_file=tuple(map(found, config.eval_file)),
        image_folder=config.image_folder and found(config.image_folder),
    )


def set_aside_later(folder: Path, step: int, note: Note) -> None:
    """Rename the checkpoints after `step`, whose place the resumed run takes."""
    run = runs.Run.at(folder)
    later = [save for save in run.saves if save.step > step] if run else []
    links = paths.links_below(folder) if later else {}
    for save in later:
        home = paths.real(folder) / save.checkpoint.home.name
        note(ownership.set_aside(save.checkpoint.home, f"step-{save.step}"))
        for link, target in links.items():
            if target.is_relative_to(home):
                note(f"Warning: {link} still names {home.name}, and no longer leads to it.")


def check_usable(folder: Path, may_resume: bool) -> None:
    """Refuse an output_dir that holds something which the run would replace."""
    if not os.path.lexists(folder):
        return
    was_claimed = (folder / filenames.RUN_LOCK).exists()
    if not folder.is_dir():
        raise CkptError("output-exists", f"{folder} is not a folder.", "Choose another output_dir.")
    run = runs.Run.at(folder)
    if runs.is_ours(folder) or (run and was_claimed and retention.own_checkpoints(run)):
        if not may_resume:
            command = wording.command("resume-train", folder)
            fix = f"Go on with it: {command}\nChoose another output_dir."
            raise CkptError("output-exists", f"{folder} already holds a run.", fix)
        return
    reserved = [filenames.RUN_CONFIG, filenames.CONFIG, filenames.ADAPTER_CONFIG]
    reserved += [each.name for each in runs.numbered_folders(folder)]
    log = folder / filenames.METRICS
    if not (was_claimed and log.is_file() and not log.stat().st_size):
        reserved.append(log.name)
    _refuse_taken(folder, reserved if was_claimed else [*reserved, *_SETUP])


def _refuse_taken(folder: Path, names: Iterable[str]) -> None:
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        message = f"{folder} holds {wording.some(taken)} that ckpt train did not write."
        raise CkptError("output-exists", message, "Choose another output_dir.")


def _release(folder: Path, existed: bool) -> None:
    with contextlib.suppress(OSError):  # the error that ended the run matters more
        if not has_started(folder):
            _remove_setup(folder)
            disk.remove(folder / filenames.RUN_LOCK)
            if not existed:
                disk.remove_empty_folder(folder)


def _remove_setup(folder: Path) -> None:
    """Delete the copied stages and the tokenized data, as far as they are as we wrote them."""
    for outer in (folder / name for name in _SETUP):
        if outer.is_dir() and not outer.is_symlink():
            for inner in sorted(outer.iterdir()):
                has_our_name = re.fullmatch("[0-9]+|continued|train|eval", inner.name)
                if has_our_name and ownership.is_as_written(inner):
                    ownership.discard(inner)
            if not any(outer.iterdir()):
                disk.remove_empty_folder(outer)
