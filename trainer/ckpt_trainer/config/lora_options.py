"""Checks the options under `lora`, which PEFT would take as they come."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import math
import re
import subprocess
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

import peft

from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json
from ckpt_trainer.config import config_file
from ckpt_trainer.failures import blamed_on, blamed_on_keys

_DEFAULTS: Json = {"r": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
_ALIASES = {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}
# Where PEFT's own annotation is narrower or vaguer than what it needs.
_TYPES = {"lora_alpha": float, "rank_pattern": dict[str, int], "alpha_pattern": dict[str, float]}
# The regular expression that PEFT makes of each option, and matches from a module name's start.
_REGEXES = {
    "target_modules": "{}",
    "exclude_modules": "{}",
    "rank_pattern": r"(.*\.)?({})$",
    "alpha_pattern": r"(.*\.)?({})$",
    "modules_to_save": r"(^|.*\.){}($|\..*)",
    "layers_pattern": r"(?:^|.*?\.){}\.(?P<idx>\d+)\.",
}
_MATCH_SECONDS = 3
_MATCH_SCRIPT = """
import json, re, sys
regex, is_whole, names = json.load(sys.stdin)
list(map(re.compile(regex).fullmatch if is_whole else re.compile(regex).match, names))
"""


def build(given: Json) -> Any:
    """Return PEFT's `LoraConfig` for these options, with our defaults."""
    hints = typing.get_type_hints(peft.LoraConfig) | _TYPES
    for key, value in given.items():
        if key not in hints:
            raise config_file.unknown_key(key, hints, "`lora` in the config", _ALIASES.get(key))
        if key in ("r", "lora_alpha") and not (_has_type(value, hints[key]) and value > 0):
            number = "a whole number" if key == "r" else "a number"
            raise _invalid(key, value, f"and must be {number} above 0")
        if value is not None and not _has_type(value, hints[key]):
            wanted = re.sub(r"<class '|'>|(\w+\.)+", "", str(hints[key]))
            raise _invalid(key, value, f"and must be of the type {wanted}")
    if not 0 <= (dropout := given.get("lora_dropout") or 0) <= 1:
        raise _invalid("lora_dropout", dropout, "and must be from 0 to 1")
    if given.get("bias") not in (None, "none", "all", "lora_only"):
        raise _invalid("bias", given["bias"], "and must be none, all or lora_only")
    if min((given.get("rank_pattern") or {}).values(), default=1) < 1:
        raise _invalid("rank_pattern", given["rank_pattern"], "and each rank must be above 0")
    options = _DEFAULTS | given
    options.setdefault("lora_alpha", 2 * options["r"])
    # Null stands for PEFT's default, except where PEFT reads it as false.
    options = {k: v for k, v in options.items() if v is not None or k == "init_lora_weights"}
    with (
        blamed_on_keys("lora", options, lambda fewer: peft.LoraConfig(**fewer)),
        blamed_on("config-invalid", "PEFT rejects the options under `lora`", "Correct them."),
    ):
        lora = peft.LoraConfig(**options)
    if isinstance(lora.runtime_config, dict):  # PEFT converts its other sections itself
        lora.runtime_config = hints["runtime_config"](**lora.runtime_config)
    for key, pattern in _patterns(lora):
        try:
            re.compile(_REGEXES[key].format(pattern))
        except (re.error, OverflowError) as error:
            raise _invalid(key, pattern, f"which is no regular expression ({error})") from error
    return lora


def check_patterns(lora: Any, model: Any, source: str) -> None:
    """Refuse a regular expression with which PEFT would hang on this model's names."""
    names = tuple(name for name, _ in (*model.named_modules(), *model.named_parameters()))
    for key, pattern in _patterns(lora):
        if not _matches_in_time(key, pattern, names):
            raise CkptError(
                "config-invalid",
                f"In {source}, {key} has the regular expression {pattern!r}, which takes over "
                f"{_MATCH_SECONDS} seconds on the names of the model's modules.",
                "Write it without nested repeats such as (.*)*, or list the names.",
            )


def _patterns(lora: Any) -> Iterator[tuple[str, str]]:
    """Yield each option and pattern that PEFT reads as a regular expression, except plain names."""
    for key in _REGEXES:
        value = getattr(lora, key, None) or []
        if isinstance(value, str):
            value = [value]
        elif key in ("target_modules", "exclude_modules"):
            continue  # a list of these is compared as text
        yield from ((key, each) for each in value if not re.fullmatch(r"[\w.-]*", each))


@functools.lru_cache(maxsize=16)  # an estimate builds the same model several times
def _matches_in_time(key: str, pattern: str, names: tuple[str, ...]) -> bool:
    # Only a process can be stopped in the middle of a match. The `regex` package has a timeout,
    # but is fast on many patterns that hang `re`, which PEFT uses.
    job = json.dumps([_REGEXES[key].format(pattern), _REGEXES[key] == "{}", names]).encode()
    command = [sys.executable, "-I", "-S", "-c", _MATCH_SCRIPT]
    try:
        subprocess.run(command, input=job, capture_output=True, timeout=_MATCH_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True


def _has_type(value: Any, hint: Any) -> bool:
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (types.UnionType, typing.Union):
        return any(_has_type(value, each) for each in arguments)
    if kind in (list, tuple):
        is_list = isinstance(value, list | tuple | set)
        return is_list and all(_has_type(each, (*arguments, Any)[0]) for each in value)
    if kind is dict and arguments:
        return isinstance(value, dict) and all(
            _has_type(k, arguments[0]) and _has_type(v, arguments[1]) for k, v in value.items()
        )
    if kind is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    if kind is int:
        return type(value) is int
    if kind is typing.Literal or isinstance(kind, enum.EnumMeta):
        return isinstance(value, str)  # PEFT checks the word, and takes more than it lists
    if dataclasses.is_dataclass(kind):
        known = {field.name for field in dataclasses.fields(kind)}
        return value.keys() <= known if isinstance(value, dict) else type(value) is kind
    return kind is Any or not isinstance(kind, type) or isinstance(value, kind)


def _invalid(key: str, value: object, problem: str) -> CkptError:
    message = f"In the config, lora.{key} is {value!r}, {problem}."
    return CkptError("config-invalid", message, "Correct it, or leave it out.")
