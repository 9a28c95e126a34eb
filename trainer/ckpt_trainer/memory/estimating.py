"""`estimate`: whether a run fits in memory, with no weights and no GPU."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ckpt import wording
from ckpt.errors import plain_errors
from ckpt.formats import filenames, jsonfile, paths
from ckpt.formats.jsonfile import Json
from ckpt.formats.paths import PathLike
from ckpt.model import modelconfig
from ckpt.store import locate, runs
from ckpt.store.manifest import Training
from ckpt_trainer.config import config_file
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data.pictures import Size
from ckpt_trainer.data.processor import Processor
from ckpt_trainer.data.selection import Selection
from ckpt_trainer.memory import advice, assumptions, images, rules
from ckpt_trainer.memory.advice import Suggestion
from ckpt_trainer.memory.estimator import MemoryEstimator
from ckpt_trainer.memory.footprint import MemorySplit
from ckpt_trainer.memory.images import SampleImages
from ckpt_trainer.setup import four_bits, model, model_name, older_runs, origin
from ckpt_trainer.step.schedule import Progress

_GPUS = re.compile(r"(?:([0-9]{1,5})\s*[x\u00d7*]\s*)?([0-9]+\.?[0-9]*)\s*G(?:i?B)?", re.I)
_CONTEXT_BYTES = 1 << 30  # CUDA's context, and the workspaces of cuBLAS and NCCL
_USABLE = 0.9  # of the rest, since the allocator's blocks are never all full
_UNSET = "(none)"


@dataclass(frozen=True)
class Estimate:
    model: str
    method: Literal["traced", "formula"]
    parameters: int
    trained_parameters: int
    strategy: str  # such as "ZeRO-2"
    precision: Literal["fp32", "bf16", "fp16"]
    gpus: int
    batch_size: int
    length: int
    gpu_bytes: int  # on each GPU
    gpu: MemorySplit
    host_bytes: int  # for all ranks together
    host: MemorySplit
    checkpoint_bytes: int
    run_bytes: int | None  # None where the run's length is not known
    capacity_bytes: int | None
    verdict: Literal["fits", "tight", "does-not-fit"] | None
    largest: str  # the name of the largest term on a GPU
    suggestions: tuple[Suggestion, ...]
    notes: tuple[str, ...]
    assumptions: tuple[str, ...] = ()  # without which the verdict would be another


@plain_errors()
def estimate(
    source: PathLike | Mapping[str, Any] | TrainConfig, *overrides: str, gpus: str | None = None
) -> Estimate:
    """The peak memory of training a model, a config or a run, with `key=value` overrides.

    `gpus`, such as "4x24GB", adds a verdict, and the cheapest changes that would fit.
    """
    count, capacity = parse_gpus(gpus) if gpus else (None, None)
    config, run, saved = _read(source, overrides)
    ranks = count or (saved.world_size if saved else 1)
    longest = None if any(each.startswith("max_length") for each in overrides) else _longest(run)
    return for_config(config, ranks, capacity, longest=longest, run=run, saved=saved)


def for_config(
    config: TrainConfig,
    ranks: int,
    capacity: int | None,
    *,
    longest: int | None = None,
    image_sizes: tuple[Size, ...] | None = None,
    run: Path | None = None,
    saved: Training | None = None,
) -> Estimate:
    """`image_sizes` are those of the heaviest sample, where all the data has been read."""
    if config.is_lora and config.stage < 3:
        folder = locate.model_config_folder(model_name.of(config))
        config = four_bits.for_base(config, jsonfile.read(folder / filenames.CONFIG))
    estimator = estimator_for(config, ranks, longest, run, image_sizes)
    config = with_adapter_found(config, run)
    counts = estimator.counts(config)
    estimator.room_bytes = room(capacity) if capacity else None
    gpu, host = estimator.on_device(config), estimator.on_host(config)
    verdict: Literal["fits", "tight", "does-not-fit"] | None = None
    suggestions: list[Suggestion] = []
    if capacity is not None:
        verdict = "fits"
        if gpu.total > room(capacity):
            verdict = "tight" if gpu.total <= capacity - _CONTEXT_BYTES else "does-not-fit"
            suggestions = advice.suggest(
                estimator, config, room(capacity), may_switch_to_lora=not saved
            )
    one_checkpoint = rules.checkpoint_bytes(config, counts)
    kept = _checkpoints_kept(config, ranks, saved, _summary(run).get("samples"))
    terms = asdict(gpu)
    return Estimate(
        model=config.model_name_or_path,
        method="formula" if estimator.untraceable else "traced",
        parameters=counts.parameters,
        trained_parameters=counts.trained,
        strategy=_strategy(config, ranks),
        precision="bf16" if config.bf16 else "fp16" if config.fp16 else "fp32",
        gpus=ranks,
        batch_size=config.per_device_train_batch_size,
        length=estimator.length(config),
        gpu_bytes=gpu.total,
        gpu=gpu,
        host_bytes=host.total,
        host=host,
        checkpoint_bytes=one_checkpoint,
        run_bytes=kept and kept * one_checkpoint,
        capacity_bytes=capacity,
        verdict=verdict,
        largest=max(terms, key=terms.__getitem__),
        suggestions=tuple(suggestions),
        notes=tuple(_explanations(estimator, config, gpu, capacity if verdict != "fits" else None)),
        assumptions=tuple(assumptions.of(estimator, config)),
    )


def parse_gpus(text: str) -> tuple[int, int]:
    """Parse "4x24GB" into a count and the bytes of each. A card sold as 24 GB has 24 GiB."""
    match = _GPUS.fullmatch(text.strip())
    if not match or int(match[1] or 1) < 1 or not 0 < float(match[2]) < 1e6:
        raise ValueError(f"{text!r} does not describe GPUs, as 4x24GB or 80GB does")
    return int(match[1] or 1), int(float(match[2]) * 2**30)


def room(capacity_bytes: int) -> int:
    """Return the bytes of a GPU that tensors can safely take."""
    return int(_USABLE * (capacity_bytes - _CONTEXT_BYTES))


def estimator_for(
    config: TrainConfig,
    ranks: int,
    longest: int | None,
    run: Path | None,
    image_sizes: tuple[Size, ...] | None = None,
) -> MemoryEstimator:
    folder, found = locate.model_config_folder(model_name.of(config)), None
    if model.is_multimodal(config, jsonfile.read(folder / filenames.CONFIG)):
        if (
            image_sizes is None
            and (stored := _summary(run).get("heaviest_image_sizes")) is not None
        ):
            image_sizes = tuple(map(tuple, stored))
        if sizes := images.largest_of_first_rows(config) if image_sizes is None else image_sizes:
            homes = [model_name.folder_without_weights(model_name.of(config))]
            processor = Processor(homes, config.processor_kwargs)
            found = SampleImages(processor, sizes, is_heaviest=image_sizes is not None)
    return MemoryEstimator(folder, with_adapter_found(config, run), ranks, longest, found)


def with_adapter_found(config: TrainConfig, run: Path | None) -> TrainConfig:
    """Point `continue_from` at the adapter's folder, or at the run's own copy of it."""
    if not config.continue_from:
        return config
    folder = run / filenames.PARENTS / origin.CONTINUED if run else None
    if folder is None or not folder.is_dir():
        folder = locate.checkpoint(config.continue_from, "estimate", prefer_adapter=True).folder
    return replace(config, continue_from=str(folder))


def _read(
    source: PathLike | Mapping[str, Any] | TrainConfig, overrides: tuple[str, ...]
) -> tuple[TrainConfig, Path | None, Training | None]:
    run, saved = None, None
    if isinstance(source, str | os.PathLike):
        path = paths.typed(source)
        run = next((p for p in (path, paths.real(path).parent) if _is_run_of(p, path)), None)
        if run:
            source, found = run / filenames.RUN_CONFIG, runs.Run.at(run)
            saved = found.newest_whole.checkpoint.training if found and found.newest_whole else None
        elif path.suffix.lower() not in (".yaml", ".yml") and (
            not path.is_file() or path.name == filenames.CONFIG
        ):
            source = {"model_name_or_path": str(path.parent if path.is_file() else source)}
    settings, name, beside = config_file.given(source, overrides)
    settings = {"train_file": _UNSET, "output_dir": _UNSET, **settings}
    config = config_file.anchored(config_file.build(settings, name), beside)
    if saved:
        config = older_runs.as_started(config, saved)
    if run and saved:
        moved = locate.after_move(config.model_name_or_path, saved.folder, run)
        config = replace(config, model_name_or_path=moved)
    return config, run, saved


def _is_run_of(folder: Path, named: Path) -> bool:
    return runs.is_ours(folder) and (folder == named or named.name.startswith("checkpoint-"))


def _summary(run: Path | None) -> Json:
    """What a run knows of its tokenized data."""
    path = run and run / filenames.TOKENIZED / "train/summary.json"
    return (jsonfile.read_optional(path) if path else None) or {}


def _longest(run: Path | None) -> int | None:
    return int(summary["longest"]["tokens"]) if (summary := _summary(run)) else None


def _checkpoints_kept(
    config: TrainConfig, ranks: int, saved: Training | None, samples: int | None
) -> int | None:
    """Return the most checkpoints that the run has on disk at once, if that is known."""
    limit = None
    if config.save_total_limit:  # a new one is written before an old one goes, and the best stays
        limit = config.save_total_limit + (2 if config.evaluates else 1)
    if config.save_minutes:
        return limit
    by_epoch = config.save_strategy == "epoch"
    if samples is None and (by_epoch or not (config.max_steps or saved)):
        if not all(Path(name).is_file() for name in config.train_file):
            return limit
        samples = sum(1 for _ in Selection(config).rows())
    progress = Progress.of(config, ranks, samples or 0, saved)
    steps = progress.total_steps
    saves = math.ceil(steps / (config.save_steps or steps or 1))
    if by_epoch:
        saves = min(steps, math.ceil(progress.total_samples / (samples or 1)))
    return min(saves, limit or saves)


def _strategy(config: TrainConfig, ranks: int) -> str:
    if not config.stage:
        return "DDP" if ranks > 1 else "one device"
    offloaded = {"optimizer": " with the optimizer offloaded", "all": " with full offload"}
    return f"ZeRO-{config.stage}{offloaded.get(config.offloaded, '')}"


def _explanations(
    estimator: MemoryEstimator, config: TrainConfig, gpu: MemorySplit, capacity: int | None
) -> Iterator[str]:
    """Yield the notes of an estimate. `capacity` is given unless the run simply fits."""
    if estimator.untraceable:
        yield (
            f"The model could not be traced: {estimator.untraceable}. These figures "
            "are from a formula for a usual decoder of its sizes, so leave a wider margin."
        )
    if estimator.skipped:
        yield f"Some changes could not be estimated, and are not offered: {estimator.skipped[0]}."
    if modelconfig.quantization(estimator.settings) and not config.load_in_4bit:
        yield "The model is quantized. These figures are for plain weights, as ckpt train needs."
    if capacity is None:
        return
    if estimator.ranks > 1:
        whole = ["weights", "gradients", "optimizer state"][: 3 - config.stage]
        yield (
            f"{estimator.ranks} cards do not add up to one of "
            f"{wording.memory(estimator.ranks * capacity)}: "
            f"under {_strategy(config, estimator.ranks)}, each holds "
            + (f"all of the {', '.join(whole)}, and " if whole else "")
            + "the activations and logits of its own batch, which ZeRO never shards."
        )
    fixed = estimator.on_device(config, with_passes=False).total
    if fixed > room(capacity):
        yield (
            f"No batch size or length can help: {wording.memory(fixed)} of the "
            f"{wording.memory(gpu.total)} are needed whatever the batch."
        )
    elif config.per_device_train_batch_size == 1:
        yield "A pass is down to one sample, and more accumulation does not make it smaller."
