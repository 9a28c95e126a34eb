"""Whether tensors are a model or an adapter, going by their names."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from ckpt.formats import filenames, keys, weights
from ckpt.formats.keys import FIRST_FACTORS, Role
from ckpt.formats.ranks.shards import Shards
from ckpt.formats.tensor import LazyTensor, Tensors

Kind = Literal["model", "adapter", "weights", "empty"]


def of_file(file: Path, tensors: Tensors | None) -> Kind:
    """Classify a weight file. `tensors` is None if it cannot be read."""
    named_as_model = file.name in weights.MODEL_FILES
    if tensors is None:
        return "model" if named_as_model else "weights"
    has_config = file.with_name(filenames.CONFIG).exists()
    of_lora = keys.parse([name for name in tensors if ".lora_" in name]).values()
    if any(key.role in (*FIRST_FACTORS, Role.UNKNOWN) for key in of_lora):
        if not has_config and file.with_name(filenames.ADAPTER_CONFIG).exists():
            return "adapter"
        if not keys.has_lora_inside(tensors) and 2 * len(of_lora) >= len(tensors):
            return "adapter"
    return "model" if named_as_model or has_config else "weights"


def adapter_in(shards: Shards) -> dict[str, LazyTensor]:
    """The adapter's tensors, if the run trained a LoRA and nothing that one could not hold."""
    tensors, trained = shards.tensors, shards.trained
    parsed = keys.parse(tensors)
    if not any(parsed[name].role in FIRST_FACTORS for name in trained or tensors):
        return {}
    of_peft = {n for n, key in parsed.items() if key.role not in (Role.WHOLE, Role.ORIGINAL)}
    if not keys.has_lora_inside(tensors):  # the frozen weights were left out, but not buffers
        return {n: t for n, t in tensors.items() if n not in shards.buffers or n in of_peft}
    if trained is None or not all(name in of_peft or name.endswith(".bias") for name in trained):
        return {}
    return {n: t for n, t in tensors.items() if n in trained or n in of_peft}
