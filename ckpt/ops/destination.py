"""Where an output goes, and the options that shape it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from ckpt.formats import dtypes
from ckpt.store import atomic
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.locate import PathLike

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *(?:([KMGT])(I?))?B?")


def choose(
    output: PathLike | None,
    source: Checkpoint,
    label: str,
    inputs: Iterable[Checkpoint],
    force: bool,
) -> Path:
    """The folder to write, once it is known that nothing there would be lost."""
    target = _beside(source, label) if output is None else Path(output).expanduser()
    atomic.check_target(target, force=force, inputs=[each.folder for each in (source, *inputs)])
    return target


def _beside(source: Checkpoint, label: str) -> Path:
    if source.snapshot:
        return Path(f"{source.lasting_name.rpartition('/')[2]}-{label}")
    home = source.home if source.home.name not in ("", "..") else source.home.resolve()
    if home.name.startswith("checkpoint-"):
        # Trainer takes anything named checkpoint-N* for its own, and rotates it away.
        return home.with_name(f"{label}-{home.name}")
    return home.parent / f"{home.name}-{label}"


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
