"""What a scheme answers: which tensors hold a quantized matrix, and how its rows decode."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from ckpt import wording
from ckpt.formats.dtypes import DType
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import LazyTensor, Tensors
from ckpt.formats.values import Floats

# Yields the values of these rows in order, in tiles that fit the CPU's cache.
Decode = Callable[[range], Iterator[Floats]]


@dataclass(frozen=True)
class Matrix:
    """A quantized weight. Nothing but its small settings has been read."""

    name: str  # in the dense model
    label: str  # such as "NF4"
    shape: tuple[int, ...]
    parts: tuple[str, ...]  # the stored tensors that it replaces, where they exist
    row_length: int  # the values that decode as one row, which need not be a row of `shape`
    decode: Decode
    rounded_to: DType | None = None  # if its library decodes to a dtype of its own


@dataclass(frozen=True)
class Scheme:
    name: str
    recognised_by: str
    remark: str
    method: str  # its `quant_method`
    # The matrix that the tensor of this name holds the codes of, if it does. For parts that do
    # not fit together, it raises LookupError, TypeError or ValueError.
    find: Callable[[str, Tensors, Json], Matrix | None]
    needs_settings: bool = True  # false if the tensors alone show it
    transposes_conv1d: bool = False  # whether GPT-2's Conv1D is stored as if it were a Linear
    adds_zero_biases: bool = False  # whether layers that have no bias may be saved with one
    extras: tuple[str, ...] = ()  # the last parts of names that a dense model has no use for


@dataclass(frozen=True)
class Refused:
    """A layout that we know, and do not decode."""

    name: str
    recognised_by: str
    remark: str
    method: str
    applies: Callable[[Json, Collection[str]], object]  # to these settings and tensor names


def positive(number: Any) -> int:
    if type(number) is not int or not 0 < number < 2**40:
        raise ValueError(f"{number!r} is no size")
    return number


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def expect(found: int, wanted: int, what: str) -> None:
    if found != wanted:
        raise ValueError(f"it has {found:,} {what}, and needs {wanted:,}")


def part(tensors: Tensors, name: str, shape: tuple[int, ...], *codes: str) -> LazyTensor:
    """A stored tensor, which must have this shape and one of these dtypes, or else a plain one."""
    tensor, leaf = tensors[name], name.rpartition(".")[2]
    if tensor.shape != shape:
        raise ValueError(f"its {leaf} is {wording.shape(tensor.shape)}, not {wording.shape(shape)}")
    if not (tensor.dtype.code in codes if codes else tensor.dtype.is_plain_float):
        raise ValueError(f"its {leaf} is {tensor.dtype.name}")
    return tensor
