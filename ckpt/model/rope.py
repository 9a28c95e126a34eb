"""RoPE's settings, which transformers 4 spreads over several keys and transformers 5 does not."""

from __future__ import annotations

from ckpt.formats.jsonfile import Json

KEY = "rope_parameters"
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
SPELLINGS = (KEY, "rope_scaling", *_BESIDE_SCALING)
_GLOBAL_LAYERS = "full_attention"  # the ones that are scaled, where layers come in kinds


def parameters(section: Json) -> Json | None:
    """Read a config's RoPE settings in the spelling of transformers 5."""
    given = section.get("rope_scaling") or section.get(KEY) or {}
    if not isinstance(given, dict) or _is_by_layer_kind(given):
        return given
    beside = {key: section[key] for key in _BESIDE_SCALING if section.get(key) is not None}
    if not given and not beside:
        return None
    kind = given.get("rope_type") or given.get("type") or "default"
    return beside | {k: v for k, v in given.items() if k != "type"} | {"rope_type": kind}


def scaled(section: Json, scaling: Json) -> Json:
    """Give the parameters that result when a trainer sets `rope_scaling` on this config."""
    current = parameters(section) or {}
    scaling = parameters({"rope_scaling": scaling}) or {"rope_type": "default"}

    def over(before: Json) -> Json:
        kept = (*_BESIDE_SCALING, "mrope_section", "mrope_interleaved")
        return {key: before[key] for key in kept if key in before} | scaling

    if _is_by_layer_kind(current):
        return {**current, _GLOBAL_LAYERS: over(current.get(_GLOBAL_LAYERS) or {})}
    return over(current)


def assign(section: Json, value: Json | None) -> None:
    """Set the parameters in the config's own spelling: transformers 4 would ignore the newer."""
    if KEY in section or (value and _is_by_layer_kind(value) and _GLOBAL_LAYERS not in value):
        section.pop("rope_scaling", None)
        section[KEY] = value
        section.update(
            {k: v for k, v in (value or {}).items() if k in _BESIDE_SCALING and k in section}
        )
        return
    scaling = dict((value or {}).get(_GLOBAL_LAYERS) or value or {})
    section.update({key: scaling.pop(key) for key in _BESIDE_SCALING if key in scaling})
    is_plain = scaling in ({}, {"rope_type": "default"})
    section["rope_scaling"] = None if is_plain else {**scaling, "type": scaling.get("rope_type")}


def _is_by_layer_kind(given: Json) -> bool:
    return any(isinstance(value, dict) for value in given.values())
