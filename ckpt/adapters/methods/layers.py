"""The tensors of a method other than LoRA, grouped by the module that they adapt."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ckpt.adapters.methods.table import Method
from ckpt.formats.keys import Key, Role
from ckpt.formats.tensor import LazyTensor

_SHARED = "base_model."  # PEFT keeps what all layers use beside the model, and not in it
_LIVE_NAME = "default"  # the adapter's name, which a training state has in its keys


@dataclass(frozen=True, eq=False)
class MethodLayer:
    module: str
    tensors: Mapping[str, LazyTensor]  # by their names below the module

    @property
    def target(self) -> str:
        return f"{self.module}.weight"


@dataclass(frozen=True)
class Sorted:
    layers: tuple[MethodLayer, ...]
    shared: dict[str, LazyTensor]  # by their whole keys
    rest: list[tuple[Key, LazyTensor]]


def sort(method: Method, found: Iterable[tuple[Key, LazyTensor]]) -> Sorted:
    by_module: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    shared, rest = {}, []
    for key, tensor in found:
        if key.role is Role.ORIGINAL:
            continue
        parts = key.canonical.split(".")[2:]
        start = next((n for n, part in enumerate(parts) if part.startswith(method.prefix)), None)
        if start is None or key.role is Role.TRAINED_COPY:
            rest.append((key, tensor))
            continue
        module = ".".join(parts[:start])
        leaf = ".".join(part for part in parts[start:] if part != _LIVE_NAME)
        if f"{module}." in (_SHARED, "."):
            shared[_SHARED + leaf] = tensor
        else:
            by_module[module][leaf] = tensor
    return Sorted(tuple(MethodLayer(*each) for each in by_module.items()), shared, rest)
