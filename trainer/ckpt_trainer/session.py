"""One rank's way from a job to a result: claim the run, set everything up, and enter the loop."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import filenames
from ckpt.formats.training_state import KINDS, SavedState
from ckpt.lora import architecture
from ckpt.lora.config import LoraConfig
from ckpt.ops.guard import Guard
from ckpt.store import atomic, disk, locate, modelconfig
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Training
from ckpt_trainer import (
    config_file,
    heap,
    loadable,
    model,
    origin,
    ranks,
    rng,
    run_folder,
    schedule,
    tensors,
)
from ckpt_trainer.config import TrainConfig
from ckpt_trainer.data.store import Dataset, Preparation
from ckpt_trainer.job import Event, Job, Note, OnEvent, TrainResult
from ckpt_trainer.loadable import Loadable
from ckpt_trainer.loop import Loop
from ckpt_trainer.metrics import MetricsLog
from ckpt_trainer.origin import Origin
from ckpt_trainer.ranks import Ranks
from ckpt_trainer.saver import Saver
from ckpt_trainer.schedule import Progress
from ckpt_trainer.strategy import Replicated

_DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class _Inputs:
    """Worked out once, by the first rank."""

    config: TrainConfig
    run_id: str
    origin: Origin
    data: Dataset
    eval_data: Dataset | None
    pad_id: int


def run(job: Job, on_event: OnEvent) -> TrainResult:
    with ranks.join(job.config.use_cpu) as group, contextlib.ExitStack() as stack:
        emit = on_event if group.is_first else lambda _: None

        def note(text: str) -> None:
            emit(Event("note", text))

        stack.enter_context(_out_of_memory_explained(job.config))
        group.on_first(lambda: stack.enter_context(run_folder.claimed(job)))
        folder = Path(job.config.output_dir)
        _check_shared(folder, group)
        chosen = group.on_first(
            lambda: (found := run_folder.choose_checkpoint(job, note)) and found.folder
        )
        checkpoint = Checkpoint.at(chosen) if chosen else None
        saved = checkpoint.training if checkpoint else None
        if (
            checkpoint
            and saved
            and saved.is_finished
            and not schedule.is_changed(job.config, saved)
        ):
            note(
                f"{folder} has finished already. To train on, raise max_steps or num_train_epochs."
            )
            return _result(
                job.config, Progress.of(job.config, 1, 0, saved), checkpoint.folder, None
            )

        inputs = group.on_first(lambda: _prepare_inputs(job, checkpoint, note))
        loop = _set_up(job, inputs, checkpoint, group, stack, emit, note)
        if group.device.type == "cpu":
            stack.enter_context(heap.retained())
        loop.run()
        return _result(inputs.config, loop.progress, loop.last_saved, checkpoint)


def _prepare_inputs(job: Job, checkpoint: Checkpoint | None, note: Note) -> _Inputs:
    config, folder, guard = job.config, Path(job.config.output_dir), Guard(job.allow)
    saved = checkpoint.training if checkpoint else None
    if checkpoint and saved:
        config = run_folder.reconciled(config, saved, note)
        if not job.weights_only:
            run_folder.check_has_state(checkpoint)
    elif run_folder.has_started(folder):
        note(f"{folder} has no checkpoint yet, so it starts at step 1.")
    if config.lora is not None:
        _note_if_unmergeable(config, note)
    if checkpoint and checkpoint.manifest and saved and not config.is_lora:
        start = Origin(
            saved.start, checkpoint.manifest.lineage, str(checkpoint.folder)
        )  # it is the model
    else:
        start = origin.prepare(
            config,
            folder,
            saved.start if saved else None,
            not run_folder.has_started(folder),
            guard,
            note,
        )
        _check_same_stages(start, checkpoint)
    for each in guard.warnings:
        note(f"Warning: {each.message}")

    source = locate.checkpoint(start.model, "train")
    with architecture.quiet():
        tokenizer = model.load_tokenizer(source.folder, config, job.trust_remote_code)
    settings = source.config or {}
    limit = modelconfig.lookup(settings, "max_position_embeddings", "n_positions")
    longest = config.max_length or min(
        _DEFAULT_MAX_LENGTH, limit if type(limit) is int else _DEFAULT_MAX_LENGTH
    )
    preparation = Preparation(
        config, tokenizer, longest, modelconfig.vocabulary_size(settings), note
    )
    expected = saved.data if saved and "data-changed" not in guard.allow else None
    tokenized = folder / run_folder.TOKENIZED
    data = preparation.prepare(config.train_file, tokenized / "train", expected)
    if saved and data.identity != saved.data:
        note("Warning: the data has changed, so samples may be repeated or skipped.")
    eval_data = (
        preparation.prepare(config.eval_file, tokenized / "eval") if config.eval_file else None
    )
    pad_id = next((n for n in (tokenizer.pad_token_id, tokenizer.eos_token_id) if n is not None), 0)
    pad_id = pad_id if pad_id < (preparation.vocabulary or pad_id + 1) else 0
    return _Inputs(
        config, saved.run if saved else secrets.token_hex(8), start, data, eval_data, pad_id
    )


def _check_same_stages(start: Origin, checkpoint: Checkpoint | None) -> None:
    if checkpoint is None or checkpoint.manifest is None:
        return
    if start.has_stages and start.lineage.adapters != checkpoint.manifest.lineage.adapters[:-1]:
        message = (
            f"The run's copies of the earlier stages are not what {checkpoint.name} was trained on."
        )
        raise CkptError("stage-missing", message, f"Restore the run's {filenames.PARENTS} folder.")


def _set_up(
    job: Job,
    inputs: _Inputs,
    checkpoint: Checkpoint | None,
    group: Ranks,
    stack: contextlib.ExitStack,
    emit: OnEvent,
    note: Note,
) -> Loop:
    config, folder = inputs.config, Path(inputs.config.output_dir)
    saved = checkpoint.training if checkpoint else None
    stack.enter_context(_repeatable(config, saved, group))
    progress = Progress.of(config, group.size, inputs.data.size, saved)
    schedule.learning_rate(
        config, progress
    )  # so that a wrong option fails before anything is written

    source = group.on_all(lambda: locate.checkpoint(inputs.origin.model, "train").folder)

    def build() -> object:
        with architecture.quiet():
            loaded = model.load(source, config, group.device, job.trust_remote_code)
            rng.seed(config.seed)
            return model.make_trainable(
                loaded, config, folder / filenames.PARENTS / origin.CONTINUED
            )

    strategy = Replicated(group.on_all(build), config, group)
    with architecture.quiet():
        files = group.on_all(lambda: Loadable(strategy, config, source, inputs.origin))
    rng.seed(config.seed, group.rank, progress.step)
    if checkpoint and saved:
        group.on_all(lambda: _restore(strategy, files, checkpoint, saved, job.weights_only, group))
        how = " with a new optimizer" if job.weights_only else ""
        note(f"Resuming from {checkpoint.name}{how}, at sample {saved.samples:,}.")
        if saved.world_size != group.size:
            note(
                f"It was saved by {wording.count(saved.world_size, 'rank')}, and goes on with "
                f"{group.size}."
            )
    trained = sum(parameter.numel() for parameter in strategy.parameters.values())
    note(
        f"Training {trained:,} parameters on {group.size} x {group.device.type}: "
        f"{wording.count(progress.total_steps, 'step')} of "
        f"{wording.count(progress.step_samples, 'sample')}."
    )

    log = None

    def begin() -> None:
        nonlocal log
        try:
            if (folder / origin.MERGED).exists():
                with contextlib.suppress(PermissionError):  # Windows keeps a mapped file
                    disk.remove(folder / origin.MERGED)
            run_folder.set_aside_later(folder, progress.step, note)
            log = stack.enter_context(
                contextlib.closing(MetricsLog(folder, progress.step, config.report_to))
            )
            atomic.replace_file(folder / filenames.RUN_CONFIG, config_file.encode(config))
        except OSError as error:
            raise atomic.write_failure(folder, error) from error

    group.on_first(begin)
    saver = stack.enter_context(
        contextlib.closing(Saver(folder, config, strategy, files, inputs.origin, group))
    )
    record = functools.partial(_record, inputs, group)
    last_saved = checkpoint.folder if checkpoint else None
    return Loop(
        config,
        group,
        strategy,
        progress,
        inputs.data,
        inputs.eval_data,
        inputs.pad_id,
        saver,
        record,
        log,
        emit,
        last_saved,
    )


def _restore(
    strategy: Replicated,
    files: Loadable,
    checkpoint: Checkpoint,
    saved: Training,
    weights_only: bool,
    group: Ranks,
) -> None:
    if weights_only:
        files.restore(strategy, checkpoint)
        return
    state = SavedState(checkpoint.folder)
    shapes = {name: tuple(parameter.shape) for name, parameter in strategy.parameters.items()}
    if differing := sorted(shapes.items() ^ state.shapes.items()):
        raise loadable.other_parameters(checkpoint, differing[0][0])
    for name in shapes:
        for kind in KINDS:
            tensors.fill(strategy.state(kind, name), state.whole(kind, name))
    strategy.restore_scalars(state.optimizer)
    if group.rank < saved.world_size:
        rng.restore(
            {name: tensors.load(t) for name, t in state.rng(group.rank).items()}, group.device
        )


def _record(inputs: _Inputs, group: Ranks, progress: Progress) -> Training:
    return Training(
        run=inputs.run_id,
        step=progress.step,
        total_steps=progress.total_steps,
        samples=progress.samples,
        total_samples=progress.total_samples,
        warmup_samples=progress.warmup_samples,
        tokens=progress.tokens,
        world_size=group.size,
        threads=torch.get_num_threads(),
        start=inputs.origin.start,
        data=inputs.data.identity,
        folder=str(Path(inputs.config.output_dir).resolve()),
        config=config_file.as_json(inputs.config),
        metrics=dict(progress.metrics),
    )


def _result(
    config: TrainConfig, progress: Progress, last: Path | None, resumed: Checkpoint | None
) -> TrainResult:
    return TrainResult(
        output_dir=config.output_dir,
        checkpoint=str(last) if last else None,
        kind="adapter" if config.is_lora else "model",
        finished=progress.is_finished,
        step=progress.step,
        total_steps=progress.total_steps,
        samples=progress.samples,
        tokens=progress.tokens,
        loss=progress.metrics.get("loss"),
        eval_loss=progress.metrics.get("eval_loss"),
        resumed_from=resumed.name if resumed else None,
    )


def _check_shared(folder: Path, group: Ranks) -> None:
    if group.size == 1:
        return
    probe = folder / group.on_first(lambda: f".probe.ckpt-{secrets.token_hex(8)}")
    group.on_first(probe.touch)

    def look() -> None:
        if not probe.exists():
            message = f"Rank {group.rank} does not see the same {folder} as the first rank."
            raise CkptError(
                "rank-failed", message, "Put output_dir on a file system that all nodes share."
            )

    group.on_all(look)


def _note_if_unmergeable(config: TrainConfig, note: Note) -> None:
    model.lora_config(config)  # wrong options fail now, and not after the model has loaded
    described = LoraConfig(config_file.as_json(config)["lora"], "`lora` in the config")
    if method := described.base_altering_init:
        note(
            f"Warning: {method} changes the base, so `ckpt merge` will not take this adapter as "
            "it is."
        )
    try:
        described.check_mergeable()
    except CkptError as error:
        note(f"Warning: {error.message}")


@contextlib.contextmanager
def _repeatable(config: TrainConfig, saved: Training | None, group: Ranks) -> Iterator[None]:
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    same_set_up = (
        saved and saved.world_size == group.size and saved.threads <= (os.cpu_count() or 1)
    )
    torch.set_num_threads(
        saved.threads if saved and same_set_up and group.device.type == "cpu" else threads
    )
    if config.full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(deterministic)


@contextlib.contextmanager
def _out_of_memory_explained(config: TrainConfig) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        passes = config.per_device_train_batch_size * config.gradient_accumulation_steps
        raise CkptError(
            "out-of-memory",
            f"The device ran out of memory: {str(error).partition(' If ')[0][:300]}",
            "The same steps in less memory: per_device_train_batch_size=1 "
            f"gradient_accumulation_steps={passes} gradient_checkpointing=true",
        ) from error
