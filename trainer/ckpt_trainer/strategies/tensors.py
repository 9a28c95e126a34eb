"""Between torch's tensors and the lazy ones that checkpoints are written from and read as."""

from __future__ import annotations

import torch

from ckpt.formats import dtypes, values
from ckpt.formats.tensor import LazyTensor, built

_PIECE_ELEMENTS = 1 << 22


def lazy(tensor: torch.Tensor) -> LazyTensor:
    """Wrap a tensor without copying it. It must not change until it has been written."""

    def data() -> memoryview:
        return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data

    return LazyTensor(stored_dtype(tensor.dtype), tuple(tensor.shape), reader=built(data))


def stored_dtype(dtype: torch.dtype) -> dtypes.DType:
    return dtypes.BY_NAME[str(dtype).removeprefix("torch.")]


def fill(target: torch.Tensor, source: LazyTensor) -> torch.Tensor:
    """Copy `source` into `target` in pieces, so that the device never holds a second copy."""
    flat, width = target.detach().view(-1), source.dtype.bits // 8
    for start, length in values.spans(source.elements, _PIECE_ELEMENTS):
        piece = torch.empty(length * width, dtype=torch.uint8)
        source.read_into(piece.numpy().data, start * width)
        flat[start : start + length] = piece.view(getattr(torch, source.dtype.name))
    return target


def load(source: LazyTensor) -> torch.Tensor:
    return fill(torch.empty(source.shape, dtype=getattr(torch, source.dtype.name)), source)


def whole_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the full shape, even of a parameter that ZeRO-3 has partitioned."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))
