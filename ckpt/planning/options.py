"""The options that the commands share, checked once and then passed as one."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpt.checks.guard import Guard
from ckpt.engine.executor import Progress
from ckpt.engine.plan import DEFAULT_SHARD_BYTES
from ckpt.formats import dtypes, filenames
from ckpt.formats.paths import PathLike

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *(?:([KMGT])(I?))?B?")
Overrides = Mapping[str, Mapping[str, Any]]  # by file, and then by dotted key


@dataclass(frozen=True)
class ReadOptions:
    guard: Guard = field(default_factory=Guard)
    base: PathLike | None = None
    adapter_name: str | None = None
    alpha: float | None = None
    widens_targets: bool = False  # whether a config that leaves tensors out is repaired, or refused
    keeps_side_weights: bool = False  # whether weights that fit nowhere are copied, or refused
    rounds_base: bool = True  # whether the weights under a QLoRA are rounded as they were for it

    def __post_init__(self) -> None:
        if self.alpha is not None and not (math.isfinite(self.alpha) and self.alpha > 0):
            raise ValueError(f"alpha must be a positive number, not {self.alpha!r}")


@dataclass(frozen=True)
class OutputOptions:
    path: PathLike | None = None
    force: bool = False
    dtype: dtypes.DType | None = None
    shard_bytes: int = DEFAULT_SHARD_BYTES
    progress: Progress | None = None
    overrides: Overrides = field(default_factory=dict)


def parse_size(size: int | str) -> int:
    """Bytes from a number or from text such as "5GB" or "500MiB"."""
    match = _SIZE.fullmatch(str(size).strip().upper())
    if match:
        unit = (1024 if match[3] else 1000) ** (" KMGT".index(match[2] or " "))
        if size_bytes := int(float(match[1]) * unit):
            return size_bytes
    raise ValueError(f"{size!r} is not a size such as 5GB or 500MB")


def parse_dtype(name: str | None) -> dtypes.DType | None:
    if name is not None and name not in dtypes.OUTPUT_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(dtypes.OUTPUT_DTYPES)}, not {name!r}")
    return dtypes.OUTPUT_DTYPES[name] if name else None


def parse_overrides(given: Mapping[str, Any] | None) -> Overrides:
    """Sort values by file, from keys of the form `[FILE:]KEY`."""
    by_file: dict[str, dict[str, Any]] = {}
    for name, value in (given or {}).items():
        file, _, key = name.rpartition(":")
        if not all(key.split(".")):
            raise ValueError(f"{name!r} is not of the form [FILE:]KEY")
        try:
            by_file.setdefault(file or filenames.CONFIG, {})[key] = json.loads(json.dumps(value))
        except TypeError:
            raise ValueError(f"the value of {name} is nothing that JSON can hold") from None
    return by_file
