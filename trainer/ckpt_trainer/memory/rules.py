"""What each strategy keeps on a device and on the host, given the footprint of the passes."""

from __future__ import annotations

from dataclasses import replace

from ckpt.formats.jsonfile import Json
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.memory.footprint import Footprint, MemorySplit, ParameterCounts, highest
from ckpt_trainer.strategies.reducer import BUCKET_ELEMENTS

_STATE_BYTES = 12  # for each trained parameter: its master weight and two moments, in fp32
_BILLION = 10**9  # DeepSpeed's default for both of the limits below


def on_device(
    config: TrainConfig, ranks: int, counts: ParameterCounts, passes: Footprint, deepspeed: Json
) -> MemorySplit:
    if config.stage:
        return _under_zero(config, ranks, counts, passes, deepspeed["zero_optimization"])
    trained = counts.trained
    bucket = min(trained, BUCKET_ELEMENTS + counts.largest_trained) if ranks > 1 else 0
    update = MemorySplit(gradients=4 * trained, buffers=4 * bucket)
    lasting = MemorySplit(weights=counts.frozen_bytes + 4 * trained, optimizer=8 * trained)
    return lasting + highest([passes.peak, update])


def _under_zero(
    config: TrainConfig, ranks: int, counts: ParameterCounts, passes: Footprint, zero: Json
) -> MemorySplit:
    width, share = config.bytes_per_value, -(-counts.trained // ranks)
    kept = share if config.offloaded == "none" else 0  # elements whose state is on the device
    weights = counts.frozen_bytes + width * counts.trained
    # A gradient is whole until its bucket has been reduced.
    buckets = int(zero["reduce_bucket_size"]) * (2 if zero.get("overlap_comm") else 1)
    in_flight, stepped = buckets + counts.largest_trained, kept
    if config.stage == 3:
        weights = 0 if config.offloaded == "all" else -(-weights // ranks)
        gathered = int(zero.get("stage3_max_live_parameters", _BILLION)) + counts.largest
        in_flight += min(counts.parameters, gathered)
        stepped = min(kept, int(zero.get("sub_group_size", _BILLION)))
    # Stage 1 has whole gradients, as the trace does. The others keep their share.
    own = MemorySplit(gradients=width * kept)
    backward = passes.peak if config.stage == 1 else passes.peak_without_gradients + own
    backward += MemorySplit(buffers=width * in_flight)
    # The optimizer takes its gradients in fp32.
    update = replace(own, buffers=4 * stepped)
    if config.stage == 1:
        update += MemorySplit(gradients=width * counts.trained)
    lasting = MemorySplit(weights=weights, optimizer=_STATE_BYTES * kept)
    return lasting + highest([backward, update])


def on_host(config: TrainConfig, ranks: int, counts: ParameterCounts) -> MemorySplit:
    """Return the peak in host memory over all ranks, while they load the model or train."""
    width, trained = config.bytes_per_value, counts.trained
    weights = counts.frozen_bytes + trained * (width if config.stage else 4)
    loading = MemorySplit(
        weights=ranks * (width * counts.largest if config.stage == 3 else weights)
    )
    if config.offloaded == "none":
        return highest([loading, MemorySplit(buffers=_STATE_BYTES * trained)])  # a save's copy
    training = MemorySplit(
        weights=weights if config.offloaded == "all" else 0,
        gradients=(4 + width) * trained,  # as they add up, and as the optimizer takes them
        optimizer=_STATE_BYTES * trained,
    )
    return highest([loading, training])


def checkpoint_bytes(config: TrainConfig, counts: ParameterCounts) -> int:
    return counts.trained * (_STATE_BYTES + (4 if config.is_lora else config.bytes_per_value))
