"""The plain weights that a bitsandbytes or FP8 base stands for.

Their own loaders want a GPU or the whole model in memory, so the few formulas are repeated here.
"""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import torch

from ckpt.verify import deferred, weight_files
from ckpt.verify.deferred import whole
from ckpt.verify.weight_files import Tensors

METHODS = ("bitsandbytes", "fp8")
_BOOKKEEPING = re.compile(
    r"\.((nested_)?(absmax|quant_map)|quant_state\..+|SCB|weight_format)$"
    r"|_scale_inv$|activation_scale$"
)


def method(config: dict[str, Any]) -> str | None:
    settings = config.get("quantization_config")
    return settings.get("quant_method", "bitsandbytes") if settings else None


def dequantize(tensors: Tensors, settings: dict[str, Any], transposed: Collection[str]) -> Tensors:
    """Decode every quantized tensor to the dtype of the others.

    `transposed` names the Conv1D weights, which bitsandbytes stores as if they were Linear's.
    """
    states = {key.partition(".quant_state.")[0]: key for key in tensors if ".quant_state." in key}
    plain = {key: tensor for key, tensor in tensors.items() if not _BOOKKEEPING.search(key)}
    dtype = weight_files.main_dtype({k: t for k, t in plain.items() if k not in states})
    for key, tensor in plain.items():
        shape, row_scales = list(tensor.shape), f"{key.removesuffix('.weight')}.SCB"
        if key in states:
            state = json.loads(bytes(whole(tensors[states[key]]).tolist()))
            shape, decode = state["shape"], functools.partial(_four_bits, tensors, key, state)
        elif row_scales in tensors and tensor.dtype == torch.int8:
            decode = functools.partial(_int8, tensor, tensors[row_scales])
        elif f"{key}_scale_inv" in tensors:
            block = settings.get("weight_block_size")
            decode = functools.partial(_fp8, tensor, tensors[f"{key}_scale_inv"], block)
        else:
            continue
        if decode.func is not _fp8 and any(f".{name}".endswith(f".{key}") for name in transposed):
            shape, decode = shape[::-1], functools.partial(_transpose, decode)
        plain[key] = deferred.computed(shape, dtype, decode, frozenset([key]))
    return plain


def _four_bits(tensors: Tensors, key: str, state: dict[str, Any]) -> torch.Tensor:
    def part(name: str) -> torch.Tensor:
        return whole(tensors[f"{key}.{name}"])

    scales = part("absmax")
    if "nested_offset" in state:
        outer = part("nested_absmax").repeat_interleave(state["nested_blocksize"])
        scales = part("nested_quant_map")[scales.int()] * outer[: len(scales)]
        scales += state["nested_offset"]
    packed, count = whole(tensors[key]).flatten().view(torch.uint8), math.prod(state["shape"])
    codes = torch.stack([packed >> 4, packed & 15], dim=1).flatten()[:count]
    values = part("quant_map")[codes.int()] * scales.repeat_interleave(state["blocksize"])[:count]
    return values.view(state["shape"]).to(getattr(torch, state["dtype"]))


def _int8(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return whole(weight).float() * whole(scales)[:, None] * (1 / 127)


def _fp8(weight: torch.Tensor, scales: torch.Tensor, block: list[int] | None) -> torch.Tensor:
    factors, (*stack, rows, columns) = whole(scales), weight.shape
    if factors.dtype == torch.uint8:
        factors = 2.0 ** (factors.float() - 127)
    factors = factors.float()
    if not block or factors.numel() == math.prod(stack):
        return whole(weight).float() * factors.view(*stack, 1, 1)
    factors = factors.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return whole(weight).float() * factors[..., :rows, :columns]


def _transpose(decode: Callable[[], torch.Tensor]) -> torch.Tensor:
    return decode().T
