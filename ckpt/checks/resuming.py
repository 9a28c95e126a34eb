"""The training state that transformers' Trainer leaves beside the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ckpt import wording
from ckpt.checks import contents, shard_contents
from ckpt.checks.catalog import RESUMABLE, codes_with
from ckpt.checks.finding import Finding, finding, first_error, from_error, has_policy
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.formats import filenames, paths, scan, sniff, weights
from ckpt.formats.ranks import shard_folders
from ckpt.formats.torch import torchfile
from ckpt.store import trainers
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.runs import has_our_state, parts_in


def stops_resume(findings: Iterable[Finding]) -> bool:
    return first_error(each for each in findings if not has_policy(each, RESUMABLE)) is not None


def fault(findings: Iterable[Finding], excused: Collection[str] = ()) -> Finding | None:
    """The first error in a save that another trainer has just made, or is about to resume from.

    Its own code may wrap the model again, while an adapter that learns nothing is worth a stop.
    """
    harmless = {*codes_with(RESUMABLE), "lora-embedded", "key-double-wrap"} - {"adapter-untrained"}
    return first_error(each for each in findings if each.code not in {*harmless, *excused})


def is_training_checkpoint(checkpoint: Checkpoint) -> bool:
    """Whether it is a save to resume from, and not the top folder of a finished run."""
    home = checkpoint.home
    parts = parts_in(home)
    is_our_output = (home / filenames.MANIFEST).exists() and filenames.TRAINER_STATE not in parts
    if (
        trainers.identify(checkpoint) is None
        and (is_our_output or checkpoint.is_sharded)
        and not paths.real(home).name.startswith("checkpoint-")
    ):
        return False  # no Trainer wrote it, so none of its files are owed
    if parts - {filenames.TRAINER_STATE} or trainers.identify(checkpoint) is trainers.OURS:
        return True
    by_trainer = parts or (home / "training_args.bin").exists()
    if by_trainer and "checkpoint" in paths.real(home).name.rpartition("-")[0]:
        return True
    with contextlib.suppress(CkptError):
        log = checkpoint.history
        return bool(
            log and log.step and log.step < (log.max_steps or 0) and not log.series("train_runtime")
        )
    return False


def missing_state(subject: Subject) -> Iterator[Finding]:
    home = subject.checkpoint.home
    parts = parts_in(home)
    if has_our_state(home) or subject.checkpoint.training:
        yield from _missing_from_ours(subject.checkpoint)
        return
    if filenames.TRAINER_STATE not in parts:
        yield finding(
            "save-incomplete",
            f"{home} has no {filenames.TRAINER_STATE}, which Trainer writes last. Resuming from it "
            "would fail, or silently start at step 0.",
            "Resume from an earlier checkpoint. The weights alone may still be usable.",
        )
        return
    earlier = "Resume from a checkpoint that has it, if that matters."
    if "optimizer state" not in parts:
        message = (
            f"{home} has no optimizer state. Trainer would resume with a new optimizer and "
            "schedule, and not say so."
        )
        yield finding("resume-weights-only", message, f"{earlier} save_only_model leaves it out.")
        return
    if "scheduler state" not in parts:
        message = (
            f"{home} has no scheduler state. Trainer would then skip the optimizer's too, start "
            "the schedule again, and not say so."
        )
        yield finding("resume-scheduler", message, earlier)
    ranks = sorted(int(n) for f in home.glob("rng_state_*.pth") if (n := f.stem[10:]).isdecimal())
    if "RNG state" not in parts or ranks != list(range(len(ranks))):
        message = (
            f"{home} lacks the RNG state of one rank or more, so a resume would differ from the "
            "uninterrupted run."
        )
        yield finding("resume-rng", message, earlier)


def _missing_from_ours(checkpoint: Checkpoint) -> Iterator[Finding]:
    if checkpoint.manifest is None:
        message = f"{checkpoint.name} has no {filenames.MANIFEST}, which is written last."
        yield finding("save-incomplete", message, "Use an earlier checkpoint of the run.")
    elif not any(map(filenames.is_our_state, checkpoint.manifest.files)):
        command = wording.command("resume-train", checkpoint.name, "--weights-only")
        message = f"The optimizer state of {checkpoint.name} was stripped."
        yield finding("resume-weights-only", message, f"To train on from it: {command}")


def state_readable(subject: Subject) -> Iterator[Finding]:
    _ = subject.checkpoint.history
    for path in _state_files(subject.checkpoint.home):
        try:
            # They hold any kind of object, so only their framing is checked.
            (weights.read_file if sniff.identify(path) == "safetensors" else torchfile.read)(path)
        except CkptError as error:
            yield from_error(error)


def state_bytes(subject: Subject) -> Iterator[Finding]:
    checkpoint = subject.checkpoint
    yield from contents.scan_findings(scan.scan_all(_state_files(checkpoint.home)))
    if not checkpoint.training:  # whose hashes cover its state
        try:
            shards = checkpoint.shards
        except CkptError:
            return  # which the checks of headers report
        if shards:
            yield from shard_contents.check(shards, with_adam=True)


def _state_files(home: Path) -> list[Path]:
    if shard_folders.holds_shards(home):
        return []
    return [
        path
        for path in sorted(home.iterdir())
        if filenames.is_training_state(path.name)
        and filenames.may_hold_tensors(path.name)
        and path.is_file()
    ]
