"""Finding the folder that holds a save's rank files, and opening it in the right format."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from ckpt import wording
from ckpt.formats import filenames, paths, weights
from ckpt.formats.ranks.shards import Shards
from ckpt.formats.source import open_text

LATEST = "latest"
_ZERO = re.compile(r".*mp_rank_[0-9]+_?(model|optim)_states\.pt|layer_.*model_states\.pt")
_DCP = re.compile(r"__.*\.distcp|(__[0-9]+)?\.metadata")
_OURS = re.compile(r"rank-[0-9]+\.safetensors")
_USUAL_TAG = re.compile(r"global_step[0-9]+")
_ACCELERATE = "pytorch_model_fsdp_0", "optimizer_0"


def holds_shards(folder: Path) -> bool:
    return any(_holds(folder, pattern) for pattern in (_ZERO, _DCP, _OURS))


def find(folder: Path) -> Path | None:
    """The shards that are `folder`, or that belong to the checkpoint in it."""
    for candidate in (folder, folder / _ACCELERATE[0], folder / filenames.STATE):
        if holds_shards(candidate):
            return candidate
    named = latest_tag(folder)
    if named and weights.stays_inside(named) and _holds(folder / named, _ZERO):
        return folder / named
    children = sorted(folder.iterdir(), key=lambda child: wording.natural_order(child.name))
    tags = [c for c in children if _USUAL_TAG.fullmatch(c.name) and _holds(c, _ZERO)]
    if not tags and named is not None:
        tags = [child for child in children if _holds(child, _ZERO)]
        return tags[0] if len(tags) == 1 else None  # free text does not say which is the newest
    return tags[-1] if tags else None


def latest_tag(folder: Path) -> str | None:
    path = folder / LATEST
    if not path.is_file():
        return None
    with open_text(path) as file:
        file.reconfigure(errors="replace")  # it then names no folder, which is reported
        return file.read(4096).strip()[:255]


def is_tag(folder: Path) -> bool:
    return _holds(folder, _ZERO)


def home_of(shards: Path) -> Path:
    """Where the config and the log that go with these shards are."""
    real = shards if shards.name not in ("", "..") else paths.real(shards)
    by_name = _USUAL_TAG.fullmatch(real.name) or real.name in (*_ACCELERATE, filenames.STATE)
    return real.parent if by_name or (is_tag(real) and (real.parent / LATEST).is_file()) else shards


def read(folders: Sequence[Path]) -> Shards:
    """Open the shards in a folder, or in the folders of several nodes."""
    if _holds(folders[0], _OURS):
        from ckpt.formats.ranks import training_state

        return training_state.SavedState(paths.real(folders[0]).parent).as_shards()
    if _holds(folders[0], _ZERO):
        from ckpt.formats.ranks import zero

        return zero.read(folders)
    from ckpt.formats.ranks import dcp

    beside = [f.with_name(_ACCELERATE[1]) for f in folders if f.name == _ACCELERATE[0]]
    return dcp.read(folders, [folder for folder in beside if _holds(folder, _DCP)])


def _holds(folder: Path, pattern: re.Pattern[str]) -> bool:
    if pattern is _OURS and paths.real(folder).name != filenames.STATE:
        return False
    return folder.is_dir() and any(
        pattern.fullmatch(path.name) and not path.is_dir() for path in folder.iterdir()
    )
