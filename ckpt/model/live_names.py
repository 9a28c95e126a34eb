"""A stored model under the names and in the shapes that it has once it is loaded.

Two saves of one model can differ in a prefix, a tied head or the layout of their experts. Loaded,
they do not.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from ckpt import wording
from ckpt.engine.results import unrounded
from ckpt.errors import CkptError
from ckpt.formats.tensor import LazyTensor, Tensors, concatenated, transposed
from ckpt.model import architecture, modelconfig, parameter_map
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import CONV1D_NAMES, ParameterMap, Shape, StoredParameter


def parameters_of(draft: Draft, model_class: str | None = None) -> ParameterMap:
    """Map the draft's parameters as `model_class` or its own class has them, or else its files."""
    name, shapes = model_class or modelconfig.architecture(draft.config), draft.shapes()
    described = draft.describe(name, draft.config, shapes) if name else None
    return described or next(parameter_map.from_files(draft.config, shapes, []))


def tensors_of(draft: Draft, parameters: ParameterMap) -> dict[str, LazyTensor]:
    """Each parameter and buffer that the files hold, a tied one under all of its names."""
    stored = {key: unrounded(recipe) for key, recipe in draft.recipes.items()}
    for group in parameters.ties:
        if held := [stored[key] for key in group if key in stored]:
            stored = dict.fromkeys(group, held[0]) | stored
    tensors = {}
    for name, stored_as in parameters.stored_parameters.items():
        if stored_as.unsupported:
            message = (
                f"transformers rearranges {name} when it loads {draft.name} "
                f"({stored_as.unsupported}), in a way that ckpt cannot follow."
            )
            raise CkptError("adapter-unsupported", message, "Use the whole model as it is.")
        if stored_as.key is None:
            tensors[name] = _assembled(stored_as, stored)
        elif stored_as.key in stored:
            tensors[name] = stored[stored_as.key]
    return dict(sorted(tensors.items(), key=lambda item: wording.natural_order(item[0])))


def linear_weights(
    draft: Draft, parameters: ParameterMap, shapes: Mapping[str, Shape]
) -> dict[str, bool]:
    """The weights of linear layers and of fused experts, and whether each is (in, out)."""
    if parameters.model_class is None:
        return _linear_by_name(shapes)
    model = architecture.weightless(parameters.model_class, draft.config, draft.note)
    linear = {f"{name}.weight" for name in architecture.linear_modules(model)}
    return {
        name: bool(parameters.stored_parameters[name].inputs_first)
        for name, shape in shapes.items()
        if (name in linear and len(shape) == 2)
        or (name.rpartition(".")[0].endswith("experts") and len(shape) == 3)
    }


def is_in_a_layer(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))


def _linear_by_name(shapes: Mapping[str, Shape]) -> dict[str, bool]:
    matrices = [
        name.removesuffix(".weight")
        for name, shape in shapes.items()
        if name.endswith(".weight") and len(shape) == 2 and is_in_a_layer(name)
        if not any(word in name for word in ("embed", "_bias", "norm"))
    ]
    suspects = [module for module in matrices if module.rpartition(".")[2] in CONV1D_NAMES]
    # A Conv1D that is not square has as many biases as columns.
    are_conv1d = any(
        shapes.get(f"{module}.bias") == shape[1:] != shape[:1]
        for module in suspects
        for shape in [shapes[f"{module}.weight"]]
    )
    return {f"{module}.weight": are_conv1d and module in suspects for module in matrices}


def _assembled(stored_as: StoredParameter, stored: Tensors) -> LazyTensor:
    pieces = sorted(stored_as.pieces, key=lambda piece: (piece.expert, piece.rows.start))
    columns = math.prod(stored_as.shape) // sum(len(piece.rows) for piece in pieces)
    parts = []
    for piece in pieces:
        whole, rows = stored[piece.key], len(piece.rows)
        if piece.transposed:
            parts.append(transposed(whole.part(piece.offset * rows, columns, rows)))
        else:
            parts.append(whole.part(piece.offset * columns, rows, columns))
    return concatenated(parts, stored_as.shape)
