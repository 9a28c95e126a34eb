"""Weight files as deferred tensors, read by safetensors and torch themselves."""

from __future__ import annotations

import functools
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import safetensors
import torch

from ckpt.formats import jsonfile
from ckpt.verify.deferred import ALL, Deferred, Source, take

Tensors = dict[str, Deferred]
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32",
    "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16",
    "F32": "float32", "F64": "float64", "C64": "complex64", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip


def model_files(folder: Path) -> list[Path]:
    """List the files that `from_pretrained` reads, in its order of preference."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if index := jsonfile.read_optional(folder / f"{name}.index.json"):
            return [folder / shard for shard in sorted(set(index["weight_map"].values()))]
    return []


def read_model(folder: Path) -> Tensors:
    return {key: tensor for file in model_files(folder) for key, tensor in read(file).items()}


def read(file: Path) -> Tensors:
    return _read_safetensors(file) if file.suffix == ".safetensors" else _read_pickle(file)


def main_dtype(tensors: Mapping[str, torch.Tensor]) -> torch.dtype:
    """Find the floating-point dtype in which most values are stored."""
    elements: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        if tensor.is_floating_point() and tensor.dtype.itemsize > 1:
            elements[tensor.dtype] += tensor.numel()
    return max(elements, key=elements.__getitem__, default=torch.float32)


def _read_safetensors(file: Path) -> Tensors:
    tensors = {}
    with safetensors.safe_open(file, "pt") as opened:
        for key in opened.keys():  # noqa: SIM118 (it is no dict)
            header = opened.get_slice(key)
            dtype = getattr(torch, _DTYPES[header.get_dtype()])
            source = Source(functools.partial(_rows, file, key), dtype, frozenset([key]), True)
            tensors[key] = Deferred(header.get_shape(), dtype, source)
    return tensors


def _rows(file: Path, key: str, rows: slice) -> torch.Tensor:
    # Opened for each read: the pages of a file that stays mapped would add up to the whole model.
    with safetensors.safe_open(file, "pt") as opened:
        value: torch.Tensor = opened.get_tensor(key) if rows == ALL else opened.get_slice(key)[rows]
        return value.clone()


def _read_pickle(file: Path) -> Tensors:
    loaded = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))

    def defer(key: str, value: torch.Tensor) -> Deferred:
        source = Source(lambda rows: take(value, rows).clone(), value.dtype, frozenset([key]), True)
        return Deferred(value.shape, value.dtype, source)

    return {
        key: defer(key, value.detach())
        for key, value in (loaded.items() if isinstance(loaded, Mapping) else ())
        if isinstance(value, torch.Tensor)
    }
