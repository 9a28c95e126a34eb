"""Recipes for the layers of another method, which PEFT merges one at a time as they are read."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator

from ckpt import wording
from ckpt.adapters.adapter import Adapter
from ckpt.adapters.methods.layers import MethodLayer
from ckpt.adapters.methods.outline import Kind, Outline
from ckpt.adapters.placement import Placement
from ckpt.engine import heap
from ckpt.engine.recipes import Recipe
from ckpt.errors import CkptError
from ckpt.formats import dtypes, values
from ckpt.formats.tensor import LazyTensor
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import is_embedding_or_head, is_head

# Several small layers are on their way to the disk at once, and only one large one.
_KEPT_BYTES = 16 << 20


def add_layers(draft: Draft, placement: Placement, adapter: Adapter) -> None:
    if not adapter.method_layers:
        return
    from ckpt.adapters.methods import peft_layer

    if unknown := peft_layer.unknown_settings(adapter):
        raise CkptError(
            "adapter-unsupported",
            f"{adapter.config.source} sets {wording.some(unknown)}, which the installed PEFT does "
            "not know, and would ignore.",
            "Install the version of PEFT that trained it.",
        )
    stored = {layer: dict(_stored_keys(placement, layer)) for layer in adapter.method_layers}
    outlines = [
        Outline(layer, _kind(placement, layer), {n: draft.recipes[k] for n, k in keys.items()})
        for layer, keys in stored.items()
    ]
    merger = _Merger(adapter, outlines)
    for outline in {_form(each): each for each in outlines}.values():
        peft_layer.rehearse(adapter, outline, merger.largest)
        heap.trim()
    for outline in outlines:
        for name, before in outline.parameters.items():
            if name == "weight" or adapter.method.changes_bias:
                reader = functools.partial(merger.read, outline, name)
                merged = LazyTensor(dtypes.F32, before.shape, reader=reader)
                draft.recipes[stored[outline.layer][name]] = Recipe(merged, before.dtype)


class _Merger:
    def __init__(self, adapter: Adapter, outlines: list[Outline]) -> None:
        self._adapter, self._lock = adapter, threading.Lock()
        self._kept: dict[Outline, dict[str, values.Floats]] = {}
        self.largest: list[Outline] = []
        if adapter.method.is_sized_by_largest:
            self.largest = [max(outlines, key=lambda o: o.features[side]) for side in (0, 1)]

    def read(self, outline: Outline, name: str, buffer: memoryview, start: int) -> None:
        from ckpt.adapters.methods import peft_layer

        with self._lock:
            if outline not in self._kept:
                while sum(each["weight"].nbytes for each in self._kept.values()) > _KEPT_BYTES:
                    del self._kept[next(iter(self._kept))]
                self._kept[outline] = peft_layer.merge(self._adapter, outline, self.largest)
                heap.trim()
            buffer[:] = self._kept[outline][name].data.cast("B")[start : start + len(buffer)]


def _stored_keys(placement: Placement, layer: MethodLayer) -> Iterator[tuple[str, str]]:
    key = placement.whole_key(layer.target)
    yield "weight", key
    if placement.has(f"{layer.module}.bias"):
        yield "bias", placement.whole_key(f"{layer.module}.bias")


def _kind(placement: Placement, layer: MethodLayer) -> Kind:
    is_table = is_embedding_or_head(layer.target) and not is_head(layer.target)
    if is_table or any("embedding" in leaf for leaf in layer.tensors):
        return "embedding"
    return "conv1d" if placement.is_conv1d(layer.target) else "linear"


def _form(outline: Outline) -> object:
    """What decides whether PEFT can load a layer. One of each form is tried before the merge."""
    tensors = frozenset((leaf, tensor.shape) for leaf, tensor in outline.layer.tensors.items())
    return outline.layer.module.rpartition(".")[2], outline.kind, outline.shape, tensors
