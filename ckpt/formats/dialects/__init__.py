"""How tools other than PEFT spell an adapter. One that we can use is read as if PEFT wrote it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from ckpt.formats.dialects import mlx
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import LazyTensor, Tensors


@dataclass(frozen=True)
class Dialect:
    name: str
    pattern: str  # which some name of a tensor matches
    refusal: str = ""  # why we cannot use it
    advice: str = ""
    tensors: Callable[[Tensors], dict[str, LazyTensor]] = dict
    config: Callable[[Tensors, Json | None], Json | None] = lambda _, config: config
    obstacle: Callable[[Tensors, Json | None], str] = lambda _, __: ""  # in this one adapter


_DIFFUSION = "it adapts an image model, and not one of transformers'"
_FUSE = "Merge it with diffusers' load_lora_weights() and fuse_lora()."
DIALECTS = (
    Dialect(
        "an adapter of mlx-lm",
        mlx.FACTOR,
        advice="Merge it with mlx_lm.fuse.",
        tensors=mlx.tensors,
        config=mlx.config,
        obstacle=mlx.obstacle,
    ),
    Dialect(
        "an adapter in torchtune's own form",
        r"\.lora_[ab]\.weight$",
        "its names and the order of its rows are not those of transformers",
        "Use the adapter_model.safetensors that torchtune saves beside it.",
    ),
    Dialect("a LoRA in kohya's format", r"^lora_(unet|te[0-9]?|transformer)_", _DIFFUSION, _FUSE),
    Dialect(
        "a LoRA of diffusers",
        r"^(unet|transformer\.(single_)?transformer_blocks)\..*lora",
        _DIFFUSION,
        _FUSE,
    ),
)


def identify(tensors: Tensors, config: Json | None) -> Dialect | None:
    """Tell the dialect from an adapter's tensors and its `adapter_config.json`."""
    names = [name for name in tensors if "lora" in name]
    for dialect in DIALECTS:
        is_named = dialect is DIALECTS[0] and mlx.wrote(config)
        if is_named or any(re.search(dialect.pattern, name) for name in names):
            return replace(dialect, refusal=dialect.refusal or dialect.obstacle(tensors, config))
    return None
