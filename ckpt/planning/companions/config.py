"""The changes that training made to `config.json`, laid over the base's."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpt.formats import jsonfile
from ckpt.formats.filenames import CONFIG
from ckpt.formats.jsonfile import Json
from ckpt.model import as_loaded, modelconfig, rope, settings
from ckpt.model.settings import Difference
from ckpt.model.trainer_settings import TrainerSettings
from ckpt.planning.companions.folder import OutputFolder

# These belong to a head, and a later stage's head replaces an earlier one's.
_OF_THE_HEAD = ("id2label", "label2id", "num_labels", "problem_type")


class ConfigChanges:
    def __init__(self, output: OutputFolder, base: Json) -> None:
        self._output, self._base = output, base
        self._current = copy.deepcopy(base)
        self.changes: dict[str, Any] = {}  # by dotted key
        self.vocabulary: tuple[Path, int] | None = None  # as the last stage that says has it

    def take(self, folder: Path) -> None:
        saved = jsonfile.read_optional(folder / CONFIG)
        if saved is None:
            return
        modelconfig.check_sizes(saved, folder / CONFIG)
        prefix = self._section_for(folder, saved)
        if prefix is None:
            return
        if size := modelconfig.vocabulary_size(saved):
            self.vocabulary = folder / CONFIG, size
        changes = self._output.enter(folder, CONFIG, self._compare(saved, prefix))
        self._apply(folder, changes)
        self._output.report(folder / CONFIG, [c for c in changes if c.key != "label2id"])

    def take_arguments(self, folder: Path, arguments: TrainerSettings) -> None:
        """Apply what a trainer set on the config as it loaded the base."""
        file, current, changes = arguments.file, _flat(self._current), []
        for theirs, (key, value) in arguments.config_changes(self._base).items():
            key = key if key in _OF_THE_HEAD else _in_text_section(self._base, key)
            difference = Difference(theirs, current.get(key), value, "same", "the base has it so")
            if value != difference.before:
                difference = replace(difference, state="used", reason=f"it sets {key}")
                changes.append(replace(difference, key=key))
            self._output.enter(file.parent, file.name, [difference])
        self._apply(folder, changes)
        self._output.report(file, changes)

    def value(self, key: str) -> Any:
        """The setting so far, by a key as the ledger spells it."""
        return _flat(self._current).get(key)

    def is_overridden(self, key: str) -> bool:
        """Whether `--set` gives this setting, in any spelling."""
        return self._output.is_overridden(CONFIG, key, functools.partial(_spells_rope, key))

    def forget_labels(self, rows: int) -> None:
        """Drop the names of an earlier head's labels, for a head with another number of them."""
        if len(self.changes.get("id2label") or range(rows)) != rows:
            self.changes = {k: v for k, v in self.changes.items() if k not in _OF_THE_HEAD}
            self._current = {k: v for k, v in self._current.items() if k not in _OF_THE_HEAD}

    def _section_for(self, folder: Path, saved: Json) -> str | None:
        """Find the part of the base's config that this one describes, as a prefix of its keys."""
        kinds = {k: v for k, v in _flat(self._base).items() if k.endswith("model_type")}
        kind = saved.get("model_type") or kinds.get("model_type")
        if kind == kinds.get("model_type") or not kinds:
            return ""
        if matching := [key for key, value in kinds.items() if value == kind]:
            return matching[0].removesuffix("model_type")
        self._output.guard.refuse(
            "setting-conflict",
            f"{folder / CONFIG} says that the adapter was trained on a {kind} model, and the base "
            f"is a {kinds.get('model_type')} model.",
            "Give that model with --base. Going on leaves this config out.",
        )
        self._output.ledger.record(folder, CONFIG, "unused", "it describes another model")
        return None

    def _compare(self, saved: Json, prefix: str) -> Iterator[Difference]:
        current, base = _flat(self._current), _flat(self._base)
        spelled = {self._key_in_base(prefix + key, base): key for key in _flat(saved)}
        values = {key: _flat(saved)[theirs] for key, theirs in spelled.items()}

        @functools.cache
        def loaded() -> tuple[Json, Json]:
            kind = {"model_type": self._base.get("model_type")}
            return _flat(as_loaded.config(self._base)), _flat(as_loaded.config(kind | saved))

        def means_the_same(key: str) -> bool:
            if self._output.was_set(CONFIG, key):
                return False
            ours, theirs = loaded()
            if not ours:
                return key not in base and values[key] is None
            known_as = (spelled[key], _in_text_section_of(theirs, spelled[key]))
            value = next((theirs[k] for k in known_as if k in theirs), values[key])
            for name in (key, prefix + spelled[key], _in_text_section_of(ours, key)):
                if name in ours:
                    return bool(ours[name] in (value, values[key]))
            leaf = key.rpartition(".")[2]
            return key not in base and settings.is_generation_default(leaf, value)

        return settings.compare(CONFIG, values, current, means_the_same)

    def _key_in_base(self, key: str, base: Json) -> str:
        """Respell a key where only one of the two configs nests its language model's."""
        section, _, rest = key.partition(".")
        if section in modelconfig.TEXT_SECTIONS and rest and section not in self._base:
            return rest
        nested = _in_text_section(self._base, key)
        return nested if key not in base and nested in base else key

    def _apply(self, folder: Path, changes: list[Difference]) -> None:
        # Scripts often leave label2id stale, so it is derived from id2label, which goes last.
        for change in sorted(changes, key=lambda change: change.key == "id2label"):
            if change.key not in _OF_THE_HEAD:
                is_alias = functools.partial(_spells_rope, change.key)
                self._output.claim(folder, CONFIG, change, is_alias)
            self.changes.pop(change.key, None)
            self.changes[change.key] = change.after
            assign(self._current, change.key, change.after)


def assign(config: Json, dotted: str, value: Any) -> None:
    """Set a key, and whatever else in the config has to agree with it."""
    path, _, key = dotted.rpartition(".")
    section = settings.get(config, path) if path else config
    is_object = isinstance(section, dict) and isinstance(value, dict | None)
    if key == rope.KEY and is_object:
        rope.assign(section, value)
    elif key == "rope_scaling" and is_object and rope.KEY in section:
        rope.assign(section, rope.scaled(section, value or {}))
    elif key in rope.SPELLINGS[2:] and isinstance(settings.get(section, rope.KEY), dict):
        rope.assign(section, {**section[rope.KEY], key: value})
    else:
        settings.assign(config, dotted, value)
    labels = config.get("id2label")
    if dotted.startswith("id2label") and isinstance(labels, dict):
        config["label2id"] = {str(name): int(n) for n, name in labels.items() if n.isdecimal()}


def _spells_rope(changed: str, given: str) -> bool:
    path, _, key = changed.rpartition(".")
    spellings = [f"{path}.{name}.".removeprefix(".") for name in rope.SPELLINGS]
    return key == rope.KEY and f"{given}.".startswith(tuple(spellings))


def _flat(config: Json, prefix: str = "") -> Json:
    """List the settings of a config and its towers by dotted key, with RoPE's as one."""
    flat: Json = {}
    for key, value in config.items():
        is_tower = isinstance(value, dict) and (
            "model_type" in value or key in (*modelconfig.TEXT_SECTIONS, "vision_config")
        )
        if is_tower:
            flat |= _flat(value, f"{prefix}{key}.")
        elif key not in rope.SPELLINGS:
            flat[prefix + key] = value
    if parameters := rope.parameters(config):
        flat[prefix + rope.KEY] = parameters
    return flat


def _in_text_section(config: Json, key: str) -> str:
    names = (name for name in modelconfig.TEXT_SECTIONS if isinstance(config.get(name), dict))
    return next((f"{name}.{key}" for name in names), key)


def _in_text_section_of(flat: Json, key: str) -> str:
    nested = (f"{name}.{key}" for name in modelconfig.TEXT_SECTIONS)
    return next((name for name in nested if name in flat), key)
