"""One rank's way from a job to a result: claim the run, set everything up, and enter the loop."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from ckpt import wording
from ckpt.engine import heap
from ckpt.errors import CkptError
from ckpt.formats import filenames, paths
from ckpt.formats.ranks.training_state import KINDS, SavedState
from ckpt.formats.tensor import LazyTensor
from ckpt.model import libraries
from ckpt.store import atomic, disk, locate, runs, watch
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Quantization, Training
from ckpt_trainer.config import config_file
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data.processor import Processor
from ckpt_trainer.distributed import ranks
from ckpt_trainer.distributed.ranks import Ranks
from ckpt_trainer.failures import BatchTooLarge
from ckpt_trainer.hf_trainer import foreign_state
from ckpt_trainer.job import Event, Job, Note, OnEvent, TrainResult
from ckpt_trainer.loop import Loop
from ckpt_trainer.memory import out_of_memory
from ckpt_trainer.saving import exporter
from ckpt_trainer.saving.exporter import WeightExporter
from ckpt_trainer.saving.metrics import MetricsLog, trackers
from ckpt_trainer.saving.saver import Saver
from ckpt_trainer.setup import (
    continued,
    four_bits,
    model,
    origin,
    run_folder,
    trainable,
    vocabulary,
)
from ckpt_trainer.setup.inputs import Inputs, length_warnings, prepare
from ckpt_trainer.setup.run_folder import Claim
from ckpt_trainer.step import machine, rng, schedule
from ckpt_trainer.step.micro_batches import MicroBatchRunner
from ckpt_trainer.step.prefetch import Prefetcher
from ckpt_trainer.step.schedule import Progress
from ckpt_trainer.strategies import tensors, zero
from ckpt_trainer.strategies.replicated import Replicated
from ckpt_trainer.strategies.strategy import Strategy


def run(job: Job, on_event: OnEvent) -> TrainResult:
    kernels = libraries.hub_kernels(allowed=model.asks_for_hub_kernels(job.config))
    with ranks.join(job.config) as group, kernels:
        return out_of_memory.explained(job.config, group, lambda: _run(job, group, on_event))


def _run(job: Job, group: Ranks, on_event: OnEvent) -> TrainResult:
    emit = on_event if group.is_rank0 else lambda _: None
    note, warn = _noting(emit), _noting(emit, "warning")

    with contextlib.ExitStack() as stack:
        claim = group.run_on_rank0(lambda: stack.enter_context(run_folder.claimed(job, note)))
        folder = Path(job.config.output_dir)
        group.run_on_all_ranks(lambda: _check_shared(claim, group))
        chosen = group.run_on_rank0(
            lambda: (found := run_folder.choose_checkpoint(job, note)) and found.folder
        )
        checkpoint = Checkpoint.at(chosen) if chosen else None
        saved = checkpoint.training if checkpoint else None
        if (
            checkpoint
            and saved
            and saved.is_finished
            and not schedule.is_changed(job.config, saved, _length_keys(job.config))
        ):
            for text in length_warnings(job.config):
                warn(text)
            note(
                f"{folder} has finished already. To train on, raise {_length_keys(job.config)[-1]}."
            )
            return _result(
                job.config, Progress.of(job.config, 1, 0, saved), checkpoint.folder, None
            )

        group.run_on_rank0(lambda: list(trackers(job.config)))  # before the model loads
        inputs = group.run_on_rank0(lambda: prepare(job, claim, checkpoint, group.size, note, warn))
        stack.enter_context(machine.prepared(inputs.config, saved, group, note))
        loop = _set_up(job, claim, inputs, checkpoint, group, stack, emit)
        loop.run()
        return _result(inputs.config, loop.progress, loop.last_saved, checkpoint)


def _length_keys(config: TrainConfig) -> tuple[str, ...]:
    """Name the settings that can change the run's length. The last is the one in force."""
    return ("max_steps",) if config.max_steps else ("max_steps", "num_train_epochs")


def _noting(emit: OnEvent, kind: Literal["note", "warning"] = "note") -> Note:
    return lambda text: emit(Event(kind, text))


def _set_up(
    job: Job,
    claim: Claim,
    inputs: Inputs,
    checkpoint: Checkpoint | None,
    group: Ranks,
    stack: contextlib.ExitStack,
    emit: OnEvent,
) -> Loop:
    config, note = inputs.config, _noting(emit)
    saved = checkpoint.training if checkpoint else None
    progress = Progress.of(config, group.size, inputs.data.size, saved)
    if job.takeover:
        progress.skip_to(job.takeover.step)
    learning_rate = schedule.learning_rate(config, progress)  # a wrong option fails early
    source = group.run_on_all_ranks(lambda: locate.checkpoint(inputs.origin.model, "train").folder)
    with libraries.quiet(), watch.watching(watch.Watch()) as loaded:
        watch.add(source)  # transformers reads its files one after another, by name
        strategy, rounding = _strategy(job, inputs, source, group)
        trainable.check_is_reached(strategy.model, config, inputs.data.images is not None)
        processor = group.run_on_all_ranks(lambda: _processor(inputs, source))
        group.run_on_all_ranks(loaded.raise_if_changed)
        if taken := job.takeover:
            group.run_on_all_ranks(
                lambda: foreign_state.adopt_config(strategy.model, taken.checkpoint)
            )
        files = group.run_on_all_ranks(
            lambda: WeightExporter(
                strategy, config, source, inputs.origin, inputs.vocabulary, processor
            )
        )
        if not strategy.loss.is_chunked:
            note("The model's head is more than a matrix product, so its logits are held whole.")
    rng.seed(config.seed, group.rank, progress.step)
    if group.device.type == "cpu":
        stack.enter_context(heap.retained())
    images = stack.enter_context(contextlib.closing(Prefetcher(processor))) if processor else None
    micro_batches = MicroBatchRunner(config, group, strategy, inputs.pad_id, note, images)
    try:
        micro_batches.try_longest(inputs.data)
    except BatchTooLarge:
        if not (job.takeover or checkpoint):
            # For the resume-train command that the report gives. Only this rank may have failed.
            with contextlib.suppress(OSError):
                if not runs.is_ours(Path(config.output_dir)):
                    run_folder.write_config(config)
        raise
    if checkpoint and saved:
        group.run_on_all_ranks(
            lambda: _restore(strategy, files, checkpoint, saved, job.weights_only, group)
        )
        how = " with a new optimizer" if job.weights_only else ""
        note(f"Resuming from {checkpoint.name}{how}, at sample {saved.samples:,}.")
        if saved.world_size != group.size:
            before = wording.count(saved.world_size, "rank")
            note(f"It was saved by {before}, and goes on with {group.size}.")
    if job.takeover:
        theirs, rate = job.takeover.checkpoint, learning_rate(progress.samples)
        note(f"Taking over {theirs.name} at step {progress.step:,}.")
        for text in group.run_on_all_ranks(
            lambda: foreign_state.load(strategy, theirs, rate, job.weights_only)
        ):
            note(text)
        if (samples := job.takeover.step_samples) not in (None, progress.step_samples):
            note(
                f"Warning: a step had {samples} samples, and now has {progress.step_samples}. "
                "To keep it as it was, change gradient_accumulation_steps."
            )
    strategy.publish_masters()
    note(
        f"Training {sum(map(math.prod, strategy.shapes.values())):,} parameters on {group.size} x "
        f"{group.device.type}{f' under ZeRO-{config.stage}' if config.stage else ''}: "
        f"{wording.count(progress.total_steps, 'step')} of "
        f"{wording.count(progress.step_samples, 'sample')}."
    )

    for text in trainable.describe_training(strategy.model, config):
        note(text)

    saver = Saver(claim.scratch, config, strategy, files, inputs.origin, rounding, group)
    loop = Loop(
        config=config,
        ranks=group,
        strategy=strategy,
        micro_batches=micro_batches,
        progress=progress,
        data=inputs.data,
        eval_data=inputs.eval_data,
        saver=stack.enter_context(contextlib.closing(saver)),
        record=functools.partial(_record, inputs, group),
        log=None,
        emit=emit,
        last_saved=checkpoint.folder if checkpoint else None,
    )
    if job.takeover:
        loop.save_now()  # before the config is there: a run without a checkpoint starts at step 1
    group.run_on_rank0(lambda: _begin(loop, claim, inputs.run_id, saved, stack, note))
    return loop


def _processor(inputs: Inputs, source: Path) -> Processor | None:
    if not inputs.has_images:
        return None
    return Processor(inputs.origin.processor_homes(source), inputs.config.processor_kwargs)


def _strategy(
    job: Job, inputs: Inputs, source: Path, group: Ranks
) -> tuple[Strategy, Quantization | None]:
    """Load the model for training. Also returns how loading rounded it to 4 bits, if it did."""
    config = inputs.config
    adapter = Path(config.output_dir, filenames.PARENTS, origin.CONTINUED)
    pinned = replace(config, continue_from=config.continue_from and str(adapter))
    exact: dict[str, LazyTensor] = {}

    def build() -> tuple[Any, Quantization | None]:
        loaded = model.load(source, pinned, group, inputs.deepspeed, job.trust_remote_code)
        rounding = four_bits.record(loaded, Checkpoint.at(source)) if config.load_in_4bit else None
        if config.stage:
            exact.update(model.exact_weights(loaded, config, source))
        vocabulary.grow(loaded, inputs.vocabulary)
        with_rows = vocabulary.with_trainable_rows(loaded, config, inputs.vocabulary)
        rng.seed(config.seed)
        with zero.known_to_peft(inputs.deepspeed):
            built = trainable.make_trainable(loaded, with_rows, adapter)
            if config.continue_from:
                continued.load(built, config, adapter)
        return built, rounding

    if config.stage:
        zero.start(group)
    built, rounding = group.run_on_all_ranks(build)
    if not config.stage:
        return Replicated(built, config, group), rounding
    shapes = {name: tensors.whole_shape(each) for name, each in built.named_parameters()}
    ungrown = {name: each for name, each in exact.items() if shapes.get(name) == each.shape}
    return zero.Zero(built, config, group, inputs.deepspeed, ungrown), rounding


def _begin(
    loop: Loop,
    claim: Claim,
    run_id: str,
    saved: Training | None,
    stack: contextlib.ExitStack,
    note: Note,
) -> None:
    folder, step = Path(loop.config.output_dir), loop.progress.step
    try:
        if (claim.scratch / origin.MERGED).exists():
            with contextlib.suppress(PermissionError):  # Windows keeps a mapped file
                disk.remove(claim.scratch / origin.MERGED)
        run_folder.set_aside_later(folder, step, note)
        log = MetricsLog(loop.config, run_id, step)
        loop.log = stack.enter_context(contextlib.closing(log))
        run_folder.keep_config(loop.config, saved, note)
    except OSError as error:
        raise atomic.write_failure(folder, error) from error


def _restore(
    strategy: Strategy,
    files: WeightExporter,
    checkpoint: Checkpoint,
    saved: Training,
    weights_only: bool,
    group: Ranks,
) -> None:
    if weights_only:
        strategy.load("master", files.weights_in(checkpoint))
        return
    state = SavedState(checkpoint.folder)
    if differing := sorted(strategy.shapes.items() ^ state.shapes.items()):
        raise exporter.other_parameters(checkpoint, differing[0][0])
    for kind in KINDS:
        strategy.load(kind, {name: state.whole(kind, name) for name in strategy.shapes})
    strategy.restore_scalars(state.optimizer)
    if group.rank < saved.world_size:
        rng.restore(
            {name: tensors.load(t) for name, t in state.rng(group.rank).items()}, group.device
        )


def _record(inputs: Inputs, group: Ranks, progress: Progress) -> Training:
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
        folder=str(paths.real(Path(inputs.config.output_dir))),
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


def _check_shared(claim: Claim, group: Ranks) -> None:
    if not claim.scratch.exists():
        message = f"Rank {group.rank} does not see the same {claim.scratch.parent} as rank 0."
        fix = "Put output_dir on a file system that all nodes share."
        raise CkptError("rank-failed", message, fix)
