"""`ckpt inspect`: what a path is, from headers and JSON alone."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from ckpt import wording
from ckpt.adapters.methods import layers, table
from ckpt.checks import finding, models, runs, suites
from ckpt.checks.finding import Finding
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.formats import paths, tensor
from ckpt.formats.keys import FIRST_FACTORS, Role
from ckpt.formats.paths import PathLike
from ckpt.model import modelconfig, quantization
from ckpt.ops.live import watching_inputs
from ckpt.store import locate, trainers
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.history import History
from ckpt.store.locate import Several
from ckpt.store.runs import Run, Save, parts_in

Value = TypeVar("Value")


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class AdapterInfo:
    method: str
    base: str | None
    task_type: str | None
    ranks: tuple[int, ...]
    alphas: tuple[float, ...]
    targets: tuple[str, ...]  # the last part of the adapted modules' names
    modules: int
    saved_modules: tuple[str, ...]
    features: tuple[str, ...]  # such as "DoRA"


@dataclass(frozen=True)
class TrainingInfo:
    trainer: str | None
    step: int | None
    max_steps: int | None
    loss: float | None
    eval_loss: float | None
    losses: tuple[float, ...]  # as logged, oldest first


@dataclass(frozen=True)
class ShardingInfo:
    """Rank files, which hold the weights or lie beside them."""

    path: str
    format: str  # such as "ZeRO-3" or "DCP"
    ranks: int
    step: int | None
    dtype: str  # that the run computed in


@dataclass(frozen=True)
class CheckpointInfo:
    """One row of a run's table."""

    path: str
    step: int
    loss: float | None
    eval_loss: float | None
    size_bytes: int
    whole: bool
    has_optimizer: bool
    best: bool


@dataclass(frozen=True)
class Inspection:
    """For a run, the weights described are the ones that `merge` would take."""

    path: str
    kind: Literal["model", "adapter", "weights", "run", "folder", "empty"]
    weights: str | None = None  # the file or index that was read
    shards: int = 0
    architecture: str | None = None
    parameters: int | None = None
    size_bytes: int | None = None
    dtypes: dict[str, int] | None = None  # the number of values in each
    quantization: str | None = None
    tensor_count: int | None = None
    tensors: tuple[TensorInfo, ...] | None = None
    sharding: ShardingInfo | None = None
    adapter: AdapterInfo | None = None
    training: TrainingInfo | None = None
    checkpoints: tuple[CheckpointInfo, ...] = ()
    lineage: tuple[str, ...] = ()  # the root base, then each adapter
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    next_commands: tuple[str, ...] = ()


@watching_inputs
def inspect(
    path: PathLike | None = None, *, adapter_name: str | None = None, tensors: bool = False
) -> Inspection:
    """Describe a file, a checkpoint, a run or a Hub id. Faults are findings, not exceptions."""
    found = locate.survey(path, adapter=adapter_name, headers_only=True)
    if isinstance(found, Several):
        names = [each.name if isinstance(each, Checkpoint) else each.folder for each in found.found]
        commands = tuple(wording.command("inspect", name) for name in names)
        return Inspection(str(found.folder), "folder", next_commands=commands)
    if isinstance(found, Checkpoint):
        return _describe(Subject(found, adapter_name), _readable(lambda: found.history), tensors)

    described = _describe(Subject(found.pick(), adapter_name), found.history, tensors)
    return replace(
        described,
        path=str(found.folder),
        kind="run",
        checkpoints=tuple(filter(None, (_row(save, found) for save in found.saves))),
        findings=finding.worst_first([*runs.incomplete_saves(found), *described.findings]),
    )


def _readable(read: Callable[[], Value]) -> Value | None:
    """Read something, or give None for a faulty file, which the checks report."""
    try:
        return read()
    except CkptError:
        return None


def _describe(subject: Subject, history: History | None, with_tensors: bool) -> Inspection:
    checkpoint = subject.checkpoint
    config = _readable(lambda: checkpoint.config) or {}
    recorded = _readable(lambda: checkpoint.manifest)
    findings = suites.for_inspect(subject)
    if history:
        findings += runs.log_findings(history, checkpoint.home)
    lineage = []
    if recorded:
        lineage = [recorded.lineage.base.name or "an unknown base"]
        lineage += [
            part.name + (f" (step {part.step})" if part.step is not None else "")
            for stage in recorded.lineage.adapters
            for part in stage.parts()
        ]
    described = Inspection(
        path=checkpoint.name,
        kind=checkpoint.kind,
        weights=str(checkpoint.weights) if checkpoint.weights else None,
        architecture=modelconfig.architecture(config) or _text(config.get("model_type")),
        quantization=modelconfig.quantization(config),
        sharding=_readable(lambda: _sharding(checkpoint)),
        adapter=_readable(lambda: _adapter(subject)),
        training=_training(checkpoint, history),
        lineage=tuple(lineage),
        notes=checkpoint.notes,
        findings=finding.worst_first(findings),
        next_commands=_next_commands(subject, findings),
    )
    if not subject.is_readable or checkpoint.weights is None:
        return described

    if checkpoint.kind != "adapter" and models.is_quantized(checkpoint.tensors):
        described = _with_quantization(described, checkpoint)
    stored = tensor.distinct(checkpoint.tensors)
    dtypes: Counter[str] = Counter()
    for each in stored:
        dtypes[each.dtype.name] += each.elements
    listed = (
        sorted(checkpoint.tensors.items(), key=lambda e: wording.natural_order(e[0]))
        if with_tensors
        else ()
    )
    return replace(
        described,
        shards=len(checkpoint.weight_files),
        parameters=dtypes.total(),
        size_bytes=sum(each.size_bytes for each in stored),
        dtypes=dict(dtypes.most_common()),
        tensor_count=len(checkpoint.tensors),
        tensors=tuple(TensorInfo(n, t.dtype.name, t.shape) for n, t in listed)
        if with_tensors
        else None,
    )


def _with_quantization(described: Inspection, model: Checkpoint) -> Inspection:
    try:
        method, summary = (
            quantization.settings(model).get("quant_method"),
            quantization.summary(model),
        )
    except CkptError as error:
        findings = finding.worst_first(
            dict.fromkeys([finding.from_error(error), *described.findings])
        )
        return replace(described, findings=findings)
    notes = (*described.notes, summary) if summary else described.notes
    return replace(described, quantization=_text(method), notes=notes)


def _sharding(checkpoint: Checkpoint) -> ShardingInfo | None:
    shards = checkpoint.shards
    if shards is None:
        return None
    path = str(checkpoint.shard_folders[0])
    return ShardingInfo(path, shards.format, shards.ranks, shards.step, shards.dtype.name)


def _adapter(subject: Subject) -> AdapterInfo | None:
    """Describe an adapter by its tensors, so that ranks and targets show without a config."""
    keys = subject.keys if subject.is_readable else {}
    factors = {name: key for name, key in keys.items() if key.role in FIRST_FACTORS}
    if subject.checkpoint.kind != "adapter" and not factors:
        return None
    config = subject.config
    raw, training = config.raw if config else {}, subject.checkpoint.training
    shapes = [subject.checkpoint.tensors[name].shape for name in factors]
    ranks = {shape[0] for shape in shapes if len(shape) > 1}
    modules = [key.target for key in factors.values()]
    if subject.is_readable and config and (method := table.MERGED.get(config.method)):
        found = layers.sort(method, subject.entries).layers
        modules = [layer.module for layer in found]
        ranks = {m.tensors["lora_A"].shape[0] for m in found if "lora_A" in m.tensors}
    if raw.get("target_parameters") or not ranks:  # the experts' As are stacked
        given = (raw.get("r", 0), *(raw.get("rank_pattern") or {}).values())
        ranks = {rank for rank in given if type(rank) is int}
    alphas = [raw.get("lora_alpha", raw.get("alpha")), *(raw.get("alpha_pattern") or {}).values()]
    features = {
        "DoRA": any(key.role is Role.MAGNITUDE for key in keys.values()),
        "rsLoRA": raw.get("use_rslora"),
        "trainable tokens": raw.get("trainable_token_indices"),
        "fused experts": raw.get("target_parameters"),
        "replicated layers": raw.get("layer_replication"),
        "trained biases": raw.get("lora_bias") or raw.get("bias") in ("all", "lora_only"),
    }
    return AdapterInfo(
        method=config.method if config else "LORA",
        base=training.start.name if training else config.base if config else None,
        task_type=config.task_type if config else None,
        ranks=tuple(sorted(ranks - {0})),
        alphas=tuple(sorted({alpha for alpha in alphas if isinstance(alpha, int | float)})),
        targets=tuple(sorted({module.rpartition(".")[2] for module in modules})),
        modules=len(modules),
        saved_modules=tuple(config.modules_to_save) if config else (),
        features=tuple(name for name, present in features.items() if present),
    )


def _training(checkpoint: Checkpoint, history: History | None) -> TrainingInfo | None:
    if history is None:
        return None
    trainer = trainers.identify(checkpoint)
    return TrainingInfo(
        trainer=trainer.name if trainer else None,
        step=history.step,
        max_steps=history.max_steps,
        loss=history.latest("loss"),
        eval_loss=history.latest("eval_loss"),
        losses=tuple(loss for _, loss in history.series("loss") if math.isfinite(loss)),
    )


def _row(save: Save, run: Run) -> CheckpointInfo | None:
    """Describe one checkpoint of a run. None if the run has just rotated it away."""
    home, history = save.checkpoint.home, run.history
    reached = history is not None and save.step <= (history.step or 0)
    losses = (
        [v for step, v in history.series("loss") if step <= save.step]
        if history and reached
        else []
    )
    try:
        size_bytes = sum(file.stat().st_size for file in paths.walk(home) if file.is_file())
        is_whole, has_optimizer = save.is_whole, "optimizer state" in parts_in(home)
    except FileNotFoundError:
        return None
    row = CheckpointInfo(
        path=str(home),
        step=save.step,
        loss=losses[-1] if losses else None,
        eval_loss=dict(history.series("eval_loss")).get(save.step) if history else None,
        size_bytes=size_bytes,
        whole=is_whole,
        has_optimizer=has_optimizer,
        best=history is not None and history.best == home.name,
    )
    return row if home.is_dir() else None


def _next_commands(subject: Subject, findings: list[Finding]) -> tuple[str, ...]:
    codes = {each.code for each in findings}
    if any(f.fix == subject.recover_command and f.code != "adapter-dialect" for f in findings):
        return (subject.recover_command,)
    if any(each.severity == "error" for each in findings):
        return ()  # each error has its own next step
    if subject.checkpoint.is_sharded:
        described = subject.checkpoint.config or subject.checkpoint.adapter_config
        ways = [()] if described else [("--base", "BASE"), ("--as", "raw")]
        return tuple(wording.command("consolidate", subject.name, *flags) for flags in ways)
    if (training := subject.checkpoint.training) and not training.is_finished:
        return (wording.command("resume-train", subject.checkpoint.home.parent),)
    if "adapter-alters-base" in codes and subject.config and subject.config.has_recomputable_start:
        codes.remove("adapter-alters-base")
    blocks = codes & {"adapter-unsupported", "adapter-alters-base"}
    if subject.checkpoint.kind == "adapter" and not blocks:
        needs_base = ["--base", "BASE"] if "base-unresolved" in codes else []
        return (wording.command("merge", subject.name, *needs_base),)
    return (wording.command("validate", subject.name),)


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None
