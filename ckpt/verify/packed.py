"""The formulas of GPTQ, AWQ, compressed-tensors and MXFP4, on whole matrices in torch.

Each function gives the dense shape and a function that computes the weight, for a stored tensor
that holds codes, and None for any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ckpt.verify.deferred import whole
from ckpt.verify.weight_files import Tensors

Decoded = tuple[str, Sequence[int], Callable[[], torch.Tensor]]  # a dense name, shape and values
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # that the fields of a word hold


def gptq(key: str, tensors: Tensors, settings: dict[str, Any]) -> Decoded | None:
    if not key.endswith(".qweight"):
        return None
    stem = key.removesuffix("qweight")
    (words, outputs), order = tensors[key].shape, tensors.get(f"{stem}g_idx")
    inputs = words * 32 // settings["bits"] if order is None else len(order)
    bits = words * 32 // inputs if settings.get("dynamic") else settings["bits"]
    version = str(settings.get("checkpoint_format") or settings.get("format")).lower()

    def compute() -> torch.Tensor:
        scales, stored = whole(tensors[f"{stem}scales"]).float(), whole(tensors[f"{stem}qzeros"])
        if version == "gptq_v2":
            zeros = _fields(stored, bits, outputs)
        elif bits == 3:
            zeros = (_fields(stored, bits, outputs) + 1) % 8
        else:
            zeros = _fields(stored + sum(1 << at for at in range(0, 32, bits)), bits, outputs)
        size = settings["group_size"] if len(scales) > 1 else inputs
        groups = torch.arange(inputs) // size if order is None else whole(order).long()
        codes = _fields(whole(tensors[key]).T, bits, inputs)
        return (codes - zeros[groups].T) * scales[groups].T

    return f"{stem}weight", (outputs, inputs), compute


def awq(key: str, tensors: Tensors, _settings: dict[str, Any]) -> Decoded | None:
    if not key.endswith(".qweight"):
        return None
    stem, (inputs, words) = key.removesuffix("qweight"), tensors[key].shape

    def unpacked(name: str) -> torch.Tensor:
        fields = _fields(whole(tensors[stem + name]), 4, 8 * words).reshape(-1, words, 8)
        return fields[..., torch.tensor(_AWQ_COLUMNS).argsort()].flatten(1)

    def compute() -> torch.Tensor:
        scales = whole(tensors[f"{stem}scales"]).float()
        groups = torch.arange(inputs) // (inputs // len(scales))
        steps: torch.Tensor = unpacked("qweight") - unpacked("qzeros")[groups]
        return (steps * scales[groups]).T

    return f"{stem}weight", (8 * words, inputs), compute


def mxfp4(key: str, tensors: Tensors, _settings: dict[str, Any]) -> Decoded | None:
    if not key.endswith("_blocks"):
        return None
    name, (experts, outputs, blocks, _) = key.removesuffix("_blocks"), tensors[key].shape

    def compute() -> torch.Tensor:
        values = _e2m1(whole(tensors[key])) * _scales(tensors[f"{name}_scales"])[..., None]
        return values.flatten(2).transpose(1, 2)

    return name, (experts, 32 * blocks, outputs), compute


def compressed_tensors(key: str, tensors: Tensors, settings: dict[str, Any]) -> Decoded | None:
    name = key.removesuffix("_packed")
    if not name.endswith(".weight") or f"{name}_scale" not in tensors:
        return None
    stored, (outputs, width) = tensors[key], tensors[key].shape
    inputs = 2 * width if stored.dtype == torch.uint8 else width
    if stored.dtype == torch.int32:
        outputs, inputs = whole(tensors[f"{name}_shape"]).tolist()
    groups = [each["weights"] for each in settings["config_groups"].values() if each.get("weights")]

    def integers(tensor: torch.Tensor, count: int) -> torch.Tensor:
        bits = next(g["num_bits"] for g in groups if -(-inputs * g["num_bits"] // 32) == width)
        offset: int = 2 ** (bits - 1)
        return _fields(tensor, bits, count) - offset

    def compute() -> torch.Tensor:
        scales, codes = _scales(tensors[f"{name}_scale"]), whole(stored)
        scales = scales if scales.ndim == 2 else scales.view(-1, 1)
        if f"{name}_global_scale" in tensors:
            scales = scales / whole(tensors[f"{name}_global_scale"]).float()
        high, wide = _block(groups, (outputs, inputs), scales.shape)
        rows, columns = torch.arange(outputs) // high, torch.arange(inputs) // wide
        if f"{name}_g_idx" in tensors and -1 not in (order := whole(tensors[f"{name}_g_idx"])):
            columns = order.long()
        if codes.dtype == torch.int32:
            codes = integers(codes, inputs)
        values = _e2m1(codes) if codes.dtype == torch.uint8 else codes.float()
        if f"{name}_zero_point" in tensors:
            zeros = whole(tensors[f"{name}_zero_point"])
            zeros = integers(zeros.T, len(scales)).T if zeros.dtype == torch.int32 else zeros
            values -= zeros.float().reshape(scales.shape)[rows][:, columns]
        return values * scales[rows][:, columns]

    return name, (outputs, inputs), compute


def _block(groups: list[Any], shape: Sequence[int], grid: Sequence[int]) -> Sequence[int]:
    """Find the rows and columns that share a scale: the config's, or else a row or all of them."""
    named = (each.get("block_structure") or (1, each.get("group_size") or 0) for each in groups)
    for block in (*named, (1, shape[1]), shape):
        if min(block) > 0 and [-(-n // b) for n, b in zip(shape, block, strict=True)] == [*grid]:
            return block
    raise ValueError(f"no group of the config gives {list(grid)} scales")


def _fields(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Read unsigned fields from each row of int32 words, lowest bit first."""
    stream = torch.nn.functional.pad(words.contiguous().view(torch.uint8), (0, 1)).to(torch.int16)
    starts = torch.arange(count) * bits
    pairs = stream[:, starts // 8] | stream[:, starts // 8 + 1] << 8
    return pairs >> (starts % 8).to(torch.int16) & (1 << bits) - 1


def _e2m1(packed: torch.Tensor) -> torch.Tensor:
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
    return torch.tensor([*_E2M1, *(-value for value in _E2M1)])[codes.int()]


def _scales(stored: torch.Tensor) -> torch.Tensor:
    scales = whole(stored)
    return 2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
