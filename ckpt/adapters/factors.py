"""Sums of low-rank updates, worked on through their factors and never as a full matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ckpt.adapters.adapter import LoraLayer
from ckpt.formats import values

Matrices = NDArray[np.float64]  # one for each expert


def joined(layers: Sequence[LoraLayer]) -> tuple[Matrices, Matrices]:
    """B (experts, out, rank) and A (experts, rank, in), whose product is the sum of the updates."""
    bs, as_ = [], []
    for layer in layers:
        b = values.floats(layer.b).reshape(-1, layer.rank, layer.experts).transpose(2, 0, 1)
        bs.append(b.astype(np.float64) * layer.scale)
        as_.append(values.floats(layer.a).reshape(layer.experts, layer.rank, -1).astype(np.float64))
    return np.concatenate(bs, axis=2), np.concatenate(as_, axis=1)


def norm(layers: Sequence[LoraLayer]) -> float:
    left, right = _triangles(layers)
    return float(np.linalg.norm(left @ right))


def distance(first: LoraLayer, second: LoraLayer) -> float:
    return norm([first, replace(second, scale=-second.scale)])


def fit_together(first: LoraLayer, second: LoraLayer) -> bool:
    def outline(layer: LoraLayer) -> tuple[object, ...]:
        return layer.experts, layer.is_embedding, layer.a.shape[1:], layer.b.shape[0]

    return outline(first) == outline(second)


@dataclass(frozen=True)
class Compression:
    """(B @ after_b) @ (before_a @ A) is the nearest product of a lower rank."""

    after_b: Matrices
    before_a: Matrices
    error: float  # relative to the norm of the update


def compress(layers: Sequence[LoraLayer], rank: int) -> Compression:
    left, right = _triangles(layers)
    u, singular, vt = np.linalg.svd(left @ right, full_matrices=False)
    kept = singular[:, :rank]
    usable = kept > 1e-12 * singular[:, :1]
    inverse_root = np.where(usable, np.where(usable, kept, 1) ** -0.5, 0)
    after_b = right @ vt[:, :rank].transpose(0, 2, 1) * inverse_root[:, None, :]
    before_a = inverse_root[:, :, None] * u[:, :, :rank].transpose(0, 2, 1) @ left
    total = float(np.square(singular).sum())
    error = math.sqrt(float(np.square(singular[:, rank:]).sum()) / total) if total else 0.0
    return Compression(after_b, before_a, error)


def _triangles(layers: Sequence[LoraLayer]) -> tuple[Matrices, Matrices]:
    """Small matrices whose product has the singular values of B @ A."""
    b, a = joined(layers)
    left, right = (np.linalg.qr(tall, mode="r") for tall in (b, a.transpose(0, 2, 1)))
    return np.asarray(left), np.asarray(right).transpose(0, 2, 1)
