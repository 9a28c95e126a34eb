"""From YAML and `key=value` overrides to a checked config, and back."""

from __future__ import annotations

import copy
import dataclasses
import json
import math
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from ckpt.errors import CkptError
from ckpt.formats import jsonfile, limits, paths
from ckpt.formats.jsonfile import Json
from ckpt.formats.paths import PathLike
from ckpt.formats.source import read_text
from ckpt.model import modelconfig
from ckpt.store import runs
from ckpt_trainer.config import data_files, other_keys
from ckpt_trainer.config.settings import TrainConfig

_FIELDS = {field.name: field for field in dataclasses.fields(TrainConfig)}
_TEXT_KEYS = ("model_name_or_path", "output_dir", "chat_template", "eos_token", "image_folder")
_LORA_NUMBERS = ("r", "lora_alpha", "lora_dropout")
_LORA_LISTS = ("target_modules", "modules_to_save", "exclude_modules", "target_parameters")
_NAMES = re.compile(r"\w+|[\w.]+(\s*,\s*[\w.]+)+")  # and not a regular expression
_NUMBER = re.compile(r"\s*(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value} is set twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 3e-4 for text, and a folder named 2026-01-05 for a date.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+0123456789."),
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read(path: Path) -> Json:
    if not path.is_file():
        raise CkptError("not-found", f"The config {path} does not exist.", "Check the path.")
    settings = _parse(read_text(path, "config-invalid"), str(path))
    if not isinstance(settings, dict):
        message = f"{path} does not hold settings of the form `key: value`."
        raise CkptError("config-invalid", message, "Each colon needs a space after it.")
    return settings


def given(
    config: PathLike | Mapping[str, Any] | TrainConfig, overrides: Iterable[str]
) -> tuple[Json, str, Path | None]:
    """Return the overridden settings, their name for messages, and the folder of their file."""
    if isinstance(config, TrainConfig | Mapping):
        settings = vars(config) if isinstance(config, TrainConfig) else config
        return overridden(settings, overrides), "the config", None
    path = paths.typed(config)
    settings = read(path)
    if settings.get("lora", {}) is None and not runs.is_ours(path.parent):
        message = f"In {path}, `lora:` is empty, which could mean a LoRA or none."
        fix = "Write `lora: {}` for the defaults, or remove the line."
        raise CkptError("config-invalid", message, fix)
    return overridden(settings, overrides), str(path), path.parent


def overridden(settings: Mapping[str, Any], overrides: Iterable[str]) -> Json:
    changed = copy.deepcopy(dict(settings))
    for override in overrides:
        path, equals, text = override.partition("=")
        if not equals:
            raise ValueError(f"{override!r} is not of the form key=value")
        *outer, key = path.strip().lstrip("-").split(".")
        section = changed
        for name in outer:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        is_text = not outer and key in _TEXT_KEYS
        section[key] = text if is_text and text != "null" else _parse(text, override)
    if isinstance(changed.get("lora"), dict):
        changed["lora"] = {key: _lora_value(key, value) for key, value in changed["lora"].items()}
    return changed


def _lora_value(key: str, value: Any) -> Any:
    """Read `"0.05"` and `q_proj,v_proj` as they are meant. PEFT would take them for text."""
    if isinstance(value, str) and key in _LORA_NUMBERS and _NUMBER.fullmatch(value):
        return int(value) if value.strip().isdigit() else float(value)
    if isinstance(value, str) and key in _LORA_LISTS and _NAMES.fullmatch(value):
        return "all-linear" if value == "all" else [name.strip() for name in value.split(",")]
    return value


def build(settings: Mapping[str, Any], source: str) -> TrainConfig:
    other_keys.refuse_unknown(settings, _FIELDS, source)
    needed = ("model_name_or_path", "train_file", "output_dir")
    if absent := [key for key in needed if settings.get(key) in (None, "")]:
        raise CkptError(
            "config-invalid", f"{source} does not set {', '.join(absent)}.", "Add that."
        )
    hints, values = typing.get_type_hints(TrainConfig), dict(settings)
    if values.get("lora") is True:
        values["lora"] = {}
    elif values.get("lora") is False:
        values["lora"] = None
    for key in ("report_to", "new_special_tokens", "train_parts"):
        if isinstance(text := values.get(key), str) and "," in text.strip(","):
            values[key] = [each.strip() for each in text.split(",")]
    if values.get("max_steps") == -1:  # which is how transformers leaves it unset
        values["max_steps"] = None
    for key, value in values.items():
        try:
            values[key] = converted = _as(hints[key], value)
            least = _FIELDS[key].metadata.get("least")
            if least is not None and converted is not None and converted < least:
                raise ValueError("above 0" if 0 < least < 1 else f"at least {least}")
        except ValueError as error:
            message = f"In {source}, {key} is {value!r}, and must be {error}."
            raise CkptError("config-invalid", message, "Correct it.") from None
    for key, value in values.items():
        if isinstance(value, dict):
            _check_storable(key, value, source)
    try:
        modelconfig.check_sizes({"model_kwargs": values.get("model_kwargs")}, source)
    except CkptError as error:
        raise CkptError("config-invalid", error.message, "Correct it.") from None
    return TrainConfig(**values)


def _check_storable(path: str, value: object, source: str) -> None:
    """Refuse what YAML or Python can express and the run's saved config cannot."""
    if path.count(".") > limits.NESTING:
        message = f"In {source}, {path[:60]}... is nested too deeply, or holds itself."
        raise CkptError("config-invalid", message, "Correct it.")
    if dataclasses.is_dataclass(value):  # such as PEFT's EvaConfig
        value = vars(value)
    if isinstance(value, list | tuple | set | frozenset | range):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, each in value.items():
            _check_storable(f"{path}.{key}", each, source)
    elif not isinstance(value, str | int | float | None):
        message = f"In {source}, {path} is {value!r}, which cannot be saved with the run."
        raise CkptError("config-invalid", message, "Give text, a number, a list or a mapping.")


def anchored(config: TrainConfig, beside: Path | None = None) -> TrainConfig:
    """Make the input paths absolute, so that the config works from any directory.

    A relative input is looked for in the working directory, and then beside the config file.
    """

    starts = [Path(), beside] if beside else [Path()]

    def anchor(name: str) -> str:
        for spelling in (name, name.replace("\\", "/")):
            for start in starts:
                if os.path.exists(path := start / os.path.expanduser(spelling)):  # noqa: PTH110, PTH111
                    return os.path.abspath(path)  # noqa: PTH100
        return name  # a Hub id, a template's text, or a mistake that its reader will name

    template = config.chat_template
    if template and "{" not in template:
        template = read_text(Path(anchor(template)), "config-invalid")
    deepspeed = config.deepspeed
    if isinstance(deepspeed, str):  # kept with the run, like the template
        deepspeed = jsonfile.read(Path(anchor(deepspeed)))
    held_out = data_files.expanded(map(anchor, config.eval_file), starts)
    train = data_files.expanded(map(anchor, config.train_file), starts, held_out)
    return dataclasses.replace(
        config,
        deepspeed=deepspeed,
        model_name_or_path=anchor(config.model_name_or_path),
        train_file=train,
        eval_file=held_out,
        after=tuple(map(anchor, config.after)),
        continue_from=config.continue_from and anchor(config.continue_from),
        image_folder=config.image_folder and anchor(config.image_folder),
        chat_template=template,
        output_dir=str(paths.typed(config.output_dir)),
    )


def as_json(config: TrainConfig) -> Json:
    settings: Json = json.loads(json.dumps(dataclasses.asdict(config), default=sorted))
    return settings


def encode(settings: Json) -> bytes:
    listed = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    return f"{runs.RUN_CONFIG_HEADER}\n{listed}".encode()


def _parse(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        message = f"{source}{line} is not valid YAML: {error.problem}."
        fix = "Indent with spaces, and put a Windows path in single quotes or in none."
        raise CkptError("config-invalid", message, fix) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        message = f"{source} cannot be read as YAML: {' '.join(str(error).split())}."
        raise CkptError("config-invalid", message, "Save it as UTF-8.") from error


def _as(kind: Any, value: Any) -> Any:
    """Convert `value` to that type, or raise a ValueError that says what it must be."""
    # Not msgspec or pydantic: they refuse `train_file: a.jsonl`, `output_dir: 2026` and `Cosine`.
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if isinstance(value, dict) and typing.get_origin(arguments[1]) is dict:  # str | dict
            return _as(arguments[1], value)
        if typing.get_origin(arguments[1]) is tuple:  # one, or several
            is_several = isinstance(value, list | tuple) and len(value) > 1
            return _as(arguments[1] if is_several else arguments[0], value)
        return None if value is None else _as(arguments[0], value)
    if origin is typing.Literal:
        if isinstance(value, list) and len(value) < 2:  # as transformers writes report_to
            value = value[0] if value else "none"
        if (text := str(value).strip().lower()) in arguments:
            return text
        raise ValueError(f"one of {', '.join(arguments)}")
    if origin is tuple:
        if not isinstance(value, list | tuple):
            value = [] if value is None else [value]
        return tuple(_as(arguments[0], each) for each in value)
    if origin is dict:
        if value is None or isinstance(value, dict):
            return {_as(arguments[0], k): _as(arguments[1], v) for k, v in (value or {}).items()}
        raise ValueError("a mapping such as {key: value}")
    if kind is bool:
        if (text := str(value).strip().lower()) in ("true", "false"):
            return text == "true"
        raise ValueError("true or false")
    if kind in (int, float):
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or (kind is int and not number.is_integer()):
            raise ValueError("a whole number" if kind is int else "a number")
        return kind(number)
    if kind is str:
        if isinstance(value, os.PathLike | str) or type(value) is int:
            return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        raise ValueError("text")
    return value
