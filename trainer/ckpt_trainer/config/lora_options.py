"""Checks the options under `lora`, which PEFT would take as they come."""

from __future__ import annotations

import dataclasses
import enum
import math
import re
import types
import typing
from typing import Any

import peft

from ckpt.adapters import patterns
from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json
from ckpt_trainer.config import other_keys
from ckpt_trainer.failures import blamed_on, blamed_on_keys

_DEFAULTS: Json = {"r": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
_ALIASES = {
    **dict.fromkeys(("rank", "lora_rank", "lora_r"), "r"),
    **dict.fromkeys(("target", "lora_target"), "target_modules"),
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
}
# Where PEFT's own annotation is narrower or vaguer than what it needs.
_TYPES = {"lora_alpha": float, "rank_pattern": dict[str, int], "alpha_pattern": dict[str, float]}


def build(given: Json) -> Any:
    """Return PEFT's `LoraConfig` for these options, with our defaults."""
    hints = typing.get_type_hints(peft.LoraConfig) | _TYPES
    other_keys.refuse_unknown(given, hints, "`lora` in the config", _ALIASES)
    for key, value in given.items():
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
    if problem := patterns.problem(vars(lora)):
        raise CkptError("config-invalid", f"In the config, lora.{problem}.", "Correct it.")
    return lora


def check_patterns(lora: Any, model: Any, source: str) -> None:
    """Refuse a regular expression with which PEFT would hang on this model's names."""
    names = (name for name, _ in (*model.named_modules(), *model.named_parameters()))
    if problem := patterns.problem(vars(lora), names):
        raise CkptError("config-invalid", f"In {source}, {problem}.", "List the names instead.")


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
