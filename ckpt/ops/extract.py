"""`ckpt extract`: the difference between a model and its base becomes an adapter."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpt import wording
from ckpt.checks.finding import Finding
from ckpt.checks.guard import Guard
from ckpt.engine import devices
from ckpt.engine.executor import Progress
from ckpt.engine.ledger import LedgerEntry
from ckpt.engine.spool import Spool
from ckpt.errors import CkptError
from ckpt.formats import paths
from ckpt.formats.paths import PathLike
from ckpt.ops.live import watching_inputs
from ckpt.ops.output import choose, read_back, writing
from ckpt.planning import bases, difference, whole_model
from ckpt.planning.apply import apply_stages
from ckpt.planning.options import OutputOptions, parse_overrides
from ckpt.store import locate
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Stage


@dataclass(frozen=True)
class ExtractResult:
    output: str
    source: str
    base: str
    dry_run: bool
    files: tuple[str, ...]
    size_bytes: int
    ranks: dict[str, int]  # by module: 0 where the change is nothing but rounding
    errors: dict[str, float]  # by module, relative to the norm of its change
    kept_by_rank: dict[int, float]  # the share of the change's squared norm, in those modules
    kept_whole: tuple[str, ...]  # the tensors that the adapter holds as they are
    seconds: float
    peak_memory_bytes: int
    notes: tuple[str, ...]
    findings: tuple[Finding, ...]
    ledger: tuple[LedgerEntry, ...]


@watching_inputs
def extract(
    tuned: PathLike | None = None,
    *,
    base: PathLike | None = None,
    rank: int | None = None,
    output: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    allow: Collection[str] = (),
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> ExtractResult:
    """Write the LoRA adapter that takes `base` nearest to `tuned`, at `rank`.

    Without a rank, each module gets the one that its change has above the rounding noise, and a
    change that is not of low rank is an error. A dry run computes everything, and writes nothing.
    """
    if rank is not None and rank < 1:
        raise ValueError(f"rank must be at least 1, not {rank!r}")
    started, guard = time.monotonic(), Guard(allow)
    options = OutputOptions(output, force, progress=progress, overrides=parse_overrides(overrides))
    source = locate.checkpoint(tuned, "extract")
    after = whole_model.open_model(source, guard)
    origin = _base_of(source, base)
    target = choose(options, "adapter", [source, origin])
    before = whole_model.open_model(origin, guard)
    with contextlib.closing(Spool()) as spool:
        found = difference.plan(after, before, rank, spool, guard, options)
        plan = found.plan
        if not dry_run:
            with writing(plan, target, guard, replace(options, progress=None)) as files:
                written = read_back(files, target)
                apply_stages(before.draft, [written])  # which raises unless all of it has a place
                # Only an adapter that lost nothing can stand for the stages that were merged.
                is_whole = all(each.code != "rank-loss" for each in guard.warnings)
                members = found.merged_stages if is_whole else ()
                stage = Stage(written.id, str(paths.real(target)), members=members)
                plan.manifest = replace(plan.manifest, lineage=plan.manifest.lineage.then(stage))
    return ExtractResult(
        output=str(target),
        source=source.name,
        base=origin.name,
        dry_run=dry_run,
        files=plan.file_names,
        size_bytes=plan.size_bytes,
        ranks=found.ranks,
        errors=found.errors,
        kept_by_rank=found.kept_by_rank,
        kept_whole=tuple(found.kept_whole),
        seconds=time.monotonic() - started,
        peak_memory_bytes=devices.peak_memory_bytes(),
        notes=(*source.notes, *origin.notes, *guard.report.notes()),
        findings=tuple(guard.warnings),
        ledger=plan.ledger,
    )


def _base_of(tuned: Checkpoint, spec: PathLike | None) -> Checkpoint:
    if spec is not None:
        return locate.checkpoint(spec, "extract")
    named = bases.named_by(tuned, download=True)
    if named is None or paths.real(named.folder) == paths.real(tuned.folder):
        command = wording.command("extract", tuned.name, "--base", "BASE")
        message = f"{tuned.name} does not say where the model that it was trained from is."
        raise CkptError("base-unresolved", message, f"Give it: {command}")
    return named
