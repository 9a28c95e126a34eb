"""The leading singular vectors of a change to a matrix, and how many are more than rounding."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ckpt.formats import dtypes, values
from ckpt.formats.dtypes import DType
from ckpt.formats.tensor import LazyTensor
from ckpt.formats.values import Floats

_MOST_ITERATIONS = 12
_SETTLED = 2e-3  # an iteration that takes less than this share off the squared error is the last
_OWN_ERROR = 4e-6  # of this arithmetic in fp32, relative to the change
# A merge may round more than once: in several stages, or to load the base in another dtype.
_ROUNDINGS = 2.5
_GAP, _CLEAR_GAP = 1.3, 3  # ratios of neighbouring singular values, which noise does not have
_EXPONENT = np.uint32(0x7F800000)
# The bits after the point, and the smallest value that has them all.
_GRIDS = {dtypes.BF16: (7, 0.0), dtypes.F16: (10, 2.0**-14), dtypes.F32: (23, 0.0)}


@dataclass(frozen=True)
class Decomposition:
    """`left @ right` is near the matrix, and so is each product of their leading parts."""

    left: Floats
    right: Floats
    squares: NDArray[np.float64]  # of the singular values, largest first
    rest: float  # the squared norm of what all of them leave

    def squared_error(self, rank: int) -> float:
        return self.rest + float(self.squares[rank:].sum())


@dataclass(frozen=True)
class Noise:
    """The error that rounding to a stored dtype leaves in a matrix."""

    squared_norm: float
    largest_singular_value: float

    def explains(self, found: Decomposition, rank: int) -> bool:
        """Whether all that `rank` leaves of the change could be rounding."""
        own = _OWN_ERROR**2 * found.squared_error(0)
        return found.squared_error(rank) <= _ROUNDINGS * self.squared_norm + own


def decompose(matrix: Floats, rank: int) -> Decomposition:
    """Find the first `rank` singular vectors, and a few more that are less exact.

    It iterates on a random subspace until the error settles (Halko, Martinsson and Tropp, 2011),
    with a fixed seed. Where that would be no cheaper, it is exact.
    """
    rows, columns = matrix.shape
    if rows > columns:
        found = decompose(matrix.T, rank)
        return Decomposition(found.right.T, found.left.T, found.squares, found.rest)
    width = rank + max(16, rank // 4)
    if 2 * width >= rows:
        return _rotated(np.eye(rows, dtype=np.float32), matrix, 0)
    total = _squared_norm(matrix)
    probes = np.random.default_rng(0).standard_normal((width, columns), np.float32)
    kept = 0.0
    for _ in range(_MOST_ITERATIONS):
        basis = np.linalg.qr(matrix @ probes.T)[0]
        found = _rotated(basis, basis.T @ matrix, 0)
        before, kept = kept, float(found.squares[:rank].sum())
        if before and kept - before <= _SETTLED * (total - kept) + 1e-6 * total:
            break
        probes = found.right / _nonzero(found.squares**0.25)[:, None]
    # Taken from the matrix, since total - kept has no digits left where little is left.
    step = max(1, values.CHUNK_ELEMENTS * 4 // columns)
    rest = sum(
        _squared_norm(matrix[at : at + step] - found.left[at : at + step] @ found.right)
        for at in range(0, rows, step)
    )
    return Decomposition(found.left, found.right, found.squares, rest)


def rank_above(noise: Noise, found: Decomposition) -> int | None:
    """Count the singular values above the noise. None if they are not few, or not all found."""
    singular, size = np.sqrt(found.squares), min(len(found.left), found.right.shape[1])
    expected = max(noise.squared_norm, np.finfo(np.float64).tiny)
    # What is left once the whole subspace is taken out shows how often the merge was rounded.
    louder = math.sqrt(min(max(found.rest / expected, 1), _ROUNDINGS))
    own = _OWN_ERROR * singular[0]
    floor = 1.2 * louder * noise.largest_singular_value + own
    rank = int((singular > floor).sum())
    if rank == len(singular):
        return None
    ends_clearly = rank > 0 and singular[rank - 1] >= _CLEAR_GAP * singular[rank]
    if not ends_clearly:
        # Where most of the update was rounded away, the noise is far below its bound. Its singular
        # values lie close together, so what comes before a gap is still the update.
        below = [r for r in range(rank + 1, len(singular) // 2) if singular[r - 1] > own]
        rank = max((r for r in below if singular[r - 1] > _GAP * singular[r]), default=rank)
    return rank if (ends_clearly or 2 * rank <= size) and noise.explains(found, rank) else None


def rounding_noise(matrix: LazyTensor) -> Noise:
    """Bound the noise in a matrix that was rounded to the narrowest dtype that holds it."""
    rows, columns = matrix.shape
    bits, smallest = _GRIDS[_narrowest(matrix)]
    by_column, widest_row = np.zeros(columns), 0.0
    for start, length in values.spans(rows, max(1, values.CHUNK_ELEMENTS // columns)):
        chunk = values.floats(matrix, start * columns, length * columns).reshape(length, columns)
        powers = np.maximum((chunk.view(np.uint32) & _EXPONENT).view(np.float32), smallest)
        powers *= powers
        by_column += powers.sum(axis=0)
        widest_row = max(widest_row, float(powers.sum(axis=1).max()))
    variance = 4.0**-bits / 12  # of an error that is uniform within one step, for a value near 1
    # The norm of a random matrix is near that of its longest row plus its longest column.
    largest = math.sqrt(variance * widest_row) + math.sqrt(variance * by_column.max())
    return Noise(variance * float(by_column.sum()), largest)


def _narrowest(tensor: LazyTensor) -> DType:
    """Go by the values, since a model that was merged in bf16 may be stored in fp32."""
    sample = values.floats(tensor, 0, min(tensor.elements, values.CHUNK_ELEMENTS))
    stored = tensor.dtype if tensor.dtype in _GRIDS else dtypes.F32
    if not sample.any():
        return stored
    return next((d for d in _GRIDS if (values.rounded(sample, d) == sample).all()), stored)


def _rotated(basis: Floats, coefficients: Floats, rest: float) -> Decomposition:
    """Turn `basis @ coefficients` to its singular vectors, each side with the root of the value."""
    gram = np.zeros((len(coefficients),) * 2)
    for start, length in values.spans(coefficients.shape[1], 4096):
        wide = coefficients[:, start : start + length].astype(np.float64)
        gram += wide @ wide.T
    squares, vectors = np.linalg.eigh(gram)
    squares, vectors = np.maximum(squares[::-1], 0), vectors[:, ::-1].astype(np.float32)
    roots = _nonzero(squares**0.25)
    left, right = basis @ vectors * roots, vectors.T @ coefficients / roots[:, None]
    return Decomposition(left, right, squares, rest)


def _nonzero(roots: NDArray[np.float64]) -> Floats:
    """Raise the smallest roots of singular values to where dividing by them is safe."""
    return np.maximum(roots, max(1e-4 * roots[0], 1e-20)).astype(np.float32)


def _squared_norm(matrix: Floats) -> float:
    return float(np.einsum("ij,ij->i", matrix, matrix).sum(dtype=np.float64))
