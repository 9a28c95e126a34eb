"""The assumptions on which a verdict hangs: those under which it would be another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ckpt import wording
from ckpt.model import modelconfig
from ckpt_trainer import failures
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.memory.estimator import MemoryEstimator
from ckpt_trainer.memory.images import SURVEYED_ROWS

_TOWERS = {"vision_config": "vision tower", "visual": "vision tower", "audio_config": "audio tower"}


def of(estimator: MemoryEstimator, config: TrainConfig) -> Iterator[str]:
    yield from _towers(estimator)
    room = estimator.room_bytes
    if room is None:
        return
    if estimator.on_device(config).total <= room:
        yield from _attention(estimator, config, room)
        yield from _loading(estimator, config, room)
        yield from _cut_samples(estimator, config)
    elif estimator.longest is None and estimator.on_device(config, with_passes=False).total < room:
        yield (
            f"The longest sample has {estimator.length(config):,} tokens. If yours are shorter, "
            "say so with max_length."
        )


def _towers(estimator: MemoryEstimator) -> Iterator[str]:
    if reason := estimator.images_untraceable:
        yield f"The vision tower's activations are left out, since it was not traced: {reason}."
        return
    if images := estimator.images:
        if not images.is_heaviest:
            sizes = " and ".join(f"{width} x {height}" for width, height in images.sizes)
            yield (
                f"No sample has more of images than {sizes} pixels, the most in the first "
                f"{SURVEYED_ROWS} rows. `ckpt train --dry-run` reads all rows."
            )
        return
    for tower in dict.fromkeys(
        name for key, name in _TOWERS.items() if estimator.settings.get(key)
    ):
        weights = "Its weights, its" if estimator.untraceable else "Its"
        yield (
            f"The samples are text alone, though the model has a {tower}. {weights} activations "
            "and the tokens that it adds are left out."
        )


def _attention(estimator: MemoryEstimator, config: TrainConfig, room: int) -> Iterator[str]:
    if config.attn_implementation == "eager":
        return
    try:
        eager = estimator.on_device(replace(config, attn_implementation="eager")).total
    except Exception as error:  # a model can do anything that fake tensors cannot
        yield f"Attention is fused. Eager could not be estimated: {failures.describe(error)}."
        return
    if eager > room:
        own_code = " A model's own code often has only that." if estimator.untraceable else ""
        yield (
            "Attention is fused (SDPA or flash). With eager attention, this run needs "
            f"{wording.memory(eager)}.{own_code}"
        )


def _loading(estimator: MemoryEstimator, config: TrainConfig, room: int) -> Iterator[str]:
    both = (4 + config.bytes_per_value) * estimator.counts(config).parameters
    if config.stage in (1, 2) and not config.is_lora and config.bytes_per_value < 4 and both > room:
        yield (
            "The GPU only ever holds the whole model in 16 bits, as under ckpt train. A script "
            f"that also has it there in fp32 needs {wording.memory(both)} at start-up."
        )


def _cut_samples(estimator: MemoryEstimator, config: TrainConfig) -> Iterator[str]:
    length, keys = estimator.length(config), ("max_position_embeddings", "seq_length")
    context = modelconfig.lookup(estimator.settings, *keys)
    is_default = config.max_length is None and estimator.longest is None
    if is_default and not (isinstance(context, int) and context <= length):
        yield f"No sample is longer than {length:,} tokens: the default max_length cuts it."
