"""The weights under a QLoRA, rounded by bitsandbytes itself each time that they are read."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ckpt.verify import deferred, loading
from ckpt.verify.deferred import Deferred
from ckpt.verify.interface import Rounding
from ckpt.verify.loading import Loaded


def parameters(base: Loaded, rounding: Rounding | None) -> list[str]:
    """Name the parameters that are made of the rounded matrices."""
    if rounding is None:
        return []
    trunk = f"{base.model.base_model_prefix}."
    return [
        name
        for name, tensor in base.model.state_dict().items()
        if rounding.matrices
        & (tensor.source.keys if isinstance(tensor, Deferred) else {name, name.removeprefix(trunk)})
    ]


def round_weights(model: Any, names: Collection[str], rounding: Rounding) -> None:
    for name in names:
        weight = model.get_parameter(name)
        is_conv1d = isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)
        compute = functools.partial(_rounded, weight, is_conv1d, rounding)
        rounded = deferred.computed(weight.shape, weight.dtype, compute)
        new = rounded if loading.IS_TRANSFORMERS_5 else deferred.whole(rounded)
        loading.set_tensor(model, name, deferred.parameter(new))


def _rounded(weight: torch.Tensor, is_conv1d: bool, rounding: Rounding) -> torch.Tensor:
    from bitsandbytes import functional

    matrix = deferred.whole(weight).detach().to(getattr(torch, rounding.dtype))
    matrix = matrix.T if is_conv1d else matrix
    flat = matrix.flatten()  # or its AVX-512 kernel misreads the blocks that span two rows
    codes, state = functional.quantize_4bit(flat, blocksize=rounding.block_size, quant_type="nf4")
    decoded: torch.Tensor = functional.dequantize_4bit(codes, state).to(weight.dtype)
    decoded = decoded.view(matrix.shape)
    return decoded.T if is_conv1d else decoded
