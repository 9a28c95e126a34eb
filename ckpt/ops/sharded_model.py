"""Shards as the files that transformers or PEFT loads, with what they lack taken from a base."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from ckpt import wording
from ckpt.checks import sharding
from ckpt.engine.plan import Plan
from ckpt.errors import CkptError
from ckpt.formats import dtypes
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import Tensors
from ckpt.lora import architecture, embedded, layout
from ckpt.lora.adapter import Adapter, Saved
from ckpt.lora.apply import apply
from ckpt.lora.config import LoraConfig
from ckpt.lora.draft import Draft
from ckpt.lora.updates import Recipe
from ckpt.ops import bases, foundation, recover
from ckpt.ops.companions import Companions
from ckpt.ops.guard import Guard
from ckpt.store import manifest, modelconfig
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.locate import PathLike
from ckpt.store.tokenizer import Tokenizer


def plan_with_lora(
    source: Checkpoint,
    kind: Literal["model", "adapter"],
    base: PathLike | None,
    alpha: float | None,
    adapter_name: str | None,
    dtype: dtypes.DType | None,
    shard_bytes: int,
    guard: Guard,
) -> tuple[Plan, list[Checkpoint]]:
    shards = source.shards
    assert shards is not None
    if source.kind == "adapter" and source.adapter_config is None and alpha is None:
        raise CkptError(
            "alpha-unknown",
            f"{source.name} holds a LoRA, and no adapter_config.json beside the shards records its "
            "lora_alpha, which sets its strength.",
            "Look it up in the training script, then run: "
            + wording.command("consolidate", source.name, "--alpha", "ALPHA")
            + "\nOr keep the tensors as they are, with --as raw.",
        )
    if kind == "model" and source.kind == "adapter" and base is None:
        if source.config is not None and shards.has_frozen:
            source = replace(source, with_frozen=True)
        elif bases.recorded_name(source) is None:
            lacking = "a config.json" if shards.has_frozen else "the base's weights"
            absent = sharding.frozen_absent(source, lacking)
            raise CkptError(absent.code, absent.message, absent.fix)
    if kind == "model" and source.kind != "adapter":
        dtype = dtype or shards.dtype
    return recover.plan(source, kind, base, alpha, None, adapter_name, dtype, shard_bytes, guard)


def plan(
    source: Checkpoint,
    base_spec: PathLike | None,
    dtype: dtypes.DType | None,
    shard_bytes: int,
    guard: Guard,
) -> tuple[Plan, list[Checkpoint]]:
    shards, tensors = source.shards, embedded.plain_tensors(source)
    assert shards is not None
    base = bases.given(base_spec, source) if base_spec is not None else None
    described = source if source.config is not None else base
    if described is None or described.config is None:
        raise CkptError(
            "companion-missing",
            f"There is no config.json beside the shards of {source.name}, so transformers could "
            "not build the model.",
            "Give the model that the run started from: "
            + wording.command("consolidate", source.name, "--base", "BASE")
            + "\nOr keep the state dict as it is, with --as raw.",
        )
    draft = Draft.of(source.name, described.config, tensors)
    absent = [] if shards.has_frozen else _absent(draft.config, tensors, base, guard)
    if absent and base is None:
        guard.admit(
            [replace(sharding.frozen_absent(source, wording.some(absent)), severity="error")]
        )
    if base is not None and (absent or described is base):
        # Placing them on the base proves that its config is theirs, and follows a resize.
        draft = _on_top_of(base, source, tensors, guard)
        draft.config = Draft.of(source.name, source.config or draft.config, {}).config
    _drop_tied_head(draft)

    buffers = {shards.tensors[name] for name in shards.buffers if name in shards.tensors}
    for name, recipe in draft.recipes.items():
        # Buffers such as running statistics stay as they were in training.
        if recipe.dtype.is_plain_float and (dtype or recipe.source not in buffers):
            draft.recipes[name] = replace(recipe, dtype=dtype or shards.dtype)
    modelconfig.set_dtype(draft.config, dtype or shards.dtype)

    companions = Companions(described)
    if described is base:
        companions.take_changes_from(source.home)
    elif base is not None and not Tokenizer(source.home).exists:
        companions.take_changes_from(base.home)
    if code := foundation.find_code(described, base, guard):
        companions.take_code_from(code)
    companions.set_config(draft.config)
    guard.report.changed += [*draft.notes, *companions.notes]
    lineage = source.manifest.lineage if source.manifest else manifest.Lineage()
    made = Plan(manifest.Manifest("model", lineage, versions=manifest.library_versions([])))
    made.other_files.update(companions.files)
    made.add_weights("model", draft.recipes, shard_bytes)
    return made, [base] if base else []


def _absent(config: Json, tensors: Tensors, base: Checkpoint | None, guard: Guard) -> list[str]:
    """Names cannot tell, since a run may have frozen one module in every layer."""
    name, shapes = modelconfig.architecture(config), {k: t.shape for k, t in tensors.items()}
    if name and "auto_map" not in config and (found := architecture.describe(name, config, shapes)):
        return [key for key, shape in found.faults().items() if shape is None]
    if base is not None:
        return [key for key in base.tensors if key not in tensors]
    guard.report.assumed.append(
        "No frozen weight was left out of the save. Only the model's code, or --base, can tell."
    )
    return []


def _on_top_of(base: Checkpoint, source: Checkpoint, tensors: Tensors, guard: Guard) -> Draft:
    draft = foundation.open_foundation(base, guard).draft()
    if all(name in tensors and tensors[name].shape == r.shape for name, r in draft.recipes.items()):
        draft.recipes = {name: Recipe.copy_of(tensor) for name, tensor in tensors.items()}
        return draft
    originals = set(draft.recipes.values())
    saved = tuple(Saved(name, name, tensor, is_private=False) for name, tensor in tensors.items())
    apply(draft, Adapter(source.name, LoraConfig({}, source.name), (), saved))
    taken = [
        n for n, r in draft.recipes.items() if r in originals and n.endswith(("weight", "bias"))
    ]
    if taken and source.shards and source.shards.has_frozen:
        message = f"{base.name} has {wording.some(taken)}, and the model in {source.name} had not."
        raise CkptError("base-mismatch", message, "Give the model that the run started from.")
    if taken:
        guard.report.changed.append(
            f"Took the frozen weights from {base.name}: {wording.some(taken)}."
        )
    return draft


def _drop_tied_head(draft: Draft) -> None:
    """Any other second name stays, because only the model's code knows if it ties them again."""
    if modelconfig.lookup(draft.config, "tie_word_embeddings") is True:
        embeddings = [
            draft.recipes[name].source for name in layout.input_embeddings(draft.shapes())
        ]
        for name in [name for name in draft.recipes if layout.is_head(name)]:
            if draft.recipes[name].source in embeddings:
                del draft.recipes[name]
