"""mlx-lm's adapters: transposed factors, and a whole scale in place of alpha."""

from __future__ import annotations

import re

from ckpt.formats.jsonfile import Json
from ckpt.formats.keys import Key, Role
from ckpt.formats.tensor import LazyTensor, Tensors, transposed

FACTOR = r"\.lora_[ab]$"
_ROLES = {"lora_a": Role.A, "lora_b": Role.B, "m": Role.MAGNITUDE}


def wrote(settings: Json | None) -> bool:
    return settings is not None and "lora_parameters" in settings and "peft_type" not in settings


def obstacle(stored: Tensors, settings: Json | None) -> str:
    factors = {name: tensor for name, tensor in stored.items() if re.search(FACTOR, name)}
    if (settings or {}).get("fine_tune_type") == "full":
        return "it holds whole weights, in MLX's layout"
    if any(len(tensor.shape) > 2 for tensor in factors.values()):
        return "it adapts experts, which MLX stacks in its own way"
    if any(re.search("embed|wte", name) for name in factors):
        return "it adapts an embedding, whose LoRA MLX also applies to a tied head"
    return ""


def tensors(stored: Tensors) -> dict[str, LazyTensor]:
    translated = {}
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        key = Key(_ROLES[leaf], module) if leaf in _ROLES else Key(Role.WHOLE, name)
        is_factor = key.role in (Role.A, Role.B) and len(tensor.shape) == 2
        translated[key.canonical] = transposed(tensor) if is_factor else tensor
    return translated


def config(stored: Tensors, settings: Json | None) -> Json | None:
    if settings is None or not wrote(settings):
        return settings
    lora = settings["lora_parameters"] if isinstance(settings["lora_parameters"], dict) else {}
    rank, scale = lora.get("rank"), lora.get("scale")
    is_known = type(rank) is int and isinstance(scale, int | float)
    # Early versions, which say `lora_layers`, may have multiplied the scale by alpha / rank.
    is_ambiguous = "lora_layers" in settings and lora.get("alpha") not in (None, rank)
    modules = {name.rpartition(".")[0] for name in stored if re.search(FACTOR, name)}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": settings.get("model"),
        "r": rank,
        "lora_alpha": lora["scale"] * rank if is_known and not is_ambiguous else None,
        "lora_dropout": lora.get("dropout") or 0.0,
        "use_dora": any(name.endswith(".m") for name in stored),
        "target_modules": sorted(modules),
    }
