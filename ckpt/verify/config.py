"""The config that the adapters were trained with, by transformers' reading of each file."""

from __future__ import annotations

import copy
import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from ckpt.formats.jsonfile import Json
from ckpt.verify import adapter_files, settings, trainers
from ckpt.verify.interface import Stage

FILE = "config.json"
_LOAD_OPTION = re.compile(
    r"(quantization|compression)_config|configuration_files"
    r"|_?(attn|experts)_implementation(_internal)?"
)
# The tensors settle these, and they are compared themselves.
_SHOWN_BY_TENSORS = ("vocab_size", "tie_word_embeddings")


def load(folder: Path, trust_remote_code: bool) -> Any:
    """Load the config as a user does, but mend the encoding that only an input may have wrong."""
    raw = settings.read(folder / FILE)
    if trust_remote_code and "AutoConfig" in (raw.get("auto_map") or {}):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    return _parse(transformers.CONFIG_MAPPING[raw["model_type"]], raw)


def expected(base: Any, stages: Sequence[Stage], overrides: Mapping[str, Any]) -> Any:
    """Lay what each stage changed over the base's config, and then the user's overrides."""
    cls, original = type(base), _as_json(base)
    result = copy.deepcopy(original)
    for stage in stages:
        saved = settings.read(stage.settings / FILE)
        if saved and saved.get("model_type") in (None, original.get("model_type")):
            _take_changes(result, original, _as_json(_parse(cls, _filled(saved, original))))
        elif saved and (tower := _tower(original, saved["model_type"])):
            whole = _filled({tower: saved}, original)
            _take_changes(result, original, _as_json(_parse(cls, whole)))
        if problem_type := trainers.swift_arguments(stage.settings).get("problem_type"):
            result["problem_type"] = problem_type
        text = _text_section(result, base)
        if scaling := trainers.rope_scaling(stage.settings, text.get("max_position_embeddings")):
            _scale_rope(text, scaling)
        length = original.get("max_position_embeddings")
        if scaling := trainers.llama_factory_rope(stage.settings, length):
            _scale_rope(result, scaling)
            result["max_position_embeddings"] = int(scaling["factor"] * (length or 0))
    result = settings.overridden(result, overrides)
    for section in (result, _text_section(result, base)):
        if section.get("rope_scaling") and "rope_parameters" in section:  # set by its older name
            _scale_rope(section, section.pop("rope_scaling"))
        if "rope_theta" in section and "rope_theta" in (section.get("rope_parameters") or ()):
            section["rope_parameters"]["rope_theta"] = section.pop("rope_theta")
    if result.get("id2label") != original.get("id2label") and "label2id" not in overrides:
        result["label2id"] = {label: int(n) for n, label in (result["id2label"] or {}).items()}
    config = _parse(cls, result)
    config.name_or_path = base.name_or_path
    return config


def accept_swift_length(
    wanted: Any, found: Any, stages: Sequence[Stage], overrides: Mapping[str, Any]
) -> None:
    """Let the output have ms-swift's `max_model_len` as its length, as that tool's export may."""
    if any(key.endswith("max_position_embeddings") for key in overrides):
        return
    length = getattr(found.get_text_config(), "max_position_embeddings", None)
    asked = [trainers.swift_arguments(stage.settings).get("max_model_len") for stage in stages]
    if length and length in asked:
        wanted.get_text_config().max_position_embeddings = length


def with_replicated_layers(config: Any, stages: Sequence[Stage]) -> Any:
    """Give the config of the model once PEFT has repeated its layers."""
    result = copy.deepcopy(config)
    for stage in stages:
        if spans := adapter_files.config(stage).get("layer_replication"):
            order = [layer for span in spans for layer in range(*span)]
            for key, value in list(vars(result).items()):
                if (
                    "layer" in key
                    and isinstance(value, list)
                    and len(value) == result.num_hidden_layers
                ):
                    setattr(result, key, [value[layer] for layer in order])
            result.num_hidden_layers = len(order)
    return result


def differences(found: Any, wanted: Any) -> Iterator[str]:
    first, second = _comparable(_as_json(found)), _comparable(_as_json(wanted))
    for key in sorted({*first, *second}):
        if first.get(key) != second.get(key):
            yield settings.describe(FILE, key, first.get(key), second.get(key))


def _parse(cls: Any, raw: Json) -> Any:
    # Through a file, because only that path decodes what transformers writes for infinity.
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, FILE).write_text(json.dumps(_without_load_options(raw)), encoding="utf-8")
        return cls.from_pretrained(scratch)


def _without_load_options(section: Json) -> Json:
    """Drop what picks a kernel, at any depth: its value may name code on the Hub."""
    return {
        key: _without_load_options(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if not _LOAD_OPTION.fullmatch(key)
    }


def _as_json(config: Any) -> Json:
    return dict(json.loads(json.dumps(config.to_dict(), default=str)))


def _is_section(value: Any) -> bool:
    return isinstance(value, dict) and "model_type" in value


def _tower(config: Json, model_type: str) -> str | None:
    """Find the section that a config of this type, saved by itself, stands for."""
    sections = (key for key, value in config.items() if _is_section(value))
    return next((key for key in sections if config[key]["model_type"] == model_type), None)


def _filled(saved: Json, base: Json) -> Json:
    """Fill in what a saved config leaves out, so that a class's defaults are no changes."""
    result = {**base, **saved}
    for key, value in saved.items():
        if isinstance(value, dict) and _is_section(base.get(key)):
            result[key] = _filled(value, base[key])
    if "rope_parameters" in base and "rope_parameters" not in saved:  # saved by transformers 4
        result["rope_parameters"] = dict(base["rope_parameters"] or {})
        if scaling := result.pop("rope_scaling", None):
            _scale_rope(result, scaling)
        if "rope_theta" in saved and "rope_theta" in result["rope_parameters"]:
            result["rope_parameters"]["rope_theta"] = result.pop("rope_theta")
    return result


def _take_changes(result: Json, base: Json, saved: Json) -> None:
    for key, value in saved.items():
        if _is_section(value) and _is_section(base.get(key)):
            _take_changes(result[key], base[key], value)
        elif value != base.get(key) and not _is_ignored(key):
            result[key] = value


def _text_section(raw: Json, config: Any) -> Json:
    text = config.get_text_config()
    names = [key for key in raw if vars(config).get(key) is text]
    return raw[names[0]] if names else raw


def _scale_rope(section: Json, scaling: Json) -> None:
    scaling = {**scaling, "rope_type": scaling.get("rope_type") or scaling.get("type")}
    if "rope_parameters" not in section:
        section["rope_scaling"] = scaling
        return
    before = section["rope_parameters"] or {}
    kept = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
    section["rope_parameters"] = {key: before[key] for key in kept if key in before} | scaling


def _is_ignored(key: str) -> bool:
    return settings.is_noise(key) or key.endswith(_SHOWN_BY_TENSORS)


def _comparable(section: Json) -> Json:
    result = {}
    for key, value in section.items():
        if _is_section(value):
            result[key] = _comparable(value)
        elif key in ("rope_parameters", "rope_scaling") and isinstance(value, dict):
            result[key] = {"rope_type": value.get("type"), **value, "type": None}
        elif not _is_ignored(key) and key != "label2id":
            result[key] = value
    if labels := section.get("id2label"):
        # A config without the reverse map is whole: transformers derives it.
        reverse = section.get("label2id") or {label: int(n) for n, label in labels.items()}
        result["label2id"] = {label: int(n) for label, n in reverse.items()}
    return result
