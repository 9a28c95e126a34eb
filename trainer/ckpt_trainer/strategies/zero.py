"""ZeRO stages 1 to 3 on DeepSpeed's engine. This is the only module that knows its insides.

Its own accessors (`safe_get_full_*`) gather whole tensors and fail on uneven shares, so each
parameter's place in the flat master weights is worked out here.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import LazyTensor, Tensors
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.distributed.ranks import Ranks
from ckpt_trainer.failures import blamed_on, blamed_on_keys
from ckpt_trainer.strategies import strategy, tensors
from ckpt_trainer.strategies.strategy import Strategy

_SCALER_FIELDS = {
    "scale": "cur_scale",
    "iteration": "cur_iter",
    "last_overflow": "last_overflow_iter",
    "hysteresis": "cur_hysteresis",
}


def start(ranks: Ranks) -> None:
    os.environ.setdefault("DS_ACCELERATOR", ranks.device.type)
    os.environ.setdefault("LOCAL_RANK", "0")
    try:
        import deepspeed
    except ImportError as error:
        message = f"ZeRO needs DeepSpeed, which does not import: {error}."
        raise CkptError("config-invalid", message, "pip install deepspeed") from error
    deepspeed.utils.logger.setLevel(logging.ERROR)
    if ranks.device.type == "cpu":  # or it compiles for minutes
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo" if ranks.device.type == "cpu" else "nccl")


@contextlib.contextmanager
def _blamed_on_settings(settings: Json) -> Iterator[None]:
    from deepspeed.runtime.config import DeepSpeedConfig, DtypeEnum

    def parse(chosen: Json) -> None:
        if (dtype := DeepSpeedConfig(chosen).grad_accum_dtype) is not None:
            DtypeEnum(dtype)  # which only the engine checks

    fix = "Correct `deepspeed` in the config."
    with (
        blamed_on_keys("deepspeed", settings, parse),
        blamed_on("config-invalid", "DeepSpeed rejects its settings", fix),
    ):
        yield


@contextlib.contextmanager
def partitioning(settings: Json) -> Iterator[None]:
    """Partition each module that is built in this block, keeping only this rank's share."""
    import deepspeed

    with _blamed_on_settings(settings):
        # Its overrides would also compute buffers, such as rotary frequencies, in 16 bits.
        context = deepspeed.zero.Init(config_dict_or_path=settings, tensor_overrides=[])
    with context:
        yield


@contextlib.contextmanager
def known_to_peft(settings: Json) -> Iterator[None]:
    """Tell transformers of ZeRO-3, so that PEFT gathers the weights that it starts from."""
    from transformers.integrations import deepspeed

    known = deepspeed.HfDeepSpeedConfig(settings) if settings else None
    try:
        yield
    finally:
        if known:
            deepspeed.unset_hf_deepspeed_config()


def fill_partition(parameter: Any, whole: LazyTensor, ranks: Ranks) -> None:
    held = _partition(parameter, ranks)
    tensors.fill(parameter.ds_tensor[: len(held)], whole.part(held.start, len(held)))


def gathered(parameters: list[Any], *, to_change: bool = False) -> Any:
    """Return a context in which these parameters are gathered, if any is partitioned."""
    partitioned = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not partitioned:
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(partitioned, modifier_rank=0 if to_change else None)


class _MasterSlice(NamedTuple):
    flat: torch.Tensor  # of master weights
    start: int
    held: range


class Zero(Strategy):
    in_lockstep = True

    def __init__(
        self, model: Any, config: TrainConfig, ranks: Ranks, settings: Json, exact: Tensors
    ) -> None:
        """`exact` has weights that were rounded as the model loaded, as they are stored."""
        import deepspeed

        super().__init__(model, config, ranks)
        dtype, exact = strategy.compute_dtype(config), dict(exact)
        for name, parameter in self.parameters.items():
            if parameter.dtype != dtype and not hasattr(parameter, "ds_id"):  # a LoRA's, in fp32
                ranks.broadcast_from_rank0(parameter.data)
                exact[name] = tensors.lazy(parameter.data.cpu())
                parameter.data = parameter.data.to(dtype)
        self._optimizer = self._new_optimizer()
        with _blamed_on_settings(settings):
            self._engine, self._zero, *_ = deepspeed.initialize(
                model=model, optimizer=self._optimizer, config=settings
            )
        self._call = self._engine
        places = dict(self._places_in_stage_3() if config.stage == 3 else self._places_in_groups())
        self._places = {name: places[id(p)] for name, p in self.parameters.items()}
        self._flats = list({id(place.flat): place.flat for place in places.values()}.values())
        strategy.start_adam(self._optimizer, self._flats)
        self.load("master", {name: t for name, t in exact.items() if name in self.parameters})

    def held(self, name: str) -> range:
        return self._places[name].held

    def state(self, kind: str, name: str) -> torch.Tensor:
        flat, start, held = self._places[name]
        tensor: torch.Tensor = flat if kind == "master" else self._optimizer.state[flat][kind]
        return tensor.detach()[start : start + len(held)]

    def publish_masters(self) -> None:
        if self._config.stage < 3:
            self._zero.update_lp_params()
            return
        self._zero.checkpoint_event_prologue()  # drops whatever is gathered
        for index in range(len(self._zero.fp16_groups)):
            self._zero._reassign_or_swap_out_partitioned_parameters(index)
        self._zero.checkpoint_event_epilogue()

    def whole(self, tensor: torch.Tensor) -> torch.Tensor | None:
        with gathered([tensor]):
            return super().whole(tensor)

    def scalars(self) -> Json:
        step = self._optimizer.state[self._flats[0]]["step"]
        return {"step": int(step.item()), "loss_scaler": self._scaler_state()}

    def restore_scalars(self, scalars: Json) -> None:
        for flat in self._flats:
            self._optimizer.state[flat]["step"].fill_(scalars["step"])
        merged = strategy.merged_scaler(self._scaler_state(), scalars["loss_scaler"])
        for key, value in merged.items():
            setattr(self._zero.loss_scaler, _SCALER_FIELDS[key], value)

    def backward(self, loss: torch.Tensor, *, is_last: bool) -> None:
        with blamed_on("step-failed", "The backward pass fails", "Try it without ZeRO."):
            self._engine.backward(loss * self._ranks.size, scale_wrt_gas=False)  # it takes the mean
            if not self._engine.is_gradient_accumulation_boundary():
                self._engine.step()  # which only counts the pass

    def update(self, learning_rate: float) -> float:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        with blamed_on("step-failed", "DeepSpeed's step fails", "Try it without ZeRO."):
            self._engine.step()
        norm = math.nan if self._zero.overflow else float(self._engine.get_global_grad_norm())
        return norm if norm >= 0 else math.nan  # its mark for one that is not finite is -1

    def _scaler_state(self) -> Json:
        scaler = self._zero.loss_scaler
        if not scaler.dynamic:
            return {}
        return {key: getattr(scaler, field) for key, field in _SCALER_FIELDS.items()}

    def _places_in_stage_3(self) -> Iterator[tuple[int, _MasterSlice]]:
        """Locate each parameter in flat tensors that hold this rank's padded shares in turn."""
        zero = self._zero
        for group, flat in zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True):
            start = 0
            for parameter in group:
                yield id(parameter), _MasterSlice(flat, start, _partition(parameter, self._ranks))
                start += parameter.ds_tensor.ds_numel

    def _places_in_groups(self) -> Iterator[tuple[int, _MasterSlice]]:
        """Locate each parameter in groups that lie end to end, cut equally among the ranks."""
        zero = self._zero
        for group, offsets, flat in zip(
            zero.round_robin_bit16_groups,
            zero.round_robin_bit16_offsets,
            zero.single_partition_of_fp32_groups,
            strict=True,
        ):
            first = self._ranks.rank * flat.numel()
            for parameter, offset in zip(group, offsets, strict=True):
                held = range(parameter.numel())[
                    max(0, first - offset) : max(0, first + flat.numel() - offset)
                ]
                yield id(parameter), _MasterSlice(flat, max(0, offset - first), held)


def _partition(parameter: Any, ranks: Ranks) -> range:
    share = parameter.ds_tensor.ds_numel
    return range(parameter.ds_numel)[ranks.rank * share : (ranks.rank + 1) * share]
