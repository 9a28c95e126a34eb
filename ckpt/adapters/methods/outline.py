"""One adapted module of the base, with its weights as a stage finds them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ckpt.adapters.methods.layers import MethodLayer
from ckpt.engine import devices, executor
from ckpt.engine.recipes import Recipe
from ckpt.formats import values
from ckpt.model.parameter_map import Shape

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
    whole, filled = np.empty(recipe.source.elements, np.float32), 0
    for _, block in executor.stream({"a weight of the base": recipe}, devices.Cpu()):
        numbers = values.decode(block, recipe.dtype)
        whole[filled : filled + len(numbers)] = numbers
        filled += len(numbers)
    return whole.reshape(recipe.shape)
