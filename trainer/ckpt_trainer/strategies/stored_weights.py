"""A saved model's tensors under the names that they have in memory, still on disk."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import values
from ckpt.formats.tensor import LazyTensor, Tensors, built
from ckpt.model import architecture
from ckpt.model.parameter_map import StoredParameter
from ckpt.store.checkpoint import Checkpoint
from ckpt_trainer.strategies import tensors


def of(model: Any, saved: Checkpoint) -> dict[str, LazyTensor]:
    """Map each saved parameter and buffer to its tensor. Tied ones go by their first name."""
    place_of = _places(model, saved)
    found: dict[str, LazyTensor] = {}
    first_names: dict[int, str] = {}
    for name, live in model.state_dict(keep_vars=True).items():
        first = first_names.setdefault(id(live), name)
        tensor = _at(place_of(name), name, saved)
        if tensor is None:
            continue
        if tensor.shape != tensors.whole_shape(live):
            message = (
                f"{name} is {wording.shape(tensor.shape)} in {saved.name}, and "
                f"{wording.shape(tensors.whole_shape(live))} in the model."
            )
            raise CkptError("base-mismatch", message, "Give a model whose config fits the weights.")
        if not values.same_values(found.setdefault(first, tensor), tensor):
            message = f"The config ties {name} to {first}, and they differ in {saved.name}."
            raise CkptError("tie-conflict", message, "Set tie_word_embeddings to false.")
    return found


def keys(model: Any, saved: Checkpoint) -> dict[str, str]:
    """Map the names in memory to those in the files, for what is stored as one tensor as it is."""
    place_of = _places(model, saved)
    places = {name: place_of(name) for name in model.state_dict(keep_vars=True)}
    return {n: p.key for n, p in places.items() if p.key in saved.tensors and not p.unsupported}


def _places(model: Any, saved: Checkpoint) -> Callable[[str], StoredParameter]:
    stored, config = saved.tensors, saved.config or {}
    shapes = {key: tensor.shape for key, tensor in stored.items()}
    is_builtin = type(model).__module__.startswith("transformers.")
    layout = architecture.describe(type(model).__name__, config, shapes) if is_builtin else None

    def place_of(name: str) -> StoredParameter:
        bare = name.removeprefix(f"{model.base_model_prefix}.")
        place = layout.stored_parameters.get(name) if layout else None
        return place or StoredParameter(name if name in stored else bare)

    return place_of


def _at(place: StoredParameter, name: str, saved: Checkpoint) -> LazyTensor | None:
    if place.unsupported:
        message = (
            f"transformers rearranges {name} of {saved.name} as it loads ({place.unsupported}), "
            "which ckpt cannot follow."
        )
        raise CkptError("model-unloadable", message, "Use zero_stage=2 or lower.")
    if not place.pieces:
        return saved.tensors.get(place.key or name)
    dtype = saved.tensors[place.pieces[0].key].dtype
    reader = built(functools.partial(_joined, place, saved.tensors))
    return LazyTensor(dtype, place.shape, reader=reader)


def _joined(place: StoredParameter, stored: Tensors) -> memoryview:
    """Assemble a parameter that the files hold in pieces, such as one layer's experts."""
    dtype = getattr(torch, stored[place.pieces[0].key].dtype.name)
    whole = torch.empty(place.shape, dtype=dtype)
    experts = whole if whole.dim() == 3 else whole.view(1, len(whole), -1)
    for piece in place.pieces:
        target = experts[piece.expert, piece.rows.start : piece.rows.stop]
        target = target.T if piece.transposed else target
        target.copy_(
            tensors.load(stored[piece.key].part(piece.offset * target.shape[1], *target.shape))
        )
    return whole.view(-1).view(torch.uint8).numpy().data
