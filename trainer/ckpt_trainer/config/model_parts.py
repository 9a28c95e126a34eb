"""The parts of a model that takes images: its language model, its projector and its tower."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from ckpt.formats.jsonfile import Json
from ckpt.model import modelconfig

LANGUAGE_MODEL, PROJECTOR, TOWER = "language_model", "projector", "tower"
_SOUND = "audio tower"  # which nothing can train, since no sample has sound

# For a module at the top of a model, or of its trunk. The first match counts.
_PART_BY_NAME = {
    _SOUND: re.compile("audio|speech"),
    PROJECTOR: re.compile(
        "proj|merger|connector|aligner|adapter|resampler|qformer|query_tokens|newline|separator"
        "|embed_vision"
    ),
    TOWER: re.compile("vision|visual|image|vq"),
}
_PROJECTOR_IN_TOWER = re.compile("merger|projector")  # as Qwen and GLM have it
_TRUNK = "model"


def takes_images(settings: Json) -> bool:
    """Whether transformers' own classes run this config as a decoder that also takes images."""
    if not any(re.search("vision|visual|image", key) for key in settings):
        return False  # without the seconds that importing transformers takes
    from transformers.models.auto import modeling_auto

    kind = settings.get("model_type")
    whole = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    text_only = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    is_text_only = (
        text_only not in (None, whole) and modelconfig.architecture(settings) == text_only
    )
    has_own_code = "AutoModelForCausalLM" in (settings.get("auto_map") or ())
    return bool(whole) and not (is_text_only or has_own_code or settings.get("is_encoder_decoder"))


def of(name: str) -> str:
    """Name the part that a module or a parameter belongs to."""
    top, inner, *_ = (
        *name.removeprefix("base_model.model.").removeprefix(f"{_TRUNK}.").split("."),
        "",
    )
    part = next((part for part, rule in _PART_BY_NAME.items() if rule.search(top)), LANGUAGE_MODEL)
    return PROJECTOR if part == TOWER and _PROJECTOR_IN_TOWER.search(inner) else part


def trained(model: Any) -> set[str]:
    return {of(name) for name, each in model.named_parameters() if each.requires_grad}


def outside(model: Any, parts: Collection[str]) -> list[str]:
    """Name the largest modules that hold nothing of these parts."""
    holders = {
        name[: dot.start()]
        for name, _ in model.named_parameters(remove_duplicate=False)
        if of(name) in parts
        for dot in re.finditer(r"\.", name)
    }
    return [
        name
        for name, module in model.named_modules()
        if name and name not in holders and name.rpartition(".")[0] in {"", *holders}
        if of(name) not in parts and any(True for _ in module.parameters())
    ]
