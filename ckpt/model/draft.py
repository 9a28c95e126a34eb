"""A model in the making: its config, and a recipe for each tensor."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

from ckpt import wording
from ckpt.engine.recipes import Recipe, Round
from ckpt.formats.dtypes import DType
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import Tensors, main_dtype
from ckpt.model import architecture
from ckpt.model.parameter_map import ParameterMap, Shape, Shapes


@dataclass
class Draft:
    name: str  # of the base, for messages
    config: Json
    recipes: dict[str, Recipe]
    dtype: DType  # for tensors that the base does not have
    notes: list[str] = field(default_factory=list)
    build_failure: str | None = None  # why transformers could not describe it

    @classmethod
    def of(cls, name: str, config: Json | None, tensors: Tensors) -> Draft:
        recipes = {key: Recipe.copy_of(tensor) for key, tensor in tensors.items()}
        return cls(name, copy.deepcopy(config or {}), recipes, main_dtype(tensors))

    def copy(self) -> Draft:
        return Draft(self.name, copy.deepcopy(self.config), dict(self.recipes), self.dtype)

    def changed(self, base: Tensors) -> list[str]:
        """The tensors that are more than a copy or a cast of one of the base's."""
        originals = set(base.values())
        changed = (
            name
            for name, recipe in self.recipes.items()
            if recipe.source not in originals
            or not all(isinstance(u, Round) for u in recipe.updates)
        )
        return sorted(changed, key=wording.natural_order)

    def shapes(self) -> dict[str, Shape]:
        return {key: recipe.shape for key, recipe in self.recipes.items()}

    def describe(self, model_class: str, config: Json, shapes: Shapes) -> ParameterMap | None:
        """Ask transformers where a class's parameters are, and note why if it fails to say."""

        def keep(reason: str) -> None:
            self.build_failure = self.build_failure or reason
            self.note(f"{reason} So the names in the files of {self.name} had to do.")

        return architecture.describe(model_class, config, shapes, keep)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
