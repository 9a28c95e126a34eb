"""Sums of low-rank updates, worked on through their factors and never as a full matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ckpt.formats import values
from ckpt.lora.adapter import Pair

Matrices = NDArray[np.float64]  # one for each expert


def joined(pairs: Sequence[Pair]) -> tuple[Matrices, Matrices]:
    """B (experts, out, rank) and A (experts, rank, in), whose product is the sum of the updates."""
    bs, as_ = [], []
    for pair in pairs:
        b = values.floats(pair.b).reshape(-1, pair.rank, pair.experts).transpose(2, 0, 1)
        bs.append(b.astype(np.float64) * pair.scale)
        as_.append(values.floats(pair.a).reshape(pair.experts, pair.rank, -1).astype(np.float64))
    return np.concatenate(bs, axis=2), np.concatenate(as_, axis=1)


def norm(pairs: Sequence[Pair]) -> float:
    left, right = _triangles(pairs)
    return float(np.linalg.norm(left @ right))


def distance(first: Pair, second: Pair) -> float:
    return norm([first, replace(second, scale=-second.scale)])


def fit_together(first: Pair, second: Pair) -> bool:
    def outline(pair: Pair) -> tuple[object, ...]:
        return pair.experts, pair.is_embedding, pair.a.shape[1:], pair.b.shape[0]

    return outline(first) == outline(second)


@dataclass(frozen=True)
class Compression:
    """(B @ after_b) @ (before_a @ A) is the nearest product of a lower rank."""

    after_b: Matrices
    before_a: Matrices
    error: float  # relative to the norm of the update


def compress(pairs: Sequence[Pair], rank: int) -> Compression:
    left, right = _triangles(pairs)
    u, singular, vt = np.linalg.svd(left @ right, full_matrices=False)
    kept = singular[:, :rank]
    usable = kept > 1e-12 * singular[:, :1]
    inverse_root = np.where(usable, np.where(usable, kept, 1) ** -0.5, 0)
    after_b = right @ vt[:, :rank].transpose(0, 2, 1) * inverse_root[:, None, :]
    before_a = inverse_root[:, :, None] * u[:, :, :rank].transpose(0, 2, 1) @ left
    total = float(np.square(singular).sum())
    error = math.sqrt(float(np.square(singular[:, rank:]).sum()) / total) if total else 0.0
    return Compression(after_b, before_a, error)


def _triangles(pairs: Sequence[Pair]) -> tuple[Matrices, Matrices]:
    """Small matrices whose product has the singular values of B @ A."""
    b, a = joined(pairs)
    left, right = (np.linalg.qr(tall, mode="r") for tall in (b, a.transpose(0, 2, 1)))
    return np.asarray(left), np.asarray(right).transpose(0, 2, 1)
