"""The plain weights that a quantized base stands for.

Their own loaders want a GPU or the whole model in memory, so the few formulas are repeated here.
"""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from ckpt.verify import deferred, packed, weight_files
from ckpt.verify.deferred import whole
from ckpt.verify.packed import Decoded
from ckpt.verify.settings import read
from ckpt.verify.weight_files import Tensors

_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_BOOKKEEPING = re.compile(
    r"\.((nested_)?(absmax|quant_map)|quant_state\..+|SCB|weight_format|qzeros|scales|g_idx)$"
    r"|\.(weight|input|output|[qkv])_((global_)?scale|zero_point|shape|g_idx)$"
    r"|_scale_inv$|activation_scale$|proj_scales$"
)


def settings_of(folder: Path, keys: Collection[str]) -> dict[str, Any]:
    """Read a model's quantization settings, which always name a method. Empty for a plain one."""
    config = read(folder / "config.json")
    sections = (config, config.get("text_config") or {})
    named = (s.get(key) for s in sections for key in ("quantization_config", "compression_config"))
    settings: dict[str, Any] = next(filter(None, named), {})
    for file, method in _OWN_FILES.items():
        if any(key.endswith(".qweight") for key in keys) and (own := read(folder / file)):
            settings = {"quant_method": method} | own | settings
    method = str(settings.get("quant_method", "bitsandbytes")).lower()
    return settings | {"quant_method": method} if settings else {}


def remarks(settings: dict[str, Any]) -> list[str]:
    if not settings:
        return []
    return [
        f"The base ({settings['quant_method']}) was decoded a second time, by formulas of "
        "--verify's own. Its library's kernels did not run, nor any rounding of activations that "
        "they do."
    ]


def dequantize(tensors: Tensors, settings: dict[str, Any], transposed: Collection[str]) -> Tensors:
    """Decode every quantized tensor to the dtype of the others.

    `transposed` names the Conv1D weights, which bitsandbytes and GPTQ store as if they were
    Linear's.
    """
    method = settings["quant_method"]
    plain = {key: tensor for key, tensor in tensors.items() if not _BOOKKEEPING.search(key)}
    found = {key: each for key in plain if (each := METHODS[method](key, tensors, settings))}
    plain = {key: tensor for key, tensor in plain.items() if key not in found}
    dtype = weight_files.main_dtype(plain)
    for name, shape, decode in found.values():
        is_conv1d = any(f".{each}".endswith(f".{name}") for each in transposed)
        is_turned = is_conv1d and method in ("bitsandbytes", "gptq")
        compute = functools.partial(_transpose, decode) if is_turned else decode
        dense_shape = shape[::-1] if is_turned else shape
        plain[name] = deferred.computed(dense_shape, dtype, compute, frozenset([name]))
    return plain


def is_made_up(key: str, tensor: torch.Tensor, settings: dict[str, Any]) -> bool:
    """Say whether a tensor that the model has no place for is one of AutoGPTQ's zero biases."""
    is_gptq_bias = settings.get("quant_method") == "gptq" and key.endswith(".bias")
    return is_gptq_bias and not whole(tensor).any()


def _bitsandbytes(key: str, tensors: Tensors, _settings: dict[str, Any]) -> Decoded | None:
    row_scales = tensors.get(f"{key.removesuffix('.weight')}.SCB")
    if row_scales is not None and tensors[key].dtype == torch.int8:
        return key, tensors[key].shape, functools.partial(_int8, tensors[key], row_scales)
    for kind in ("nf4", "fp4"):
        if (described := tensors.get(f"{key}.quant_state.bitsandbytes__{kind}")) is not None:
            state = json.loads(bytes(whole(described).tolist()))
            return key, state["shape"], functools.partial(_four_bits, tensors, key, state)
    return None


def _block_fp8(key: str, tensors: Tensors, settings: dict[str, Any]) -> Decoded | None:
    if (scales := tensors.get(f"{key}_scale_inv")) is None:
        return None
    block = settings.get("weight_block_size")
    return key, tensors[key].shape, functools.partial(_fp8, tensors[key], scales, block)


METHODS = {
    "bitsandbytes": _bitsandbytes,
    "fp8": _block_fp8,
    "gptq": packed.gptq,
    "awq": packed.awq,
    "compressed-tensors": packed.compressed_tensors,
    "mxfp4": packed.mxfp4,
}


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
