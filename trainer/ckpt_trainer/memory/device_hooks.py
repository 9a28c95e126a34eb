"""Making a model that is traced on the CPU allocate as it would on a GPU, and under ZeRO-3."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

from ckpt_trainer.memory.timeline import GATHERED, Allocation, Timeline


def allocate_as_under_zero_3(built: Any, timeline: Timeline, width: int) -> None:
    """Hold each weight whole from its first use until the backward pass has gone by its last."""
    held: dict[int, Allocation] = {}
    users: Counter[int] = Counter()

    def gather(module: Any, _inputs: object) -> None:
        for weight in module.parameters(recurse=False):
            if id(weight) not in held:
                held[id(weight)] = timeline.hold(GATHERED, width * weight.numel())
                if not weight.requires_grad:  # it is fetched with a LoRA's, and copied apart
                    timeline.hold_briefly(width * weight.numel())
            users[id(weight)] += 1

    def release(module: Any) -> None:
        for key in map(id, module.parameters(recurse=False)):
            users[key] -= 1
            if not users[key]:
                timeline.free(held.pop(key))

    def after_forward(module: Any, _inputs: object, output: Any) -> None:
        is_recomputed = torch._C._current_graph_task_id() >= 0
        if is_recomputed or not getattr(output, "requires_grad", False):
            release(module)
        else:  # under gradient checkpointing, a frozen embedding's output is a leaf
            (output.grad_fn or output).register_hook(lambda *_: release(module))

    _keep_inputs_of_frozen_layers(built)
    for module in built.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(gather)
            module.register_forward_hook(after_forward, always_call=True)


def _keep_inputs_of_frozen_layers(built: Any) -> None:
    """Make frozen linear layers save their inputs, as ZeRO-3's linear function does."""

    def hook(_layer: object, inputs: tuple[torch.Tensor], output: torch.Tensor) -> Any:
        return _Keeping.apply(output, inputs[0])  # type: ignore[no-untyped-call]

    for module in built.modules():
        if type(module) is torch.nn.Linear and not module.weight.requires_grad:
            module.register_forward_hook(hook)


class _Keeping(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(kept)
        return output.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


@contextlib.contextmanager
def allocating_as_on_a_gpu() -> Iterator[None]:
    """Make attention fused even with dropout, and give dropout a mask of one byte.

    The functions themselves are replaced, since a recomputation escapes torch's function modes.
    """
    attend, drop = functional.scaled_dot_product_attention, functional.dropout

    def attention(*args: Any, dropout_p: float = 0.0, **options: Any) -> torch.Tensor:
        return attend(*args, **options)

    def dropout(
        x: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        return torch.native_dropout(x, p, True)[0] if training and p else drop(x, p, False)

    with mock.patch.multiple(functional, scaled_dot_product_attention=attention, dropout=dropout):
        yield
