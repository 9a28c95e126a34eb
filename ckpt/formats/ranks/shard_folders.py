"""The formats of sharded saves: finding the folder that holds one, and opening it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpt import wording
from ckpt.formats import filenames, paths, weights
from ckpt.formats.ranks import (
    dcp,
    dcp_safetensors,
    lightning,
    training_state,
    universal,
    verl,
    zero,
)
from ckpt.formats.ranks.shards import Shards
from ckpt.formats.source import open_text

LATEST = "latest"
LATEST_UNIVERSAL = "latest_universal"
VERL_TRACKER = "latest_checkpointed_iteration.txt"
_ZERO = re.compile(r".*mp_rank_[0-9]+_?(model|optim)_states\.pt|layer_.*model_states\.pt")
_OURS = re.compile(r"rank-[0-9]+\.safetensors")
_USUAL_TAG = re.compile(r"global_step[0-9]+")
_DESCRIBING = (filenames.CONFIG, filenames.ADAPTER_CONFIG, filenames.TRAINER_STATE)


@dataclass(frozen=True)
class ShardFormat:
    name: str
    files: str  # that it is recognised by, in Markdown
    remark: str
    read: Callable[[Sequence[Path]], Shards]  # from one node's folder, or from several
    rank_file: re.Pattern[str] | None  # None for a save that is one file
    fits: Callable[[Path], bool] = lambda _: True  # a further condition on the folder


# The first that fits is taken.
FORMATS = (
    ShardFormat(
        "ckpt train",
        "`state/rank-R.safetensors`",
        "Any strategy and number of ranks",
        training_state.read,
        _OURS,
        lambda folder: paths.real(folder).name == filenames.STATE,
    ),
    ShardFormat(
        "DeepSpeed universal",
        "`zero/NAME/fp32.pt` beside `*_model_states.pt`",
        "Converted from ZeRO 1, 2 or 3, without tensor or pipeline parallelism",
        universal.read,
        _ZERO,
        lambda folder: (folder / universal.PARAMETERS).is_dir(),
    ),
    ShardFormat(
        "DeepSpeed ZeRO",
        "`*_model_states.pt`, `*_optim_states.pt`",
        "Stages 1, 2 and 3, back to DeepSpeed 0.9; CPU offload; tied and frozen parameters",
        zero.read,
        _ZERO,
    ),
    ShardFormat(
        "DCP",
        "`.metadata`, `__R_N.distcp`",
        "torch.distributed.checkpoint, as FSDP, FSDP2 and accelerate use it, on any mesh",
        dcp.read,
        dcp.FILE,
    ),
    ShardFormat(
        "DCP as safetensors",
        "`shard-R-model-I-of-N.safetensors`",
        "From HuggingFaceStorageWriter. Only a config can show that the last rank is missing.",
        dcp_safetensors.read,
        dcp_safetensors.FILE,
    ),
    ShardFormat(
        "verl",
        "`model_world_size_N_rank_R.pt`",
        "FSDP and FSDP2, hybrid sharding and LoRA; the weights, and not the optimizer",
        verl.read,
        verl.MODEL_FILE,
    ),
    ShardFormat(
        "Lightning",
        "`NAME.ckpt`",
        "Or any other `torch.save` of a state dict; the weights, and not the optimizer",
        lightning.read,
        None,
    ),
)


def format_of(path: Path) -> ShardFormat | None:
    """The format of the rank files in a folder, or of a file that is a whole save."""
    if not path.is_dir():
        is_whole = path.is_file() and not is_rank_file(path)
        return next((each for each in FORMATS if is_whole and not each.rank_file), None)
    names = [child.name for child in path.iterdir()]
    for each in FORMATS:
        matching = filter(each.rank_file.fullmatch, names) if each.rank_file else ()
        if any(not (path / name).is_dir() for name in matching) and each.fits(path):
            return each
    return None


def read(folders: Sequence[Path]) -> Shards:
    """Open the shards in a folder, or in the folders of several nodes."""
    found = format_of(folders[0])
    if found is None:
        raise FileNotFoundError(2, "it no longer holds rank files", str(folders[0]))
    return found.read(folders)


def holds_shards(folder: Path) -> bool:
    return folder.is_dir() and format_of(folder) is not None


def is_rank_file(path: Path) -> bool:
    return any(each.rank_file and each.rank_file.fullmatch(path.name) for each in FORMATS)


def is_tag(folder: Path) -> bool:
    """Whether it is one save of DeepSpeed's, which calls the name of that folder a tag."""
    found = format_of(folder) if folder.is_dir() else None
    return found is not None and found.rank_file is _ZERO


def find(folder: Path) -> Path | None:
    """The shards that are `folder`, or that belong to the checkpoint in it."""
    for candidate in (folder, folder / dcp.ACCELERATE_MODEL, folder / filenames.STATE):
        if holds_shards(candidate):
            return candidate
    named = latest_tag(folder)
    for tag in (named, latest_tag(folder, LATEST_UNIVERSAL)):
        if tag and weights.stays_inside(tag) and is_tag(folder / tag):
            return folder / tag
    children = sorted(folder.iterdir(), key=lambda child: wording.natural_order(child.name))
    tags = [child for child in children if _USUAL_TAG.fullmatch(child.name) and is_tag(child)]
    if not tags and named is not None:
        tags = list(filter(is_tag, children))
        return tags[0] if len(tags) == 1 else None  # free text does not say which is the newest
    return tags[-1] if tags else None


def latest_tag(folder: Path, file_name: str = LATEST) -> str | None:
    """What a trainer wrote into the file that names its newest save."""
    path = folder / file_name
    if not path.is_file():
        return None
    with open_text(path) as file:
        file.reconfigure(errors="replace")  # it then names no folder, which is reported
        return file.read(4096).strip()[:255]


def home_of(shards: Path) -> Path:
    """Where the config and the log that go with these shards are."""
    if is_verl(shards):
        return shards / verl.COMPANIONS if (shards / verl.COMPANIONS).is_dir() else shards
    real = shards if shards.name not in ("", "..") else paths.real(shards)
    inner = (dcp.ACCELERATE_MODEL, dcp.ACCELERATE_OPTIMIZER, filenames.STATE)
    if _USUAL_TAG.fullmatch(real.name) or real.name in inner:
        return real.parent
    # The converter writes latest_universal above its output, wherever that is.
    is_converted = (real.parent / LATEST_UNIVERSAL).is_file() and not _is_described(real)
    is_named = (real.parent / LATEST).is_file() or (is_converted and _is_described(real.parent))
    return real.parent if is_named and is_tag(real) else shards


def is_verl(folder: Path) -> bool:
    found = format_of(folder)
    return found is not None and found.rank_file is verl.MODEL_FILE


def _is_described(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _DESCRIBING)
