"""Holes in a stack of numbered layers, judged from names alone."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

_NUMBERED = re.compile(r"(.+?)\.([0-9]{1,6})\.(.+)")


def stacks(names: Iterable[str]) -> dict[str, dict[int, set[str]]]:
    """For each stack such as `model.layers`, what each of its layers holds."""
    found: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            found[match[1]][int(match[2])].add(match[3])
    return found


def missing_from_one_layer(names: Iterable[str]) -> list[str]:
    """Names that a single layer lacks while it has their siblings and nothing else instead.

    Hybrid models differ from layer to layer, but by whole blocks, or in many layers at once.
    """
    missing_layers = []
    for stack, layers in stacks(names).items():
        held = Counter(name for layer in layers.values() for name in layer)
        common = {name for name, count in held.items() if count >= len(layers) - 1}
        for number, layer in layers.items():
            if layer < common:
                blocks = set(map(_block, layer))
                lacking = (name for name in sorted(common - layer) if _block(name) in blocks)
                missing_layers += [f"{stack}.{number}.{name}" for name in lacking]
    return missing_layers


def in_absent_layers(names: Iterable[str], existing: Iterable[str]) -> list[str]:
    """Those of `existing` that lie in a layer without any of `names`, and that the others have."""
    held, found = stacks(names), []
    for stack, layers in stacks(existing).items():
        common = set.intersection(*held[stack].values()) if held[stack] else set()
        absent = (number for number in sorted(layers) if number not in held[stack])
        found += [f"{stack}.{n}.{name}" for n in absent for name in sorted(common & layers[n])]
    return found


def in_a_lone_gap(names: Iterable[str]) -> list[str]:
    """What the one skipped layer of a stack would hold. Hybrid models skip many, or none."""
    found = []
    for stack, layers in stacks(names).items():
        if len(layers) > 2 and max(layers) - min(layers) == len(layers):
            (gap,) = set(range(min(layers), max(layers))) - layers.keys()
            found += [
                f"{stack}.{gap}.{name}" for name in sorted(set.intersection(*layers.values()))
            ]
    return found


def _block(name: str) -> str:
    """`self_attn` for `self_attn.q_proj` and for its weight."""
    return name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[0]
