"""An adapter as the files that PEFT loads."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from ckpt.adapters.adapter import Adapter
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine.plan import Plan
from ckpt.engine.recipes import Recipe
from ckpt.formats import filenames, jsonfile
from ckpt.formats.dtypes import DType
from ckpt.formats.jsonfile import Json
from ckpt.formats.keys import Key, Role
from ckpt.formats.tensor import LazyTensor
from ckpt.planning.companions import card
from ckpt.planning.companions.collect import Companions
from ckpt.planning.options import Overrides
from ckpt.store import manifest
from ckpt.store.checkpoint import Checkpoint

_SWIFT_KEYS = (
    "swift_type",
    "enable_lora",
    "lora_dtype",
    "lorap_emb_lr",
    "lorap_lr_ratio",
    "model_key_mapping",
    "use_merged_linear",
    "use_qa_lora",
)


def tensors_of(adapter: Adapter) -> dict[str, LazyTensor]:
    named: list[tuple[Role, str, LazyTensor | None]] = []
    for layer in adapter.layers:
        a, b = (Role.EMBEDDING_A, Role.EMBEDDING_B) if layer.is_embedding else (Role.A, Role.B)
        leaves = {a: layer.a, b: layer.b, Role.MAGNITUDE: layer.magnitude, Role.B_BIAS: layer.bias}
        named += [(role, layer.stem, tensor) for role, tensor in leaves.items()]
    named += [(Role.TOKENS, tokens.module, tokens.rows) for tokens in adapter.tokens]
    named += [(Role.WHOLE, saved.stem, saved.tensor) for saved in adapter.saved]
    for other in adapter.method_layers:
        named += [(Role.WHOLE, f"{other.module}.{leaf}", t) for leaf, t in other.tensors.items()]
    own = {Key(role, stem).canonical: tensor for role, stem, tensor in named if tensor}
    return {**own, **adapter.shared}


def config_of(adapter: Adapter) -> Json:
    config = {key: value for key, value in adapter.config.raw.items() if key not in _SWIFT_KEYS}
    if adapter.untargeted:  # PEFT must load every tensor that we write
        config |= exact_targets(adapter)
    return {**config, "peft_type": adapter.config.method}


def exact_targets(adapter: Adapter) -> Json:
    """The settings that make PEFT adapt the modules that have tensors, and no others."""
    narrowing = ("exclude_modules", "layers_to_transform", "layers_pattern")
    cleared = {key: None for key in narrowing if key in adapter.config.raw}
    return {"target_modules": sorted(adapter.targeted_modules), **cleared}


def plan_copy(
    adapter: Adapter,
    lineage: manifest.Lineage | None = None,
    *,
    dtype: DType | None = None,
) -> Plan:
    recipes = {name: Recipe.cast(tensor, dtype) for name, tensor in tensors_of(adapter).items()}
    return plan_files(config_of(adapter), recipes, lineage)


def plan_files(
    config: Json, recipes: dict[str, Recipe], lineage: manifest.Lineage | None = None
) -> Plan:
    versions = manifest.library_versions([])
    plan = Plan(manifest.Manifest("adapter", lineage or manifest.Lineage(), versions=versions))
    plan.other_files[filenames.ADAPTER_CONFIG] = jsonfile.encode(config)
    plan.add_weights("adapter_model", recipes)
    return plan


def add_companions(
    plan: Plan,
    loaded: Sequence[LoadedAdapter],
    base: Checkpoint | None,
    guard: Guard,
    overrides: Overrides,
) -> Companions:
    """Add what these stages were trained with, in the files that a merge reads it from."""
    companions = Companions(base, guard, overrides, of_adapter=True)
    for each in loaded:
        companions.take_stage(each)
    config = copy.deepcopy((base.config if base else None) or {})
    companions.change_config(config)
    companions.finish(config)
    companions.without_the_bases()
    output, named = companions.output, [loaded[0].adapter.config.base]
    card.write(output, plan.manifest.lineage, base.home if base else None, named, is_adapter=True)
    plan.other_files.update(output.files)
    plan.ledger = output.ledger.entries
    return companions
