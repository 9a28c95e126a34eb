"""What to tell someone whose run does not fit."""

from __future__ import annotations

import gc
import shlex
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import torch

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.store import locate, runs
from ckpt_trainer import failures
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.distributed.ranks import Ranks
from ckpt_trainer.failures import BatchTooLarge
from ckpt_trainer.job import TrainResult
from ckpt_trainer.memory import advice, estimating
from ckpt_trainer.memory.traced import Traced
from ckpt_trainer.setup import model_name


def explained(config: TrainConfig, ranks: Ranks, run: Callable[[], TrainResult]) -> TrainResult:
    """Call `run`, and add the cause and the remedy if it runs out of memory or a pass fails."""
    longest = None
    try:
        return run()
    except CkptError as error:
        if error.code == "step-failed" and error.__cause__ and config.model_kwargs:
            try:
                folder = locate.model_config_folder(model_name.of(config))
            except CkptError:  # a resumed run can do without its base
                raise error from error.__cause__
            Traced(folder).check_model_kwargs(config, error.__cause__)
        raise
    except BatchTooLarge as error:
        where, longest = f"on {wording.some(error.samples, 8)}", error.longest
    except (RuntimeError, MemoryError) as error:
        if not failures.is_out_of_memory(error):
            raise
        if ranks.device.type == "cuda" and failures.is_out_of_host_memory(error):
            raise _of_the_host(config, ranks, error) from None
        where = "outside any pass, as the model loaded or the optimizer stepped"
    gc.collect()  # the model has gone with the error, which leaves room to work out the rest
    who = f"Rank {ranks.rank}" if ranks.size > 1 else "The run"
    message = f"{who} ran out of {ranks.device.type} memory {where}."
    fix = f"See what would fit: {wording.command('estimate', 'CONFIG.yaml', '--gpus', 'NxSIZE')}"
    try:
        split, fix = _advice(config, ranks, longest)
        message += f" By estimate, the longest batch as configured needs {split}."
    except Exception as error:  # which must not hide that the run ran out of memory
        message += f" What it needs could not be estimated: {failures.describe(error)}."
    raise CkptError("out-of-memory", message, fix)


def _of_the_host(config: TrainConfig, ranks: Ranks, error: BaseException) -> CkptError:
    is_pinned = "CUDA" in str(error)
    what = "host memory that can be pinned" if is_pinned else "host memory"
    fix = f"See what the host needs: {wording.command('estimate', 'CONFIG.yaml')}"
    if is_pinned and config.offloaded != "none":
        keys = ["offload_optimizer", *(["offload_param"] if config.offloaded == "all" else [])]
        fix = f"Set pin_memory to false under {' and '.join(keys)} in `deepspeed`.\n{fix}"
    message = f"Rank {ranks.rank} ran out of {what}. Its GPU is not full."
    return CkptError("out-of-memory", message, fix)


def _advice(config: TrainConfig, ranks: Ranks, longest: int | None) -> tuple[str, str]:
    folder = Path(config.output_dir)
    config = replace(config, use_cpu=ranks.device.type == "cpu")
    estimator = estimating.estimator_for(config, ranks.size, longest, folder)
    config = estimating.with_adapter_found(config, folder)
    needed = estimator.on_device(config)
    terms = ", ".join(f"{n} {wording.memory(size)}" for n, size in asdict(needed).items() if size)
    split = f"{wording.memory(needed.total)}: {terms}"
    failed = config
    if longest and not config.stage:  # where a pass of one sample failed too
        passes = config.per_device_train_batch_size * config.gradient_accumulation_steps
        failed = replace(config, per_device_train_batch_size=1, gradient_accumulation_steps=passes)
    # Whatever the device seems to have, it had less than what failed.
    room = min(_usable_bytes(ranks.device), int(0.8 * estimator.on_device(failed).total))
    estimator.room_bytes = room
    has_started, has_saved = runs.is_ours(folder), folder.is_dir() and runs.Run.at(folder)
    found = advice.suggest(estimator, config, room, may_switch_to_lora=not has_saved)
    if not found and estimator.skipped:
        return split, f"Some changes that might fit could not be estimated: {estimator.skipped[0]}."
    if not found:
        return split, "No change of settings makes it fit. Use larger or more devices."
    overrides = list(found[0].overrides)
    if has_saved and any(each.startswith("max_length") for each in overrides):
        overrides += ["--allow", "data-changed"]
    if not has_started:
        return split, f"Start it again with: {shlex.join(overrides)}"
    if ranks.size > 1 and ranks.were_launched_by_us:
        overrides += ["--nproc", str(ranks.size)]
    return split, wording.command("resume-train", folder, *overrides)


def _usable_bytes(device: torch.device) -> int:
    """Return the free memory plus what this process holds: DeepSpeed never frees its engine."""
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
        return int(0.9 * (free + torch.cuda.memory_reserved(device)))
    return int(psutil.virtual_memory().available + psutil.Process().memory_info().rss)
