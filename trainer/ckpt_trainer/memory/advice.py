"""The cheapest changes to a config that make it fit."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckpt_trainer import failures
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.memory.estimator import MemoryEstimator


@dataclass(frozen=True)
class Suggestion:
    overrides: tuple[str, ...]  # as key=value
    gpu_bytes: int
    host_bytes: int
    costs: tuple[str, ...]


@dataclass(frozen=True)
class _Change:
    settings: dict[str, Any]
    cost: str


def suggest(
    estimator: MemoryEstimator,
    config: TrainConfig,
    room_bytes: int,
    *,
    may_switch_to_lora: bool = True,
) -> list[Suggestion]:
    """Suggest overrides that fit. If that takes offload or fails, also a LoRA, and then QLoRA."""
    found = [_cheapest(estimator, config, [], room_bytes)]
    needed: list[_Change] = []
    for switch in _switches(config) if may_switch_to_lora else ():
        if found[-1] and not any("offload" in each for each in found[-1].overrides):
            break
        needed.append(switch)
        found.append(_cheapest(estimator, config, needed, room_bytes))
    return [each for each in found if each]


def _switches(config: TrainConfig) -> Iterator[_Change]:
    """Yield the changes that train another model, and that a run cannot make once it has saved."""
    if not config.is_lora:
        yield _Change({"lora": {}}, "only a LoRA is trained")
    if not config.load_in_4bit:
        unsharded = {"zero_stage": 0, "offload": "none"} if config.stage == 3 else {}
        yield _Change({"load_in_4bit": True, **unsharded}, "the base is rounded to 4 bits")


def _changes(estimator: MemoryEstimator, config: TrainConfig) -> Iterator[_Change]:
    """Yield the possible changes, cheapest first. Of two that set one key, the later counts."""
    batch, passes = config.per_device_train_batch_size, config.gradient_accumulation_steps
    if config.attn_implementation == "eager":
        yield _Change({"attn_implementation": "sdpa"}, "")
    if batch > 1:
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": batch * passes}
        yield _Change(settings, "the same steps in more passes")
    if config.bytes_per_value == 4:
        yield _Change({"bf16": True}, "16-bit arithmetic")
    if config.stage < 2 and estimator.ranks > 1:
        yield _Change({"zero_stage": 2}, "")
    if not config.gradient_checkpointing:
        yield _Change({"gradient_checkpointing": True}, "a second forward pass in each step")
    may_shard = not config.load_in_4bit
    if config.stage < 3 and estimator.ranks > 1 and may_shard:
        yield _Change({"zero_stage": 3}, "weights are gathered for each pass")
    if config.offloaded == "none" and not config.use_cpu:
        stage = 3 if estimator.ranks > 1 and may_shard else max(2, config.stage)
        yield _Change({"zero_stage": stage, "offload": "optimizer"}, "the CPU takes the steps")
    if config.offloaded != "all" and not config.use_cpu and may_shard:
        yield _Change(
            {"zero_stage": 3, "offload": "all"}, "weights come from the host for each pass"
        )
    for part in (2, 4, 8):
        if (length := estimator.length(config) // part) >= 128:
            yield _Change({"max_length": length}, "longer samples lose their ends")


def _cheapest(
    estimator: MemoryEstimator,
    config: TrainConfig,
    needed: list[_Change],
    room: int,
) -> Suggestion | None:
    """Add changes until it fits, then take back those that it fits without."""
    changes = list(_changes(estimator, replace(config, **_settings(needed))))

    def fits(chosen: Sequence[_Change]) -> bool:
        try:
            changed = replace(config, **_settings([*needed, *chosen]))
            if estimator.on_device(changed, with_passes=False).total > room:  # needs no trace
                return False
            return estimator.on_device(changed).total <= room
        except Exception as error:  # the model or the user's JSON forbids it, or the trace fails
            estimator.skipped.append(failures.describe(error))
            return False

    count = next((n for n in range(len(changes) + 1) if fits(changes[:n])), None)
    if count is None:
        return None
    chosen = changes[:count]
    for change in reversed(changes[: max(0, count - 1)]):
        if fits(others := [each for each in chosen if each is not change]):
            chosen = others
    settings = _settings([*needed, *chosen])
    changed = replace(config, **settings)
    return Suggestion(
        overrides=tuple(
            "lora.r=16" if key == "lora" else f"{key}={json.dumps(value)}".replace('"', "")
            for key, value in settings.items()
            if value != getattr(config, key)
        ),
        gpu_bytes=estimator.on_device(changed).total,
        host_bytes=estimator.on_host(changed).total,
        costs=tuple(each.cost for each in (*needed, *chosen) if each.cost),
    )


def _settings(changes: Sequence[_Change]) -> dict[str, Any]:
    return {key: value for change in changes for key, value in change.settings.items()}
