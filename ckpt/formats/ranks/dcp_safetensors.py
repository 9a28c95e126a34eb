"""DCP as HuggingFaceStorageWriter saves it: safetensors files whose tensors are a rank's pieces."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import keys, limits, safetensors, sniff
from ckpt.formats.ranks import dcp, holders, shards, tiles
from ckpt.formats.ranks.shards import Member, Shards
from ckpt.formats.ranks.tiles import Tile
from ckpt.formats.source import Source

# The rank plus one, and which of that rank's files it is.
FILE = re.compile(r"shard-([0-9]{5})-model-([0-9]{5})-of-([0-9]{5})\.safetensors")


def read(folders: Sequence[Path]) -> Shards:
    where, files = folders[0], shards.files_by_name(folders)
    matches = [match for match in map(FILE.fullmatch, files) if match]
    paths = {(int(match[1]) - 1, int(match[2])): files[match[0]] for match in matches}
    pieces: dict[str, list[Tile]] = defaultdict(list)
    for path in paths.values():
        for name, tile in _tiles_in(path).items():
            pieces[name].append(tile)
    is_split = any(any(tile.offsets) for each in pieces.values() for tile in each)
    ranks = _check_files(where, paths, {int(match[3]) for match in matches}, is_split)
    with shards.laid_out_by("torch", where):
        tensors = {name: tiles.tiled(name, _extent(each), each) for name, each in pieces.items()}

    def members(name: str) -> list[Member]:
        return [Member(t.values.extents[0], t.values.dtype, 0) for t in pieces[name]]

    saved = dcp.Saved(list(paths.values()), ranks, tensors, members, _nesting(tensors))
    found = dcp.assemble(where, saved)
    is_lora = any(key.is_leaf for key in keys.parse(found.tensors).values())
    return replace(
        found,
        format="DCP as safetensors",
        # A tensor that is absent may have been the last rank's, so a base never stands in for it.
        has_frozen=not is_lora or keys.has_lora_inside(found.tensors),
        has_shapes=False,
    )


def _nesting(flat_keys: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Split off the key under which the model was saved, which these files do not record."""
    by_first_part = defaultdict(list)
    for key in flat_keys:
        by_first_part[key.partition(".")[0]].append(key)
    return {
        key: (prefix.rstrip("."), key.removeprefix(prefix))
        for first, group in by_first_part.items()
        if first in dcp.MODEL_KEYS and (prefix := holders.prefix_of(group))
        for key in group
    }


def _tiles_in(path: Path) -> dict[str, Tile]:
    sniff.identify(path)  # which names an empty file, or an LFS pointer
    tensors, metadata = safetensors.read_with_metadata(Source.at(path))
    with shards.laid_out_by("torch", path):
        places = json.loads(metadata["DCP_SHARDING_INFO"])
        return {n: Tile(tiles.sizes(places[n]["saved_offsets"]), t) for n, t in tensors.items()}


def _check_files(
    where: Path, paths: dict[tuple[int, int], Path], totals: set[int], is_split: bool
) -> int:
    """Raise if the names of the files show that one is absent. Returns the number of ranks."""
    if len(totals) > 1:
        raise shards.inconsistent(f"{where} has saves in {wording.some(sorted(totals))} files")
    (total,) = totals
    ranks = max(rank for rank, _ in paths) + 1
    limits.check(where, "files", ranks * total, limits.TENSORS)
    numbers = range(1, total + 1)
    if absent := sorted(set(numbers) - {number for _, number in paths}):
        message = f"{where} lacks every rank's file {wording.some(absent)} of {total}."
        raise CkptError("shard-missing", message, "Copy the missing files.")
    # Where nothing is split, each tensor is saved by one rank, which need not have every file.
    has = all if is_split else any
    if absent := [r for r in range(ranks) if not has((r, n) in paths for n in numbers)]:
        raise shards.rank_missing(where, "files", absent, ranks)
    return ranks


def _extent(pieces: list[Tile]) -> tiles.Shape:
    """The whole shape, which is stored nowhere: as far as the pieces reach."""
    filled = [tile for tile in pieces if tile.values.elements] or pieces
    axes = range(len(filled[0].values.shape))
    return tuple(max(tile.span(axis).stop for tile in filled) for axis in axes)
