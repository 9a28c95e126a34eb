"""How gradients become an update. Here every rank holds the whole model: one device, or DDP."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch

from ckpt import wording
from ckpt.formats.jsonfile import Json
from ckpt_trainer.config import TrainConfig
from ckpt_trainer.data.batches import Batch
from ckpt_trainer.failures import blamed_on
from ckpt_trainer.ranks import Ranks

_BUCKET_ELEMENTS = 1 << 24
_STEP_FIX = "If it is too long or too large, lower max_length or per_device_train_batch_size."


class Replicated:
    """Gradients are summed over the ranks once a step, in buckets that are fixed from the start.

    torch's DistributedDataParallel regroups its buckets after the first step. That changes the
    order of a sum over three ranks or more, so the first step after a resume would differ.
    """

    def __init__(self, model: Any, config: TrainConfig, ranks: Ranks) -> None:
        self.model, self._config, self._ranks = model, config, ranks
        self.parameters: dict[str, torch.nn.Parameter] = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        trained = list(self.parameters.values())
        for parameter in trained:
            ranks.copy_from_first(parameter.data)
        self._buckets = _buckets(trained) if ranks.size > 1 else []
        groups = [
            {"params": [p for p in trained if p.dim() > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
        ]
        betas = (config.adam_beta1, config.adam_beta2)
        self._optimizer = torch.optim.AdamW(
            groups, betas=betas, eps=config.adam_epsilon, fused=True
        )
        for parameter in trained:
            moments = {kind: torch.zeros_like(parameter) for kind in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[parameter] = {
                "step": torch.zeros((), device=ranks.device),
                **moments,
            }
        self._scaler = torch.amp.GradScaler(ranks.device.type, enabled=config.fp16)

    def state(self, kind: str, name: str) -> torch.Tensor:
        """A parameter's master weights or one of its moments, flat, to read or to fill."""
        parameter = self.parameters[name]
        tensor: torch.Tensor = (
            parameter if kind == "master" else self._optimizer.state[parameter][kind]
        )
        return tensor.detach().view(-1)

    def scalars(self) -> Json:
        step = next(iter(self._optimizer.state.values()))["step"]
        return {"step": int(step.item()), "loss_scaler": self._scaler.state_dict()}

    def restore_scalars(self, scalars: Json) -> None:
        for state in self._optimizer.state.values():
            state["step"].fill_(scalars["step"])
        if scalars["loss_scaler"]:
            self._scaler.load_state_dict(scalars["loss_scaler"])

    def summed_loss(self, batch: Batch) -> torch.Tensor:
        what = f"The model fails on a batch of {wording.shape(batch.input_ids.shape)} tokens"
        with self._autocast(), blamed_on("step-failed", what, _STEP_FIX):
            inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
            logits = self.model(**inputs, use_cache=False).logits
        # Each position predicts the next token.
        labels = batch.input_ids.masked_fill(~batch.is_target, -100).roll(-1, dims=1)
        return torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), labels.flatten(), reduction="sum"
        )

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()

    def update(self, learning_rate: float) -> float:
        """Returns the gradient's norm. If that is not finite, the weights stay as they were."""
        gradients = []
        for parameter in self.parameters.values():
            if parameter.grad is None:  # unused in this step, or this rank had no batch
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        for bucket in (gradients[part] for part in self._buckets):
            flat = torch.cat([gradient.reshape(-1) for gradient in bucket])
            self._ranks.sum_in_place(flat)
            for gradient, summed in zip(
                bucket, flat.split([g.numel() for g in bucket]), strict=True
            ):
                gradient.copy_(summed.view_as(gradient))
        if self._config.fp16:
            self._scaler.scale(gradients[0].new_zeros(()))  # its scale exists from its first use
            self._scaler.unscale_(self._optimizer)
        norm: float = torch.stack(torch._foreach_norm(gradients)).double().norm().item()
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        if math.isfinite(norm):
            if 0 < self._config.max_grad_norm < norm:
                torch._foreach_mul_(gradients, self._config.max_grad_norm / (norm + 1e-6))
            self._optimizer.step()
        self._scaler.update()
        self._optimizer.zero_grad()
        return norm

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = compute_dtype(self._config)
        return (
            contextlib.nullcontext()
            if dtype == torch.float32
            else torch.autocast(self._ranks.device.type, dtype)
        )


def compute_dtype(config: TrainConfig) -> torch.dtype:
    return torch.bfloat16 if config.bf16 else torch.float16 if config.fp16 else torch.float32


def _buckets(parameters: list[torch.nn.Parameter]) -> list[slice]:
    buckets, start, filled = [], 0, 0
    for end, parameter in enumerate(parameters, 1):
        filled += parameter.numel()
        if filled >= _BUCKET_ELEMENTS or end == len(parameters):
            buckets.append(slice(start, end))
            start, filled = end, 0
    return buckets
