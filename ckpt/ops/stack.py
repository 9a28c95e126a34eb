"""`ckpt stack`: sequential runs become one adapter on the original base."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.adapters import stacking
from ckpt.checks import stages
from ckpt.checks.finding import Finding
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine.ledger import LedgerEntry
from ckpt.errors import CkptError
from ckpt.formats import paths
from ckpt.formats.paths import PathLike
from ckpt.formats.tensor import main_dtype
from ckpt.model.draft import Draft
from ckpt.ops.live import watching_inputs
from ckpt.ops.output import choose, read_back, writing
from ckpt.planning import adapter_files, adapter_repair, base_model, bases, qlora
from ckpt.planning.apply import apply_stages, check_stages
from ckpt.planning.options import OutputOptions, ReadOptions, parse_overrides
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage, Root, Stage


@dataclass(frozen=True)
class StackResult:
    output: str
    base: str | None
    adapters: tuple[str, ...]
    dry_run: bool
    files: tuple[str, ...]
    size_bytes: int
    ranks: dict[str, int]  # by module
    errors: dict[str, float]  # of each compressed module, relative to the norm of its update
    notes: tuple[str, ...]
    findings: tuple[Finding, ...]
    ledger: tuple[LedgerEntry, ...] = ()


@watching_inputs
def stack(
    *adapters: PathLike,
    base: PathLike | None = None,
    output: PathLike | None = None,
    rank: int | None = None,
    adapter_name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    keep_side_weights: bool = False,
    allow: Collection[str] = (),
    force: bool = False,
    dry_run: bool = False,
) -> StackResult:
    """Join adapters, each trained on the merge of the one before, by concatenating their ranks.

    `rank` compresses each module to at most that rank. The base is only used for checks.
    """
    if not adapters or (rank is not None and rank < 1):
        raise ValueError("stack needs one adapter or more, and a rank of at least 1")
    guard = Guard(allow)
    read = ReadOptions(guard, base, adapter_name, keeps_side_weights=keep_side_weights)
    options = OutputOptions(output, force, overrides=parse_overrides(overrides))
    sources = adapter_repair.open_adapters(adapters, "stack", read)
    sources = [adapter_repair.usable_source(source, read) for source in sources]
    start = bases.if_at_hand(base, sources[0])
    target = choose(options, "stacked", [*reversed(sources), start])
    draft = base_model.draft_for_checks(start)
    loaded = adapter_repair.read_stages(sources, draft, read)
    held = stages.lineage_of(start) if start else None
    loaded = adapter_repair.complete_stages(loaded, start, held, guard)
    in_turn = check_stages(draft, [each.adapter for each in loaded], guard)

    rounding = qlora.of_stack(loaded, guard)
    inexact = functools.partial(_inexact, [each.adapter.name for each in loaded])
    stacked = stacking.stack([each.adapter for each in loaded], rank, inexact)
    name = start.lasting_name if start and base is not None else bases.recorded_name(sources[0])
    revision = loaded[0].adapter.config.raw.get("revision") if base is None else None
    config = {**stacked.config, "base_model_name_or_path": name, "revision": revision}
    lineage, members = loaded[0].ancestry or Lineage(Root(name)), [each.stage for each in loaded]
    plan = adapter_files.plan_files(config, stacked.recipes, lineage.then(*members))
    companions = adapter_files.add_companions(plan, loaded, start, guard, options.overrides)
    guard.warn(companions.lost_tokens(in_turn.vocabulary_size if in_turn else None))
    if not dry_run:
        with writing(plan, target, guard, options) as files:
            written = read_back(files, target)
            if draft and in_turn:
                _check_outline(draft, in_turn.draft, written)
            stage = Stage(
                written.id, str(paths.real(target)), members=tuple(members), quantization=rounding
            )
            plan.manifest = replace(plan.manifest, lineage=lineage.then(stage))
    chosen = [note for source in sources for note in source.notes]
    return StackResult(
        output=str(target),
        base=name,
        adapters=tuple(source.name for source in sources),
        dry_run=dry_run,
        files=plan.file_names,
        size_bytes=plan.size_bytes,
        ranks=stacked.ranks,
        errors=stacked.errors,
        notes=(*chosen, *guard.report.notes(), *_rounding_note(start, loaded)),
        findings=tuple(guard.warnings),
        ledger=plan.ledger,
    )


def _inexact(names: list[str], reason: str) -> CkptError:
    message = f"No single adapter does what these do in turn: {reason}."
    fix = f"Merge them into the base instead: {wording.command('merge', *names)}"
    return CkptError("stack-inexact", message, fix)


def _check_outline(draft: Draft, in_turn: Draft, written: lora_adapter.Adapter) -> None:
    draft = apply_stages(draft, [written]).draft
    if any(in_turn.shapes().get(name, shape) != shape for name, shape in draft.shapes().items()):
        message = "On the base, the stack would give other shapes than the stages do in turn."
        raise CkptError(
            "stack-inexact", message, "Merge them into the base instead, with `ckpt merge`."
        )


def _rounding_note(base: Checkpoint | None, loaded: list[LoadedAdapter]) -> list[str]:
    dtype = main_dtype(base.tensors) if base else None
    if len(loaded) < 2 or (dtype and dtype.bits > 16):
        return []
    premise = f"The base is {dtype.name}, so" if dtype else "If the base is stored in 16 bits,"
    return [
        f"{premise} each later stage was trained on a rounded merge. The stack does not reproduce "
        "that rounding between stages, and `ckpt merge` of the stages does."
    ]
