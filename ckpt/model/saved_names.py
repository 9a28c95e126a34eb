"""From the names of a live model to those that `save_pretrained` writes.

In memory, transformers 5 fuses experts and moves a multimodal model's parts. Rank files have those
names, which vLLM and transformers 4 cannot load.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from ckpt import wording
from ckpt.engine.recipes import Recipe
from ckpt.formats.tensor import LazyTensor, concatenated, transposed
from ckpt.model import architecture, modelconfig
from ckpt.model.draft import Draft
from ckpt.model.libraries import quiet
from ckpt.model.parameter_map import PLAIN_MODEL_TYPES, Piece, Shape


def restore(draft: Draft) -> None:
    """Rename, split and join the draft's tensors, if they have a live model's names."""
    name = modelconfig.architecture(draft.config)
    if not name or draft.config.get("model_type") in PLAIN_MODEL_TYPES:
        return
    if "auto_map" in draft.config or any(recipe.updates for recipe in draft.recipes.values()):
        return
    model = architecture.weightless(name, draft.config, draft.note)
    live = model.state_dict() if model is not None else {}
    live = {key: tensor for key, tensor in live.items() if key in draft.recipes}
    if 2 * len(live) <= len(draft.recipes):  # they have the saved names already
        return
    shapes = _saved_shapes(model, live)
    if shapes == {key: tuple(tensor.shape) for key, tensor in live.items()}:
        return
    parameters = draft.describe(name, draft.config, shapes)
    stored = {key: parameters.stored_parameters[key] for key in live} if parameters else {}
    if {key for each in stored.values() for key in each.stored_keys} != shapes.keys():
        draft.note(
            "The tensors keep the names that they have in memory, because ckpt cannot follow how "
            f"a {name} is saved. For vLLM, load and save the model once with transformers 5."
        )
        return

    renamed = {key: recipe for key, recipe in draft.recipes.items() if key not in live}
    parts: dict[str, list[tuple[Piece, Recipe]]] = defaultdict(list)
    for key, stored_as in stored.items():
        recipe = draft.recipes[key]
        if stored_as.key:
            renamed[stored_as.key] = recipe
        for piece in stored_as.pieces:
            parts[piece.key].append((piece, replace(recipe, source=_cut(recipe.source, piece))))
    for key, pieces in parts.items():
        in_order = [recipe for _, recipe in sorted(pieces, key=lambda each: each[0].offset)]
        joined = concatenated([recipe.source for recipe in in_order], shapes[key])
        renamed[key] = replace(in_order[0], source=joined)
    moved = [key for key in renamed if key not in draft.recipes]
    draft.recipes = renamed
    draft.note(f"Wrote the names that save_pretrained does, such as {wording.some(moved, 1)}.")


def _saved_shapes(model: Any, live: dict[str, Any]) -> dict[str, Shape]:
    import transformers.modeling_utils

    # transformers 4 has no such step.
    revert = getattr(transformers.modeling_utils, "revert_weight_conversion", lambda _, same: same)
    with quiet():
        return {key: tuple(tensor.shape) for key, tensor in revert(model, dict(live)).items()}


def _cut(whole: LazyTensor, piece: Piece) -> LazyTensor:
    """Take one piece out of a parameter, as it is stored."""
    is_stack = len(whole.shape) == 3
    rows = whole.shape[1 if is_stack else 0]
    columns = whole.elements // rows // (whole.shape[0] if is_stack else 1)
    part = whole.part((piece.expert * rows + piece.rows.start) * columns, len(piece.rows), columns)
    return transposed(part) if piece.transposed else part
