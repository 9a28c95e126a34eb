"""`ckpt convert`: the same model, stored another way."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt.checks.finding import Finding
from ckpt.checks.guard import Guard
from ckpt.engine import devices
from ckpt.engine.executor import Progress
from ckpt.engine.ledger import LedgerEntry
from ckpt.engine.plan import DEFAULT_SHARD_BYTES
from ckpt.formats.paths import PathLike
from ckpt.ops.live import watching_inputs
from ckpt.ops.output import choose, writing
from ckpt.planning import recovery, whole_model
from ckpt.planning.options import (
    OutputOptions,
    ReadOptions,
    parse_dtype,
    parse_overrides,
    parse_size,
)
from ckpt.store import locate


@dataclass(frozen=True)
class ConvertResult:
    output: str
    source: str
    dry_run: bool
    files: tuple[str, ...]
    size_bytes: int
    dtype: str
    tensors: int
    seconds: float
    peak_memory_bytes: int
    notes: tuple[str, ...]
    findings: tuple[Finding, ...]
    ledger: tuple[LedgerEntry, ...]


@watching_inputs
def convert(
    model: PathLike | None = None,
    *,
    output: PathLike | None = None,
    dtype: str | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_BYTES,
    overrides: Mapping[str, Any] | None = None,
    allow: Collection[str] = (),
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> ConvertResult:
    """Write a model or an adapter as safetensors, dense, in `dtype` and in shards of a new size.

    A value that `dtype` cannot hold is an error.
    """
    started, guard = time.monotonic(), Guard(allow)
    options = OutputOptions(
        output,
        force,
        parse_dtype(dtype),
        parse_size(max_shard_size),
        progress,
        parse_overrides(overrides),
    )
    source = locate.checkpoint(model, "convert")
    if source.kind == "adapter":
        plan, base = recovery.plan(source, "adapter", ReadOptions(guard), options)
    else:
        plan, base = whole_model.plan_copy(source, guard, options), None
    target = choose(options, "converted", [source, base])
    if not dry_run:
        with writing(plan, target, guard, options):
            pass
    return ConvertResult(
        output=str(target),
        source=source.name,
        dry_run=dry_run,
        files=plan.file_names,
        size_bytes=plan.size_bytes,
        dtype=plan.dtype.name,
        tensors=len(plan.recipes),
        seconds=time.monotonic() - started,
        peak_memory_bytes=devices.peak_memory_bytes(),
        notes=(*source.notes, *guard.report.notes()),
        findings=tuple(guard.warnings),
        ledger=plan.ledger,
    )
