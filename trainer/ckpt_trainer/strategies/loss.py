"""The summed cross-entropy of a batch's target tokens, without ever holding all of its logits."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ckpt.formats import values
from ckpt_trainer.data.batches import Batch

CHUNK_ELEMENTS = 1 << 25  # logits at a time: 134 MB in fp32


class Loss:
    def __init__(
        self, model: Any, call: Callable[..., Any], dtype: torch.dtype, device: torch.device
    ) -> None:
        """`call` runs the model, perhaps through an engine that gathers its weights."""
        self._call, self._dtype = call, dtype
        self._head = self._plain_head(model, device)

    @property
    def is_chunked(self) -> bool:
        return self._head is not None

    def summed(self, batch: Batch) -> torch.Tensor:
        if self._head is None:
            logits = (
                self._logits(batch.input_ids, **batch.others).flatten(0, 1)[batch.positions].float()
            )
            return torch.nn.functional.cross_entropy(logits, batch.labels, reduction="sum")
        # The head itself gives the loss, so that ZeRO-3 has gathered its weight.
        own = vars(self._head).get("forward")
        vars(self._head)["forward"] = functools.partial(self._head_loss, self._head, batch)
        try:
            return self._logits(batch.input_ids, **batch.others).sum()
        finally:
            del vars(self._head)["forward"]
            if own:
                vars(self._head)["forward"] = own

    def _logits(self, input_ids: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
        # Padding is on the right, where no causal model looks. A mask would only rule out the
        # attention kernels whose memory is linear.
        logits: torch.Tensor = self._call(input_ids=input_ids, use_cache=False, **others).logits
        return logits

    def _head_loss(self, head: torch.nn.Linear, batch: Batch, hidden: torch.Tensor) -> torch.Tensor:
        rows = hidden.flatten(0, 1)[batch.positions]
        loss: torch.Tensor = _ChunkedCrossEntropy.apply(  # type: ignore[no-untyped-call]
            rows, head.weight, head.bias, batch.labels, self._dtype, torch.is_grad_enabled()
        )
        return loss.view(1, 1, 1)

    def _plain_head(self, model: Any, device: torch.device) -> torch.nn.Linear | None:
        """Find the linear layer whose output the model returns uncapped and unscaled, if any.

        Any arithmetic gives a new tensor or a new version, so one tiny pass tells for certain.
        """
        try:
            modules = list(model.get_output_embeddings().modules())
        except (AttributeError, NotImplementedError):
            return None
        seen: list[tuple[torch.nn.Linear, torch.Tensor]] = []

        def mark(layer: Any, _inputs: object, output: torch.Tensor) -> torch.Tensor:
            seen.append((layer, output.to(torch.float32, copy=True)))  # which .float() keeps
            return seen[-1][1]

        with contextlib.ExitStack() as stack, torch.no_grad():
            stack.callback(model.train, model.training)
            model.eval()
            if any(hasattr(module, "base_layer") for module in modules):
                return None  # a LoRA on the head
            for module in modules:
                if type(module) is torch.nn.Linear:
                    stack.enter_context(module.register_forward_hook(mark))
            logits = self._logits(torch.zeros((2, 3), dtype=torch.int64, device=device))
        if len(seen) != 1:
            return None
        layer, output = seen[0]
        is_untouched = (
            logits.untyped_storage() is output.untyped_storage()
            and (logits.shape, logits.stride()) == (output.shape, output.stride())
            and output.shape[:2] == (2, 3)
            and output._version == 0
        )
        return layer if is_untouched else None


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Cross-entropy in chunks, each of which gives its gradients while its logits exist.

    Liger's and Apple's kernels need Triton, and torch has its own only since 2.13.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        labels: torch.Tensor,
        dtype: torch.dtype,
        is_training: bool,
    ) -> torch.Tensor:
        for_hidden, for_weight, for_bias = context.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32)
            if is_training and is_needed and tensor is not None
            else None
            for tensor, is_needed in zip(
                (hidden, weight, bias), context.needs_input_grad, strict=False
            )
        ]
        matrix, shift = weight.to(dtype), None if bias is None else bias.to(dtype)
        loss = hidden.new_zeros((), dtype=torch.float32)
        for start, length in values.spans(len(hidden), max(1, CHUNK_ELEMENTS // len(weight))):
            rows = hidden[start : start + length].to(dtype)
            wanted = labels[start : start + length, None]
            # One buffer holds the logits, then the probabilities, then the gradient.
            scores = torch.nn.functional.linear(rows, matrix, shift).float()
            scores -= scores.amax(dim=1, keepdim=True)
            picked = scores.gather(1, wanted)
            total = scores.exp_().sum(dim=1, keepdim=True)
            loss += (total.log() - picked).sum()
            if is_training:
                scores = scores.div_(total).scatter_add_(1, wanted, -torch.ones_like(total))
                if for_bias is not None:
                    for_bias += scores.sum(dim=0)
                scores = scores.to(dtype)
                if for_hidden is not None:
                    for_hidden[start : start + length] = scores @ matrix
                if for_weight is not None:
                    _add_product(for_weight, scores.T, rows)
            del scores
        return loss

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        scaled = (None if each is None else each.mul_(upstream) for each in gradients)
        return (*scaled, None, None, None)


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    rows = max(1, CHUNK_ELEMENTS // total.shape[1])  # or the product is as large as the head
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        part += (factor @ right).float()
