"""`train` and `resume`."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from ckpt import wording
from ckpt.checks.guard import Guard
from ckpt.errors import CkptError, plain_errors
from ckpt.formats import filenames, paths
from ckpt.formats.paths import PathLike
from ckpt.model import libraries
from ckpt.store import locate, runs, trainers
from ckpt_trainer.config import config_file
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.distributed import launch
from ckpt_trainer.hf_trainer import takeover
from ckpt_trainer.job import Event, Job, OnEvent, TrainResult

if TYPE_CHECKING:
    from ckpt_trainer.dry_run import DryRun


@overload
def train(
    config: PathLike | Mapping[str, Any] | TrainConfig,
    *overrides: str,
    resume: bool = False,
    nproc: int = 1,
    trust_remote_code: bool = False,
    allow: Collection[str] = (),
    on_event: OnEvent | None = None,
    dry_run: Literal[False] = False,
) -> TrainResult: ...


@overload
def train(
    config: PathLike | Mapping[str, Any] | TrainConfig,
    *overrides: str,
    resume: bool = False,
    nproc: int = 1,
    trust_remote_code: bool = False,
    allow: Collection[str] = (),
    on_event: OnEvent | None = None,
    dry_run: Literal[True],
) -> DryRun: ...


@plain_errors()
def train(
    config: PathLike | Mapping[str, Any] | TrainConfig,
    *overrides: str,
    resume: bool = False,
    nproc: int = 1,
    trust_remote_code: bool = False,
    allow: Collection[str] = (),
    on_event: OnEvent | None = None,
    dry_run: bool = False,
) -> TrainResult | DryRun:
    """Train from a YAML file, a mapping or a `TrainConfig`, with `key=value` overrides.

    With `resume`, a run that has started goes on. Under torchrun, every rank calls this.
    With `dry_run`, it loads no weights, writes nothing, and returns what would be trained.
    """
    settings, source, beside = config_file.given(config, overrides)
    built = config_file.anchored(config_file.build(settings, source), beside)
    job = Job(built, resume, trust_remote_code=trust_remote_code, allow=tuple(Guard(allow).allow))
    if dry_run:
        from ckpt_trainer.dry_run import run  # which imports torch and transformers

        with libraries.hub_kernels(allowed=False):
            return run(job, max(1, int(os.environ.get("WORLD_SIZE", nproc))))
    return _start(job, nproc, on_event)


@plain_errors()
def resume(
    run: PathLike | None = None,
    *overrides: str,
    config: PathLike | Mapping[str, Any] | None = None,
    weights_only: bool = False,
    nproc: int = 1,
    trust_remote_code: bool = False,
    allow: Collection[str] = (),
    on_event: OnEvent | None = None,
) -> TrainResult:
    """Go on with a run from its newest sound checkpoint, or from the one that `run` names.

    With `config`, `run` is a checkpoint of transformers' Trainer, and a new run takes it over.
    """
    allowed = tuple(Guard(allow).allow)
    if config is not None:
        settings, source, beside = config_file.given(config, overrides)
        taken, settings = takeover.plan(run, settings, int(os.environ.get("WORLD_SIZE", nproc)))
        built = config_file.anchored(config_file.build(settings, source), beside)
        job = Job(built, False, None, weights_only, trust_remote_code, allowed, taken)
        return _start(job, nproc, on_event)
    named = paths.real(paths.typed(run)) if run is not None else None
    in_run = named is not None and named.name.startswith("checkpoint-") and named.is_dir()
    folder = named.parent if named and in_run else locate.run_folder(run, "resume-train")
    if not runs.is_ours(folder):
        raise _not_ours(folder, named if in_run else None)
    path = folder / filenames.RUN_CONFIG
    settings = config_file.overridden(config_file.read(path), overrides)
    if any(override.startswith("output_dir=") for override in overrides):
        raise CkptError(
            "config-invalid", "A resume cannot change output_dir.", "Move the run folder instead."
        )
    built = replace(
        config_file.anchored(config_file.build(settings, str(path))), output_dir=str(folder)
    )
    checkpoint = named.name if named and in_run else None
    job = Job(built, True, checkpoint, weights_only, trust_remote_code, allowed)
    return _start(job, nproc, on_event)


def _start(job: Job, nproc: int, on_event: OnEvent | None) -> TrainResult:
    if nproc < 1:
        raise ValueError("nproc must be at least 1")
    listener = functools.partial(_tell, on_event)
    # DeepSpeed patches torch for as long as its process lives, so it gets one of its own.
    if nproc > 1 or (job.config.stage and "RANK" not in os.environ):
        return launch.launch(job, nproc, listener)

    from ckpt_trainer import session  # which imports torch and transformers

    return session.run(job, listener)


def _tell(on_event: OnEvent | None, event: Event) -> None:
    """Pass an event to the listener. Its failure to print must not cost a save."""
    try:
        if on_event:
            on_event(event)
    except (OSError, UnicodeError) as error:
        warnings.warn(f"on_event failed, and the run goes on: {error!r}", stacklevel=1)


def _not_ours(folder: Path, named: Path | None) -> CkptError:
    """Explain what the folder is instead. `named` is the checkpoint that was asked for, if any."""
    found = runs.Run.at(folder)
    saves = [save for save in found.saves if save.checkpoint.home == named] if found else []
    save = saves[0] if saves else found and found.newest_whole
    trainer = trainers.identify(save.checkpoint) if save else None
    if save and trainer and trainer is not trainers.OURS:
        what = f"{named} is a checkpoint" if saves else f"{folder} is a run"
        message = f"{what} of {trainer.name}, not of ckpt train."
        takeover.refuse_untrainable(save.checkpoint, save.checkpoint.config)
        home = save.checkpoint.home
        fix = (
            f"Resume it there: {trainer.resume_command(home)}\nOr take it over: "
            + wording.command("resume-train", home, "--config", "CONFIG.yaml")
        )
        return CkptError("wrong-kind", message, fix)
    command = wording.command("train", "CONFIG.yaml", f"output_dir={folder}", "--resume")
    message = f"{folder} has no {filenames.RUN_CONFIG} that ckpt train wrote for a run there."
    return CkptError("not-found", message, f"Give the run's config again: {command}")
