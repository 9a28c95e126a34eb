"""Settings of the model that only a trainer's own argument file records.

Such a file can hold a Hub token, so only the keys named here are ever read from it.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.formats.source import read_text
from ckpt.model import modelconfig, rope

LENGTH = "max_position_embeddings"
_SWIFT_KEYS = ("rope_scaling", "max_model_len", "problem_type", "new_special_tokens")


@dataclass(frozen=True)
class TrainerSettings:
    file: Path
    recorded: Json  # under the trainer's names
    is_swift: bool
    new_special_tokens: list[str] = field(default_factory=list)

    def config_changes(self, config: Json) -> dict[str, tuple[str, Any]]:
        """Map each of the trainer's keys to the key and value that it set in the config."""
        try:
            return (_swift_changes if self.is_swift else _llama_factory_changes)(self, config)
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
            raise CkptError(
                "file-corrupt",
                f"{self.file} asks for a length or a RoPE scaling that cannot be worked out "
                f"({wording.cause(error)}).",
                "Copy the file again from the run.",
            ) from None


def read(home: Path) -> TrainerSettings | None:
    """Find the argument file beside a checkpoint, or at the top of its run."""
    for folder in (home, home.parent) if "checkpoint" in home.name else (home,):
        arguments = jsonfile.read_optional(folder / "args.json") or {}
        if "swift_version" in arguments:
            return _swift(folder / "args.json", arguments)
        if arguments := jsonfile.read_optional(folder / "sft_args.json") or {}:
            length = arguments.get("max_length") if arguments.get("rope_scaling") else None
            return _swift(folder / "sft_args.json", {**arguments, "max_model_len": length})
        if (file := folder / "training_args.yaml").is_file():  # LLaMA-Factory's web interface
            return _llama_factory(file)
    return None


def _swift(file: Path, arguments: Json) -> TrainerSettings:
    recorded = {key: arguments[key] for key in _SWIFT_KEYS if arguments.get(key)}
    tokens = recorded.get("new_special_tokens", [])
    tokens = tokens if isinstance(tokens, list) else [tokens]
    return TrainerSettings(file, recorded, True, [str(token) for token in tokens])


def _llama_factory(file: Path) -> TrainerSettings:
    import yaml

    try:
        arguments = dict(yaml.safe_load(read_text(file)) or {})
    except (yaml.YAMLError, ValueError, TypeError):
        message = f"{file} is not a YAML mapping, and it may record how RoPE was scaled."
        raise CkptError("file-corrupt", message, "Copy it again, or move it away.") from None
    if arguments.get("rope_scaling") in (None, "none"):
        return TrainerSettings(file, {}, False)
    length = arguments.get("model_max_length") or arguments.get("cutoff_len") or 2048
    recorded = {"rope_scaling": arguments["rope_scaling"], "cutoff_len": length}
    return TrainerSettings(file, recorded, False)


def _swift_changes(saved: TrainerSettings, config: Json) -> dict[str, tuple[str, Any]]:
    section = modelconfig.text_sections(config)[-1]
    changes: dict[str, tuple[str, Any]] = {}
    length = int(saved.recorded.get("max_model_len", 0))
    if scaling := saved.recorded.get("rope_scaling"):
        if isinstance(scaling, str):  # older versions keep it as it was typed
            scaling = json.loads(scaling) if scaling.lstrip()[0] == "{" else {"type": scaling}
        if "factor" not in scaling and length:
            trained = _trained_length(section)
            scaling = {**scaling, "factor": float(math.ceil(length / trained))}
            scaling[f"original_{LENGTH}"] = trained
        changes["rope_scaling"] = (rope.KEY, rope.scaled(section, _checked(scaling)))
    if length:
        changes["max_model_len"] = (LENGTH, length)
    if problem := saved.recorded.get("problem_type"):
        changes["problem_type"] = ("problem_type", problem)
    return changes


def _llama_factory_changes(saved: TrainerSettings, config: Json) -> dict[str, tuple[str, Any]]:
    # It looks only at the top of the config, and scales only for longer samples than it allows.
    if not saved.recorded or LENGTH not in config:
        return {}
    kind, trained = saved.recorded["rope_scaling"], _trained_length(config)
    factor = math.ceil(int(saved.recorded["cutoff_len"]) / trained)
    if factor <= 1:
        return {}
    scaling: Json = {"rope_type": kind, "factor": float(factor)}
    if kind != "linear":
        scaling[f"original_{LENGTH}"] = trained
    if kind == "llama3":
        scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {
        "rope_scaling": (rope.KEY, rope.scaled(config, _checked(scaling))),
        "cutoff_len": (LENGTH, trained * factor),
    }


def _checked(scaling: Json) -> Json:
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if not re.fullmatch("[a-z0-9_]+", kind):
        raise ValueError(f"{kind!r} is no kind of scaling")
    if "factor" in scaling and not 0 < float(scaling["factor"]) < math.inf:
        raise ValueError(f"its factor is {scaling['factor']}")
    return {**scaling, "factor": float(scaling["factor"])} if "factor" in scaling else scaling


def _trained_length(section: Json) -> int:
    return int((rope.parameters(section) or {}).get(f"original_{LENGTH}") or section[LENGTH])
