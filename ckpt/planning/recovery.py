"""The plan of a repaired copy: an adapter as an adapter, or either kind as a merged model."""

from __future__ import annotations

from typing import Literal

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.adapters import embedded
from ckpt.adapters.adapter import Adapter
from ckpt.checks import stages
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine.plan import Plan
from ckpt.errors import CkptError
from ckpt.formats.keys import Role
from ckpt.model.draft import Draft
from ckpt.planning import adapter_files, adapter_repair, base_model, bases, model_files
from ckpt.planning.apply import check_stages
from ckpt.planning.options import OutputOptions, ReadOptions
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage, Root


def plan(
    source: Checkpoint,
    kind: Literal["model", "adapter"],
    read: ReadOptions,
    output: OutputOptions,
    earlier: Checkpoint | None = None,
) -> tuple[Plan, Checkpoint | None]:
    """Plan a repaired copy. Also returns the base that it reads, if any."""
    is_adapter = source.kind == "adapter"
    if kind == "adapter":  # one that needs a changed base is as good afterwards as before
        read.guard.allow.add("adapter-alters-base")
    if is_adapter:
        source = adapter_repair.usable_source(source, read)
    if earlier and (is_adapter or kind == "adapter"):
        message = "--previous adds a first stage to a model with LoRA inside, and gives a model."
        command = wording.command("stack", earlier.name, source.name)
        raise CkptError("wrong-kind", message, f"To join two adapters: {command}")
    if kind == "adapter":
        base = bases.if_at_hand(read.base, source)
        return _plan_adapter(source, is_adapter, base, read, output), base
    if is_adapter:
        opened = base_model.open_base_of(source, read)
        base, loaded = opened.checkpoint, opened.stages([source], read)
    else:
        base = bases.given(read.base, source) if read.base is not None else None
        opened, loaded = base_model.open_base_model(source, read, origin=base, previous=earlier), []
    return model_files.plan_model(opened, loaded, read.guard, output)[0], base


def _plan_adapter(
    source: Checkpoint,
    is_adapter: bool,
    base: Checkpoint | None,
    read: ReadOptions,
    output: OutputOptions,
) -> Plan:
    guard, draft = read.guard, base_model.draft_for_checks(base)
    repaired = (adapter_repair.repair if is_adapter else _pulled_out)(source, draft, read)
    applied = check_stages(draft, [repaired], guard)
    name = (
        base.lasting_name if base and (read.base is not None or not repaired.config.base) else None
    )
    name = name or repaired.config.base or bases.recorded_name(source)
    if name != repaired.config.base:
        repaired = repaired.reconfigured(base_model_name_or_path=name)
        guard.report.changed.append(f"The config now names {name} as its base.")
    loaded = LoadedAdapter(source, repaired, tuple(lora_adapter.side_files(source)))
    # What it was trained on is recorded only where that is known, not where it merely fits.
    lineage = loaded.ancestry or Lineage(Root(name))
    if base is not None:
        held = stages.lineage_of(base)
        guard.raise_if_blocking(stages.check(stages.with_ancestors([loaded], held), base, held))
    made = adapter_files.plan_copy(repaired, lineage.then(loaded.stage), dtype=output.dtype)
    companions = adapter_files.add_companions(made, [loaded], base, guard, output.overrides)
    guard.warn(companions.lost_tokens(applied.vocabulary_size if applied else None))
    return made


def _pulled_out(model: Checkpoint, base: Draft | None, read: ReadOptions) -> Adapter:
    read.guard.check_model(model)
    if not embedded.has_lora(model):
        message = f"{model.name} has no LoRA inside. Once it is merged, it cannot be pulled out."
        raise CkptError("wrong-kind", message, "Use the adapter that the run saved.")
    config = base_model.take_apart(model, read).config
    every = lora_adapter.entries(model.name, model.tensors, read.adapter_name)
    found = [(key, tensor) for key, tensor in every if key.role is not Role.ORIGINAL]
    whole = lora_adapter.assemble(model.name, config, found)
    return adapter_repair.without_frozen(
        adapter_repair.with_exact_targets(whole), model, base, read.guard.report
    )
