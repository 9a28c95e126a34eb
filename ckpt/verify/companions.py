"""Generation and processor settings: the output's against the trained ones."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers

from ckpt.formats import jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.verify import settings, trainers
from ckpt.verify.interface import Overrides, Stage

_GENERATION = "generation_config.json"
_PROCESSOR = "processor_config.json"
# transformers 5 keeps as sections of one file what transformers 4 kept in files of their own.
_PROCESSOR_PARTS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type", "video_processor_type")


def generation_differences(
    output: Path, base: Path, stages: Sequence[Stage], overrides: Overrides, end_token: int | None
) -> Iterator[str]:
    """Compare generation settings. The base's and the tokenizer's stop tokens may be added."""
    changes = overrides.get(_GENERATION, {})
    defaults = _generation_defaults()

    def read(folder: Path, changes: Any, config_changes: Any) -> Json:
        saved = settings.read(folder / _GENERATION)
        if not saved:  # transformers then takes them from the model's config
            config = settings.overridden(settings.read(folder / "config.json"), config_changes)
            config = {**(config.get("text_config") or {}), **config}
            saved = {k: v for k, v in config.items() if k in defaults}
        saved = settings.overridden(saved, changes)
        return {key: value for key, value in saved.items() if value is not None}

    folders = [stage.settings for stage in stages if (stage.settings / _GENERATION).is_file()]
    if not (folders or changes or (base / _GENERATION).is_file()):
        return
    found = {**defaults, **read(output, {}, {})}
    original = {**defaults, **read(base, changes, overrides.get("config.json", {}))}
    saved = [read(folder, changes, {}) for folder in folders]
    trained = [
        each
        for folder, each in zip(folders, saved, strict=True)
        if not trainers.writes_own_generation_defaults(folder)
    ]
    untrained = [k for e in saved if e not in trained for k in e if found.get(k) == e[k]]
    omitted = [k for k in defaults if saved and k not in saved[-1] and found[k] == defaults[k]]
    skip = ["eos_token_id", *untrained, *omitted]
    yield from settings.differences(_GENERATION, found, original, trained, skip=skip)

    stops = [_ids(each) for each in (original, *trained)]
    needed = next((ids for ids in reversed(stops) if ids and ids != stops[0]), stops[0])
    allowed = {end_token}.union(stops[0], *map(_ids, saved))
    if not needed <= _ids(found) <= allowed:
        yield settings.describe(_GENERATION, "eos_token_id", sorted(_ids(found)), sorted(needed))


def processor_differences(
    output: Path, base: Path, stages: Sequence[Stage], overrides: Overrides
) -> Iterator[str]:
    found, original = _processor_settings(output, {}), _processor_settings(base, overrides)
    saved = [_processor_settings(stage.settings, overrides) for stage in stages]
    for file in (_PROCESSOR, *_PROCESSOR_PARTS):
        present = [each[file] for each in saved if each[file]]
        skip = (*_CLASS_KEYS, "processor_class")
        yield from settings.differences(file, found[file], original[file], present, skip=skip)


def encoding_faults(output: Path) -> Iterator[str]:
    """Name the settings files that we can read and transformers cannot."""
    for file in sorted(output.glob("*config.json")):
        if jsonfile.has_byte_order_mark(file):
            yield f"{file.name}: it is not plain UTF-8"


def _generation_defaults() -> Json:
    blank = transformers.GenerationConfig()
    # transformers 5 leaves every field None, and keeps the defaults apart.
    later: Json = getattr(blank, "_get_default_generation_params", dict)()
    flags = dict.fromkeys(("output_attentions", "output_hidden_states"), False)
    return {**blank.to_dict(), **later, **flags}


def _ids(generation: Json) -> set[int]:
    ids = generation.get("eos_token_id")
    return {ids} if isinstance(ids, int) else set(ids or ())


def _processor_settings(folder: Path, overrides: Overrides) -> dict[str, Json]:
    def read(name: str) -> Json:
        saved = settings.read(folder / name)
        return settings.overridden(saved, overrides.get(name, {})) if saved else {}

    combined, parts = read(_PROCESSOR), {}
    for file, sections in _PROCESSOR_PARTS.items():
        nested = [combined.pop(name) for name in sections if isinstance(combined.get(name), dict)]
        part = {key: value for section in nested for key, value in section.items()} or read(file)
        if part:
            part = _with_defaults(settings.overridden(part, overrides.get(file, {})))
        parts[file] = part
    return {_PROCESSOR: combined, **parts}


def _with_defaults(part: Json) -> Json:
    """Spell out the class's defaults, as saving again does, if it can be built here."""
    for name in (str(part[key]).removesuffix("Fast") for key in _CLASS_KEYS if part.get(key)):
        for spelling in (f"{name}Pil", name):  # the first needs no torchvision
            try:
                built = getattr(transformers, spelling).from_dict(dict(part))
                return dict(json.loads(built.to_json_string()))
            except (AttributeError, ImportError, TypeError, ValueError):
                continue  # the file is then compared as it stands, which is stricter
    return part
