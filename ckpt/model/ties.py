"""Tied weights: each side gets its own copy, and they stay tied only if they end up equal."""

from __future__ import annotations

from ckpt import wording
from ckpt.engine.recipes import same_result
from ckpt.errors import CkptError
from ckpt.model import modelconfig
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import UNNAMED_HEAD, ParameterMap

# In these, the flag also switches a scale on the output, so clearing it would change the logits.
FLAG_SCALES_OUTPUT = ("t5", "mt5", "umt5", "longt5", "switch_transformers", "pop2piano", "udop")


class Ties:
    def __init__(self, draft: Draft, parameters: ParameterMap) -> None:
        self._draft = draft
        self._groups = [
            group for group in parameters.ties if any(k in draft.recipes for k in group)
        ]
        self._redundant: set[str] = set()  # left out of the files for as long as the tie holds
        for group in self._groups:
            holder = next(key for key in group if key in draft.recipes)
            for key in group:
                # Only a class that we know is sure to restore a name that a .bin has twice.
                is_alias = (
                    parameters.model_class and draft.recipes.get(key) == draft.recipes[holder]
                )
                if key != holder and (key not in draft.recipes or is_alias):
                    self._redundant.add(key)
                    draft.recipes[key] = draft.recipes[holder]
        self._before = dict(draft.recipes)

    def sharing(self, key: str) -> list[str]:
        """The other keys that were the same parameter as `key` during training."""
        group = next((group for group in self._groups if key in group), ())
        before = self._before
        return [
            other for other in group if other != key and same_result(before[other], before[key])
        ]

    def settle(self) -> list[str]:
        """Tie again what is still equal. Returns the keys that have come apart."""
        draft, recipes = self._draft, self._draft.recipes
        groups = [[key for key in group if key in recipes] for group in self._groups]
        apart = [
            key
            for group in groups
            if any(recipes[key] != self._before[key] for key in group)
            and not all(same_result(recipes[group[0]], recipes[key]) for key in group[1:])
            for key in group
        ]
        if not apart:
            for key in self._redundant:
                recipes.pop(key, None)
        elif UNNAMED_HEAD in apart:
            raise CkptError(
                "tie-conflict",
                f"The adapter changes {apart[0]} but not the output head that is tied to it. The "
                f"head needs its own tensor, and only the code of {draft.name} knows its name.",
                "Save the base again with tie_word_embeddings false and its head stored, and "
                "merge into that.",
            )
        elif draft.config.get("model_type") in FLAG_SCALES_OUTPUT:
            draft.note(
                f"{wording.some(apart, 4)} were tied and now differ, so each is stored. The tie "
                "flag stays, because it also scales this model's output: load the result with "
                "transformers 5, as version 4 would tie them again."
            )
        else:
            for section in modelconfig.text_sections(draft.config):
                section["tie_word_embeddings"] = False
            draft.note(
                f"{wording.some(apart, 4)} were tied and now differ, so each is stored and "
                "tie_word_embeddings is false."
            )
        return apart
