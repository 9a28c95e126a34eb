"""`ckpt consolidate`: the rank files of a distributed run become one folder that loads."""

from __future__ import annotations

import struct
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ckpt.checks import finding, integrity, shard_contents, sharding, suites
from ckpt.checks.finding import Finding
from ckpt.checks.guard import Guard
from ckpt.checks.subject import Subject
from ckpt.engine import devices
from ckpt.engine.executor import Progress
from ckpt.engine.ledger import LedgerEntry
from ckpt.engine.plan import DEFAULT_SHARD_BYTES
from ckpt.engine.recipes import Recipe
from ckpt.errors import CkptError
from ckpt.formats import dtypes, keys
from ckpt.formats.paths import PathLike
from ckpt.formats.ranks.shards import Shards
from ckpt.formats.tensor import LazyTensor, built
from ckpt.ops.live import watching_inputs
from ckpt.ops.output import choose, writing
from ckpt.planning import sharded_model
from ckpt.planning.options import (
    OutputOptions,
    ReadOptions,
    parse_dtype,
    parse_overrides,
    parse_size,
)
from ckpt.store import locate
from ckpt.store.checkpoint import Checkpoint

Kind = Literal["model", "adapter", "raw"]


@dataclass(frozen=True)
class ConsolidateResult:
    output: str
    source: str
    kind: Kind
    format: str  # such as "ZeRO-3"
    ranks: int
    step: int | None
    dry_run: bool
    files: tuple[str, ...]
    size_bytes: int
    dtype: str
    tensors: int
    seconds: float
    peak_memory_bytes: int
    notes: tuple[str, ...]
    findings: tuple[Finding, ...]
    ledger: tuple[LedgerEntry, ...] = ()


@watching_inputs
def consolidate(
    *paths: PathLike,
    base: PathLike | None = None,
    output: PathLike | None = None,
    kind: Kind | None = None,
    dtype: str | None = None,
    optimizer: bool = False,
    alpha: float | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_BYTES,
    adapter_name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    keep_side_weights: bool = False,
    allow: Collection[str] = (),
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> ConsolidateResult:
    """Join the shards of DeepSpeed, FSDP, verl or our own trainer into a model or an adapter.

    Several paths are the folders of several nodes, and a file such as Lightning's is a whole save.
    `kind="raw"` keeps the state dict as it is, and `optimizer` adds Adam's state by parameter name.
    """
    if kind not in (None, "model", "adapter", "raw"):
        raise ValueError(f"kind must be 'model', 'adapter' or 'raw', not {kind!r}")
    started, guard = time.monotonic(), Guard(allow)
    read = ReadOptions(
        guard, base, adapter_name, alpha, widens_targets=True, keeps_side_weights=keep_side_weights
    )
    options = OutputOptions(
        output,
        force,
        parse_dtype(dtype),
        parse_size(max_shard_size),
        progress,
        parse_overrides(overrides),
    )
    source = locate.sharded(paths)
    shards = source.shards
    assert shards is not None
    guard.raise_if_blocking(
        finding.run([sharding.tag, sharding.last_rank_present], Subject(source))
    )
    if source.training:  # ours has hashes, where the others have CRCs
        guard.raise_if_blocking(integrity.check(source))

    kind = kind or ("adapter" if source.kind == "adapter" else "model")
    start = None
    if kind == "raw":
        plan = sharded_model.plan_raw(source, guard, options)
    elif kind == "adapter" or any(key.is_leaf for key in keys.parse(shards.tensors).values()):
        plan, start = sharded_model.plan_with_lora(source, kind, read, options)
    else:
        found = suites.headers(Subject(source))
        guard.raise_if_blocking(each for each in found if each.code != "zero-frozen-absent")
        plan, start = sharded_model.plan(source, read, options)
    written = plan.recipes
    if optimizer:
        plan.add_weights("optimizer", _adam_recipes(source, shards, kind, options.dtype))

    folders = [Checkpoint.at(folder) for folder in source.shard_folders if folder.is_dir()]
    target = choose(options, "consolidated", [source, start, *folders])
    step = shards.step or (source.history.step if source.history else None)
    if not dry_run:
        with (
            shard_contents.during_reads(shards, with_adam=optimizer) as damage,
            writing(plan, target, guard, options),
        ):
            guard.raise_if_blocking(damage())
    return ConsolidateResult(
        output=str(target),
        source=source.name,
        kind=kind,
        format=shards.format,
        ranks=shards.ranks,
        step=step,
        dry_run=dry_run,
        files=plan.file_names,
        size_bytes=plan.size_bytes,
        dtype=max(written, key=lambda r: (r.dtype.is_plain_float, r.size_bytes)).dtype.name,
        tensors=len(written),
        seconds=time.monotonic() - started,
        peak_memory_bytes=devices.peak_memory_bytes(),
        notes=(*source.notes, *shards.notes, *guard.report.notes()),
        findings=tuple(guard.warnings),
        ledger=plan.ledger,
    )


def _adam_recipes(
    source: Checkpoint, shards: Shards, kind: Kind, dtype: dtypes.DType | None
) -> dict[str, Recipe]:
    adam = shards.adam()
    if adam is None:
        message = f"{source.name} holds no state of Adam under the names of its parameters."
        raise CkptError("resume-weights-only", message, "Leave --optimizer out.")
    parsed = keys.parse(shards.tensors)
    has_lora = any(key.is_leaf for key in parsed.values())
    recipes = {}
    for moment, tensors in adam.moments.items():
        for name, tensor in tensors.items():
            key = parsed[name]
            spelled = name if kind == "raw" else key.canonical if has_lora else key.stem
            # Squared gradients underflow in 16 bits, so moments are never narrowed.
            recipes[f"{spelled}.{moment}"] = Recipe.cast(
                tensor, dtype if dtype == dtypes.F32 else None
            )
    if adam.step is not None:
        packed = struct.pack("<q", adam.step)
        step = LazyTensor(dtypes.BY_CODE["I64"], (), reader=built(lambda: packed))
        recipes["step"] = Recipe.copy_of(step)
    return recipes
