"""One adapted module of the base, with its weights as a stage finds them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ckpt.adapters.methods.layers import MethodLayer
from ckpt.engine.recipes import Recipe
from ckpt.engine.results import result_of
from ckpt.formats import values
from ckpt.model.parameter_map import Shape

_ELEMENTS_AT_ONCE = 1 << 21
Kind = Literal["linear", "conv1d", "embedding"]  # "linear" also stands for convolutions


@dataclass(frozen=True, eq=False)
class Outline:
    layer: MethodLayer
    kind: Kind
    parameters: Mapping[str, Recipe]  # "weight", and perhaps "bias"

    @property
    def shape(self) -> Shape:
        return self.parameters["weight"].shape

    @property
    def features(self) -> tuple[int, ...]:
        """The number of outputs, and of inputs."""
        return self.shape[:2] if self.kind == "linear" else self.shape[::-1]

    def read(self) -> dict[str, values.Floats]:
        return {name: current_values(recipe) for name, recipe in self.parameters.items()}


def current_values(recipe: Recipe) -> values.Floats:
    """Give a whole tensor in fp32, as the earlier stages left it."""
    stored, whole = result_of(recipe), np.empty(recipe.source.elements, np.float32)
    for start, length in values.spans(len(whole), _ELEMENTS_AT_ONCE):
        whole[start : start + length] = values.floats(stored, start, length)
    return whole.reshape(recipe.shape)
