"""Claiming a run folder, and choosing the checkpoint to go on from."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ckpt import wording
from ckpt.checks import integrity
from ckpt.errors import CkptError
from ckpt.formats import filenames
from ckpt.formats.ranks import training_state
from ckpt.store import atomic, disk, locate, retention, runs
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Training
from ckpt_trainer.config import config_file
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.job import Job, Note

TOKENIZED = "tokenized"
# A resume that changed these would no longer be the same run.
_FIXED = ("lora", "seed", "shuffle")


@contextlib.contextmanager
def claimed(job: Job) -> Iterator[None]:
    """If the run never gets to its first step, the folder is left as it was found."""
    folder = Path(job.config.output_dir)
    existed, was_claimed = folder.exists(), (folder / retention.LOCK).exists()
    if existed:
        _check_usable(folder, job.resume, was_claimed)
    try:
        disk.make_folder(folder)
        lock = contextlib.ExitStack()
        lock.enter_context(retention.locked(folder))
    except OSError as error:
        raise atomic.write_failure(folder, error) from error
    with lock:
        try:
            if not has_started(folder):
                _remove_setup(folder)  # of a start that was killed
            yield
        finally:
            with contextlib.suppress(OSError):
                atomic.clear_all_leftovers(folder)
                if not has_started(folder):
                    _remove_setup(folder)
                    disk.remove(folder / retention.LOCK)
                    if not existed:
                        folder.rmdir()


def has_started(folder: Path) -> bool:
    return runs.is_ours(folder) or runs.Run.at(folder) is not None


def choose_checkpoint(job: Job, note: Note) -> Checkpoint | None:
    """The newest that verifies. None only for a run that never saved."""
    folder = Path(job.config.output_dir)
    run = runs.Run.at(folder)
    candidates = [save.checkpoint for save in reversed(run.saves)] if run else []
    if job.checkpoint:
        candidates = [each for each in candidates if each.folder.name == job.checkpoint]
    for checkpoint in candidates:
        findings = integrity.check(checkpoint, with_state=not job.weights_only)
        if damage := next((each for each in findings if each.severity == "error"), None):
            note(f"Skipping {checkpoint.name}. {damage.message}")
        elif checkpoint.training is None:
            note(f"Skipping {checkpoint.name}, which ckpt train did not write.")
        else:
            for each in findings:
                note(each.message)
            return checkpoint
    if candidates or job.checkpoint:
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
    stages = [
        len(each["after"]) + 0.5 * bool(each["continue_from"]) for each in (now, saved.config)
    ]
    if fixed := [key for key in _FIXED if now[key] != saved.config[key]] + [
        "after or continue_from"
    ] * (stages[0] != stages[1]):
        message = (
            f"A resume cannot change {', '.join(fixed)}: {folder} was trained with another value."
        )
        raise CkptError(
            "config-invalid",
            message,
            "Restore it, or start a new run with `after` or `continue_from`.",
        )
    ignored = ("output_dir", "after", "continue_from")  # the stages were pinned at the start
    for key, before in saved.config.items():
        if key not in ignored and now.get(key, before) != before:
            note(f"{key} is now {now[key]!r}, and was {before!r}.")

    def found(name: str) -> str:
        return locate.after_move(name, saved.folder, folder)

    return replace(
        config,
        model_name_or_path=found(config.model_name_or_path),
        train_file=tuple(map(found, config.train_file)),
        eval_file=tuple(map(found, config.eval_file)),
    )


def set_aside_later(folder: Path, step: int, note: Note) -> None:
    """Their names will be needed again. Nothing is deleted."""
    run = runs.Run.at(folder)
    for save in (save for save in (run.saves if run else ()) if save.step > step):
        old = save.checkpoint.home
        names = (
            old.with_name(f"set-aside-{number}-step-{save.step}") for number in itertools.count(1)
        )
        new = next(name for name in names if not name.exists())
        disk.rename(old, new)
        note(f"Moved {old} to {new}.")


def _check_usable(folder: Path, may_resume: bool, was_claimed: bool) -> None:
    elsewhere = "Choose another output_dir."
    if not folder.is_dir():
        raise CkptError("output-exists", f"{folder} is a file.", elsewhere)
    run = runs.Run.at(folder)
    is_ours = runs.is_ours(folder) or bool(run and was_claimed and retention.own_checkpoints(run))
    if is_ours and not may_resume:
        fix = f"Go on with it: {wording.command('resume-train', folder)}\n{elsewhere}"
        raise CkptError("output-exists", f"{folder} already holds a run.", fix)
    reserved = [filenames.RUN_CONFIG, filenames.CONFIG, filenames.ADAPTER_CONFIG]
    reserved += [] if was_claimed else [filenames.METRICS, filenames.PARENTS, TOKENIZED]
    taken = [name for name in reserved if (folder / name).exists()] + ["checkpoints"] * bool(run)
    if taken and not is_ours:
        message = f"{folder} holds {wording.some(taken)} that ckpt train did not write."
        raise CkptError("output-exists", message, elsewhere)


def _remove_setup(folder: Path) -> None:
    for name in (filenames.PARENTS, TOKENIZED, filenames.METRICS):
        if (folder / name).exists():
            disk.remove(folder / name)
