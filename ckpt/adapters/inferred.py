"""A config for LoRA tensors that have none. All but alpha can be read off the tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping

from ckpt.adapters import adapter
from ckpt.adapters.adapter import Entry
from ckpt.adapters.config import LoraConfig
from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json
from ckpt.formats.keys import Key, Role
from ckpt.model import parameter_map

# The version of PEFT whose conventions the configs that we write follow.
PEFT_VERSION = "0.22.0"


def config_for(
    name: str, found: list[Entry], alpha_of: Callable[[str, int], float], **known: object
) -> LoraConfig:
    """Build a config that fits these tensors. `alpha_of` takes a module and its rank."""
    leaves = adapter.group_leaves(name, found)
    needs_config = [
        stem
        for stem, group in leaves.items()
        if Role.TOKENS in group or "base_layer" in stem or stem.endswith(".experts")
    ]
    if needs_config:
        raise CkptError(
            "adapter-config-missing",
            f"In {name}, only the lost config says which rows or parameters {needs_config[0]} "
            "adapts.",
            "Copy adapter_config.json from the run into that folder.",
        )
    ranks = {
        stem: (group.get(Role.A) or group[Role.EMBEDDING_A]).shape[0]
        for stem, group in leaves.items()
    }
    roles = {role for group in leaves.values() for role in group}
    whole = [key for key, _ in found if key.role in (Role.WHOLE, Role.TRAINED_COPY)]
    raw = {
        "peft_type": "LORA",
        "peft_version": PEFT_VERSION,
        "task_type": None,
        "base_model_name_or_path": None,
        **rank_settings(ranks, {module: alpha_of(module, rank) for module, rank in ranks.items()}),
        "target_modules": sorted(ranks),
        "use_dora": Role.MAGNITUDE in roles,
        **({"lora_bias": True} if Role.B_BIAS in roles else {}),
        **saved_settings(whole, set(ranks)),
        **known,
    }
    return LoraConfig(raw, f"the config rebuilt for {name}")


def rank_settings(ranks: Mapping[str, int], alphas: Mapping[str, float]) -> Json:
    def pattern(values: Mapping[str, float]) -> dict[str, float]:
        # A key also matches any longer name that ends in it, and the first match wins.
        names = sorted(values, key=lambda name: (-len(name), name))
        return (
            {name: _whole(values[name]) for name in names} if len(set(values.values())) > 1 else {}
        )

    widest = max(ranks, key=ranks.__getitem__, default=None)
    return {
        "r": ranks[widest] if widest else 1,
        "lora_alpha": _whole(alphas[widest]) if widest else 1,
        "rank_pattern": pattern(ranks),
        "alpha_pattern": pattern(alphas),
    }


def saved_settings(whole: list[Key], adapted: set[str]) -> Json:
    """`bias` and `modules_to_save`, such that PEFT expects these whole tensors."""
    names = {key.target for key in whole}
    depth = Counter(prefix for name in names for prefix in _ancestors(name)[1:])
    modules = {key.saved_module for key in whole if key.saved_module}
    has_biases = False
    for key in whole:
        if key.saved_module:
            continue
        module, _, leaf = key.target.rpartition(".")
        if leaf == "bias" and f"{module}.weight" not in names:
            has_biases = True
        # PEFT also saves a frozen embedding and head, and loads those as they are.
        elif not (
            parameter_map.is_embedding_or_head(key.target) or module in adapted or depth[module]
        ):
            modules.add(module)
    if any(name.startswith("classifier.") for name in modules):
        modules = {name for name in modules if not name.startswith("classifier.")} | {"classifier"}
    modules = {m for m in modules if m and not any(name.startswith(f"{m}.") for name in adapted)}
    return {"bias": "all" if has_biases else "none", "modules_to_save": sorted(modules) or None}


def _ancestors(name: str) -> list[str]:
    """The modules around a tensor, innermost first."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) - 1, 0, -1)]


def _whole(number: float) -> float:
    return int(number) if float(number).is_integer() else number
