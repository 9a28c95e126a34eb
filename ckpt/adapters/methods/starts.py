"""PiSSA and OLoRA move part of each weight into the LoRA as they start. This takes it out again.

Both take the weight's projection on a few directions: its leading singular vectors, or the span of
its first columns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ckpt.adapters.adapter import Adapter, LoraLayer
from ckpt.adapters.methods.outline import current_values
from ckpt.adapters.placement import Placement
from ckpt.engine import heap
from ckpt.engine.recipes import AddProduct, Factor, Recipe
from ckpt.formats import values
from ckpt.model.draft import Draft

_LAYERS_SAMPLED = 3
_ROWS_AT_ONCE = 512
Factors = tuple[values.Floats, values.Floats]


@dataclass(frozen=True)
class _Start:
    layer: LoraLayer
    factors: Callable[[], Factors]  # B and A, with the scale in them


def remove(draft: Draft, placement: Placement, adapter: Adapter) -> float:
    """Subtract each layer's start, and give the share of that start which the adapter holds.

    It is near 1, since training changes little. On another base, or a residual, it is near 0.
    """
    starts = []
    for layer in (each for each in adapter.layers if not each.is_embedding):
        key = placement.whole_key(layer.target)
        before, is_flipped = draft.recipes[key], placement.is_conv1d(layer.target)
        placement.check_matrix(layer, is_flipped)
        factors = functools.cache(
            functools.partial(
                _factors, adapter.config.base_altering_init, layer, before, is_flipped
            )
        )
        b, a = (
            Factor.of(values.computed(stored.shape, functools.partial(_pick, factors, side)))
            for side, stored in enumerate([layer.b, layer.a])
        )
        left, right = (a.T, b.T) if is_flipped else (b, a)
        update = AddProduct(range(before.shape[0]), left, right, -1.0)
        draft.recipes[key] = before.then(update, before.shape[1])
        starts.append(_Start(layer, factors))
    smallest = sorted(starts, key=lambda each: each.layer.a.elements * each.layer.b.elements)
    return float(np.median([_share(each) for each in smallest[:_LAYERS_SAMPLED]] or [1]))


def _pick(factors: Callable[[], Factors], side: int) -> values.Floats:
    return factors()[side]


def _factors(method: str | None, layer: LoraLayer, before: Recipe, is_flipped: bool) -> Factors:
    heap.trim()
    weight = current_values(before).T if is_flipped else current_values(before)
    if method == "OLoRA":
        basis = np.linalg.qr(weight[:, : layer.rank].astype(np.float64))[0].astype(np.float32)
        return np.float32(layer.scale) * basis, basis.T @ weight
    if len(weight) <= weight.shape[1]:
        basis = _leading_directions(weight.T, layer.rank)
        return basis, basis.T @ weight
    basis = _leading_directions(weight, layer.rank)
    return weight @ basis, basis.T


def _leading_directions(tall: values.Floats, count: int) -> values.Floats:
    """Give leading right singular vectors, in a fraction of an SVD's time and memory."""
    import torch

    # In float64, squaring the matrix still leaves more digits than fp32's SVD has.
    gram = torch.zeros(tall.shape[1], tall.shape[1], dtype=torch.float64)
    for rows in torch.from_numpy(tall).split(_ROWS_AT_ONCE):
        gram.addmm_(rows.double().T, rows.double())
    directions: values.Floats = torch.linalg.eigh(gram)[1][:, -count:].float().numpy()
    return directions


def _share(start: _Start) -> float:
    b, a = (each.astype(np.float64) for each in start.factors())
    trained_b, trained_a = (Factor.of(each).load() for each in (start.layer.b, start.layer.a))
    held = start.layer.scale * np.sum((b.T @ trained_b) * (a @ trained_a.T))
    return float(held / (np.sum((b.T @ b) * (a @ a.T)) or 1))
