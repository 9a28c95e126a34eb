"""`ckpt recover`: a checkpoint that does not load becomes one that does."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ckpt import wording
from ckpt.adapters import embedded
from ckpt.checks.finding import Finding
from ckpt.checks.guard import Guard
from ckpt.engine.executor import Progress
from ckpt.engine.ledger import LedgerEntry
from ckpt.errors import CkptError
from ckpt.formats.paths import PathLike
from ckpt.ops.live import watching_inputs
from ckpt.ops.output import choose, writing
from ckpt.planning import model_files, recovery
from ckpt.planning.options import OutputOptions, ReadOptions, parse_dtype, parse_overrides
from ckpt.store import locate


@dataclass(frozen=True)
class RecoverResult:
    output: str
    source: str
    kind: Literal["model", "adapter"]
    dry_run: bool
    files: tuple[str, ...]
    size_bytes: int
    found: tuple[str, ...]
    changed: tuple[str, ...]
    assumed: tuple[str, ...]
    findings: tuple[Finding, ...]  # what is still worth a warning
    ledger: tuple[LedgerEntry, ...] = ()


@watching_inputs
def recover(
    path: PathLike | None = None,
    *,
    base: PathLike | None = None,
    output: PathLike | None = None,
    kind: Literal["model", "adapter"] | None = None,
    alpha: float | None = None,
    previous: PathLike | None = None,
    adapter_name: str | None = None,
    dtype: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    keep_side_weights: bool = False,
    allow: Collection[str] = (),
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> RecoverResult:
    """Write a repaired copy: a model with LoRA inside as a merged model, an adapter as an adapter.

    `kind` asks for the other form. `previous` is a first stage whose LoRA a second wrap dropped.
    """
    if kind not in (None, "model", "adapter"):
        raise ValueError(f"kind must be 'model' or 'adapter', not {kind!r}")
    guard = Guard(allow)
    read = ReadOptions(
        guard, base, adapter_name, alpha, widens_targets=True, keeps_side_weights=keep_side_weights
    )
    options = OutputOptions(
        output, force, parse_dtype(dtype), progress=progress, overrides=parse_overrides(overrides)
    )
    source = locate.checkpoint(path, "recover", adapter=adapter_name)
    kind = kind or ("adapter" if source.kind == "adapter" else "model")
    if source.is_sharded and source.kind != "adapter" and not embedded.has_lora(source):
        message = f"{source.name} holds a model's shards, which need joining and no repair."
        raise CkptError("wrong-kind", message, wording.command("consolidate", source.name))
    earlier = locate.checkpoint(previous, "recover") if previous is not None else None
    made, start = recovery.plan(source, kind, read, options, earlier)
    target = choose(options, "recovered", [source, start, earlier])
    if not dry_run:
        with writing(made, target, guard, options) as written:
            measures = written.measures
        stored = max(made.recipes, key=lambda recipe: recipe.size_bytes).dtype
        guard.raise_if_blocking(model_files.rounding_findings(measures, stored))
    report = guard.report
    return RecoverResult(
        output=str(target),
        source=source.name,
        kind=kind,
        dry_run=dry_run,
        files=made.file_names,
        size_bytes=made.size_bytes,
        found=(*source.notes, *(report.found or ["Nothing that needs a repair."])),
        changed=tuple(report.changed),
        assumed=tuple(report.assumed),
        findings=tuple(guard.warnings),
        ledger=made.ledger,
    )
