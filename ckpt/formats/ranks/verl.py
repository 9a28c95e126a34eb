"""verl's FSDP checkpoints: each rank saves its own pieces, as DTensors or ShardedTensors."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ckpt import wording
from ckpt.formats import filenames, jsonfile, keys, limits
from ckpt.formats.jsonfile import Json
from ckpt.formats.keys import Role
from ckpt.formats.ranks import distributed_tensors, shards, tiles
from ckpt.formats.ranks.distributed_tensors import Share
from ckpt.formats.ranks.shards import Copy, Member, Shards
from ckpt.formats.ranks.tiles import Tile
from ckpt.formats.tensor import LazyTensor, Tensors, main_dtype
from ckpt.formats.torch import torchfile

MODEL_FILE = re.compile(r"model_world_size_([0-9]{1,6})_rank_([0-9]{1,6})\.pt")
COMPANIONS = "huggingface"  # the subfolder with the config and the tokenizer
_LORA_SETTINGS = "lora_train_meta.json"
_LORA_EXPORT = "lora_adapter"  # where older versions put PEFT's own files
_STEP = re.compile(r"global_step_([0-9]{1,18})")


def read(folders: Sequence[Path]) -> Shards:
    where, files = folders[0], shards.files_by_name(folders)
    paths = _model_files(where, files)
    shares: dict[str, list[Share]] = defaultdict(list)
    for path in paths:
        for name, share in _shares_in(path).items():
            shares[name].append(share)
    tensors, members, copies = {}, list[Member](), list[Copy]()
    with shards.laid_out_by("verl", where):
        for name, of_ranks in shares.items():
            if len(of_ranks) != len(paths):
                raise shards.inconsistent(f"only some ranks of {where} have {name}")
            tensors[name] = _joined(name, of_ranks, members, copies)
    trained = _of_peft(tensors)
    adapter_config, settings_file = _lora_config(files, tensors) if trained else (None, None)
    notes = []
    if settings_file and settings_file.name == _LORA_SETTINGS:
        notes.append(
            f"Assumed: the LoRA's scale is alpha / rank, as in {_LORA_SETTINGS}. verl does not "
            "record rsLoRA."
        )
    steps = (_STEP.fullmatch(name) for name in reversed(where.absolute().parts[-2:]))
    return Shards(
        format="verl",
        ranks=len(paths),
        step=next((int(match[1]) for match in steps if match), None),
        files=tuple(paths),
        tensors=tensors,
        trained=trained or None,
        dtype=main_dtype(tensors),
        adam=lambda: None,  # which verl keys by position, and under FSDP1 in flat slices
        members=lambda _: dict.fromkeys(members),
        has_frozen=not trained or keys.has_lora_inside(tensors),
        has_masters=False,
        copies=tuple(copies),
        adapter_config=adapter_config,
        settings_files=(settings_file,) if settings_file else (),
        notes=tuple(notes),
    )


def _model_files(where: Path, files: dict[str, Path]) -> list[Path]:
    """Each rank's file, in the order of the ranks."""
    matches = [match for match in map(MODEL_FILE.fullmatch, files) if match]
    world_sizes = sorted({int(match[1]) for match in matches})
    if len(world_sizes) > 1:
        raise shards.inconsistent(f"{where} has saves of {wording.some(world_sizes)} ranks")
    limits.check(where, "ranks", world_sizes[0], limits.RANKS)
    present = {int(match[2]): files[match[0]] for match in matches}
    shards.check_ranks(where, "model file", present, world_sizes[0])
    return [path for _, path in sorted(present.items())]


def _shares_in(path: Path) -> dict[str, Share]:
    file = torchfile.read_weights(path)
    with shards.laid_out_by("verl", path):
        return {
            str(name): share
            for name, saved in file.root.items()
            if (share := distributed_tensors.share_of(file, str(name), saved))
        }


def _joined(
    name: str, shares: list[Share], members: list[Member], copies: list[Copy]
) -> LazyTensor:
    """Join one tensor. Adds what it reads to `members`, and the spare replicas to `copies`."""
    taken: dict[tuple[tiles.Shape, tiles.Shape], Tile] = {}
    for tile, member in distributed_tensors.tiles_of(name, shares):
        first = taken.setdefault((tile.offsets, tile.values.shape), tile)
        if tile.values.elements and first is tile:
            members.append(member)
        elif tile.values.elements:
            copies.append(Copy(name, first.values, tile.values))
    return tiles.tiled(name, shares[0].shape, list(taken.values()))


def _of_peft(tensors: Tensors) -> frozenset[str]:
    """What a LoRA run trained. verl freezes all that PEFT did not add or copy."""
    parsed = keys.parse(tensors)
    if not any(key.is_leaf for key in parsed.values()):
        return frozenset()
    return frozenset(n for n, key in parsed.items() if key.role not in (Role.WHOLE, Role.ORIGINAL))


def _lora_config(files: dict[str, Path], tensors: Tensors) -> tuple[Json | None, Path | None]:
    """The LoRA's settings in PEFT's form, and the file that they come from."""
    if _LORA_EXPORT in files and (path := files[_LORA_EXPORT] / filenames.ADAPTER_CONFIG).is_file():
        return jsonfile.read(path), path
    if _LORA_SETTINGS not in files:
        return None, None
    recorded, parsed = jsonfile.read(files[_LORA_SETTINGS]), keys.parse(tensors).values()
    if not recorded.get("lora_alpha"):
        return None, None
    config = {
        "peft_type": "LORA",
        **{key: recorded.get(key) for key in ("r", "lora_alpha", "task_type")},
        "target_modules": sorted({key.target for key in parsed if key.is_leaf}),
        "modules_to_save": sorted({k.saved_module for k in parsed if k.saved_module}) or None,
        "use_dora": any(key.role is Role.MAGNITUDE for key in parsed),
    }
    return config, files[_LORA_SETTINGS]
