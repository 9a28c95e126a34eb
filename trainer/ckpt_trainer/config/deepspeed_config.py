"""The settings that DeepSpeed's engine gets: ours, over the user's own JSON if there is one."""

from __future__ import annotations

import copy
import math
from typing import Any

from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json
from ckpt.model import modelconfig
from ckpt_trainer.config.settings import TrainConfig

_ZERO = "zero_optimization"
# With any of these, a rank's state is not the plain fp32 slices that a checkpoint holds.
_UNSUPPORTED = f"""
    amp.enabled torch_autocast.enabled compression_training hybrid_engine.enabled
    expert_parallel pipeline tensor_parallel sequence_parallel_size elasticity.enabled
    fp16.fp16_master_weights_and_grads bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states
    {_ZERO}.zenflow {_ZERO}.zero_quantized_weights {_ZERO}.zero_quantized_nontrainable_weights
    {_ZERO}.offload_optimizer.super_offload {_ZERO}.reflow {_ZERO}.zero_hpz_partition_size
    """.split()
# What we read ourselves, and what DeepSpeed takes unchecked and fails on in a step.
_NUMBERS = f"""
    steps_per_print gradient_predivide_factor
    {_ZERO}.reduce_bucket_size {_ZERO}.stage3_max_live_parameters {_ZERO}.sub_group_size
    """.split()


def resolve(config: TrainConfig, ranks: int, model_config: Json) -> Json:
    """Return DeepSpeed's settings. The JSON's batch, precision and optimizer must match ours."""
    settings = copy.deepcopy(config.deepspeed_json)
    _refuse_unsupported(settings, config)
    for path in _NUMBERS:
        if (given := _get(settings, path)) not in (None, "auto") and not _is_amount(given):
            raise _invalid(
                f"{path} is {given!r}, and must be a number", 'Correct it, or use "auto".'
            )
    batch, passes = config.per_device_train_batch_size, config.gradient_accumulation_steps
    for path, key, value in (
        ("train_micro_batch_size_per_gpu", "per_device_train_batch_size", batch),
        ("gradient_accumulation_steps", "gradient_accumulation_steps", passes),
        ("train_batch_size", "the samples in a step", batch * passes * ranks),
        ("gradient_clipping", "max_grad_norm", config.max_grad_norm),
        ("fp16.enabled", "fp16", config.fp16),
        ("bf16.enabled", "bf16", config.bf16),
        ("optimizer.params.lr", "learning_rate", config.peak_learning_rate),
        ("optimizer.params.betas", "Adam's betas", [config.adam_beta1, config.adam_beta2]),
        ("optimizer.params.eps", "adam_epsilon", config.adam_epsilon),
        ("optimizer.params.weight_decay", "weight_decay", config.weight_decay),
    ):
        if (given := _get(settings, path)) not in (None, "auto", value):
            raise _invalid(
                f"{path} is {given!r}, and the config gives {value!r} for {key}",
                'Set it to "auto" there, and choose the value in the config.',
            )
        _set(settings, path, value)
    settings.pop("optimizer")
    settings.pop("scheduler", None)
    settings.pop("managed_gradient_accumulation", None)

    _set(settings, f"{_ZERO}.stage", config.stage)
    width = modelconfig.lookup(model_config, "hidden_size", "n_embd", "d_model")
    hidden_size = width if type(width) is int else 4096
    # What transformers takes for "auto". DeepSpeed's own defaults cost gigabytes.
    for key, size in (
        ("reduce_bucket_size", hidden_size**2),
        ("stage3_prefetch_bucket_size", int(0.9 * hidden_size**2)),
        ("stage3_param_persistence_threshold", 10 * hidden_size),
    ):
        if settings[_ZERO].get(key) in (None, "auto"):
            settings[_ZERO][key] = size
    settings[_ZERO].pop("compute_grad_norm", None)  # the norm is how an overflow shows
    settings[_ZERO].pop("cpu_offload", None)  # the old name of the first of these
    for key, is_wanted in (
        ("offload_optimizer", config.offloaded != "none"),
        ("offload_param", config.offloaded == "all"),
    ):
        section = settings[_ZERO].pop(key, None) or {}
        if is_wanted and not isinstance(section, dict):
            raise _invalid(f"{_ZERO}.{key} is {section!r}, and must be a mapping", "Correct it.")
        if is_wanted:
            settings[_ZERO][key] = {**section, "device": "cpu"}
    settings["zero_force_ds_cpu_optimizer"] = False  # torch's fused AdamW needs no compiler
    return _without_auto(settings)


def _refuse_unsupported(settings: Json, config: TrainConfig) -> None:
    remove = "Remove it there."
    for path in _UNSUPPORTED:
        if (given := _get(settings, path)) and not (path.endswith("_size") and given == 1):
            raise _invalid(f"{path} is set, which ckpt train does not support", remove)
    for key in ("offload_optimizer", "offload_param"):
        device, share = (_get(settings, f"{_ZERO}.{key}.{name}") for name in ("device", "ratio"))
        if device == "nvme" or share not in (None, 1):
            raise _invalid(f"{key} is to NVMe or in part", "Offload all of it to the CPU.")
    sums_in_fp32 = _get(settings, "data_types.grad_accum_dtype") == "fp32"
    if config.stage == 1 and config.bf16 and sums_in_fp32:
        raise _invalid("stage 1 accumulates bf16 gradients in fp32", "Use stage 2 for that.")
    kind = str(_get(settings, "optimizer.type") or "AdamW")
    is_plain_adam = _get(settings, "optimizer.params.adam_w_mode") is False
    if kind.lower() not in ("adam", "adamw") or is_plain_adam:
        raise _invalid(f"the optimizer is {kind}, and ckpt train uses AdamW", remove)
    if settings.get("scheduler"):
        raise _invalid(
            "there is a scheduler, and ckpt train keeps the schedule itself",
            "Remove it there, and set lr_scheduler_type: constant_with_warmup for WarmupLR, "
            "linear for WarmupDecayLR.",
        )


def _is_amount(value: object) -> bool:
    if isinstance(value, str):
        return value.isdecimal()
    return isinstance(value, int | float) and 0 <= value < math.inf


def _get(settings: Any, path: str) -> Any:
    for key in path.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings


def _set(settings: Json, path: str, value: object) -> None:
    *outer, last = path.split(".")
    for key in outer:
        if not isinstance(settings.get(key), dict):
            settings[key] = {}
        settings = settings[key]
    settings[last] = value


def _without_auto(settings: Json) -> Json:
    """Drop what is "auto" or null, so that it gets DeepSpeed's default."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value not in (None, "auto")
    }


def _invalid(reason: str, fix: str) -> CkptError:
    return CkptError("config-invalid", f"In the DeepSpeed settings, {reason}.", fix)
