"""Whether one stage is really another, trained further. It needs no lineage.

A continued adapter keeps its A, and keeps the B that it started from inside the new one.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt import wording
from ckpt.checks.finding import Finding, finding
from ckpt.checks.stages import LoadedAdapter
from ckpt.formats import paths, values
from ckpt.formats.tensor import LazyTensor

_MOST_VALUES = 1 << 22  # in one array: of many adapters, a sample of the modules is compared


def check(loaded: Sequence[LoadedAdapter]) -> Iterator[Finding]:
    alike = defaultdict(list)
    for each in loaded:
        shapes = frozenset((lora.stem, lora.a.shape, lora.b.shape) for lora in each.adapter.layers)
        alike[shapes].append(each)
    for shapes, group in alike.items():
        if shapes and len(group) > 1 and not all(each.checkpoint.training for each in group[1:]):
            yield from _within(group)


def _within(group: list[LoadedAdapter]) -> Iterator[Finding]:
    """Report adapters that continue another, each once: the most certain, then the nearest."""
    by_stem = [sorted(each.adapter.layers, key=lambda lora: lora.stem) for each in group]
    modules = list(zip(*by_stem, strict=True))
    modules = modules[:: 1 + len(modules) * len(group) ** 2 // _MOST_VALUES]
    cos_a, _ = _likeness([[lora.a for lora in module] for module in modules], np.median)
    cos_b, kept = _likeness([[lora.b for lora in module] for module in modules], np.nanmedian)
    is_clear = (cos_b >= 0.7) & (np.maximum(kept, kept.T) >= 0.9)
    suspect = np.triu((cos_a >= 0.1) & ((kept >= 0.5) | is_clear), 1)
    homes = [paths.real(each.checkpoint.home) for each in group]
    runs = [home.parent if "checkpoint-" in home.name else home for home in homes]
    for j, second in enumerate(group):
        candidates = [
            (bool(is_clear[i, j] or runs[i] == runs[j]), i)
            for i in np.flatnonzero(suspect[:, j])
            # The lineage settles these.
            if group[i].stage.id != second.stage.id
            and group[i].stage.id not in second.ancestor_ids
            and not second.checkpoint.training
        ]
        if not candidates:
            continue
        is_certain, i = max(candidates)
        earlier, later = group[i].adapter.name, second.adapter.name
        if is_certain and kept[i, j] < 0.9 <= kept[j, i]:
            earlier, later = later, earlier
        yield finding(
            "adapter-continued",
            f"{later} {'is' if is_certain else 'may be'} {earlier} trained further, not a new "
            f"stage on top of it (cosine of A {cos_a[i, j]:.2f}, of B {cos_b[i, j]:.2f}). Applying "
            "both would count the earlier training twice.",
            f"Use the later one alone: {wording.command('merge', later)}",
            "error" if is_certain else "warning",
        )


def _likeness(modules: list[list[LazyTensor]], median: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """For adapters i and j, medians over the modules: their cosine, and how much of i is in j."""
    products = np.stack([_dot_products(tensors) for tensors in modules])
    own = np.einsum("mii->mi", products)[:, :, None]
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a factor that is all zeros gives NaN, which never counts
        cosines = products / np.sqrt(own * own.transpose(0, 2, 1))
        return median(cosines, axis=0), median(products / own + 0 * cosines, axis=0)


def _dot_products(tensors: list[LazyTensor]) -> NDArray[np.float64]:
    products = np.zeros((len(tensors),) * 2)
    for start, length in values.spans(tensors[0].elements, max(1, _MOST_VALUES // len(tensors))):
        rows = np.stack([values.floats(tensor, start, length) for tensor in tensors])
        products += rows @ rows.T
    return products
