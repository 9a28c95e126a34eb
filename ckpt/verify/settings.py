"""The rule by which saved settings replace the base's, and the check of an output against it."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ckpt.formats import jsonfile
from ckpt.formats.jsonfile import Json

# They describe a load or a save, and not the model.
_NOISE = frozenset(
    """
    architectures attn_implementation auto_map compression_config dtype gradient_checkpointing
    quantization_config torch_dtype transformers_version unsloth_fixed unsloth_version use_cache
    """.split()
)


def is_noise(key: str) -> bool:
    return key in _NOISE or key.startswith("_")


def read(path: Path) -> Json:
    """Read a settings file, which is empty if it is absent."""
    return jsonfile.read_optional(path) or {}


def overridden(settings: Json, changes: Mapping[str, Any]) -> Json:
    """Apply the user's changes, whose keys reach into sections with dots."""
    result = copy.deepcopy(settings)
    for dotted, value in changes.items():
        *path, key = dotted.split(".")
        section = result
        for name in path:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[key] = value
    return result


def differences(
    where: str, found: Json, base: Json, saved: Sequence[Json], *, skip: Collection[str] = ()
) -> Iterator[str]:
    """Describe each setting that is not the last one saved to differ from the base's.

    A key that the last file leaves out may keep its value or go, since libraries omit defaults.
    """
    for key in sorted({key for each in (found, base, *saved) for key in each}):
        if is_noise(key) or key in skip:
            continue
        changed = [each[key] for each in saved if each.get(key) not in (None, base.get(key))]
        wanted = changed[-1] if changed else base.get(key)
        may_go = bool(saved) and saved[-1].get(key) is None
        if found.get(key) != wanted and not (may_go and found.get(key) is None):
            yield describe(where, key, found.get(key), wanted)


def describe(where: str, key: str, found: Any, wanted: Any) -> str:
    if isinstance(found, dict) and isinstance(wanted, dict):
        for inner in {**wanted, **found}:
            if found.get(inner) != wanted.get(inner):
                return describe(where, f"{key}.{inner}", found.get(inner), wanted.get(inner))
    return f"{where}: {key} is {_short(found)}, and should be {_short(wanted)}"


def _short(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:38]} ... {text[-37:]}"
