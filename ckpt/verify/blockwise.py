"""Embeddings and linear layers that never hold their whole weight.

The largest matrix of a language model is its vocabulary's, which can take gigabytes in fp32.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ckpt.verify import deferred


class Blockwise(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and deferred.has_blocks(args[1]) and args[1].ndim == 2:
            if func is functional.linear:
                return _linear(*args, **kwargs)
            if func is functional.embedding and len(args) == 2 and kwargs.get("max_norm") is None:
                return _embedding(*args)
        return func(*args, **kwargs)


def _linear(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    result, start = inputs.new_empty(*inputs.shape[:-1], len(weight)), 0
    for block in deferred.blocks(weight):
        result[..., start : start + len(block)] = functional.linear(inputs, block)
        start += len(block)
    return result if bias is None else result.add_(bias)


def _embedding(ids: torch.Tensor, weight: deferred.Deferred) -> torch.Tensor:
    needed, positions = ids.unique(return_inverse=True)
    rows = needed.tolist()
    if not rows or rows[0] < 0 or rows[-1] >= len(weight):
        return functional.embedding(ids, weight)  # for torch's own result or error
    table = torch.cat([weight.source.read(slice(row, row + 1)) for row in rows])
    return table.to(weight.dtype)[positions]
