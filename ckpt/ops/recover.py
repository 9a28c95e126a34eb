"""`ckpt recover`: a checkpoint that does not load becomes one that does."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from ckpt import wording
from ckpt.checks import adapters as adapter_checks
from ckpt.checks import stages
from ckpt.checks.finding import Finding
from ckpt.checks.stages import Given
from ckpt.engine import executor
from ckpt.engine.executor import Progress
from ckpt.engine.plan import DEFAULT_SHARD_BYTES, Plan
from ckpt.errors import CkptError, plain_errors
from ckpt.formats.dtypes import DType
from ckpt.lora import adapter as lora_adapter
from ckpt.lora import embedded
from ckpt.lora.adapter import Adapter
from ckpt.lora.apply import apply
from ckpt.lora.config import LoraConfig
from ckpt.lora.draft import Draft
from ckpt.lora.keys import Role
from ckpt.ops import adapter_files, adapter_repair, bases, destination, foundation, model_files
from ckpt.ops.guard import Guard
from ckpt.store import locate
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.locate import PathLike
from ckpt.store.manifest import Lineage, Root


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


@plain_errors()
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
    check_alpha(alpha)
    guard, new_dtype = Guard(allow), destination.parse_dtype(dtype)
    source = locate.checkpoint(path, "recover", adapter=adapter_name)
    kind = kind or ("adapter" if source.kind == "adapter" else "model")
    if source.is_sharded and source.kind != "adapter" and not embedded.has_lora(source):
        message = f"{source.name} holds a model's shards, which need joining and no repair."
        raise CkptError("wrong-kind", message, wording.command("consolidate", source.name))
    earlier = locate.checkpoint(previous, "recover") if previous is not None else None
    made, inputs = plan(
        source, kind, base, alpha, earlier, adapter_name, new_dtype, DEFAULT_SHARD_BYTES, guard
    )
    target = destination.choose(output, source, "recovered", inputs, force)
    if not dry_run:
        measures = executor.write(made, target, force=force, progress=progress)
        stored = max(made.recipes, key=lambda recipe: recipe.size_bytes).dtype
        guard.admit(model_files.rounding_findings(measures, stored))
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
    )


def check_alpha(alpha: float | None) -> None:
    if alpha is not None and not (math.isfinite(alpha) and alpha > 0):
        raise ValueError(f"alpha must be a positive number, not {alpha!r}")


def plan(
    source: Checkpoint,
    kind: Literal["model", "adapter"],
    base: PathLike | None,
    alpha: float | None,
    earlier: Checkpoint | None,
    adapter_name: str | None,
    dtype: DType | None,
    shard_bytes: int,
    guard: Guard,
) -> tuple[Plan, list[Checkpoint]]:
    """With the other checkpoints that it reads."""
    is_adapter = source.kind == "adapter"
    if kind == "adapter":  # one that needs a changed base is as good afterwards as before
        guard.allow.add("adapter-alters-base")
    if is_adapter:
        source = adapter_repair.admit(source, guard, adapter_name)
    if earlier and (is_adapter or kind == "adapter"):
        message = "--previous adds a first stage to a model with LoRA inside, and gives a model."
        command = wording.command("stack", earlier.name, source.name)
        raise CkptError("wrong-kind", message, f"To join two adapters: {command}")

    if kind == "adapter":
        start = bases.if_at_hand(base, source)
        made = _plan_adapter(
            source, is_adapter, start, base is not None, alpha, adapter_name, dtype, guard
        )
    elif is_adapter:
        start = bases.required(base, source)
        opened = foundation.open_foundation(start, guard)
        given = opened.stages([source], guard, adapter_name, alpha)
        made, _ = model_files.plan_model(opened, given, guard, dtype, shard_bytes)
    else:
        start = bases.given(base, source) if base is not None else None
        opened = foundation.open_foundation(
            source, guard, origin=start, alpha=alpha, previous=earlier, adapter_name=adapter_name
        )
        made, _ = model_files.plan_model(opened, [], guard, dtype, shard_bytes)
    return made, [each for each in (start, earlier) if each]


def _plan_adapter(
    source: Checkpoint,
    is_adapter: bool,
    base: Checkpoint | None,
    base_was_given: bool,
    alpha: float | None,
    adapter_name: str | None,
    dtype: DType | None,
    guard: Guard,
) -> Plan:
    draft = foundation.draft_for_checks(base)
    if is_adapter:
        repaired = adapter_repair.repair(source, draft, alpha, adapter_name, guard.report)
    else:
        repaired = _pulled_out(source, draft, alpha, adapter_name, guard)
    places = apply(draft.copy(), repaired).layout if draft else None
    guard.admit(adapter_checks.holes(repaired, places))

    name = base.lasting_name if base and (base_was_given or not repaired.config.base) else None
    name = name or repaired.config.base or bases.recorded_name(source)
    if name != repaired.config.base:
        raw = {**repaired.config.raw, "base_model_name_or_path": name}
        repaired = replace(repaired, config=LoraConfig(raw, repaired.config.source))
        guard.report.changed.append(f"The config now names {name} as its base.")
    given = Given(source, repaired)
    # What it was trained on is recorded only where that is known, not where it merely fits.
    lineage = given.ancestry or Lineage(Root(name))
    if base is not None:
        held = stages.lineage_of(base)
        guard.admit(stages.check(stages.with_ancestors([given], held), base, held))
    made = adapter_files.plan_copy(repaired, lineage.then(given.stage), dtype=dtype)
    made.other_files.update(adapter_files.companions_of(source.home))
    made.other_files.update({file.name: file for file in source.side_files()})
    return made


def _pulled_out(
    model: Checkpoint,
    base: Draft | None,
    alpha: float | None,
    adapter_name: str | None,
    guard: Guard,
) -> Adapter:
    guard.admit_model(model)
    if not embedded.has_lora(model):
        message = f"{model.name} has no LoRA inside. Once it is merged, it cannot be pulled out."
        raise CkptError("wrong-kind", message, "Use the adapter that the run saved.")
    inside = foundation.take_apart(model, guard, alpha, adapter_name).adapter
    every = lora_adapter.entries(model.name, model.tensors, adapter_name)
    found = [(key, tensor) for key, tensor in every if key.role is not Role.ORIGINAL]
    whole = lora_adapter.assemble(model.name, inside.config, found)
    return adapter_repair.without_frozen(
        adapter_repair.with_exact_targets(whole), model, base, guard.report
    )
