"""The strategy in which every rank holds the whole model: one device, or DDP."""

from __future__ import annotations

import math
from typing import Any

import torch

from ckpt.formats.jsonfile import Json
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.distributed.ranks import Ranks
from ckpt_trainer.strategies import strategy
from ckpt_trainer.strategies.reducer import Reducer
from ckpt_trainer.strategies.strategy import Strategy


class Replicated(Strategy):
    def __init__(self, model: Any, config: TrainConfig, ranks: Ranks) -> None:
        super().__init__(model, config, ranks)
        trained = list(self.parameters.values())
        for parameter in trained:
            # In memory of its own: a mapped file's alignment would change the order of sums.
            parameter.data = parameter.data.to(
                torch.float32, memory_format=torch.contiguous_format, copy=True
            )
            ranks.broadcast_from_rank0(parameter.data)
        self._reducer = Reducer(trained, ranks) if ranks.size > 1 else None
        self._optimizer = self._new_optimizer()
        strategy.start_adam(self._optimizer, list(trained))
        self._scaler = torch.amp.GradScaler(ranks.device.type, enabled=config.fp16)

    def held(self, name: str) -> range:
        return range(self.parameters[name].numel())

    def saved(self, name: str) -> range:
        whole = self.held(name)
        share = -(-len(whole) // self._ranks.size)
        return whole[self._ranks.rank * share : (self._ranks.rank + 1) * share]

    def state(self, kind: str, name: str) -> torch.Tensor:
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
        own = self._scaler.state_dict()
        self._scaler.load_state_dict(strategy.merged_scaler(own, scalars["loss_scaler"]))

    def backward(self, loss: torch.Tensor, *, is_last: bool) -> None:
        if self._reducer:
            self._reducer.before_backward(is_last=is_last)
        self._scaler.scale(loss).backward()

    def update(self, learning_rate: float) -> float:
        if self._reducer:
            self._reducer.finish()
        gradients = []
        for parameter in self.parameters.values():
            if parameter.grad is None:  # unused in this step
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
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
