"""What each strategy keeps on a device and on the host, given the peaks of the passes."""

from __future__ import annotations

from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.memory.flows import NORM_BYTES, SetUp
from ckpt_trainer.memory.footprint import MemorySplit, ParameterCounts, highest
from ckpt_trainer.memory.timeline import GATHERED, Peak

_STATE_BYTES = 12  # for each trained parameter: its master weight and two moments, in fp32
_BILLION = 10**9  # DeepSpeed's default for each of its limits below


def on_device(set_up: SetUp, passes: list[Peak], room_bytes: int | None) -> MemorySplit:
    """Give the highest of start-up, the passes and the update. A save adds nothing on a device."""
    counts, stage = set_up.counts, set_up.config.stage
    decoded = MemorySplit(buffers=counts.decoded_bytes)
    during = [_with_gathered_limited(set_up, peak) + decoded for peak in passes]
    if stage == 3:
        return _under_stage_3(set_up, during)
    if stage:
        return highest(
            [_starting_stage_1_or_2(set_up, room_bytes), _under_stage_1_or_2(set_up, during)]
        )
    lasting = MemorySplit(
        weights=counts.frozen_bytes + 4 * counts.trained, optimizer=8 * counts.trained
    )
    return lasting + highest([*during, MemorySplit(gradients=4 * counts.trained)])


def _whole_weights(set_up: SetUp) -> int:
    return set_up.counts.frozen_bytes + set_up.width * set_up.counts.trained


def _starting_stage_1_or_2(set_up: SetUp, room_bytes: int | None) -> MemorySplit:
    """DeepSpeed joins the weights, on the device if that has room, and clones the rank's share."""
    weights, width = _whole_weights(set_up), set_up.width
    joining = MemorySplit(weights=weights, buffers=width * set_up.counts.trained)
    if room_bytes is None or joining.total <= room_bytes:
        return joining
    return MemorySplit(weights=weights, buffers=width * set_up.share)


def _under_stage_1_or_2(set_up: SetUp, passes: list[MemorySplit]) -> MemorySplit:
    config, counts, width, share = set_up.config, set_up.counts, set_up.width, set_up.share
    touched = max(each.touched for each in set_up.partitions)
    piece = max(each.largest_piece for each in set_up.partitions)
    buckets = width * set_up.bucket * (2 if set_up.zero.get("overlap_comm") else 1)
    lasting = MemorySplit(weights=_whole_weights(set_up))
    beside_passes = MemorySplit(buffers=buckets)
    if set_up.is_offloaded:
        # Room for one gradient, in which those of earlier passes come back from the host.
        lasting += MemorySplit(buffers=width * max(counts.trained_sizes))
        reducing, updates = MemorySplit(buffers=NORM_BYTES * piece), []
    else:
        lasting += MemorySplit(optimizer=_STATE_BYTES * share)
        reducing = MemorySplit(gradients=width * touched)
        # Each pass of stage 2 fills a new partition, which is added to the first's.
        if config.stage == 2 and config.gradient_accumulation_steps > 1:
            beside_passes += reducing
        updates = [
            MemorySplit(
                gradients=width * each.touched,
                buffers=max(NORM_BYTES * each.largest_piece, _in_fp32(width, share)),
            )
            for each in set_up.partitions
        ]
    if config.stage == 1:  # which reduces once the last pass is over
        passes = [*passes, MemorySplit(gradients=width * counts.trained) + reducing]
    return lasting + highest([MemorySplit(), *updates, *(each + beside_passes for each in passes)])


def _under_stage_3(set_up: SetUp, passes: list[MemorySplit]) -> MemorySplit:
    width, share, (partition,) = set_up.width, set_up.share, set_up.partitions
    weights = -(-_whole_weights(set_up) // set_up.ranks)
    lasting = MemorySplit(
        weights=0 if set_up.config.offloaded == "all" else weights, buffers=width * set_up.bucket
    )
    update = MemorySplit()
    if not set_up.is_offloaded:
        state = _STATE_BYTES - (4 if width == 4 else 0)  # fp32 weights are their own masters
        lasting += MemorySplit(gradients=width * share, optimizer=state * share)
        group = min(
            share, int(set_up.zero.get("sub_group_size", _BILLION)) + partition.largest_piece
        )
        update = MemorySplit(
            buffers=max(NORM_BYTES * partition.largest_piece, _in_fp32(width, group))
        )
    building = MemorySplit(
        buffers=width * set_up.counts.largest
    )  # each parameter is whole at first
    return lasting + highest([*passes, update, building])


def _in_fp32(width: int, elements: int) -> int:
    """The optimizer's gradients are joined into one tensor, which is then widened."""
    return (width + (4 if width < 4 else 0)) * elements


def _with_gathered_limited(set_up: SetUp, peak: Peak) -> MemorySplit:
    """ZeRO-3 fetches ahead until it has `stage3_max_live_parameters`, and one weight beyond."""
    split = MemorySplit(**{term: size for term, size in peak.items() if term != GATHERED})
    live = int(set_up.zero.get("stage3_max_live_parameters", _BILLION))
    # It also keeps what it needs again soon. To the loss and back, each weight is passed twice.
    reused = int(set_up.zero.get("stage3_max_reuse_distance", _BILLION)) // 2
    most = set_up.width * (max(live, reused) + set_up.counts.largest)
    return split + MemorySplit(buffers=min(peak[GATHERED], most))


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
