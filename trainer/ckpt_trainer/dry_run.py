"""What a run would train on, found without loading weights or writing a file."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import psutil
import torch

from ckpt.formats import jsonfile
from ckpt.formats.filenames import CONFIG
from ckpt.model import libraries, tokenizer
from ckpt.store import locate, runs
from ckpt.store.checkpoint import Checkpoint
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data import preview, rows
from ckpt_trainer.data.pictures import Size
from ckpt_trainer.data.preview import Span
from ckpt_trainer.data.selection import Selection
from ckpt_trainer.data.tokenizing import Tokenized, Tokenizing, TokenRules
from ckpt_trainer.failures import blamed_on
from ckpt_trainer.job import Job
from ckpt_trainer.memory import estimating
from ckpt_trainer.saving import metrics
from ckpt_trainer.setup import (
    four_bits,
    inputs,
    model,
    model_name,
    older_runs,
    run_folder,
    tokens,
    trainable,
    vocabulary,
)
from ckpt_trainer.setup.vocabulary import Vocabulary
from ckpt_trainer.step import schedule
from ckpt_trainer.step.schedule import Progress

_FIRST_SHOWN, _MOST_SHOWN = 3, 6


@dataclass(frozen=True)
class ShownSample:
    place: str  # its file and line
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class Lengths:
    """In tokens, after any cut."""

    shortest: int
    median: int
    percentile_95: int
    longest: int


@dataclass(frozen=True)
class Memory:
    device: Literal["cpu", "cuda"]
    needed_bytes: int  # on each device
    capacity_bytes: int
    verdict: Literal["fits", "tight", "does-not-fit"] | None


@dataclass(frozen=True)
class DryRun:
    samples: int
    eval_samples: int
    tokens: int
    targets: int
    total_steps: int
    lengths: Lengths
    shown: tuple[ShownSample, ...]
    stop_tokens: tuple[str, ...]
    trained_modules: tuple[str, ...]  # with * for the number of a layer
    trained_parameters: int
    memory: Memory
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def run(job: Job, ranks: int) -> DryRun:
    config, notes = job.config, list[str]()
    checkpoint = _resumed(job)
    metrics.trackers(config)
    saved = checkpoint.training if checkpoint else None
    config = older_runs.as_started(tokens.with_pinned_data(config, saved), saved)
    if saved:
        config = run_folder.reconciled(config, saved, notes.append)
    warnings = [*inputs.lora_warnings(config), *inputs.length_warnings(config)]
    folder = model_name.folder_without_weights(model_name.of(config))
    stages = _stages(config, checkpoint)
    homes = [each.home for each in stages if tokenizer.Tokenizer(each.home).vocabulary_files()]
    adapter = (stages[0].adapter_config or {}) if config.continue_from else {}
    settings = jsonfile.read(folder / CONFIG)
    config = four_bits.for_base(config, settings)
    four_bits.check_installed(config)
    four_bits.check_lora(config, adapter)
    task = tokens.task_for(config, [*(each.home for each in stages), folder], settings)
    rules, words = tokens.rules_for(
        config, saved, [*homes, folder], task, settings, adapter, job.trust_remote_code
    )
    if homes:  # whose merge has a row for each of their tokens
        rules = replace(rules, vocabulary=None)
    train, lengths, shown = _survey(rules, Selection(config))
    tokens.check_images_reach_parts(config, bool(train.counts["images"]))
    passes = [train]
    if config.evaluates:
        passes.append(_survey(rules, Selection(config, is_eval=True))[0])
    warnings += [text for each in passes for text in each.warnings]
    warnings += tokens.warnings(rules, words, train.stop_ids)
    if rules.encoding.version == 1:
        warnings += filter(None, [older_runs.difference(rules)])
    progress = Progress.of(config, ranks, train.counts["samples"], saved)
    schedule.learning_rate(config, progress)  # which refuses a wrong option
    trained = _trained(folder, config, words, job.trust_remote_code)
    return DryRun(
        samples=train.counts["samples"],
        eval_samples=sum(each.counts["samples"] for each in passes[1:]),
        tokens=train.counts["tokens"],
        targets=train.counts["targets"],
        total_steps=progress.total_steps,
        lengths=lengths,
        shown=shown,
        stop_tokens=tuple(rules.tokenizer.convert_ids_to_tokens(train.stop_ids)),
        trained_modules=tuple(trained),
        trained_parameters=trained.total(),
        memory=_memory(config, ranks, lengths.longest, progress.total_steps, train.heaviest_sizes),
        notes=(*notes, *(line for each in passes for line in each.report)),
        warnings=tuple(warnings),
    )


def _resumed(job: Job) -> Checkpoint | None:
    folder = Path(job.config.output_dir)
    run_folder.check_usable(folder, job.resume)
    found = runs.Run.at(folder) if job.resume and folder.is_dir() else None
    return found.newest_whole.checkpoint if found and found.newest_whole else None


def _stages(config: TrainConfig, resumed: Checkpoint | None) -> list[Checkpoint]:
    """Return what may bring its own tokenizer or settings for images, latest first."""
    if resumed:
        return [resumed]
    specs = [*config.after, *filter(None, [config.continue_from])]
    return [locate.checkpoint(spec, "train", prefer_adapter=True) for spec in reversed(specs)]


def _survey(
    rules: TokenRules, selection: Selection
) -> tuple[Tokenizing, Lengths, tuple[ShownSample, ...]]:
    """Tokenize all rows. Shown are the first samples, and the first that a warning is about."""
    selection.check_present()
    tokenizing, counts, shown = Tokenizing(rules, selection), Counter[int](), list[Tokenized]()
    for sample in tokenizing.samples():
        counts[len(sample.tokens)] += 1
        is_wanted = len(shown) < _FIRST_SHOWN or tokenizing.is_first_example(sample)
        if is_wanted and len(shown) < _MOST_SHOWN:
            shown.append(sample)
    decoded = tuple(
        ShownSample(
            rows.place(selection.names[each.file], each.line),
            preview.spans(each.tokens, rules.tokenizer),
        )
        for each in shown
    )
    return tokenizing, Lengths(*_quantiles(counts, (0, 0.5, 0.95, 1))), decoded


def _quantiles(counts: Counter[int], shares: tuple[float, ...]) -> Iterator[int]:
    lengths = sorted(counts)
    below = list(itertools.accumulate(counts[length] for length in lengths))
    for share in shares:
        yield next(n for n, seen in zip(lengths, below, strict=True) if seen >= share * below[-1])


def _trained(
    folder: Path, config: TrainConfig, words: Vocabulary, trust_remote_code: bool
) -> Counter[str]:
    """Count the parameters that would train by module, on a model that has no values."""
    config = estimating.with_adapter_found(config, Path(config.output_dir))
    config = replace(config, attn_implementation="eager")  # which needs no GPU and no package
    if config.lora is not None:  # the other ways to start need values
        config = replace(config, lora={**config.lora, "init_lora_weights": True})
    what = f"{config.model_name_or_path} does not load as a causal language model"
    with libraries.quiet(), libraries.hub_kernels(allowed=False), torch.device("meta"):
        with blamed_on("model-unloadable", what):
            described, options = model.read_config(folder, config, trust_remote_code)
            if words.rows:
                described.get_text_config().vocab_size = words.rows
            built = model.build_empty(described, config, trust_remote_code, options)
        config = vocabulary.with_trainable_rows(built, config, words)
        built = trainable.make_trainable(built, config, Path(config.continue_from or ""))
    counts = Counter[str]()
    for name, parameter in built.named_parameters():
        if parameter.requires_grad:
            counts[_module_of(name)] += parameter.numel()
    return counts


def _module_of(parameter: str) -> str:
    *path, _ = parameter.removeprefix("base_model.model.").split(".")
    wrappers = ("lora_", "modules_to_save", "token_adapter", "base_layer")
    own = itertools.takewhile(lambda part: not part.startswith(wrappers), path)
    return ".".join("*" if part.isdigit() else part for part in own)


def _memory(
    config: TrainConfig, ranks: int, longest: int, steps: int, sizes: tuple[Size, ...]
) -> Memory:
    """Hold the estimate against this machine: its GPUs, or else its main memory."""
    config = replace(config, max_length=longest, max_steps=max(1, steps))
    is_cuda = torch.cuda.is_available() and not config.use_cpu
    capacity = psutil.virtual_memory().total // ranks
    if is_cuda:
        capacity = torch.cuda.get_device_properties(0).total_memory
    found = estimating.for_config(config, ranks, capacity, image_sizes=sizes)
    return Memory("cuda" if is_cuda else "cpu", found.gpu_bytes, capacity, found.verdict)
