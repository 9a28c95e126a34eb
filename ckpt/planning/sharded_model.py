"""Shards as the files that transformers or PEFT loads, with what they lack taken from a base."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from ckpt import wording
from ckpt.adapters import embedded
from ckpt.adapters.adapter import Adapter, FullTensor
from ckpt.adapters.config import LoraConfig
from ckpt.checks import fit, layer_stacks, sharding
from ckpt.checks.catalog import Severity
from ckpt.checks.guard import Guard
from ckpt.engine.plan import Plan
from ckpt.engine.recipes import Recipe
from ckpt.errors import CkptError
from ckpt.formats import dtypes, values
from ckpt.formats.jsonfile import Json
from ckpt.formats.ranks.shards import Shards
from ckpt.formats.tensor import Tensors
from ckpt.model import modelconfig, parameter_map, precision, saved_names, ties
from ckpt.model.draft import Draft
from ckpt.planning import base_model, bases, model_files, recovery
from ckpt.planning.apply import apply_stages
from ckpt.planning.companions import inventory
from ckpt.planning.companions.collect import Companions
from ckpt.planning.companions.folder import OutputFolder
from ckpt.planning.options import OutputOptions, ReadOptions
from ckpt.store import manifest
from ckpt.store.checkpoint import Checkpoint


def plan_raw(source: Checkpoint, guard: Guard, output: OutputOptions) -> Plan:
    """Plan the state dict as it is, with nothing beside it."""
    assert source.shards is not None
    folder = OutputFolder(guard, output.overrides)
    if output.overrides:
        message = "--set changes a model's settings, and --as raw writes only tensors."
        raise CkptError("wrong-kind", message, "Leave one of the two out.")
    inventory.enter_all_but_weights(folder, source, "--as raw writes only tensors")
    if not source.shards.has_shapes and source.config is None:
        guard.report.assumed.append(
            f"The run had {wording.count(source.shards.ranks, 'rank')}. The files record neither "
            "that nor the whole shapes, so check the shapes."
        )
    described = manifest.Manifest("weights", versions=manifest.library_versions([]))
    made = Plan(described, ledger=folder.ledger.entries)
    recipes = {name: Recipe.cast(t, output.dtype) for name, t in source.shards.tensors.items()}
    made.add_weights("model", recipes, output.shard_bytes)
    return made


def plan_with_lora(
    source: Checkpoint, kind: Literal["model", "adapter"], read: ReadOptions, output: OutputOptions
) -> tuple[Plan, Checkpoint | None]:
    shards = source.shards
    assert shards is not None
    if source.kind == "adapter" and source.adapter_config is None and read.alpha is None:
        raise CkptError(
            "alpha-unknown",
            f"{source.name} holds a LoRA, and no adapter_config.json beside the shards records its "
            "lora_alpha, which sets its strength.",
            "Look it up in the training script, then run: "
            + wording.command("consolidate", source.name, "--alpha", "ALPHA")
            + "\nOr keep the tensors as they are, with --as raw.",
        )
    if kind == "model" and source.kind == "adapter" and read.base is None:
        if source.config is not None and shards.has_frozen:
            source = replace(source, with_frozen=True)
        elif bases.recorded_name(source) is None:
            if shards.has_frozen:
                raise _no_config(source, "--as", "model")
            absent = sharding.frozen_absent(source, "the base's weights")
            raise CkptError(absent.code, absent.message, absent.fix)
    if kind == "model" and source.kind != "adapter" and shards.has_masters:
        output = replace(output, dtype=output.dtype or shards.dtype)
    return recovery.plan(source, kind, read, output)


def plan(
    source: Checkpoint, read: ReadOptions, output: OutputOptions
) -> tuple[Plan, Checkpoint | None]:
    """Plan a model without LoRA. Also returns the base that it reads, if any."""
    shards, guard = source.shards, read.guard
    assert shards is not None
    base = bases.given(read.base, source) if read.base is not None else None
    described = source if source.config is not None else base
    if described is None or described.config is None:
        raise _no_config(source)
    lacking_from = functools.partial(_absent, described.config, shards, base, guard)
    tensors, absent = _unwrapped(embedded.plain_tensors(source), lacking_from, guard)
    if absent is None:
        absent = sharding.zero_size_tensors(shards)
        guard.report.assumed.append(
            "These are the tensors that the model needs, under the names that it knows. Only its "
            "code, or --base, can tell."
        )
    draft = Draft.of(source.name, described.config, tensors)
    if base is not None and (absent or described is base):
        # Placing them on the base proves that its config is theirs, and follows a resize.
        draft = _on_top_of(base, source, tensors, guard)
        draft.config = Draft.of(source.name, source.config or draft.config, {}).config
    elif absent and shards.has_frozen:
        message = f"The config of {source.name} calls for {wording.some(absent)}, which the shards"
        guard.raise_if_blocking(
            [fit.mismatch(f"{message} lack. Their first name is {next(iter(tensors))}.")]
        )
    elif absent:
        lacking = sharding.frozen_absent(source, wording.some(absent))
        guard.raise_if_blocking([replace(lacking, severity="error")])
    _check_fit(draft, described.name, shards, guard)
    _settle_tied_head(draft)
    _set_dtypes(draft, shards, output.dtype)
    saved_names.restore(draft)

    companions = Companions(described, guard, output.overrides)
    if described is base:
        companions.take(source)
    elif base is not None:
        companions.fill_from(base)
    if code := base_model.find_code(described, base, guard):
        companions.take_code(code)
    lineage = source.manifest.lineage if source.manifest else manifest.Lineage()
    named = [base.lasting_name if base else None, bases.recorded_name(source)]
    made = model_files.plan_files(draft, companions, lineage, named)
    made.add_weights("model", draft.recipes, output.shard_bytes)
    return made, base


def _no_config(source: Checkpoint, *flags: str) -> CkptError:
    return CkptError(
        "companion-missing",
        f"There is no config.json beside the shards of {source.name}, so transformers could not "
        "build the model.",
        "Give the model that the run started from: "
        + wording.command("consolidate", source.name, *flags, "--base", "BASE")
        + "\nOr keep the state dict as it is, with --as raw.",
    )


def _unwrapped(
    tensors: Tensors, lacking_from: Callable[[Tensors], list[str] | None], guard: Guard
) -> tuple[Tensors, list[str] | None]:
    """Strip the prefix of a module that held the model. Also returns what is absent then."""
    best, absent, prefix, removed = tensors, lacking_from(tensors), "", ""
    for part in next(iter(tensors), "").split(".")[:-1]:
        prefix += f"{part}."
        if not absent or not all(name.startswith(prefix) for name in tensors):
            break
        inner = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        if len(fewer := lacking_from(inner) or []) < len(absent):
            best, absent, removed = inner, fewer, prefix
    if removed:
        guard.report.changed.append(f"Removed a wrapper's `{removed}` from the model's names.")
    return best, absent


def _absent(
    config: Json, shards: Shards, base: Checkpoint | None, guard: Guard, tensors: Tensors
) -> list[str] | None:
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    if found := fit.of(config, shapes, guard.report.found.append, is_whole=shards.has_frozen):
        return found.absent
    return None if base is None else [key for key in base.tensors if key not in tensors]


def _on_top_of(base: Checkpoint, source: Checkpoint, tensors: Tensors, guard: Guard) -> Draft:
    draft = base_model.open_base_model(base, ReadOptions(guard)).with_stages([], guard).draft
    if all(name in tensors and tensors[name].shape == r.shape for name, r in draft.recipes.items()):
        draft.recipes = {name: Recipe.copy_of(tensor) for name, tensor in tensors.items()}
        return draft
    saved = tuple(
        FullTensor(name, name, tensor, is_private=False) for name, tensor in tensors.items()
    )
    applied = apply_stages(draft, [Adapter(source.name, LoraConfig({}, source.name), (), saved)])
    draft, parameters = applied.draft, applied.parameters
    given = {
        key
        for stored_as in filter(None, map(parameters.find, tensors))
        for key in stored_as.stored_keys
    }
    given.update(*(group for group in parameters.ties if given.intersection(group)))
    lacking = parameters.used_keys() - given
    taken = [
        key for key in parameters.shapes if key in lacking and key.endswith((".weight", ".bias"))
    ]
    if taken and source.shards and source.shards.has_frozen:
        message = f"{base.name} has {wording.some(taken)}, and the model in {source.name} had not."
        raise CkptError("base-mismatch", message, "Give the model that the run started from.")
    if taken:
        guard.report.changed.append(
            f"Took the frozen weights from {base.name}: {wording.some(taken)}."
        )
    return draft


def _check_fit(draft: Draft, configured: str, shards: Shards, guard: Guard) -> None:
    found = (
        fit.of(draft.config, draft.shapes(), guard.report.found.append, is_whole=True) or fit.Fit()
    )
    guard.raise_if_blocking(fit.misshapen(configured, found))
    # Old saves also hold buffers that transformers has since dropped.
    weights = {
        tensor
        for name, tensor in shards.tensors.items()
        if name.endswith(".weight") or name in (shards.trained or ())
    }
    if unused := [name for name in found.unused if draft.recipes[name].source in weights]:
        ignored = fit.mismatch(
            f"The config of {configured} has no place for {wording.some(unused)}, so transformers "
            "would load the model without that."
        )
        # A value head beside the layers leaves the model itself as it was trained.
        severity: Severity = "error" if layer_stacks.stacks(unused) else "warning"
        fix = f"{ignored.fix}\nOr keep the state dict as it is, with --as raw."
        guard.raise_if_blocking([replace(ignored, severity=severity, fix=fix)])


def _set_dtypes(draft: Draft, shards: Shards, asked: dtypes.DType | None) -> None:
    """Narrow only master weights, unless asked: a router's bias or a running mean may be fp32."""
    if asked:
        precision.cast(draft, asked)
        return
    saved = set(shards.tensors.values())
    buffers = {shards.tensors[name] for name in shards.buffers if name in shards.tensors}
    as_stored = buffers if shards.has_masters else saved
    for name, recipe in draft.recipes.items():
        is_kept_wide = recipe.source not in saved and recipe.dtype.bits > draft.dtype.bits
        usual = recipe.source.dtype if recipe.source in as_stored or is_kept_wide else shards.dtype
        if recipe.dtype.is_plain_float:
            draft.recipes[name] = replace(recipe, dtype=usual)
    modelconfig.set_dtype(draft.config, shards.dtype)


def _settle_tied_head(draft: Draft) -> None:
    """Drop a tied head. Other second names stay: only the model's code knows of their ties."""
    if modelconfig.lookup(draft.config, "tie_word_embeddings") is not True:
        return
    embeddings = [
        draft.recipes[name].source for name in parameter_map.input_embeddings(draft.shapes())
    ]
    for name in [name for name in draft.recipes if parameter_map.is_head(name)]:
        head = draft.recipes[name].source
        alike = [
            each for each in embeddings if (each.dtype, each.shape) == (head.dtype, head.shape)
        ]
        if any(values.same_values(head, each) for each in alike):
            del draft.recipes[name]
        elif alike and draft.config.get("model_type") not in ties.FLAG_SCALES_OUTPUT:
            # FSDP breaks a tie whose sides it wraps apart, and transformers 4 would restore it.
            for section in modelconfig.text_sections(draft.config):
                section["tie_word_embeddings"] = False
            draft.note(
                f"The config ties {name} to the embedding, and they were trained apart. So each is "
                "stored, and tie_word_embeddings is false."
            )
