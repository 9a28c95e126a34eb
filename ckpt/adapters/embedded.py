"""A whole model that was saved with LoRA inside, taken apart into a base and an adapter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ckpt import wording
from ckpt.adapters import adapter, inferred
from ckpt.adapters.adapter import Adapter, Entry
from ckpt.adapters.config import LoraConfig
from ckpt.errors import CkptError
from ckpt.formats import filenames, keys
from ckpt.formats.jsonfile import Json
from ckpt.formats.keys import Role
from ckpt.formats.tensor import LazyTensor
from ckpt.store import trainers
from ckpt.store.checkpoint import Checkpoint

# InternVL wraps a tower when its flag holds a rank, always with alpha = 2 x rank.
WRAP_FLAGS = {"language_model": "use_llm_lora", "vision_model": "use_backbone_lora"}


@dataclass(frozen=True)
class Embedded:
    base: dict[str, LazyTensor]
    adapter: Adapter
    config: LoraConfig  # as the adapter needs it on the original base
    wraps: dict[str, int]  # how often each tower was wrapped; "" is the whole model
    alpha_source: str
    assumed: tuple[str, ...]


def has_lora(checkpoint: Checkpoint) -> bool:
    return any(key.is_leaf for key in keys.parse(checkpoint.tensors).values())


def plain_tensors(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """The frozen model under the names that it had before anything wrapped it."""
    tensors: dict[str, LazyTensor] = {}
    parsed = keys.parse(checkpoint.tensors)
    for name, key in parsed.items():
        is_twin = ".original_module." in name and ".lora_" not in name
        if is_twin or key.role in (Role.WHOLE, Role.UNKNOWN):
            plain = key.target if ".base_layer." in name else key.stem
            if tensors.setdefault(plain, checkpoint.tensors[name]) != checkpoint.tensors[name]:
                message = f"{checkpoint.name} holds {plain} twice, under different wrappers."
                raise CkptError("key-wrapper", message, "Save it again from one model.")
    return tensors


def split(checkpoint: Checkpoint, alpha: float | None, adapter_name: str | None) -> Embedded:
    every = adapter.entries(checkpoint.name, checkpoint.tensors, adapter_name)
    found = [(key, tensor) for key, tensor in every if key.role not in (Role.WHOLE, Role.ORIGINAL)]
    wraps: dict[str, int] = {}
    for key, _ in found:
        wraps[key.tower] = max(wraps.get(key.tower, 1), key.prefixes)
    config, source, assumed = _config(checkpoint, found, alpha)
    config.check_mergeable()
    inside = adapter.assemble(checkpoint.name, config, found)
    base = plain_tensors(checkpoint)
    for saved in inside.saved:
        # Its frozen twin may not have been saved. A head without one is tied, and stays absent.
        if saved.target.rpartition(".")[0] != "lm_head":
            base.setdefault(saved.target, saved.tensor)
    # The weights around it are already those that it was trained on.
    inside = inside.reconfigured(init_lora_weights=True, layer_replication=None)
    return Embedded(base, inside, config, wraps, source, assumed)


def _config(
    checkpoint: Checkpoint, found: list[Entry], alpha: float | None
) -> tuple[LoraConfig, str, tuple[str, ...]]:
    """The config, where its alpha comes from, and what it takes for granted."""
    name, model_config = checkpoint.name, checkpoint.config or {}
    if checkpoint.adapter_config is not None:
        beside = adapter.config_of(checkpoint)
        if alpha is None:
            return beside, f"{filenames.ADAPTER_CONFIG} beside the model", ()
        return LoraConfig({**beside.raw, "lora_alpha": alpha}, beside.source), "--alpha", ()
    plain = "The scale is alpha / rank. Nothing records whether the run used rsLoRA."
    if alpha is not None:
        return inferred.config_for(name, found, lambda *_: alpha), "--alpha", (plain,)

    modules = [key.target for key, _ in found if key.is_leaf]
    flags = {WRAP_FLAGS.get(module.partition(".")[0]) for module in modules}
    is_internvl = model_config.get("model_type") == "internvl_chat"
    if all(flag and (is_internvl or flag in model_config) for flag in flags):
        convention = (
            f"alpha = 2 x rank, InternVL's convention for {' and '.join(sorted(map(str, flags)))}"
        )
        config = inferred.config_for(name, found, lambda _, rank: 2 * rank)
        return (
            config,
            "a convention",
            (f"{convention[0].upper()}{convention[1:]}. --alpha overrides it.",),
        )

    ranks = {
        tensor.shape[0]
        for key, tensor in found
        if key.role in (Role.A, Role.EMBEDDING_A) and tensor.shape
    }
    recorded = [
        (source, each)
        for source, each in _recorded(checkpoint)
        if ranks == {_rank(each) or min(ranks, default=0)}
    ]
    if len({each["lora_alpha"] for _, each in recorded}) == 1:
        source, settings = recorded[0]
        rslora = settings.get("use_rslora")
        config = inferred.config_for(
            name, found, lambda *_: settings["lora_alpha"], use_rslora=bool(rslora)
        )
        return config, source, (plain,) if rslora is None else ()
    adapter.group_leaves(name, found)  # if the tensors are beyond repair, that comes first
    raise CkptError(
        "alpha-unknown",
        f"{name} holds a LoRA of rank {wording.some(sorted(ranks))}, and nothing there records its "
        "lora_alpha. Any merge would be a guess at its strength.",
        "Look it up in the training script, then run: "
        + wording.command("recover", name, "--alpha", "ALPHA"),
    )


def _recorded(checkpoint: Checkpoint) -> Iterator[tuple[str, Json]]:
    config = checkpoint.config or {}
    nested = [
        (f"{key} in config.json", value)
        for key, value in config.items()
        if "lora" in key or "peft" in key
    ]
    places = [
        ("config.json", config),
        *nested,
        ("ms-swift's arguments", trainers.swift_lora(checkpoint.home)),
    ]
    for source, settings in places:
        if (
            isinstance(settings, dict)
            and type(settings.get("lora_alpha")) in (int, float)
            and settings["lora_alpha"] > 0
        ):
            yield source, settings


def _rank(settings: Json) -> int | None:
    stated = (settings.get(key) for key in ("r", "lora_r", "lora_rank"))
    return next((rank for rank in stated if type(rank) is int), None)
