"""The plan of a repaired copy: an adapter as an adapter, or either kind as a merged model."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.adapters import embedded
from ckpt.adapters.adapter import Adapter
from ckpt.adapters.config import LoraConfig
from ckpt.checks import adapters as adapter_checks
from ckpt.checks import stages
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine.plan import Plan
from ckpt.errors import CkptError
from ckpt.formats.dtypes import DType
from ckpt.formats.keys import Role
from ckpt.model.draft import Draft
from ckpt.planning import adapter_files, adapter_repair, base_model, bases, model_files
from ckpt.planning.apply import apply
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.locate import PathLike
from ckpt.store.manifest import Lineage, Root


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
        source = adapter_repair.usable_source(source, guard, adapter_name)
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
        opened = base_model.open_base_model(start, guard)
        loaded = opened.stages([source], guard, adapter_name, alpha)
        made, _ = model_files.plan_model(opened, loaded, guard, dtype, shard_bytes)
    else:
        start = bases.given(base, source) if base is not None else None
        opened = base_model.open_base_model(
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
    draft = base_model.draft_for_checks(base)
    if is_adapter:
        repaired = adapter_repair.repair(source, draft, alpha, adapter_name, guard.report)
    else:
        repaired = _pulled_out(source, draft, alpha, adapter_name, guard)
    stored_parameters = apply(draft.copy(), repaired).parameters if draft else None
    guard.raise_if_blocking(adapter_checks.missing_layers(repaired, stored_parameters))

    name = base.lasting_name if base and (base_was_given or not repaired.config.base) else None
    name = name or repaired.config.base or bases.recorded_name(source)
    if name != repaired.config.base:
        raw = {**repaired.config.raw, "base_model_name_or_path": name}
        repaired = replace(repaired, config=LoraConfig(raw, repaired.config.source))
        guard.report.changed.append(f"The config now names {name} as its base.")
    loaded = LoadedAdapter(source, repaired)
    # What it was trained on is recorded only where that is known, not where it merely fits.
    lineage = loaded.ancestry or Lineage(Root(name))
    if base is not None:
        held = stages.lineage_of(base)
        guard.raise_if_blocking(stages.check(stages.with_ancestors([loaded], held), base, held))
    made = adapter_files.plan_copy(repaired, lineage.then(loaded.stage), dtype=dtype)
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
    guard.check_model(model)
    if not embedded.has_lora(model):
        message = f"{model.name} has no LoRA inside. Once it is merged, it cannot be pulled out."
        raise CkptError("wrong-kind", message, "Use the adapter that the run saved.")
    inside = base_model.take_apart(model, guard, alpha, adapter_name).adapter
    every = lora_adapter.entries(model.name, model.tensors, adapter_name)
    found = [(key, tensor) for key, tensor in every if key.role is not Role.ORIGINAL]
    whole = lora_adapter.assemble(model.name, inside.config, found)
    return adapter_repair.without_frozen(
        adapter_repair.with_exact_targets(whole), model, base, guard.report
    )
