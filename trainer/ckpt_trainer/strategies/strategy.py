"""How gradients become an update: what one device, DDP and ZeRO have in common."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch

from ckpt import wording
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import LazyTensor
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data.batches import Batch
from ckpt_trainer.distributed.ranks import Ranks
from ckpt_trainer.failures import blamed_on
from ckpt_trainer.strategies import tensors
from ckpt_trainer.strategies.loss import Loss

_STEP_FIX = "If it is too long or too large, lower max_length or per_device_train_batch_size."


class Strategy(abc.ABC):
    # Whether ranks talk during a pass, so that all must make the same passes and none can retry.
    in_lockstep = False

    def __init__(self, model: Any, config: TrainConfig, ranks: Ranks) -> None:
        self.model, self._config, self._ranks = model, config, ranks
        self._call: Callable[..., Any] = model
        self.parameters: dict[str, torch.nn.Parameter] = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        self.shapes = {name: tensors.whole_shape(p) for name, p in self.parameters.items()}

    @abc.abstractmethod
    def held(self, name: str) -> range:
        """The flat elements of a parameter whose master weights and moments this rank has."""

    def saved(self, name: str) -> range:
        """The flat elements of a parameter that this rank writes to a checkpoint."""
        return self.held(name)

    @abc.abstractmethod
    def state(self, kind: str, name: str) -> torch.Tensor:
        """The held master weights or one of the moments, flat, to read or to fill."""

    @abc.abstractmethod
    def scalars(self) -> Json:
        """Adam's `step`, and the state of the `loss_scaler`."""

    @abc.abstractmethod
    def restore_scalars(self, scalars: Json) -> None: ...

    @abc.abstractmethod
    def backward(self, loss: torch.Tensor, *, is_last: bool) -> None:
        """Add to the gradients, which are summed over ranks and over a step's passes."""

    @abc.abstractmethod
    def update(self, learning_rate: float) -> float:
        """Take a step, and return the gradient's norm, which is not finite after an overflow."""

    def load(self, kind: str, whole: Mapping[str, LazyTensor]) -> None:
        """Fill the master weights or a moment, reading only the elements that this rank holds."""
        for name, tensor in whole.items():
            if held := self.held(name):
                tensors.fill(self.state(kind, name), tensor.part(held.start, len(held)))

    def publish_masters(self) -> None:  # noqa: B027
        """After `load`, on all ranks together: make the model compute with the new weights."""

    def whole(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A frozen parameter on the CPU. All ranks ask together, and the first gets it."""
        is_borrowed = hasattr(tensor, "ds_id")  # from ZeRO-3, which frees it again
        return tensor.detach().to("cpu", copy=is_borrowed) if self._ranks.is_rank0 else None

    @cached_property
    def loss(self) -> Loss:
        with self._autocast(), blamed_on("step-failed", "The model fails on a batch of 3 tokens"):
            return Loss(self.model, self._call, compute_dtype(self._config), self._ranks.device)

    def summed_loss(self, batch: Batch) -> torch.Tensor:
        what = f"The model fails on a batch of {wording.shape(batch.input_ids.shape)} tokens"
        loss = self.loss
        with self._autocast(), blamed_on("step-failed", what, _STEP_FIX):
            return loss.summed(batch)

    def _new_optimizer(self) -> torch.optim.AdamW:
        config = self._config
        matrices = [p for name, p in self.parameters.items() if len(self.shapes[name]) > 1]
        vectors = [p for name, p in self.parameters.items() if len(self.shapes[name]) <= 1]
        groups = ((matrices, config.weight_decay), (vectors, 0.0))
        return torch.optim.AdamW(
            [{"params": params, "weight_decay": decay} for params, decay in groups if params],
            betas=(config.adam_beta1, config.adam_beta2),
            eps=config.adam_epsilon,
            fused=True,
        )

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        return autocast(self._config, self._ranks.device)


def start_adam(optimizer: torch.optim.AdamW, masters: list[torch.Tensor]) -> None:
    """Create Adam's zero state now: torch would in the first step, too late for a resume."""
    for master in masters:
        optimizer.state[master] = {
            "step": torch.zeros((), device=master.device),
            "exp_avg": torch.zeros_like(master),
            "exp_avg_sq": torch.zeros_like(master),
        }


def compute_dtype(config: TrainConfig) -> torch.dtype:
    return torch.bfloat16 if config.bf16 else torch.float16 if config.fp16 else torch.float32


def autocast(config: TrainConfig, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return the mixed-precision context. DeepSpeed needs none: its weights are 16-bit copies."""
    dtype = compute_dtype(config)
    if dtype == torch.float32 or config.stage:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype)


def merged_scaler(own: Json, saved: Json) -> Json:
    """Take the saved values that this loss scaler has. torch and DeepSpeed share only the scale."""
    return {key: saved.get(key, value) for key, value in own.items()}
