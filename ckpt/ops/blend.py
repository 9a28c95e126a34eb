"""`ckpt blend`: the weighted sum of models, or of adapters' updates."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ckpt import wording
from ckpt.checks.finding import Finding
from ckpt.checks.guard import Guard
from ckpt.engine import devices
from ckpt.engine.executor import Progress, Written
from ckpt.engine.ledger import LedgerEntry
from ckpt.engine.plan import DEFAULT_SHARD_BYTES
from ckpt.errors import CkptError
from ckpt.formats import paths
from ckpt.formats.paths import PathLike
from ckpt.ops.live import watching_inputs
from ckpt.ops.output import choose, read_back, writing
from ckpt.planning import adapter_blend, adapter_repair, bases, model_blend
from ckpt.planning.adapter_blend import AdapterBlend
from ckpt.planning.options import (
    OutputOptions,
    ReadOptions,
    parse_dtype,
    parse_overrides,
    parse_size,
)
from ckpt.store import fingerprint, locate
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage
from ckpt.store.runs import Run


@dataclass(frozen=True)
class BlendResult:
    output: str
    kind: Literal["model", "adapter"]
    inputs: tuple[str, ...]
    weights: tuple[float, ...]
    base: str | None  # of adapters
    dry_run: bool
    files: tuple[str, ...]
    size_bytes: int
    dtype: str
    ranks: dict[str, int]  # of an adapter, by module
    errors: dict[str, float]  # of each compressed module, relative to the norm of its update
    seconds: float
    peak_memory_bytes: int
    notes: tuple[str, ...]
    findings: tuple[Finding, ...]
    ledger: tuple[LedgerEntry, ...]


@watching_inputs
def blend(
    *inputs: PathLike,
    weights: Sequence[float] | None = None,
    last: int | None = None,
    rank: int | None = None,
    base: PathLike | None = None,
    output: PathLike | None = None,
    dtype: str | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_BYTES,
    adapter_name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    keep_side_weights: bool = False,
    allow: Collection[str] = (),
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> BlendResult:
    """Write the weighted sum of models, or the adapter whose update is that of adapters.

    `weights` are used as given, and default to the mean's. With `last`, each input is a run, and
    stands for so many of its newest checkpoints, oldest first. `rank` compresses an adapter.
    """
    if any(number is not None and number < 1 for number in (last, rank)):
        raise ValueError("last and rank must be at least 1")
    started, guard = time.monotonic(), Guard(allow)
    read = ReadOptions(guard, base, adapter_name, keeps_side_weights=keep_side_weights)
    options = OutputOptions(
        output,
        force,
        parse_dtype(dtype),
        parse_size(max_shard_size),
        progress,
        parse_overrides(overrides),
    )
    sources = [each for spec in inputs or [None] for each in _open(spec, last, read)]
    shares = _checked(weights, len(sources))
    adapters, start = None, None
    if _are_adapters(sources, for_adapters=rank is not None or base is not None):
        sources = [adapter_repair.usable_source(source, read) for source in sources]
        start = bases.if_at_hand(base, sources[0])
        target = choose(options, "blended", [*reversed(sources), start])
        adapters = adapter_blend.plan(sources, shares, rank, start, read, options)
        plan = adapters.plan
    else:
        target = choose(options, "blended", reversed(sources) if last else sources)
        plan = model_blend.plan(sources, shares, guard, options)
    if not dry_run:
        with writing(plan, target, guard, options) as written:
            lineage = _lineage(written, target, plan.manifest.lineage, adapters)
            plan.manifest = replace(plan.manifest, lineage=lineage)
    return BlendResult(
        output=str(target),
        kind="adapter" if adapters else "model",
        inputs=tuple(source.name for source in sources),
        weights=shares,
        base=adapters.base_name if adapters else None,
        dry_run=dry_run,
        files=plan.file_names,
        size_bytes=plan.size_bytes,
        dtype=plan.dtype.name,
        ranks=adapters.summed.ranks if adapters else {},
        errors=adapters.summed.errors if adapters else {},
        seconds=time.monotonic() - started,
        peak_memory_bytes=devices.peak_memory_bytes(),
        notes=(*dict.fromkeys(n for each in sources for n in each.notes), *guard.report.notes()),
        findings=tuple(guard.warnings),
        ledger=plan.ledger,
    )


def _open(spec: PathLike | None, last: int | None, read: ReadOptions) -> list[Checkpoint]:
    """The checkpoint that `spec` stands for, or the last ones of its run."""
    name = read.adapter_name
    if last is None:
        return [locate.checkpoint(spec, "blend", adapter=name)]
    folder = locate.run_folder(spec, "blend")
    run = Run.at(folder, name)
    saves = run.saves if run else ()
    whole = [save for save in saves if save.is_whole][-last:]
    if len(whole) < last:
        message = f"{folder} has {wording.count(len(whole), 'whole checkpoint')}, and not {last}."
        raise CkptError("not-found", message, "Give a smaller --last, or name the checkpoints.")
    read.guard.report.found += [
        f"Skipped {save.checkpoint.name}, which is not whole."
        for save in saves
        if save.step > whole[0].step and not save.is_whole
    ]
    return [locate.checkpoint(save.checkpoint.home, "blend", adapter=name) for save in whole]


def _checked(weights: Sequence[float] | None, count: int) -> tuple[float, ...]:
    if weights is None:
        if count == 1:
            message = "There is only one input and no weight, so there is nothing to blend."
            fix = "Name more inputs, take a run's checkpoints with --last N, or give --weights."
            raise CkptError("blend-mismatch", message, fix)
        return (1 / count,) * count
    if len(weights) != count or not any(weights) or not all(map(math.isfinite, weights)):
        raise ValueError(f"weights must be {count} finite numbers that are not all 0: {weights!r}")
    return tuple(map(float, weights))


def _are_adapters(sources: Sequence[Checkpoint], *, for_adapters: bool) -> bool:
    """Tell adapters from models, and raise for a mix. `for_adapters` says what the flags expect."""
    adapters = [each.name for each in sources if each.kind == "adapter"]
    models = [each.name for each in sources if each.kind != "adapter" and each.tensors]
    if adapters and models:
        message = f"{adapters[0]} is an adapter, and {models[0]} is a whole model."
        fix = f"Make a model of the adapter first: {wording.command('merge', adapters[0])}"
        raise CkptError("blend-mismatch", message, fix)
    if models and for_adapters:
        message = f"--rank and --base are for adapters, and {models[0]} is a whole model."
        fix = "Leave them out. `ckpt extract` makes an adapter of the blend."
        raise CkptError("wrong-kind", message, fix)
    return bool(adapters)


def _lineage(
    written: Written, target: Path, planned: Lineage, adapters: AdapterBlend | None
) -> Lineage:
    """Complete the lineage with what identifies the output."""
    name = str(paths.real(target))
    if adapters:
        identity = read_back(written, target).id
        return adapters.ancestry.then(replace(adapters.stage, id=identity, name=name))
    sample = fingerprint.take(Checkpoint.at(written.staging.path).tensors)
    return Lineage(replace(planned.base, name=name, fingerprint=sample))
