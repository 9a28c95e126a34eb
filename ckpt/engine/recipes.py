"""How an output tensor is made: a source, and the updates to apply to it in order.

A recipe with operands starts from their weighted sum instead, and reads them side by side.
Updates see a tensor as a matrix with `Recipe.columns` columns, and name the rows that they change.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from ckpt.formats import values
from ckpt.formats.dtypes import DType
from ckpt.formats.tensor import LazyTensor

Array = TypeVar("Array", bound=Any)


@dataclass(frozen=True)
class Factor:
    """Part of a stored matrix, perhaps transposed."""

    tensor: LazyTensor
    rows: range
    columns: range
    transposed: bool = False

    @classmethod
    def of(cls, tensor: LazyTensor) -> Factor:
        """The whole tensor, with all dimensions after the first as columns."""
        rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
        return cls(tensor.reshaped(rows, columns), range(rows), range(columns))

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = len(self.rows), len(self.columns)
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def T(self) -> Factor:
        return replace(self, transposed=not self.transposed)

    def take_rows(self, part: slice) -> Factor:
        if self.transposed:
            return replace(self, columns=self.columns[part])
        return replace(self, rows=self.rows[part])

    def take_columns(self, part: slice) -> Factor:
        return self.T.take_rows(part).T

    def view(self, stored: Array) -> Array:
        """This part of the loaded tensor, in NumPy or torch."""
        rows, columns = (slice(r.start, r.stop, r.step) for r in (self.rows, self.columns))
        part: Array = stored[rows, columns].T if self.transposed else stored[rows, columns]
        return part

    def load(self) -> values.Floats:
        return self.view(values.floats(self.tensor).reshape(self.tensor.shape))


@dataclass(frozen=True)
class AddProduct:
    rows: range
    left: Factor
    right: Factor
    scale: float


@dataclass(frozen=True)
class Add:
    rows: range
    values: Factor
    scale: float


@dataclass(frozen=True)
class Assign:
    rows: range
    values: Factor


@dataclass(frozen=True)
class AssignTokens:
    rows: range
    indices: tuple[int, ...]
    values: Factor


@dataclass(frozen=True)
class Rescale:
    """DoRA: give each row, or each column, the length that `magnitudes` has for it."""

    rows: range
    magnitudes: Factor
    by_column: bool


@dataclass(frozen=True)
class Round:
    """A later stage was trained on the earlier merge as stored, so its rounding is kept."""

    rows: range
    dtype: DType


Update = AddProduct | Add | Assign | AssignTokens | Rescale | Round


@dataclass(frozen=True)
class Operand:
    """One term of a weighted sum."""

    tensor: LazyTensor
    weight: float


@dataclass(frozen=True)
class Recipe:
    source: LazyTensor
    dtype: DType
    updates: tuple[Update, ...] = ()
    columns: int = 1
    operands: tuple[Operand, ...] = ()

    @classmethod
    def copy_of(cls, tensor: LazyTensor) -> Recipe:
        return cls(tensor, tensor.dtype)

    @classmethod
    def cast(cls, tensor: LazyTensor, dtype: DType | None) -> Recipe:
        """A copy of the tensor, in `dtype` if it is a plain float."""
        return cls(tensor, dtype if dtype and tensor.dtype.is_plain_float else tensor.dtype)

    @classmethod
    def weighted_sum(cls, operands: Sequence[Operand], dtype: DType) -> Recipe:
        """The sum of float tensors of one shape, rounded once."""
        return cls(operands[0].tensor, dtype, operands=tuple(operands))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def rows(self) -> int:
        return self.source.elements // self.columns

    @property
    def size_bytes(self) -> int:
        return self.dtype.size_bytes(self.source.elements)

    @property
    def is_copy(self) -> bool:
        return not self.updates and not self.operands and self.dtype == self.source.dtype

    @property
    def start_dtype(self) -> DType:
        """The dtype of the values that its updates start from."""
        return self.dtype if self.operands else self.source.dtype

    @property
    def needs_all_rows(self) -> bool:
        return any(isinstance(update, Rescale) and update.by_column for update in self.updates)

    def then(self, update: Update, columns: int) -> Recipe:
        assert self.columns == columns or all(isinstance(u, Round) for u in self.updates)
        if self.updates and self.columns != columns:  # so far it is only rounded, as a whole
            rows = range(self.source.elements // columns)
            earlier = tuple(replace(rounding, rows=rows) for rounding in self.updates)
            return replace(self, updates=(*earlier, update), columns=columns)
        return replace(self, updates=(*self.updates, update), columns=columns)

    def as_stored(self) -> Recipe:
        """Add the rounding that writing it and reading it back would do."""
        if self.is_copy or (self.updates and isinstance(self.updates[-1], Round)):
            return self
        return self.then(Round(range(self.rows), self.dtype), self.columns)


def same_result(first: Recipe, second: Recipe) -> bool:
    """Whether two recipes do the same to the same values, without carrying them out."""
    if first == second:
        return True
    return (
        len(first.updates) == len(second.updates)
        and all(map(_same_update, first.updates, second.updates))
        and [each.weight for each in first.operands] == [each.weight for each in second.operands]
        and values.same_values(first.source, second.source)
        and all(
            values.same_values(one.tensor, other.tensor)
            for one, other in zip(first.operands, second.operands, strict=True)
        )
    )


def _same_update(first: Update, second: Update) -> bool:
    def same(one: Any, other: Any) -> bool:
        if one == other or not isinstance(one, Factor):
            return bool(one == other)
        return bool(one.shape == other.shape and (one.load() == other.load()).all())

    return type(first) is type(second) and all(
        same(getattr(first, field.name), getattr(second, field.name)) for field in fields(first)
    )
